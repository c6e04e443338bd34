//! The three kernels of kernels/group_norm.

use super::Loaded;
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::ops::image::{HALF, Image};
use crate::program::Builder;

const THREADS: usize = 256;
/// The loads of each thread.
const PASSES: usize = 8;

device_struct! {
    struct GroupNormParams {
        x: Ptr<Half>,
        out: Ptr<Half>,
        gain: Ptr<f32>,
        bias: Ptr<f32>,
        sums: Ptr<f32>,
        terms: Ptr<f32>,
        pixels: i32,
        runs: i32,
        stride: i32,
        groups: i32,
        /// The channels of a group.
        size: i32,
        epsilon: f32,
    }
}

pub fn group_norm(b: &mut Builder, x: Image, norm: Loaded, out: Image) {
    assert!(x.stride <= 8 * THREADS, "a block holds a whole pixel");
    let runs = move |tokens| x.pixels(tokens).div_ceil(8 * THREADS / x.stride * PASSES);
    let sums = b.value(norm.groups * runs(b.capacity.tokens) * 2);
    let terms = b.value(2 * x.stride);
    b.step().reads(x).writes([sums, terms]).writes(out).launch(move |kernels, _| {
        let spec = |name, file, shared_bytes| {
            KernelSpec::new(name, file, THREADS, shared_bytes)
                .with_half(HALF)
                .define("PASSES", PASSES)
                .using::<GroupNormParams>()
        };
        let add_up = kernels.add(spec("group_norm_sums", "group_norm/sums.cu", THREADS * 8 * size_of::<[f32; 2]>()));
        let make_terms = kernels.add(spec("group_norm_terms", "group_norm/terms.cu", THREADS / 32 * size_of::<f32>()));
        let apply = kernels.add(spec("group_norm_apply", "group_norm/apply.cu", 0).with_activation(norm.activation));
        move |frame, launcher| {
            let runs = runs(frame.tokens);
            let params = GroupNormParams {
                x: x.get(frame).into(),
                out: out.get(frame).into(),
                gain: frame.ptr(norm.gain),
                bias: frame.ptr(norm.bias),
                sums: frame.ptr(sums),
                terms: frame.ptr(terms),
                pixels: x.pixels(frame.tokens) as i32,
                runs: runs as i32,
                stride: x.stride as i32,
                groups: norm.groups as i32,
                size: (x.channels / norm.groups) as i32,
                epsilon: norm.epsilon,
            };
            [(add_up, runs), (make_terms, norm.groups), (apply, runs)].into_iter().try_for_each(|(kernel, blocks)| {
                // SAFETY: the frame's promise; the kernels keep to the pixels, and `sums` has room for their runs.
                unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
            })
        }
    });
}
