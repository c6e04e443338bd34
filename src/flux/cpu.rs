//! The block in plain f32. Weights are widened a panel at a time, and activations are never quantised.

use super::block::INVERSE_EPSILON;
use super::{HEAD, Input, Linear, Quantised, Settings};
use crate::cuda::params::Half;
use crate::host::memory::{Arena, Buffer};
use crate::ops::attention::cpu::attention;
use crate::ops::linear::matrix::{Matrix, linear_transposed};
use crate::ops::math::{gelu_tanh, inverse_rms, layer_norm, silu, vectorised};
use crate::ops::operand::{Operand, round_to_fp8};
use crate::ops::{HalfType, widen_fp8};
use rayon::prelude::*;
use std::ops::Range;

const EPSILON: f32 = 1.0 / INVERSE_EPSILON as f32;
/// How many rows of a weight matrix are widened at once.
const PANEL: usize = 512;

pub struct Workspace {
    /// For each item: SiLU(vec); and shift, 1 + scale and gate.
    activated: Buffer<f32>,
    modulation: Buffer<f32>,
    /// h, then attention's result, then the second product's.
    narrow: Buffer<f32>,
    qkv: Buffer<f32>,
    /// x in f32, then the second product's input.
    joined: Buffer<f32>,
    panel: Buffer<f32>,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, settings: &Settings) -> Self {
        let ([hidden, joined], tokens) = (settings.shape.linear2(), settings.max_tokens);
        Self {
            activated: arena.take(settings.max_batch * hidden),
            modulation: arena.take(settings.max_batch * 3 * hidden),
            narrow: arena.take(tokens * hidden),
            qkv: arena.take(tokens * 3 * hidden),
            joined: arena.take(tokens * joined),
            panel: arena.take(PANEL * joined),
        }
    }

    /// # Safety
    /// All buffers must be host memory within the capacities. What is written overlaps nothing, but `out` may be x.
    pub unsafe fn forward(&self, settings: &Settings, input: &Input, linear2: &Linear, out: Buffer<Half>) {
        let ([hidden, wide], half) = (settings.shape.linear2(), settings.types.half());
        let (batch, length, tokens) = (input.batch, input.length, input.batch * input.length);
        // SAFETY: the caller's promise. The slice of x ends before that of `out` is made.
        unsafe {
            let take = |buffer: Buffer<f32>, len| buffer.part(0, len).as_mut_slice();
            let (activated, modulation) =
                (take(self.activated, batch * hidden), take(self.modulation, batch * 3 * hidden));
            let (narrow, qkv) = (take(self.narrow, tokens * hidden), take(self.qkv, tokens * 3 * hidden));
            let joined = take(self.joined, tokens * wide);
            let mut products = Products { panel: self.panel.as_mut_slice(), half, hidden };

            HalfType::Bf16.widen(activated, input.vec.as_slice());
            activated.iter_mut().for_each(|value| *value = silu(*value));
            products.apply(modulation, 3 * hidden, activated, hidden, &input.modulation, 0..3 * hidden);
            for item in modulation.chunks_mut(3 * hidden) {
                item[hidden..2 * hidden].iter_mut().for_each(|scale| *scale += 1.0);
            }
            let modulation = |token: usize, part: usize| &modulation[(token / length * 3 + part) * hidden..][..hidden];

            HalfType::Bf16.widen(&mut joined[..tokens * hidden], input.x.as_slice());
            narrow.par_chunks_mut(hidden).zip(joined.par_chunks(hidden)).enumerate().for_each(|(token, (h, x))| {
                layer_norm(h, x, modulation(token, 1), EPSILON);
                h.iter_mut().zip(modulation(token, 0)).for_each(|(value, shift)| *value += shift);
            });
            products.apply(qkv, 3 * hidden, narrow, hidden, &input.linear1, 0..3 * hidden);
            products.apply(&mut joined[hidden..], wide, narrow, hidden, &input.linear1, 3 * hidden..2 * hidden + wide);

            let (mut gains, table) = ([[0.0; HEAD]; 2], input.table.cast::<f32>().as_slice());
            gains.iter_mut().zip(input.gains).for_each(|(gain, bits)| half.widen(gain, bits.as_slice()));
            qkv.par_chunks_mut(3 * hidden).enumerate().for_each(|(token, row)| {
                let rotations = &table[token * HEAD % table.len()..][..HEAD];
                for (part, gain) in row.chunks_mut(hidden).zip(&gains) {
                    part.chunks_mut(HEAD).for_each(|head| normalise_and_rotate(head, gain, rotations));
                }
            });
            for (out, qkv) in narrow.chunks_mut(length * hidden).zip(qkv.chunks(length * 3 * hidden)) {
                attention(out, qkv, settings.shape.attention());
            }
            joined.par_chunks_mut(wide).zip(narrow.par_chunks(hidden)).for_each(|(row, attended)| {
                row[..hidden].copy_from_slice(attended);
                vectorised(
                    #[inline(always)]
                    || row[hidden..].iter_mut().for_each(|value| *value = gelu_tanh(*value)),
                );
            });
            products.apply(narrow, hidden, joined, wide, linear2, 0..hidden);

            HalfType::Bf16.widen(&mut joined[..tokens * hidden], input.x.as_slice());
            narrow.par_chunks_mut(hidden).zip(joined.par_chunks(hidden)).enumerate().for_each(|(token, (z, x))| {
                z.iter_mut().zip(x).zip(modulation(token, 2)).for_each(|((z, x), gate)| *z = x + gate * *z);
            });
            HalfType::Bf16.narrow(out.as_mut_slice(), narrow);
        }
    }
}

