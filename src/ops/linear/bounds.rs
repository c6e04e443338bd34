//! Bounds that let attention and the gated product store e4m3 without looking at a token's other channels.
//!
//! Each follows from the Cauchy-Schwarz inequality and the length of a LayerNorm's result, so it holds for any input,
//! outliers included. A channel is divided by its bound, and the matrix that reads it is multiplied. With published
//! weights, typical values then lie 7 to 10 binades below the bound, where e4m3 still has its full precision.

use crate::ops::Operand;
use crate::weights::AffineValues;

/// Rounding to e4m3 can lengthen each operand of a product by a sixteenth.
const ROUNDING: f64 = (17.0 / 16.0) * (17.0 / 16.0);

/// For the outputs from `first` on, which are channels of v. Keeps them within e4m3's range, and with them attention's
/// result, which is their weighted mean. The input is a normalised row times `gain`, plus `shift` unless that is empty.
pub fn bound_values(gain: &[f32], shift: &[f32], qkv: &mut AffineValues, first: usize) -> Vec<f64> {
    let hidden = gain.len();
    let bound = |row: usize| {
        let weights = &qkv.weight[row * hidden..][..hidden];
        let squares: f64 = weights.iter().zip(gain).map(|(&weight, &gain)| f64::from(weight * gain).powi(2)).sum();
        let offset = dot(weights, shift) + f64::from(qkv.bias[row]);
        ROUNDING * ((hidden as f64 * squares).sqrt() + offset.abs()) / f64::from(Operand::Fp8.largest())
    };
    let bounds: Vec<_> = (first..qkv.bias.len()).map(bound).collect();
    divide_last_outputs(&bounds, qkv, hidden);
    bounds
}

/// For some outputs a, followed by their b. Keeps activation(a·x)·(b·x) within ±|x|², where x has a last element of 1
/// if there are biases. No activation enlarges its argument, and |a·x|·|b·x| ≤ |x|²·(|a|·|b| + |a·b|) / 2.
pub fn bound_gated(hidden: usize, mlp_in: &mut AffineValues) -> Vec<f64> {
    let channels = mlp_in.bias.len() / 2;
    let product = |one: usize, other: usize| {
        let [left, right] = [one, other].map(|row| &mlp_in.weight[row * hidden..][..hidden]);
        dot(left, right) + f64::from(mlp_in.bias[one]) * f64::from(mlp_in.bias[other])
    };
    let bound = |a: usize| {
        let b = a + channels;
        ROUNDING * ROUNDING * ((product(a, a) * product(b, b)).sqrt() + product(a, b).abs()) / 2.0
    };
    let bounds: Vec<_> = (0..channels).map(bound).collect();
    divide_last_outputs(&bounds, mlp_in, hidden);
    bounds
}

/// A channel whose bound is 0 is 0 anyway.
fn divide_last_outputs(bounds: &[f64], values: &mut AffineValues, inputs: usize) {
    let rows = values.weight.chunks_mut(inputs).zip(&mut values.bias).rev();
    for ((weights, bias), &bound) in rows.zip(bounds.iter().rev()).filter(|&(_, &bound)| bound > 0.0) {
        weights.iter_mut().chain([bias]).for_each(|value| *value = (f64::from(*value) / bound) as f32);
    }
}

/// For rows of the matrix that reads the channels.
pub fn multiply_inputs(bounds: &[f64], rows: &mut [f32]) {
    for weights in rows.chunks_mut(bounds.len()) {
        weights.iter_mut().zip(bounds).for_each(|(value, bound)| *value = (f64::from(*value) * bound) as f32);
    }
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}
