//! The weights in f32, and the two kinds of layer that have any.

use super::ROWS_PER_TASK;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::mbert::Model;
use crate::mbert::tensors::{Affine, LayerTensors};
use crate::ops::linear::matrix::{Matrix, linear};
use crate::ops::math::layer_norm;
use crate::weights::Loader;
use rayon::prelude::*;

/// A norm's gain, or a matrix of `[in, out]`, the order that the products read fastest.
pub struct Layer {
    weight: Buffer<f32>,
    /// Empty if there is none.
    bias: Buffer<f32>,
}

pub struct LayerWeights {
    pub attention_norm: Option<Layer>,
    pub qkv: Layer,
    pub attention_out: Layer,
    pub mlp_norm: Layer,
    pub mlp_in: Layer,
    pub mlp_out: Layer,
}

pub struct Weights {
    pub table: Buffer<f32>,
    pub embedding_norm: Layer,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Layer,
    /// By task and step, as [`crate::mbert::head::Step::tensors`] lists them.
    pub heads: [Vec<Vec<Layer>>; 2],
}

impl Weights {
    pub fn carve(arena: &mut Arena, model: &Model) -> Self {
        let tensors = &model.tensors;
        let table = arena.take(tensors.table.outputs * tensors.table.inputs);
        let mut take = |tensor: &Affine| Layer {
            weight: arena.take(tensor.outputs * tensor.inputs),
            bias: arena.take(if tensor.has_bias { tensor.outputs } else { 0 }),
        };
        let (embedding_norm, final_norm) = (take(&tensors.embedding_norm), take(&tensors.final_norm));
        let heads = model.for_each_step(|step| step.tensors().into_iter().map(&mut take).collect());
        let layer = |layer: &LayerTensors| LayerWeights {
            attention_norm: layer.attention_norm.as_ref().map(&mut take),
            qkv: take(&layer.qkv),
            attention_out: take(&layer.attention_out),
            mlp_norm: take(&layer.mlp_norm),
            mlp_in: take(&layer.mlp_in),
            mlp_out: take(&layer.mlp_out),
        };
        Self { table, embedding_norm, layers: tensors.layers.iter().map(layer).collect(), final_norm, heads }
    }

    /// # Safety
    /// The buffers must be host memory that nothing else uses during the call.
    pub unsafe fn load(&self, model: &Model, loader: &Loader) -> Result {
        let tensors = &model.tensors;
        loader.each(&Vec::from_iter(tensors.table.pieces()), |rows| {
            let values = tensors.table.read_rows(rows.clone())?.weight;
            loader.write(self.table.part(rows.start * tensors.table.inputs, values.len()), &values)
        })?;
        let mut pairs = vec![(&self.embedding_norm, &tensors.embedding_norm), (&self.final_norm, &tensors.final_norm)];
        for (own, layer) in self.layers.iter().zip(&tensors.layers) {
            pairs.extend(own.attention_norm.iter().zip(&layer.attention_norm));
            pairs.extend([(&own.qkv, &layer.qkv), (&own.attention_out, &layer.attention_out)]);
            pairs.extend([
                (&own.mlp_norm, &layer.mlp_norm),
                (&own.mlp_in, &layer.mlp_in),
                (&own.mlp_out, &layer.mlp_out),
            ]);
        }
        let steps = model.heads().flat_map(|head| &head.steps);
        pairs.extend(self.heads.iter().flatten().flatten().zip(steps.flat_map(|step| step.tensors())));
        loader.each(&pairs, |(layer, tensor)| {
            // SAFETY: the caller's promise, and each layer is one job's.
            let weight = unsafe { layer.weight.as_mut_slice() };
            for rows in tensor.pieces() {
                transpose(&mut weight[rows.start..], tensor.outputs, &tensor.read_rows(rows)?.weight, tensor.inputs);
            }
            loader.write(layer.bias, &tensor.read_bias(0..layer.bias.len)?)
        })?;
        Ok(())
    }
}

/// Column c of `matrix` goes to the start of row c of `out`, whose rows are `stride` apart.
fn transpose(out: &mut [f32], stride: usize, matrix: &[f32], columns: usize) {
    const BAND: usize = 16;
    for (index, band) in matrix.chunks(BAND * columns).enumerate() {
        for (column, out) in out.chunks_mut(stride).enumerate() {
            out[index * BAND..]
                .iter_mut()
                .zip(band[column..].iter().step_by(columns))
                .for_each(|(out, &value)| *out = value);
        }
    }
}

impl Layer {
    /// out = x·weight + bias, or with `add`, out plus that.
    ///
    /// # Safety
    /// The weights must be loaded, and nothing may write them.
    pub unsafe fn multiply(&self, out: &mut [f32], x: Matrix, add: bool) {
        // SAFETY: the caller's promise.
        let (weight, bias) = unsafe { (self.weight.as_slice(), self.bias.as_slice()) };
        linear(out, x, weight, add);
        if !bias.is_empty() {
            out.par_chunks_mut(bias.len()).with_min_len(ROWS_PER_TASK).for_each(|row| add_to(row, bias));
        }
    }

    /// The LayerNorm of each row of `x`.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    pub unsafe fn normalise(&self, out: &mut [f32], x: &[f32], epsilon: f32) {
        // SAFETY: the caller's promise.
        let (gain, bias) = unsafe { (self.weight.as_slice(), self.bias.as_slice()) };
        out.par_chunks_mut(gain.len()).zip(x.par_chunks(gain.len())).with_min_len(ROWS_PER_TASK).for_each(
            |(out, row)| {
                layer_norm(out, row, gain, epsilon);
                add_to(out, bias);
            },
        );
    }
}

pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
