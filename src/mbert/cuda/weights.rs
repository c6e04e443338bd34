//! The weights as the kernels read them. Loading rewrites each matrix so that no layer needs a LayerNorm kernel:
//!
//! - Only LayerNorms read the residual, and they remove each token's mean. So the two matrices that write it lose
//!   their mean over the outputs, the residual stays centred, and LayerNorm(h) is h·gain / sqrt(mean(h²) + eps) + bias.
//! - The gain goes into the columns of the matrix that follows, and the bias into that matrix's. What remains is one
//!   factor for each token, which that product's epilogue applies.
//! - A product's input is therefore the residual itself, whose outliers pass 50,000 in published checkpoints. It is
//!   divided by a power of two to stay far below f16's 65,504, as is the MLP's gated product.
//! - Rows are ordered for the epilogues of kernels/linear/folded.cu, and RoPE's gain goes into those of q and k.
//!
//! In 8 bits, gains and means stay where they are: small gains are what keeps the outliers from setting a token's
//! scale, and centring would spread one huge row of a matrix over all the others. Where the kernels leave the mean
//! in a product's input, its `mean_weights` take it off the result. In FP8, each channel of v and of
//! the gated product is also divided by a bound, which the matrix that follows takes: see [`super::bounds`].

use super::bounds;
use super::head::StepWeights;
use super::matrix::{Matrix, Norm, Piece, round_checked};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::mbert::Model;
use crate::mbert::architecture::{Architecture, Layer};
use crate::mbert::tensors::{Affine, AffineValues, LayerTensors};
use crate::ops::operand::Operand;
use crate::weights::Loader;
use std::ops::Range;

pub(super) const NARROW_DIVISOR: u32 = 64;
pub(super) const GATED_DIVISOR: u32 = 16;

pub struct LayerWeights {
    /// The gains, in 8 bits. The first layer has no norm before attention.
    pub attention_norm: Option<Norm>,
    pub mlp_norm: Option<Norm>,
    pub qkv: Matrix,
    pub attention_out: Matrix,
    pub mlp_in: Matrix,
    pub mlp_out: Matrix,
}

pub struct Weights {
    pub operand: Operand,
    pub table: Buffer<u8>,
    pub embedding_norm: Norm,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Norm,
    /// By task and step.
    pub heads: [Vec<StepWeights>; 2],
}

/// Whether the four products of a layer add a bias.
pub(super) fn has_biases(architecture: &Architecture) -> bool {
    architecture.norm_bias || architecture.attention_bias || architecture.mlp_bias
}

impl Weights {
    pub fn carve(arena: &mut Arena, model: &Model, operand: Operand) -> Self {
        let &Architecture { vocabulary, hidden, intermediate, norm_bias, .. } = &model.architecture;
        let (padded, biases) = (operand.padded(intermediate), has_biases(&model.architecture));
        let table = arena.take(vocabulary * hidden * operand.stored().bytes());
        let [embedding_norm, final_norm] = [(); 2].map(|()| Norm::carve(arena, hidden, norm_bias));
        let heads = model.for_each_step(|step| StepWeights::carve(arena, step));
        let layer = |index| LayerWeights {
            attention_norm: (operand.is_quantised() && index > 0).then(|| Norm::carve(arena, hidden, false)),
            mlp_norm: operand.is_quantised().then(|| Norm::carve(arena, hidden, false)),
            qkv: Matrix::carve_after_norm(arena, [3 * hidden, hidden], operand, biases),
            attention_out: Matrix::carve(arena, [hidden, hidden], operand, biases),
            mlp_in: Matrix::carve_after_norm(arena, [2 * padded, hidden], operand, biases),
            mlp_out: Matrix::carve(arena, [hidden, padded], operand, biases),
        };
        let layers = (0..model.architecture.layers.len()).map(layer).collect();
        Self { operand, table, embedding_norm, layers, final_norm, heads }
    }

