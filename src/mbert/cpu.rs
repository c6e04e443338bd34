//! The encoder in plain f32: the readable statement of the model, and what runs where there is no GPU.

use super::Forward;
use super::architecture::{Activation, Architecture, Layer};
use super::tensors::{EMBEDDING_NORM, FINAL_NORM, Tensors};
use crate::error::{Fault, Result};
use crate::memory::{Arena, Buffer, try_with_capacity};
use crate::ops::cpu::{Matrix, attention, gelu, layer_norm, linear, silu, vectorised};
use rayon::prelude::*;
use std::ops::Range;

/// Rows for one task, so that a short query stays on one thread between its products.
const ROWS_PER_TASK: usize = 32;

/// Matrices are `[in, out]`, the order that the products read fastest.
struct LayerWeights {
    attention_norm: Buffer<f32>,
    qkv: Buffer<f32>,
    attention_out: Buffer<f32>,
    mlp_norm: Buffer<f32>,
    mlp_in: Buffer<f32>,
    mlp_out: Buffer<f32>,
}

pub struct Weights {
    table: Buffer<f32>,
    embedding_norm: Buffer<f32>,
    layers: Vec<LayerWeights>,
    final_norm: Buffer<f32>,
}

impl Weights {
    pub fn carve(arena: &mut Arena, architecture: &Architecture) -> Self {
        let &Architecture { vocabulary, hidden, intermediate, .. } = architecture;
        let (table, embedding_norm, final_norm) =
            (arena.take(vocabulary * hidden), arena.take(hidden), arena.take(hidden));
        let layer = |_| LayerWeights {
            attention_norm: arena.take(hidden),
            qkv: arena.take(hidden * 3 * hidden),
            attention_out: arena.take(hidden * hidden),
            mlp_norm: arena.take(hidden),
            mlp_in: arena.take(hidden * 2 * intermediate),
            mlp_out: arena.take(intermediate * hidden),
        };
        Self { table, embedding_norm, layers: architecture.layers.iter().map(layer).collect(), final_norm }
    }

    /// # Safety
    /// The buffers must be host memory that nothing else uses during the call.
    pub unsafe fn load(&self, tensors: &Tensors, architecture: &Architecture) -> Result {
        // SAFETY: the caller's promise; each buffer is borrowed once at a time.
        let slice = |buffer: Buffer<f32>| unsafe { buffer.as_mut_slice() };
        tensors.read_table(self.table.len, |start, values| {
            slice(self.table.part(start, values.len())).copy_from_slice(values);
            Ok(())
        })?;
        slice(self.embedding_norm).copy_from_slice(&tensors.read(EMBEDDING_NORM)?);
        slice(self.final_norm).copy_from_slice(&tensors.read(FINAL_NORM)?);
        for (index, layer) in self.layers.iter().enumerate() {
            let read = tensors.read_layer(index)?;
            if let Some(gain) = &read.attention_norm {
                slice(layer.attention_norm).copy_from_slice(gain);
            }
            slice(layer.mlp_norm).copy_from_slice(&read.mlp_norm);
            transpose(slice(layer.qkv), &read.qkv, architecture.hidden);
            transpose(slice(layer.attention_out), &read.attention_out, architecture.hidden);
            transpose(slice(layer.mlp_in), &read.mlp_in, architecture.hidden);
            transpose(slice(layer.mlp_out), &read.mlp_out, architecture.intermediate);
        }
        Ok(())
    }
}

fn transpose(out: &mut [f32], matrix: &[f32], columns: usize) {
    const BAND: usize = 16;
    let rows = matrix.len() / columns;
    for (index, band) in matrix.chunks(BAND * columns).enumerate() {
        for (column, out) in out.chunks_mut(rows).enumerate() {
            out[index * BAND..]
                .iter_mut()
                .zip(band[column..].iter().step_by(columns))
                .for_each(|(out, &value)| *out = value);
        }
    }
}

