//! One product's weights on the device: their layout, and their way there.

use crate::cuda::Stream;
use crate::cuda::params::Half;
use crate::device::Device;
use crate::error::Result;
use crate::mbert::tensors::AffineValues;
use crate::memory::{Arena, Buffer, try_zeroed};
use crate::ops::gemm::lane_order;
use crate::ops::operand::Operand;

/// The only copy of a matrix, in lane order and padded with zeros.
pub struct Matrix {
    operand: Operand,
    /// The padded number of inputs.
    k: usize,
    pub values: Buffer<Half>,
    /// In 8 bits, for each output: what turns its sum, times the token's largest magnitude, into its value.
    pub scales: Option<Buffer<f32>>,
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
            bias: has_bias.then(|| arena.take(outputs)),
        }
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
        let largest = largest_magnitude(values);
        ensure!(
            largest <= operand.largest(),
            Unsupported,
            "{name} reaches {largest}, too much for {:?}; use a precision with more range",
            operand.precision()
        );
        self.write(Some(target), &operand.round(values)?)
    }

    pub fn norm(&self, target: &Norm, values: &AffineValues) -> Result {
        self.write(Some(target.gain), &values.weight)?;
        self.write(target.bias, &values.bias)
    }

    /// Output c takes its weights and its bias from row `source(c)` of `values`, or is zero.
    pub fn matrix(
        &self,
        name: &str,
        target: &Matrix,
        values: &AffineValues,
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
        self.rounded(name, target.values.bytes(), &arranged, operand)?;
        self.write(target.scales, &scales)?;
        self.write(target.bias, &bias)
    }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}
