//! The encoder in plain f32: the readable statement of the model, and what runs where there is no GPU.

mod head;
mod weights;

pub use weights::Weights;

use super::activation::Activation;
use super::architecture::{Architecture, Layer};
use super::{Forward, Model};
use crate::host::error::{Fault, Result};
use crate::host::memory::{Arena, Buffer, try_with_capacity};
use crate::ops::attention::cpu::attention;
use crate::ops::linear::matrix::Matrix;
use crate::ops::math::{gelu, silu, vectorised};
use rayon::prelude::*;
use std::ops::Range;

/// Rows for one task, so that a short query stays on one thread between its products.
const ROWS_PER_TASK: usize = 32;

pub struct Workspace {
    residual: Buffer<f32>,
    /// A norm's result, then attention's.
    narrow: Buffer<f32>,
    /// q, k and v, then the MLP's two halves.
    wide: Buffer<f32>,
    /// A head's steps go from one to the other.
    rows: [Buffer<f32>; 2],
}

impl Workspace {
    pub fn carve(arena: &mut Arena, model: &Model, tokens: usize, sequences: usize) -> Self {
        let Architecture { hidden, intermediate, .. } = model.architecture;
        Self {
            residual: arena.take(tokens * hidden),
            narrow: arena.take(tokens * hidden),
            wide: arena.take(tokens * (3 * hidden).max(2 * intermediate)),
            rows: model.carve_head_rows(arena, tokens, sequences),
        }
    }
}

pub struct Encoder {
    pub weights: Weights,
    pub workspace: Workspace,
}

/// A sequence that passed its checks. Those lie side by side in the workspace.
struct Sequence {
    index: usize,
    tokens: Range<usize>,
    rows: Range<usize>,
}

impl Encoder {
    /// # Safety
    /// All buffers must be disjoint host memory that nothing else writes during the call.
    pub unsafe fn forward(&self, architecture: &Architecture, call: &Forward) -> Result {
        // SAFETY: the caller's promise; each buffer is borrowed once.
        let (ids, offsets, status) = unsafe {
            let status = call.batch.status.map(|status| &mut status.as_mut_slice()[0]);
            (call.token_ids.as_slice(), call.batch.offsets.as_slice(), status)
        };
        let (mut sequences, mut rows, mut faults) = (try_with_capacity(call.batch.sequences())?, 0, 0);
        for (index, span) in call.batch.spans(offsets).enumerate() {
            match span {
                None => faults |= Fault::BadOffset as u32,
                Some(tokens) if ids[tokens.clone()].iter().any(|&id| id as usize >= architecture.vocabulary) => {
                    faults |= Fault::BadIndex as u32;
                }
                Some(tokens) => {
                    rows += tokens.len();
                    sequences.push(Sequence { index, rows: rows - tokens.len()..rows, tokens });
                }
            }
        }

        let hidden = architecture.hidden;
        // SAFETY: the caller's promise.
        let embeddings = unsafe { self.encode(architecture, ids, &sequences, rows) };
        let mut finite = embeddings.iter().all(|value| value.is_finite());
        if let Some(out) = call.token_embeddings {
            // SAFETY: the caller's promise.
            let out = unsafe { out.as_mut_slice() };
            for sequence in &sequences {
                let own = &embeddings[sequence.rows.start * hidden..sequence.rows.end * hidden];
                out[sequence.tokens.start * hidden..][..own.len()].copy_from_slice(own);
            }
        }
        for output in call.outputs.iter().flatten() {
            // SAFETY: the caller's promise; the heads' rows are pieces of their own.
            finite &= unsafe {
                let room = self.workspace.rows.map(|rows| rows.as_mut_slice());
                head::run(output, &self.weights.heads[output.task as usize], (embeddings, hidden), &sequences, room)
            };
        }
        if !finite {
            faults |= Fault::NonFinite as u32;
        }
        if let Some(status) = status {
            *status |= faults;
        }
        Ok(())
    }