    pub fn load(&self, model: &Model, loader: &Loader) -> Result {
        let (tensors, operand) = (&model.tensors, self.operand);
        loader.each(&Vec::from_iter(tensors.table.pieces()), |rows| self.load_table(loader, &tensors.table, rows))?;
        let embedding_norm = tensors.embedding_norm.read()?;
        self.embedding_norm.load(loader, &embedding_norm)?;
        self.final_norm.load(loader, &tensors.final_norm.read()?)?;
        loader.each(&Vec::from_iter(0..2 * self.layers.len()), |&half| {
            let layer =
                LayerLoader { loader, operand, weights: &self.layers[half / 2], tensors: &tensors.layers[half / 2] };
            if half % 2 == 0 {
                layer.attention(&model.architecture.layers[half / 2], &embedding_norm)
            } else {
                layer.mlp()
            }
        })?;
        let steps = model.heads().flat_map(|head| &head.steps);
        self.heads.iter().flatten().zip(steps).try_for_each(|(weights, step)| weights.load(loader, step))
    }

    fn load_table(&self, loader: &Loader, table: &Affine, rows: &Range<usize>) -> Result {
        // No product reads the table, so TF32 leaves it as it is.
        let stored = if self.operand == Operand::Tf32 { Operand::F32 } else { self.operand.stored() };
        let values = table.values_of(rows);
        let target = self.table.part(values.start * stored.bytes(), values.len() * stored.bytes());
        if let Operand::Half(half) = stored
            && let Some(bits) = table.read_if_stored_as(half, rows)?
        {
            return loader.write(target.cast(), &bits);
        }
        loader.write(target, &round_checked(&table.name, &table.read_rows(rows.clone())?.weight, stored)?)
    }
}

/// The two halves of a layer need nothing of each other.
struct LayerLoader<'a> {
    loader: &'a Loader<'a>,
    operand: Operand,
    weights: &'a LayerWeights,
    tensors: &'a LayerTensors,
}