/// The bytes of one output's weights.
fn weight_row(linear: &Linear, [hidden, inputs]: [usize; 2], output: usize) -> Buffer<u8> {
    let (quarter, bytes) = ((output / hidden).min(3), if linear.scales.is_some() { inputs } else { 2 * inputs });
    linear.quarters(hidden, inputs)[quarter].part((output - quarter * hidden) * bytes, bytes)
}

/// # Safety
/// All buffers must be host memory, and `copy` must overlap nothing.
pub unsafe fn quantise(settings: &Settings, linear: &Linear, copy: Quantised) {
    const RUN: usize = 128;
    let (half, sizes) = (settings.types.half(), [settings.shape.hidden(), copy.weight.len / copy.scales.len]);
    // SAFETY: the caller's promise.
    let (weight, scales) = unsafe { (copy.weight.as_mut_slice(), copy.scales.as_mut_slice()) };
    weight.par_chunks_mut(sizes[1]).zip(scales).enumerate().for_each(|(output, (bytes, scale))| {
        // SAFETY: the same.
        let runs = unsafe { weight_row(linear, sizes, output).cast::<Half>().as_slice() }.chunks(RUN);
        let values = runs.flat_map(|bits| {
            let mut run = [0.0; RUN];
            half.widen(&mut run, bits);
            run
        });
        // Magnitudes are ordered as their bits are, with NaN above infinity. Either makes the scale NaN.
        let largest = f32::from_bits(values.clone().map(|value| value.abs().to_bits()).max().unwrap_or(0));
        *scale = if largest.is_finite() { largest.max(1e-30) / Operand::Fp8.largest() } else { f32::NAN };
        bytes.iter_mut().zip(values).for_each(|(byte, value)| *byte = round_to_fp8(value / *scale));
    });
}

fn normalise_and_rotate(head: &mut [f32], gain: &[f32], rotations: &[f32]) {
    let factor = inverse_rms(head, EPSILON);
    for ((pair, gain), rotation) in head.chunks_mut(2).zip(gain.chunks(2)).zip(rotations.chunks(2)) {
        let (a, b) = (pair[0] * factor * gain[0], pair[1] * factor * gain[1]);
        (pair[0], pair[1]) = (a * rotation[0] - b * rotation[1], a * rotation[1] + b * rotation[0]);
    }
}

struct Products<'a> {
    panel: &'a mut [f32],
    half: HalfType,
    hidden: usize,
}

impl Products<'_> {
    /// out = x·Wᵀ + b for some of the linear's outputs. `x` is dense with rows of `inputs`; those of `out` are
    /// `stride` apart.
    ///
    /// # Safety
    /// The linear's buffers must be host memory.
    unsafe fn apply(
        &mut self,
        out: &mut [f32],
        stride: usize,
        x: &[f32],
        inputs: usize,
        linear: &Linear,
        outputs: Range<usize>,
    ) {
        let (half, fp8): (_, [f32; 256]) = (self.half, std::array::from_fn(|byte| widen_fp8(byte as u8)));
        let hidden = self.hidden;
        for first in outputs.clone().step_by(PANEL) {
            let count = PANEL.min(outputs.end - first);
            let (panel, mut bias) = (&mut self.panel[..count * inputs], [0.0; PANEL]);
            // SAFETY: the caller's promise.
            unsafe {
                panel.par_chunks_mut(inputs).zip(first..first + count).for_each(|(row, output)| {
                    let bytes = weight_row(linear, [hidden, inputs], output);
                    let Some(scales) = linear.scales else { return half.widen(row, bytes.cast().as_slice()) };
                    let scale = scales.as_slice()[output % scales.len];
                    row.iter_mut()
                        .zip(bytes.as_slice())
                        .for_each(|(value, &byte)| *value = fp8[usize::from(byte)] * scale);
                });
                linear.bias.inspect(|bits| half.widen(&mut bias[..count], bits.part(first, count).as_slice()));
            }
            let out = &mut out[first - outputs.start..];
            linear_transposed(out, stride, Matrix::new(x, [x.len() / inputs, inputs], inputs), panel);
            for row in out.chunks_mut(stride) {
                row.iter_mut().zip(&bias[..count]).for_each(|(value, bias)| *value += bias);
            }
        }
    }
}