    /// The token embeddings of `sequences`, which have `rows` tokens together.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    unsafe fn encode(&self, architecture: &Architecture, ids: &[i32], sequences: &[Sequence], rows: usize) -> &[f32] {
        let &Architecture { hidden, intermediate, epsilon, .. } = architecture;
        // SAFETY: the caller's promise; the three pieces of the workspace are disjoint.
        let [h, x, wide] = [self.workspace.residual, self.workspace.narrow, self.workspace.wide]
            .map(|piece| unsafe { piece.as_mut_slice() });
        // SAFETY: the caller's promise; weights are only read.
        let table = unsafe { self.weights.table.as_slice() };
        // SAFETY: the same.
        let norm =
            |out: &mut [f32], from: &[f32], layer: &weights::Layer| unsafe { layer.normalise(out, from, epsilon) };
        // SAFETY: the same.
        let linear = |out: &mut [f32], x: Matrix, layer: &weights::Layer, add| unsafe { layer.multiply(out, x, add) };
        let (h, x) = (&mut h[..rows * hidden], &mut x[..rows * hidden]);

        for (row, &id) in x.chunks_mut(hidden).zip(sequences.iter().flat_map(|sequence| &ids[sequence.tokens.clone()]))
        {
            row.copy_from_slice(&table[id as usize * hidden..][..hidden]);
        }
        norm(h, x, &self.weights.embedding_norm);
        for (layer, weights) in architecture.layers.iter().zip(&self.weights.layers) {
            match &weights.attention_norm {
                Some(attention_norm) => norm(x, h, attention_norm),
                None => x.copy_from_slice(h),
            }
            let qkv = &mut wide[..rows * 3 * hidden];
            linear(qkv, Matrix::new(x, [rows, hidden], hidden), &weights.qkv, false);
            attend(x, qkv, sequences, layer);
            linear(h, Matrix::new(x, [rows, hidden], hidden), &weights.attention_out, true);

            norm(x, h, &weights.mlp_norm);
            let halves = &mut wide[..rows * 2 * intermediate];
            linear(halves, Matrix::new(x, [rows, hidden], hidden), &weights.mlp_in, false);
            halves
                .par_chunks_mut(2 * intermediate)
                .with_min_len(ROWS_PER_TASK)
                .for_each(|row| gate(row, architecture.activation));
            linear(h, Matrix::new(halves, [rows, intermediate], 2 * intermediate), &weights.mlp_out, true);
        }
        norm(x, h, &self.weights.final_norm);
        x
    }
}

/// RoPE and attention for each sequence, in parallel.
fn attend(out: &mut [f32], qkv: &mut [f32], sequences: &[Sequence], layer: &Layer) {
    let hidden = layer.heads.count * layer.heads.size;
    if sequences.len() > 1 {
        let (left, right) = sequences.split_at(sequences.len() / 2);
        let rows = right[0].rows.start - left[0].rows.start;
        let (out, qkv) = (out.split_at_mut(rows * hidden), qkv.split_at_mut(rows * 3 * hidden));
        rayon::join(|| attend(out.0, qkv.0, left, layer), || attend(out.1, qkv.1, right, layer));
        return;
    }
    let rows = qkv.par_chunks_mut(3 * hidden).enumerate().with_min_len(ROWS_PER_TASK);
    rows.for_each(|(position, row)| rotate(&mut row[..2 * hidden], position, layer));
    attention(out, qkv, layer.heads);
}

/// Rotates channel j of each head together with channel j + size / 2.
fn rotate(heads: &mut [f32], position: usize, layer: &Layer) {
    let rotations = layer.rope.frequencies.map(|frequency| (position as f32 * frequency).sin_cos());
    let rotations = rotations.map(|(sin, cos)| (sin * layer.rope.gain, cos * layer.rope.gain));
    for head in heads.chunks_mut(layer.heads.size) {
        let (first, second) = head.split_at_mut(layer.heads.size / 2);
        for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(rotations) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// The first half of `row` becomes its activation times the second.
fn gate(row: &mut [f32], activation: Activation) {
    let (first, second) = row.split_at_mut(row.len() / 2);
    let pairs = first.iter_mut().zip(second);
    // Choosing outside the loop lets each one vectorise.
    vectorised(
        #[inline(always)]
        || match activation {
            Activation::Gelu => {
                for (a, b) in pairs {
                    *a = gelu(*a) * *b
                }
            }
            Activation::Silu => {
                for (a, b) in pairs {
                    *a = silu(*a) * *b
                }
            }
            _ => {
                for (a, b) in pairs {
                    *a = activation.apply(*a) * *b
                }
            }
        },
    );
}
