//! The weights of the products on a residual stream. Loading rewrites each matrix so that no layer needs a LayerNorm
//! kernel:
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
use super::loaded::{Matrix, Piece};
use crate::host::Result;
use crate::ops::Operand;
use crate::ops::residual::NARROW_DIVISOR;
use crate::weights::{Affine, AffineValues, Loader};

/// What each channel of a product's result has been divided by. Empty but in FP8.
pub type Bounds = Vec<f64>;

/// The LayerNorm whose result a product reads.
pub enum Before {
    /// Its own, which goes into its weights.
    Norm(Affine),
    /// That of the embedding, which is applied already.
    Embedding(Affine),
}

pub fn load_qkv(
    loader: &Loader,
    matrix: &Matrix,
    (before, tensor): (&Before, &Affine),
    head: usize,
    rope_gain: f32,
) -> Result<Bounds> {
    let (Before::Norm(norm) | Before::Embedding(norm)) = before;
    let (norm, is_own, hidden, mut bounds) =
        (norm.read()?, matches!(before, Before::Norm(_)), tensor.inputs, Vec::new());
    // The product's own norm leaves its bias in that of the product.
    let shift = if is_own { &[][..] } else { &norm.bias };
    matrix.load(loader, tensor, &norm.weight, |run| {
        let mut values = tensor.read_rows(run.clone())?;
        // How many of these outputs are q's and k's.
        let rotated = (2 * hidden).clamp(run.start, run.end) - run.start;
        if is_own {
            fold(&norm, &mut values, matrix.operand);
        }
        scale(&mut values.weight[..rotated * hidden], rope_gain);
        scale(&mut values.bias[..rotated], rope_gain);
        if matrix.operand == Operand::Fp8 {
            bounds.extend(bounds::bound_values(&norm.weight, shift, &mut values, rotated));
        }
        // Channel j of a head of q or k goes beside channel j + head / 2, with which RoPE rotates it.
        let row = |output: usize| match output < rotated {
            true => output / head * head + output % head / 2 + output % 2 * (head / 2),
            false => output,
        };
        Ok(Piece { values, rows: (0..run.len()).map(|output| Some(row(output))).collect() })
    })?;
    Ok(bounds)
}

pub fn load_gated(loader: &Loader, matrix: &Matrix, norm: &Affine, tensor: &Affine) -> Result<Bounds> {
    let (norm, width, mut bounds) = (norm.read()?, tensor.outputs / 2, Vec::new());
    matrix.load(loader, tensor, &norm.weight, |run| {
        let [first, end] = [run.start, run.end].map(|output| (output / 2).min(width));
        let mut values = tensor.read_rows(first..end)?.followed_by(tensor.read_rows(width + first..width + end)?)?;
        fold(&norm, &mut values, matrix.operand);
        if matrix.operand == Operand::Fp8 {
            bounds.extend(bounds::bound_gated(tensor.inputs, &mut values));
        }
        // 32 channels of the activated half, then the same 32 of the other.
        let row = |output: usize| {
            let (channel, channels) = (output / 64 * 32 + output % 32, end - first);
            (channel < channels).then_some(channel + output / 32 % 2 * channels)
        };
        Ok(Piece { values, rows: (0..run.len()).map(row).collect() })
    })?;
    Ok(bounds)
}

/// Puts a LayerNorm's bias, and unless a kernel applies it its gain, into some outputs of the product after it.
fn fold(norm: &AffineValues, values: &mut AffineValues, operand: Operand) {
    let has_bias = norm.bias.iter().any(|&shift| shift != 0.0);
    for (row, bias) in values.weight.chunks_mut(norm.weight.len()).zip(&mut values.bias) {
        if has_bias {
            *bias += row.iter().zip(&norm.bias).map(|(weight, shift)| weight * shift).sum::<f32>();
        }
        if !operand.is_quantised() {
            row.iter_mut().zip(&norm.weight).for_each(|(weight, gain)| *weight *= gain);
        }
    }
}

/// A matrix that writes the residual. Its input has been divided by `input_divisor`, and by any `bounds`.
pub fn load_residual(loader: &Loader, matrix: &Matrix, tensor: &Affine, bounds: &[f64], input_divisor: u32) -> Result {
    let is_quantised = matrix.operand.is_quantised();
    let means = if is_quantised { Vec::new() } else { column_means(tensor)? };
    let mut bias = tensor.read_bias(0..tensor.outputs)?;
    if is_quantised {
        scale(&mut bias, 1.0 / NARROW_DIVISOR as f32);
    }
    let mean_bias = (bias.iter().map(|&value| f64::from(value)).sum::<f64>() / bias.len() as f64) as f32;
    matrix.load(loader, tensor, &[], |run| {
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
