//! The convolution in f32. Each sum takes its taps and channels in order, so no number of threads changes its bits.

use super::{Filter, Window};
use crate::host::{Buffer, parallel};
use crate::ops::image::Image;
use crate::ops::linear::packed::floats::{F32, FloatProduct};
use crate::ops::linear::packed::layout::{LINE, PANEL};
use crate::ops::math::add_to;
use crate::ops::simd::{Isa, on_stack};
use crate::program::Builder;
use std::ops::Range;

/// A task has so many pixels of a row, and so many outputs.
const RUN: usize = 96;
const STRIP: usize = 4 * PANEL;
/// The channels that all its pixels take before the next ones, so that their weights stay in L1.
const DEPTH: usize = 128;

pub fn convolve(b: &mut Builder, x: Image, filter: Filter, adds: bool, out: Image) {
    let isa = Isa::best();
    b.step().reads(x).writes(out).compute(move |frame| {
        let ([height, width], phases) = (x.size(frame), filter.window.phases());
        let (runs, strips) = (width.div_ceil(RUN), out.channels.div_ceil(STRIP));
        // SAFETY: the frame's promise; nothing writes the input or the weights.
        let (image, matrices, bias) =
            unsafe { (x.get(frame).as_slice(), filter.matrices.cast().as_slice(), frame.get(filter.bias).as_slice()) };
        let (inputs, results) = (x.channels, out.get(frame));
        let convolution = Convolution { isa, filter, image, matrices, bias, height, width, inputs };
        parallel::each(height * runs * phases * strips, 1, |index| {
            let (column, phase, run) = (index % strips * STRIP, index / strips % phases, index / strips / phases);
            let (y, first) = (run / runs, run % runs * RUN);
            let task = Task {
                y,
                pixels: first..width.min(first + RUN),
                phase,
                outputs: column..out.channels.min(column + STRIP),
            };
            on_stack(RUN * STRIP, |room| {
                // SAFETY: the room holds a task's sums, and each task has results of its own.
                unsafe {
                    convolution.sum(&task, room);
                    convolution.store(&task, room, adds, results, out.channels);
                }
            });
        });
    });
}

struct Convolution<'a> {
    isa: Isa,
    filter: Filter,
    image: &'a [f32],
    matrices: &'a [f32],
    bias: &'a [f32],
    height: usize,
    width: usize,
    inputs: usize,
}

/// Its pixels are the input's.
struct Task {
    y: usize,
    pixels: Range<usize>,
    phase: usize,
    outputs: Range<usize>,
}

impl Convolution<'_> {
    /// # Safety
    /// `sums` must have room for `[RUN][STRIP]`.
    unsafe fn sum(&self, task: &Task, sums: *mut f32) {
        let Self { filter: Filter { window, rows, .. }, inputs, width, .. } = *self;
        let (taps, panels, padding) =
            (window.taps(), task.outputs.len().div_ceil(PANEL), usize::from(window != Window::Point));
        let (depth, bias) = (taps * taps * inputs, &self.bias[task.outputs.start..][..panels * PANEL]);
        let weights = &self.matrices[(task.phase * rows + task.outputs.start) * depth..][..panels * PANEL * depth];
        for pixel in 0..task.pixels.len() {
            // SAFETY: the caller's promise.
            unsafe { sums.add(pixel * STRIP).copy_from(bias.as_ptr(), bias.len()) };
        }
        for tap in 0..taps * taps {
            let (down, across) = (task.phase / 2 + tap / taps, task.phase % 2 + tap % taps);
            let Some(y) = (task.y + down).checked_sub(padding).filter(|&y| y < self.height) else { continue };
            // Those whose tap lies in the image.
            let pixels =
                task.pixels.start.max(padding.saturating_sub(across))..task.pixels.end.min(width + padding - across);
            for first in (0..inputs).step_by(DEPTH).filter(|_| !pixels.is_empty()) {
                let x = &self.image[(y * width + pixels.start + across - padding) * inputs..][..pixels.len() * inputs];
                let product = FloatProduct {
                    x: x[first..].as_ptr(),
                    x_stride: inputs,
                    rows: pixels.len(),
                    steps: DEPTH.min(inputs - first),
                    weights: weights[(tap * inputs + first) * PANEL..].as_ptr().cast(),
                    panels,
                    panel_stride: depth * LINE,
                    line_stride: LINE,
                    ahead: DEPTH * LINE,
                    sums: sums.wrapping_add((pixels.start - task.pixels.start) * STRIP),
                    sums_stride: STRIP,
                    adds: true,
                };
                // SAFETY: the caller's promise, and the slices hold all these pixels and panels.
                unsafe { self.isa.run(product.of::<F32>()) };
            }
        }
    }

    /// # Safety
    /// `sums` must hold the task's, and nothing else may touch its results.
    unsafe fn store(&self, task: &Task, sums: *const f32, adds: bool, out: Buffer<f32>, channels: usize) {
        let (scale, count) = (self.filter.window.scale(), task.outputs.len());
        for (index, x) in task.pixels.clone().enumerate() {
            let pixel = (scale * task.y + task.phase / 2) * scale * self.width + scale * x + task.phase % 2;
            let results = out.part(pixel * channels + task.outputs.start, count);
            // SAFETY: the caller's promise.
            let (results, sums) =
                unsafe { (results.as_mut_slice(), std::slice::from_raw_parts(sums.add(index * STRIP), count)) };
            if adds { add_to(results, sums) } else { results.copy_from_slice(sums) }
        }
    }
}
