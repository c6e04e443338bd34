//! The weights as the kernels read them. Loading rewrites each matrix so that no layer needs a LayerNorm kernel:
//!
//! - Only LayerNorms read the residual, and they remove each token's mean. So the two matrices that write it lose
//!   their mean over the outputs, the residual stays centred, and LayerNorm(h) is h·gain / sqrt(mean(h²) + eps) + bias.
//! - The gain goes into the columns of the matrix that follows, and the bias into that matrix's. What remains is one
//!   factor for each token, which that product's epilogue applies.
//! - A product's input is therefore the residual itself, whose outliers pass 50,000 in published checkpoints. It is
//!   divided by a power of two to stay far below f16's 65,504, as is the MLP's gated product.
//! - Rows are ordered for the epilogues of kernels/mbert/linear.cu, and RoPE's gain goes into those of q and k.
//!
//! In 8 bits, gains and means stay where they are: small gains are what keeps the outliers from setting a token's
//! scale, and centring would spread one huge row of a matrix over all the others. Where the kernels leave the mean
//! in a product's input, its `mean_weights` take it off the result. In FP8, each channel of v and of
//! the gated product is also divided by a bound, which the matrix that follows takes: see [`super::bounds`].

use super::bounds;
use super::head::StepWeights;
use super::matrix::{Loader, Matrix, Norm};
use crate::cuda::Stream;
use crate::device::Device;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::mbert::Model;
use crate::mbert::architecture::{Architecture, Layer};
use crate::mbert::tensors::{Affine, AffineValues, LayerTensors};
use crate::ops::operand::Operand;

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

    /// # Safety
    /// The buffers must be memory of `device` that nothing else uses during the call.
    pub unsafe fn load(&self, model: &Model, device: &Device, stream: Stream) -> Result {
        // SAFETY: the caller's promise.
        let (loader, tensors) = (unsafe { Loader::new(device, stream) }, &model.tensors);
        // No product reads the table, so TF32 leaves it as it is.
        let stored = if self.operand == Operand::Tf32 { Operand::F32 } else { self.operand.stored() };
        tensors.table.read_in_pieces(|start, values| {
            let target = self.table.part(start * stored.bytes(), values.len() * stored.bytes());
            loader.rounded(&tensors.table.name, target, values, stored)
        })?;
        let embedding_norm = tensors.embedding_norm.read()?;
        loader.norm(&self.embedding_norm, &embedding_norm)?;
        loader.norm(&self.final_norm, &tensors.final_norm.read()?)?;
        for ((weights, tensors), layer) in self.layers.iter().zip(&tensors.layers).zip(&model.architecture.layers) {
            weights.load(&loader, tensors, &embedding_norm, layer, self.operand)?;
        }
        let steps = model.heads().flat_map(|head| &head.steps);
        self.heads.iter().flatten().zip(steps).try_for_each(|(weights, step)| weights.load(&loader, step))
    }
}

impl LayerWeights {
    fn load(
        &self,
        loader: &Loader,
        tensors: &LayerTensors,
        embedding_norm: &AffineValues,
        layer: &Layer,
        operand: Operand,
    ) -> Result {
        let (hidden, intermediate, head) = (tensors.qkv.inputs, tensors.mlp_out.inputs, layer.heads.size);
        let after_norm = |tensor: &Affine, norm: Option<&AffineValues>, kept: &Option<Norm>| -> Result<AffineValues> {
            let mut values = tensor.read()?;
            if let Some(norm) = norm {
                for (row, bias) in values.weight.chunks_mut(hidden).zip(&mut values.bias) {
                    *bias += row.iter().zip(&norm.bias).map(|(weight, shift)| weight * shift).sum::<f32>();
                    if kept.is_none() {
                        row.iter_mut().zip(&norm.weight).for_each(|(weight, gain)| *weight *= gain);
                    }
                }
                kept.iter().try_for_each(|kept| loader.norm(kept, norm))?;
            }
            Ok(values)
        };
        let into_residual = |tensor: &Affine, mut values: AffineValues, target: &Matrix, input_divisor: u32| {
            if operand.is_quantised() {
                scale(values.weight.iter_mut().chain(&mut values.bias), 1.0 / NARROW_DIVISOR as f32);
            } else {
                centre_columns(&mut values.weight, tensor.inputs);
            }
            centre_columns(&mut values.bias, 1);
            scale(&mut values.weight, input_divisor as f32);
            loader.matrix(&tensor.name, target, &values, &[], Some)
        };

        let attention_norm = tensors.attention_norm.as_ref().map(Affine::read).transpose()?;
        let gain = &attention_norm.as_ref().unwrap_or(embedding_norm).weight;
        let mut qkv = after_norm(&tensors.qkv, attention_norm.as_ref(), &self.attention_norm)?;
        scale(qkv.weight[..2 * hidden * hidden].iter_mut().chain(&mut qkv.bias[..2 * hidden]), layer.rope.gain);
        let mut attention_out = tensors.attention_out.read()?;
        if operand == Operand::Fp8 {
            // Another layer's norm has left its bias in that of the product.
            let shift = if attention_norm.is_none() { &embedding_norm.bias[..] } else { &[] };
            bounds::scale_values(gain, shift, &mut qkv, &mut attention_out);
        }
        // Channel j of a head of q or k goes beside channel j + head / 2, with which RoPE turns it.
        loader.matrix(&tensors.qkv.name, &self.qkv, &qkv, gain, |column| match column < 2 * hidden {
            true => Some(column / head * head + column % head / 2 + column % 2 * (head / 2)),
            false => Some(column),
        })?;
        into_residual(&tensors.attention_out, attention_out, &self.attention_out, 1)?;

        let mlp_norm = tensors.mlp_norm.read()?;
        let mut mlp_in = after_norm(&tensors.mlp_in, Some(&mlp_norm), &self.mlp_norm)?;
        let mut mlp_out = tensors.mlp_out.read()?;
        if operand == Operand::Fp8 {
            bounds::scale_gated(&mut mlp_in, &mut mlp_out);
        }
        // 32 channels of the activated half, then the same 32 of the other.
        loader.matrix(&tensors.mlp_in.name, &self.mlp_in, &mlp_in, &mlp_norm.weight, |column| {
            let channel = column / 64 * 32 + column % 32;
            (channel < intermediate).then_some(channel + column / 32 % 2 * intermediate)
        })?;
        into_residual(&tensors.mlp_out, mlp_out, &self.mlp_out, GATED_DIVISOR)
    }
}

fn scale<'a>(values: impl IntoIterator<Item = &'a mut f32>, factor: f32) {
    values.into_iter().for_each(|value| *value *= factor);
}

/// Takes each column's mean off it.
fn centre_columns(matrix: &mut [f32], columns: usize) {
    let (mut sums, rows) = (vec![0.0; columns], (matrix.len() / columns) as f64);
    for row in matrix.chunks(columns) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    let means: Vec<_> = sums.iter().map(|sum| (sum / rows) as f32).collect();
    for row in matrix.chunks_mut(columns) {
        row.iter_mut().zip(&means).for_each(|(value, mean)| *value -= mean);
    }
}
