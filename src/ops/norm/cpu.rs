//! The norms in plain f32.

use super::{LayerNorm, NormWeights};
use crate::ops::Tensor;
use crate::ops::math::{add_to, standardise, vectorised};
use crate::program::Builder;

/// `out` may be `x`.
pub fn layer_norm(b: &mut Builder, x: Tensor, norm: &LayerNorm, out: Tensor) {
    let NormWeights { gain, bias, epsilon } = NormWeights::load(b, norm);
    b.step().reads(x).writes(out).compute(move |frame| {
        // SAFETY: the weights are loaded, and nothing writes them.
        let (gain, bias) = unsafe { (gain.as_slice(), bias.map_or(&[][..], |bias| bias.as_slice())) };
        // SAFETY: the frame's promise. Rows that are the same memory are not also borrowed as the source.
        unsafe {
            let source = (x.values != out.values).then(|| x.slice::<f32>(frame));
            out.each_row(frame, |index, row| {
                source.inspect(|source| row.copy_from_slice(&source[index * x.stride..][..x.width]));
                vectorised(
                    #[inline(always)]
                    || {
                        standardise(row, epsilon);
                        row.iter_mut().zip(gain).for_each(|(value, gain)| *value *= gain);
                        add_to(row, bias);
                    },
                )
            });
        }
    });
}

/// out = LayerNorm(x)·(1 + scale) + shift, where x is in 16 bits and each sequence has a row of shifts and then scales.
pub fn modulated(b: &mut Builder, x: Tensor, shift_scale: Tensor, epsilon: f32, out: Tensor) {
    b.step().reads([x, shift_scale]).writes(out).compute(move |frame| {
        let (hidden, length) = (x.width, frame.tokens / frame.sequences);
        // SAFETY: the frame's promise, for three different values.
        unsafe {
            let (bits, shift_scale) = (x.slice(frame), shift_scale.slice::<f32>(frame));
            out.each_row(frame, |token, row| {
                x.half_type().widen(row, &bits[token * x.stride..][..hidden]);
                standardise(row, epsilon);
                let (shifts, scales) = shift_scale[token / length * 2 * hidden..].split_at(hidden);
                for ((value, shift), scale) in row.iter_mut().zip(shifts).zip(scales) {
                    *value = *value * (scale + 1.0) + shift;
                }
            });
        }
    });
}

pub fn normalise(b: &mut Builder, x: Tensor) {
    x.update_rows(b, |row| {
        let length = length(row);
        row.iter_mut().for_each(|value| *value /= length);
    });
}

/// What to divide by for unit length. One that overflowed must not pass as a row of zeros.
pub fn length(row: &[f32]) -> f32 {
    let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
    if length.is_finite() { length.max(1e-12) } else { f32::NAN }
}
