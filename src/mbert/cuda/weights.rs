//! The weights as the kernels read them. Loading rewrites each matrix so that no layer needs a LayerNorm kernel:
//!
//! - Only LayerNorms read the residual, and they remove each token's mean. So the two matrices that write it lose
//!   their mean over the outputs, the residual stays centred, and LayerNorm(h) is h·gain / sqrt(mean(h²) + eps).
//! - The gain goes into the columns of the matrix that follows. What remains is one factor for each token, which
//!   that product's epilogue applies.
//! - A product's 16-bit input is therefore the residual itself, whose outliers pass 50,000 in published
//!   checkpoints. It is divided by a power of two to stay far below f16's 65,504, as is the MLP's gated product.
//! - Rows are ordered for the epilogues of kernels/mbert/linear.cu.

use super::padded_intermediate;
use crate::cuda::Stream;
use crate::cuda::params::Half;
use crate::device::Device;
use crate::error::Result;
use crate::mbert::architecture::Architecture;
use crate::mbert::tensors::{EMBEDDING_NORM, FINAL_NORM, TABLE, Tensors};
use crate::memory::{Arena, Buffer, try_zeroed};
use crate::ops::HalfType;
use crate::ops::gemm::lane_order;

pub(super) const NARROW_DIVISOR: u32 = 64;
pub(super) const GATED_DIVISOR: u32 = 16;

pub struct LayerWeights {
    pub qkv: Buffer<Half>,
    pub attention_out: Buffer<Half>,
    pub mlp_in: Buffer<Half>,
    pub mlp_out: Buffer<Half>,
}

pub struct Weights {
    pub table: Buffer<Half>,
    pub embedding_norm: Buffer<f32>,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Buffer<f32>,
}

impl Weights {
    pub fn carve(arena: &mut Arena, architecture: &Architecture) -> Self {
        let (hidden, padded) = (architecture.hidden, padded_intermediate(architecture));
        let table = arena.take(architecture.vocabulary * hidden);
        let (embedding_norm, final_norm) = (arena.take(hidden), arena.take(hidden));
        let layer = |_| LayerWeights {
            qkv: arena.take(3 * hidden * hidden),
            attention_out: arena.take(hidden * hidden),
            mlp_in: arena.take(2 * padded * hidden),
            mlp_out: arena.take(hidden * padded),
        };
        Self { table, embedding_norm, layers: architecture.layers.iter().map(layer).collect(), final_norm }
    }

    /// # Safety
    /// The buffers must be memory of `device` that nothing else uses during the call.
    pub unsafe fn load(
        &self,
        tensors: &Tensors,
        architecture: &Architecture,
        half: HalfType,
        device: &Device,
        stream: Stream,
    ) -> Result {
        let store = |name: &str, target: Buffer<Half>, values: &[f32]| {
            let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
            ensure!(
                largest <= half.largest(),
                Unsupported,
                "{name} reaches {largest}, too much for {half:?}; use Bf16 or the CPU"
            );
            // SAFETY: the caller's promise.
            unsafe { device.write(target, &half.round(values)?, stream) }
        };
        tensors
            .read_table(self.table.len, |start, values| store(TABLE, self.table.part(start, values.len()), values))?;
        for (name, target) in [(EMBEDDING_NORM, self.embedding_norm), (FINAL_NORM, self.final_norm)] {
            // SAFETY: the caller's promise.
            unsafe { device.write(target, &tensors.read(name)?, stream) }?;
        }

        let (&Architecture { hidden, intermediate, .. }, head) = (architecture, architecture.head_size());
        // Channel j of a head of q or k goes beside channel j + head / 2, with which RoPE turns it.
        let paired = |column: usize| match column < 2 * hidden {
            true => Some(column / head * head + column % head / 2 + column % 2 * (head / 2)),
            false => Some(column),
        };
        // 32 channels of the activated half, then the same 32 of the other.
        let interleaved = |column: usize| {
            let channel = column / 64 * 32 + column % 32;
            (channel < intermediate).then_some(channel + column / 32 % 2 * intermediate)
        };
        for (index, layer) in self.layers.iter().enumerate() {
            let mut read = tensors.read_layer(index)?;
            if let Some(gain) = &read.attention_norm {
                scale_columns(&mut read.qkv, gain);
            }
            scale_columns(&mut read.mlp_in, &read.mlp_norm);
            centre_columns(&mut read.attention_out, hidden, 1.0);
            centre_columns(&mut read.mlp_out, intermediate, GATED_DIVISOR as f32);

            let arranged =
                |name: &str, target: Buffer<Half>, matrix: &[f32], columns, source: &dyn Fn(usize) -> Option<usize>| {
                    store(&format!("layers.{index}.{name}"), target, &arrange(matrix, columns, target.len, source)?)
                };
            arranged("attn.Wqkv", layer.qkv, &read.qkv, hidden, &paired)?;
            arranged("attn.Wo", layer.attention_out, &read.attention_out, hidden, &Some)?;
            arranged("mlp.Wi", layer.mlp_in, &read.mlp_in, hidden, &interleaved)?;
            arranged("mlp.Wo", layer.mlp_out, &read.mlp_out, intermediate, &Some)?;
        }
        Ok(())
    }
}

fn scale_columns(matrix: &mut [f32], factors: &[f32]) {
    for row in matrix.chunks_mut(factors.len()) {
        row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
    }
}

/// Takes each column's mean off it, then multiplies by `factor`.
fn centre_columns(matrix: &mut [f32], columns: usize, factor: f32) {
    let (mut sums, rows) = (vec![0.0; columns], (matrix.len() / columns) as f64);
    for row in matrix.chunks(columns) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    let means: Vec<_> = sums.iter().map(|sum| (sum / rows) as f32).collect();
    for row in matrix.chunks_mut(columns) {
        row.iter_mut().zip(&means).for_each(|(value, mean)| *value = (*value - mean) * factor);
    }
}

/// A matrix of `len` values in lane order, with rows padded to a multiple of 64. Output column c takes its weights
/// from row `source(c)` of `matrix`, or is zero.
fn arrange(matrix: &[f32], columns: usize, len: usize, source: &dyn Fn(usize) -> Option<usize>) -> Result<Vec<f32>> {
    let mut arranged = try_zeroed(len)?;
    for (index, row) in arranged.chunks_mut(columns.next_multiple_of(64)).enumerate() {
        if let Some(from) = source(lane_order(index)) {
            row[..columns].copy_from_slice(&matrix[from * columns..][..columns]);
        }
    }
    Ok(arranged)
}
