//! One product's weights on the device: their layout, and their way there.

use crate::cuda::Stream;
use crate::cuda::params::Half;
use crate::device::Device;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, try_zeroed};
use crate::mbert::tensors::AffineValues;
use crate::ops::gemm::lane_order;
use crate::ops::operand::Operand;
use crate::ops::widen_fp8;

/// The only copy of a matrix, in lane order and padded with zeros.
pub struct Matrix {
    operand: Operand,
    /// The padded number of inputs.
    k: usize,
    pub values: Buffer<Half>,
    /// In 8 bits, for each output: what turns its sum, times the token's largest magnitude, into its value.
    pub scales: Option<Buffer<f32>>,
    /// In 8 bits after a LayerNorm, for each output: its value if the input were that norm's gain.
    pub mean_weights: Option<Buffer<f32>>,
    pub bias: Option<Buffer<f32>>,
}

/// A LayerNorm that a kernel applies as it is.
pub struct Norm {
    pub gain: Buffer<f32>,
    pub bias: Option<Buffer<f32>>,
}

impl Matrix {
    /// `outputs` is a multiple of 64.
    pub fn carve(arena: &mut Arena, [outputs, inputs]: [usize; 2], operand: Operand, has_bias: bool) -> Self {
        let k = operand.padded(inputs);
        Self {
            operand,
            k,
            values: arena.take(outputs * operand.elements(k)),
            scales: operand.is_quantised().then(|| arena.take(outputs)),
            mean_weights: None,
            bias: has_bias.then(|| arena.take(outputs)),
        }
    }

    /// The same for a product that follows a LayerNorm.
    pub fn carve_after_norm(arena: &mut Arena, shape: [usize; 2], operand: Operand, has_bias: bool) -> Self {
        let matrix = Self::carve(arena, shape, operand, has_bias);
        Self { mean_weights: operand.is_quantised().then(|| arena.take(shape[0])), ..matrix }
    }
}

impl Norm {
    pub fn carve(arena: &mut Arena, width: usize, has_bias: bool) -> Self {
        Self { gain: arena.take(width), bias: has_bias.then(|| arena.take(width)) }
    }
}

/// Writes weights to their buffers, and waits.
pub struct Loader<'a> {
    device: &'a Device,
    stream: Stream,
}

impl<'a> Loader<'a> {
    /// # Safety
    /// Every buffer that the loader is given must be memory of `device` that nothing else uses meanwhile.
    pub unsafe fn new(device: &'a Device, stream: Stream) -> Self {
        Self { device, stream }
    }

    fn write<T: Copy>(&self, target: Option<Buffer<T>>, values: &[T]) -> Result {
        // SAFETY: promised to `new`.
        target.map_or(Ok(()), |target| unsafe { self.device.write(target, values, self.stream) })
    }

    pub fn rounded(&self, name: &str, target: Buffer<u8>, values: &[f32], operand: Operand) -> Result {
        self.write(Some(target), &round_checked(name, values, operand)?)
    }

    pub fn norm(&self, target: &Norm, values: &AffineValues) -> Result {
        self.write(Some(target.gain), &values.weight)?;
        self.write(target.bias, &values.bias)
    }

    /// Output c takes its weights and its bias from row `source(c)` of `values`, or is zero. `gain` is that of the
    /// LayerNorm before the product, if there is one.
    pub fn matrix(
        &self,
        name: &str,
        target: &Matrix,
        values: &AffineValues,
        gain: &[f32],
        source: impl Fn(usize) -> Option<usize>,
    ) -> Result {
        let (operand, inputs) = (target.operand, values.weight.len() / values.bias.len());
        let outputs = target.values.len / operand.elements(target.k);
        let (mut arranged, mut scales, mut bias) =
            (try_zeroed(outputs * target.k)?, try_zeroed(outputs)?, try_zeroed(outputs)?);
        for (index, row) in arranged.chunks_mut(target.k).enumerate() {
            let output = lane_order(index);
            let Some(from) = source(output).filter(|&from| from < values.bias.len()) else { continue };
            row[..inputs].copy_from_slice(&values.weight[from * inputs..][..inputs]);
            bias[output] = values.bias[from];
            if operand.is_quantised() {
                let largest = largest_magnitude(row).max(1e-30);
                row.iter_mut().for_each(|value| *value = *value / largest * operand.largest());
                scales[output] = largest / operand.largest().powi(2);
            }
        }
        let bytes = round_checked(name, &arranged, operand)?;
        self.write(Some(target.values.bytes()), &bytes)?;
        if target.mean_weights.is_some() {
            // From the rounded weights, since it must cancel what those make of a token's mean.
            let widened: [f32; 256] = std::array::from_fn(|byte| match operand {
                Operand::Fp8 => widen_fp8(byte as u8),
                _ => f32::from(byte as i8),
            });
            let mut mean_weights = try_zeroed(outputs)?;
            for (index, row) in bytes.chunks(target.k).enumerate() {
                let sum: f32 = row.iter().zip(gain).map(|(&byte, gain)| widened[usize::from(byte)] * gain).sum();
                mean_weights[lane_order(index)] = sum * scales[lane_order(index)] * operand.largest();
            }
            self.write(target.mean_weights, &mean_weights)?;
        }
        self.write(target.scales, &scales)?;
        self.write(target.bias, &bias)
    }
}

fn round_checked(name: &str, values: &[f32], operand: Operand) -> Result<Vec<u8>> {
    let largest = largest_magnitude(values);
    ensure!(
        largest <= operand.largest(),
        Unsupported,
        "{name} reaches {largest}, too much for {:?}; use a precision with more range",
        operand.precision()
    );
    operand.round(values)
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}
