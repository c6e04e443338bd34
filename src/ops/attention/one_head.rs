//! Attention among all the pixels of an image, with one head that has all its channels.
//!
//! The sums of so wide a head do not fit in registers. So a band of queries at a time gets its scores from one product,
//! and its results from another.

use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::parallel;
use crate::ops::Operand;
use crate::ops::conv2d::cuda::{Operands, Product};
use crate::ops::conv2d::{Filter, Window};
use crate::ops::image::{HALF, Image};
use crate::ops::linear::packed::{Matrix, strided_product};
use crate::ops::math::{branchless, reduce, vectorised};
use crate::program::Builder;
use crate::weights::Affine;

const CPU_BAND: usize = 512;
/// With 512 channels, the second product then has a tile for nearly each multiprocessor of an H100.
const CUDA_BAND: usize = 4096;
const THREADS: usize = 512;

device_struct! {
    struct SoftmaxParams {
        scores: Ptr<f32>,
        weights: Ptr<Half>,
        keys: i32,
        columns: i32,
        scale: f32,
    }
}

impl Builder {
    /// softmax(q·kᵀ / sqrt(channels))·v, where the three are these projections of `x`.
    pub fn attend_among_pixels(&mut self, x: Image, [q, k, v]: [Affine; 3]) -> Image {
        assert!([&q, &k, &v].iter().all(|weights| [weights.outputs, weights.inputs] == [x.channels; 2]));
        let (q, k, out) = (self.conv2d(x, q), self.conv2d(x, k), self.image_like(x));
        let scale = (x.channels as f32).sqrt().recip();
        if self.is_cpu() {
            let v = self.conv2d(x, v);
            on_cpu(self, [q, k, v], scale, out);
        } else {
            let v = Filter::load(self, v, Window::Point, [x, out]);
            on_cuda(self, [x, q, k], v, scale, out);
        }
        out
    }
}

fn on_cpu(b: &mut Builder, qkv: [Image; 3], scale: f32, out: Image) {
    let (most, channels) = (out.pixels(b.capacity.tokens), out.channels);
    let scores = b.value::<f32>(CPU_BAND.min(most) * most);
    b.step().reads(qkv).writes(scores).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for five different values.
        let ([q, k, v], scores, results) = unsafe {
            (
                qkv.map(|image| image.get(frame).as_slice()),
                frame.get(scores).as_mut_slice(),
                out.get(frame).as_mut_slice(),
            )
        };
        let rows_of = |values| Matrix::new(values, [values.len() / channels, channels], channels);
        let keys = out.pixels(frame.tokens);
        for (queries, results) in q.chunks(CPU_BAND * channels).zip(results.chunks_mut(CPU_BAND * channels)) {
            let count = queries.len() / channels;
            let scores = &mut scores[..count * keys];
            strided_product(scores, keys, rows_of(queries), rows_of(k).transposed(), false);
            parallel::each_chunk(scores, keys, 1, |_, row| softmax(row, scale));
            strided_product(results, channels, Matrix::new(scores, [count, keys], keys), rows_of(v), false);
        }
    });
}

fn softmax(scores: &mut [f32], scale: f32) {
    vectorised(
        #[inline(always)]
        || {
            let top = reduce(scores, f32::NEG_INFINITY, |score| score, f32::max);
            scores.iter_mut().for_each(|score| *score = branchless::exp((*score - top) * scale));
            let share = reduce(scores, 0.0, |power| power, |a, b| a + b).recip();
            scores.iter_mut().for_each(|power| *power *= share);
        },
    )
}

/// The second product needs v transposed, which is v's matrix times the transpose of `x`. Its columns then have the
/// order of the scores', and its rows the lane order that weights need. A query's weights add up to one, so v's bias can
/// wait until the end.
fn on_cuda(b: &mut Builder, [x, q, k]: [Image; 3], v: Filter, scale: f32, out: Image) {
    let (most, stride, half) = (x.pixels(b.capacity.tokens), x.stride, Operand::Half(HALF));
    let scores = b.value::<f32>(CUDA_BAND.min(most) * half.padded(most));
    let weights = b.value::<Half>(CUDA_BAND.min(most) * half.padded(most));
    let transposed = b.value::<Half>(stride * half.padded(most));
    b.step().reads([x, q, k]).writes(scores).writes([weights, transposed]).writes(out).launch(move |kernels, gpu| {
        let [to_halves, to_floats] =
            [half, Operand::F32].map(|out| Product::new(kernels, gpu, Window::Point, out, false));
        let softmax =
            KernelSpec::new("attention_softmax", "attention/softmax.cu", THREADS, THREADS / 32 * size_of::<f32>());
        let softmax = kernels.add(softmax.with_half(HALF).using::<SoftmaxParams>());
        move |frame, launcher| {
            let keys = x.pixels(frame.tokens);
            let columns = half.padded(keys);
            let transposed = frame.get(transposed).part(0, stride * columns);
            let by_keys = |image, weights, out| Operands {
                image,
                width: 1,
                inputs: stride,
                weights,
                bias: Ptr::default(),
                adds: false,
                out,
                columns,
            };
            // SAFETY: the frame's promise, and the result has a row for each of the matrix's.
            unsafe { to_halves.launch(launcher, by_keys(v.matrices.cast(), x.get(frame), transposed.bytes())) }?;
            (0..keys).step_by(CUDA_BAND).try_for_each(|first| {
                let count = CUDA_BAND.min(keys - first);
                let [queries, results] =
                    [q, out].map(|image| image.get::<Half>(frame).part(first * stride, count * stride));
                let (scores, weights) =
                    (frame.get(scores).part(0, count * columns), frame.get(weights).part(0, count * columns));
                let params = SoftmaxParams {
                    scores: scores.into(),
                    weights: weights.into(),
                    keys: keys as i32,
                    columns: columns as i32,
                    scale,
                };
                let by_values = Operands {
                    inputs: columns,
                    bias: frame.ptr(v.bias),
                    columns: stride,
                    ..by_keys(weights, transposed, results.bytes())
                };
                // SAFETY: the frame's promise, and each buffer has a row for each of the band's queries.
                unsafe {
                    to_floats.launch(launcher, by_keys(queries, k.get(frame), scores.bytes()))?;
                    launcher.launch(softmax, count, arguments!(&params))?;
                    to_halves.launch(launcher, by_values)
                }
            })
        }
    });
}
