//! GroupNorm in f32, with its sums in f64.

use super::Loaded;
use crate::host::parallel;
use crate::ops::Activation;
use crate::ops::image::Image;
use crate::ops::math::{inverse_root, vectorised};
use crate::program::Builder;

/// The pixels of a task.
const RUN: usize = 1024;

pub fn group_norm(b: &mut Builder, x: Image, norm: Loaded, out: Image) {
    let channels = x.channels;
    // For each run, every channel's sum and then its sum of squares.
    let sums = b.value::<f64>(x.pixels(b.capacity.tokens).div_ceil(RUN) * 2 * channels);
    let terms = b.value::<f32>(2 * channels);
    b.step().reads(x).writes(sums).writes(terms).writes(out).compute(move |frame| {
        let (image, pixels) = (x.get::<f32>(frame), x.pixels(frame.tokens));
        let run = |index: usize| image.part(index * RUN * channels, RUN.min(pixels - index * RUN) * channels);
        // SAFETY: the frame's promise. `out` may be `x`, which is then not borrowed while it is written.
        unsafe {
            let sums = frame.get(sums).part(0, pixels.div_ceil(RUN) * 2 * channels).as_mut_slice();
            parallel::each_chunk(sums, 2 * channels, 1, |index, sums| add_up(run(index).as_slice(), sums));

            let (factors, offsets) = frame.get(terms).as_mut_slice().split_at_mut(channels);
            let (gain, bias, size) =
                (frame.get(norm.gain).as_slice(), frame.get(norm.bias).as_slice(), channels / norm.groups);
            for first in (0..channels).step_by(size) {
                let [mean, square] = [first, channels + first].map(|at| {
                    sums.chunks(2 * channels).flat_map(|run| &run[at..at + size]).sum::<f64>() / (pixels * size) as f64
                });
                let factor = inverse_root((square - mean * mean).abs() as f32, norm.epsilon);
                for channel in first..first + size {
                    factors[channel] = factor * gain[channel];
                    offsets[channel] = bias[channel] - mean as f32 * factors[channel];
                }
            }

            parallel::each_chunk(out.get(frame).as_mut_slice(), RUN * channels, 1, |index, values| {
                if out.values != x.values {
                    values.copy_from_slice(run(index).as_slice());
                }
                vectorised(
                    #[inline(always)]
                    // A constant lets the loop vectorise.
                    || match norm.activation {
                        Activation::Silu => apply(values, factors, offsets, Activation::Silu),
                        other => apply(values, factors, offsets, other),
                    },
                )
            });
        }
    });
}

fn add_up(pixels: &[f32], sums: &mut [f64]) {
    sums.fill(0.0);
    let (sums, squares) = sums.split_at_mut(sums.len() / 2);
    vectorised(
        #[inline(always)]
        || {
            for pixel in pixels.chunks(sums.len()) {
                for ((sum, square), &value) in sums.iter_mut().zip(&mut *squares).zip(pixel) {
                    *sum += f64::from(value);
                    *square += f64::from(value) * f64::from(value);
                }
            }
        },
    )
}

#[inline(always)]
fn apply(pixels: &mut [f32], factors: &[f32], offsets: &[f32], activation: Activation) {
    for pixel in pixels.chunks_mut(factors.len()) {
        for ((value, factor), offset) in pixel.iter_mut().zip(factors).zip(offsets) {
            *value = activation.apply(*value * factor + offset);
        }
    }
}
