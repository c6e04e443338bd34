//! A checkpoint's matrix on CUDA: its layout, and its way there.

use super::gemm::lane_order;
use crate::cuda::Half;
use crate::host::{Buffer, Result, try_zeroed};
use crate::ops::{Operand, largest_magnitude, widen_fp8};
use crate::program::Builder;
use crate::weights::{Affine, AffineValues, Loader, pieces};
use std::ops::Range;

/// The only copy of a matrix, in lane order and padded with zeros.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub operand: Operand,
    /// The padded number of inputs.
    k: usize,
    pub values: Buffer<Half>,
    /// In 8 bits, for each output: what turns its sum, times the token's largest magnitude, into its value.
    pub scales: Option<Buffer<f32>>,
    /// In 8 bits after a LayerNorm, for each output: its value if the input were that norm's gain.
    pub mean_weights: Option<Buffer<f32>>,
    pub bias: Option<Buffer<f32>>,
}

impl Matrix {
    /// `outputs` is a multiple of 64.
    pub fn new(b: &mut Builder, [outputs, inputs]: [usize; 2], operand: Operand, has_bias: bool) -> Self {
        let k = operand.padded(inputs);
        Self {
            operand,
            k,
            values: b.weight(outputs * operand.elements(k)),
            scales: operand.is_quantised().then(|| b.weight(outputs)),
            mean_weights: None,
            bias: has_bias.then(|| b.weight(outputs)),
        }
    }

    /// The same for a product that follows a LayerNorm.
    pub fn after_norm(b: &mut Builder, shape: [usize; 2], operand: Operand, has_bias: bool) -> Self {
        let matrix = Self::new(b, shape, operand, has_bias);
        Self { mean_weights: operand.is_quantised().then(|| b.weight(shape[0])), ..matrix }
    }
}

/// Some outputs of a matrix. Each takes its weights and its bias from the row of `values` that `rows` names, or is
/// zero.
pub struct Piece {
    pub values: AffineValues,
    pub rows: Vec<Option<usize>>,
}

impl Piece {
    /// Of `outputs`, which are the rows of `values` as far as it has them.
    pub fn in_order(values: AffineValues, outputs: usize) -> Self {
        Self { rows: (0..outputs).map(|row| (row < values.bias.len()).then_some(row)).collect(), values }
    }
}

impl Matrix {
    /// `read` gives runs of outputs in order, each from a multiple of 64. `gain` is that of the LayerNorm before the
    /// product, if there is one.
    pub fn load(
        &self,
        loader: &Loader,
        tensor: &Affine,
        gain: &[f32],
        mut read: impl FnMut(Range<usize>) -> Result<Piece>,
    ) -> Result {
        let (operand, inputs, row_bytes) = (self.operand, tensor.inputs, self.k * self.operand.bytes());
        let outputs = self.values.bytes().len / row_bytes;
        let [mut scales, mut mean_weights, mut bias] =
            [try_zeroed(outputs)?, try_zeroed(outputs)?, try_zeroed(outputs)?];
        for run in pieces(0..outputs, self.k, 64) {
            let (Piece { values, rows }, mut arranged) = (read(run.clone())?, try_zeroed(run.len() * self.k)?);
            for (index, row) in arranged.chunks_mut(self.k).enumerate() {
                let Some(from) = rows[lane_order(index)] else { continue };
                let output = run.start + lane_order(index);
                row[..inputs].copy_from_slice(&values.weight[from * inputs..][..inputs]);
                bias[output] = values.bias[from];
                if operand.is_quantised() {
                    let largest = largest_magnitude(row).max(1e-30);
                    row.iter_mut().for_each(|value| *value = *value / largest * operand.largest());
                    scales[output] = largest / operand.largest().powi(2);
                }
            }
            let bytes = operand.round_checked(&tensor.name, &arranged)?;
            loader.write(self.values.bytes().part(run.start * row_bytes, bytes.len()), &bytes)?;
            if self.mean_weights.is_some() {
                // From the rounded weights, since it must cancel what those make of a token's mean.
                for (index, sum) in sums_with(&bytes, self.k, gain, operand).enumerate() {
                    let output = run.start + lane_order(index);
                    mean_weights[output] = sum * scales[output] * operand.largest();
                }
            }
        }
        [(self.scales, scales), (self.mean_weights, mean_weights), (self.bias, bias)]
            .iter()
            .try_for_each(|(target, values)| target.map_or(Ok(()), |target| loader.write(target, values)))
    }
}

/// Each row of `width` 8-bit weights, times `gain`.
fn sums_with(bytes: &[u8], width: usize, gain: &[f32], operand: Operand) -> impl Iterator<Item = f32> {
    let widened: [f32; 256] = std::array::from_fn(|byte| match operand {
        Operand::Fp8 => widen_fp8(byte as u8),
        _ => f32::from(byte as i8),
    });
    bytes
        .chunks(width)
        .map(move |row| row.iter().zip(gain).map(|(&byte, gain)| widened[usize::from(byte)] * gain).sum())
}