pub struct Workspace {
    residual: Buffer<f32>,
    /// A norm's result, then attention's.
    narrow: Buffer<f32>,
    /// q, k and v, then the MLP's two halves.
    wide: Buffer<f32>,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, architecture: &Architecture, tokens: usize) -> Self {
        let &Architecture { hidden, intermediate, .. } = architecture;
        Self {
            residual: arena.take(tokens * hidden),
            narrow: arena.take(tokens * hidden),
            wide: arena.take(tokens * (3 * hidden).max(2 * intermediate)),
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
        let (ids, offsets, status, mut token_embeddings, mut pooled) = unsafe {
            let [token_embeddings, pooled] =
                [call.token_embeddings, call.pooled].map(|out| out.map(|out| out.as_mut_slice()));
            let status = call.batch.status.map(|status| &mut status.as_mut_slice()[0]);
            (call.token_ids.as_slice(), call.batch.offsets.as_slice(), status, token_embeddings, pooled)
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
        if !embeddings.iter().all(|value| value.is_finite()) {
            faults |= Fault::NonFinite as u32;
        }
        for sequence in &sequences {
            let own = &embeddings[sequence.rows.start * hidden..sequence.rows.end * hidden];
            if let Some(out) = &mut token_embeddings {
                out[sequence.tokens.start * hidden..][..own.len()].copy_from_slice(own);
            }
            if let Some(out) = &mut pooled {
                call.summary.apply(&mut out[sequence.index * hidden..][..hidden], own);
            }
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
        let weight = |buffer: Buffer<f32>| unsafe { buffer.as_slice() };
        let (h, x) = (&mut h[..rows * hidden], &mut x[..rows * hidden]);
        let norm = |out: &mut [f32], from: &[f32], gain| {
            let pairs = out.par_chunks_mut(hidden).zip(from.par_chunks(hidden)).with_min_len(ROWS_PER_TASK);
            pairs.for_each(|(out, row)| layer_norm(out, row, weight(gain), epsilon));
        };

        for (row, &id) in x.chunks_mut(hidden).zip(sequences.iter().flat_map(|sequence| &ids[sequence.tokens.clone()]))
        {
            row.copy_from_slice(&weight(self.weights.table)[id as usize * hidden..][..hidden]);
        }
        norm(h, x, self.weights.embedding_norm);
        for (index, (layer, weights)) in architecture.layers.iter().zip(&self.weights.layers).enumerate() {
            if index == 0 {
                x.copy_from_slice(h);
            } else {
                norm(x, h, weights.attention_norm);
            }
            let qkv = &mut wide[..rows * 3 * hidden];
            linear(qkv, Matrix::new(x, [rows, hidden], hidden), weight(weights.qkv), false);
            attend(x, qkv, sequences, layer);
            linear(h, Matrix::new(x, [rows, hidden], hidden), weight(weights.attention_out), true);

            norm(x, h, weights.mlp_norm);
            let halves = &mut wide[..rows * 2 * intermediate];
            linear(halves, Matrix::new(x, [rows, hidden], hidden), weight(weights.mlp_in), false);
            halves
                .par_chunks_mut(2 * intermediate)
                .with_min_len(ROWS_PER_TASK)
                .for_each(|row| gate(row, architecture.activation));
            linear(h, Matrix::new(halves, [rows, intermediate], 2 * intermediate), weight(weights.mlp_out), true);
        }
        norm(x, h, self.weights.final_norm);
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

/// Turns channel j of each head together with channel j + size / 2.
fn rotate(heads: &mut [f32], position: usize, layer: &Layer) {
    let turns = layer.frequencies.map(|frequency| (position as f32 * frequency).sin_cos());
    for head in heads.chunks_mut(layer.heads.size) {
        let (first, second) = head.split_at_mut(layer.heads.size / 2);
        for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(turns) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// The first half of `row` becomes its activation times the second.
fn gate(row: &mut [f32], activation: Activation) {
    let (first, second) = row.split_at_mut(row.len() / 2);
    vectorised(
        #[inline(always)]
        || {
            for (a, b) in first.iter_mut().zip(second) {
                *a = if activation == Activation::Gelu { gelu(*a) } else { silu(*a) } * *b;
            }
        },
    );
}