impl LayerLoader<'_> {
    fn attention(&self, layer: &Layer, embedding_norm: &AffineValues) -> Result {
        let (tensor, hidden, head) = (&self.tensors.qkv, self.tensors.qkv.inputs, layer.heads.size);
        let norm = self
            .tensors
            .attention_norm
            .as_ref()
            .map(|norm| self.norm(norm, &self.weights.attention_norm))
            .transpose()?;
        let gain = &norm.as_ref().unwrap_or(embedding_norm).weight;
        // Another layer's norm leaves its bias in that of the product.
        let shift = if norm.is_none() { &embedding_norm.bias[..] } else { &[] };
        let mut bounds = Vec::new();
        self.weights.qkv.load(self.loader, tensor, gain, |run| {
            let mut values = tensor.read_rows(run.clone())?;
            // How many of these outputs are q's and k's.
            let rotated = (2 * hidden).clamp(run.start, run.end) - run.start;
            norm.iter().for_each(|norm| self.fold(norm, &mut values));
            scale(&mut values.weight[..rotated * hidden], layer.rope.gain);
            scale(&mut values.bias[..rotated], layer.rope.gain);
            if self.operand == Operand::Fp8 {
                bounds.extend(bounds::bound_values(gain, shift, &mut values, rotated));
            }
            // Channel j of a head of q or k goes beside channel j + head / 2, with which RoPE rotates it.
            let row = |output: usize| match output < rotated {
                true => output / head * head + output % head / 2 + output % 2 * (head / 2),
                false => output,
            };
            Ok(Piece { values, rows: (0..run.len()).map(|output| Some(row(output))).collect() })
        })?;
        self.residual_product(&self.tensors.attention_out, &self.weights.attention_out, &bounds, 1)
    }

    fn mlp(&self) -> Result {
        let (tensor, intermediate) = (&self.tensors.mlp_in, self.tensors.mlp_out.inputs);
        let (norm, mut bounds) = (self.norm(&self.tensors.mlp_norm, &self.weights.mlp_norm)?, Vec::new());
        self.weights.mlp_in.load(self.loader, tensor, &norm.weight, |run| {
            let [first, end] = [run.start, run.end].map(|output| (output / 2).min(intermediate));
            let mut values = tensor
                .read_rows(first..end)?
                .followed_by(tensor.read_rows(intermediate + first..intermediate + end)?)?;
            self.fold(&norm, &mut values);
            if self.operand == Operand::Fp8 {
                bounds.extend(bounds::bound_gated(tensor.inputs, &mut values));
            }
            // 32 channels of the activated half, then the same 32 of the other.
            let row = |output: usize| {
                let (channel, channels) = (output / 64 * 32 + output % 32, end - first);
                (channel < channels).then_some(channel + output / 32 % 2 * channels)
            };
            Ok(Piece { values, rows: (0..run.len()).map(row).collect() })
        })?;
        self.residual_product(&self.tensors.mlp_out, &self.weights.mlp_out, &bounds, GATED_DIVISOR)
    }

    /// Reads a LayerNorm, and loads it too where a kernel applies it.
    fn norm(&self, tensor: &Affine, kept: &Option<Norm>) -> Result<AffineValues> {
        let values = tensor.read()?;
        kept.iter().try_for_each(|kept| kept.load(self.loader, &values))?;
        Ok(values)
    }

    /// Puts a LayerNorm's bias, and unless a kernel applies it its gain, into some outputs of the product after it.
    fn fold(&self, norm: &AffineValues, values: &mut AffineValues) {
        let has_bias = norm.bias.iter().any(|&shift| shift != 0.0);
        for (row, bias) in values.weight.chunks_mut(norm.weight.len()).zip(&mut values.bias) {
            if has_bias {
                *bias += row.iter().zip(&norm.bias).map(|(weight, shift)| weight * shift).sum::<f32>();
            }
            if !self.operand.is_quantised() {
                row.iter_mut().zip(&norm.weight).for_each(|(weight, gain)| *weight *= gain);
            }
        }
    }

    /// A matrix that writes the residual. Its input has been divided by `input_divisor`, and by any `bounds`.
    fn residual_product(&self, tensor: &Affine, target: &Matrix, bounds: &[f64], input_divisor: u32) -> Result {
        let is_quantised = self.operand.is_quantised();
        let means = if is_quantised { Vec::new() } else { column_means(tensor)? };
        let mut bias = tensor.read_bias(0..tensor.outputs)?;
        if is_quantised {
            scale(&mut bias, 1.0 / NARROW_DIVISOR as f32);
        }
        let mean_bias = (bias.iter().map(|&value| f64::from(value)).sum::<f64>() / bias.len() as f64) as f32;
        target.load(self.loader, tensor, &[], |run| {
            let mut weight = tensor.read_rows(run.clone())?.weight;
            if !bounds.is_empty() {
                bounds::multiply_inputs(bounds, &mut weight);
            }
            if is_quantised {
                scale(&mut weight, 1.0 / NARROW_DIVISOR as f32);
            }
            for row in weight.chunks_mut(tensor.inputs) {
                row.iter_mut().zip(&means).for_each(|(value, mean)| *value -= mean);
            }
            scale(&mut weight, input_divisor as f32);
            let bias = bias[run.clone()].iter().map(|value| value - mean_bias).collect();
            Ok(Piece::in_order(AffineValues { weight, bias }, run.len()))
        })
    }
}

fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

fn column_means(tensor: &Affine) -> Result<Vec<f32>> {
    let mut sums = vec![0.0; tensor.inputs];
    for rows in tensor.pieces() {
        for row in tensor.read_rows(rows)?.weight.chunks(tensor.inputs) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
    }
    Ok(sums.iter().map(|sum| (sum / tensor.outputs as f64) as f32).collect())
}
