//! The plan of kernels/linear/streamed.cu: a product of a few rows, at the speed at which the weights can be read.

use super::stacked::{Ending, Stacked};
use super::stacked_cuda::Weights;
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::ops::norm::Rms;
use crate::ops::{Operand, Tensor};
use crate::program::{Builder, Value};

/// Those of one tensor-core product.
pub const MOST_ROWS: usize = 16;
/// Every block norms the rows for itself, which for more would take longer than a kernel of its own.
const NORMED_ROWS: usize = 4;
/// Normed rows must fit in any GPU's shared memory.
const WIDEST_NORMED: usize = 5120;
/// The columns that a warp takes at a time, of eight rows of weights.
const RUN: usize = 32;
/// Those of an H100. The plan cannot depend on the GPU's own, since a cache may be filled without one.
const MULTIPROCESSORS: usize = 132;
/// Blocks that start beside the previous kernel do not spread evenly. With one for each multiprocessor, that costs a
/// tenth of the memory's speed.
const BLOCKS_PER_MULTIPROCESSOR: usize = 3;
/// What a block aims to take: a quarter of Hopper's.
const SHARED_BYTES: usize = 54 << 10;

pub fn most_normed_rows(inputs: usize) -> usize {
    if inputs <= WIDEST_NORMED { NORMED_ROWS } else { 0 }
}

device_struct! {
    struct StreamedParams {
        weights: Ptr<Half>,
        x: Ptr<u8>,
        gain: Ptr<f32>,
        out: Ptr<u8>,
        rows: i32,
        epsilon: f32,
    }
}

#[derive(Clone, Copy)]
pub struct Streamed {
    pub matrix: Stacked,
    pub weights: Weights,
    pub x: Tensor,
    pub norm: Option<Rms>,
    pub ending: Ending,
    pub out: Tensor,
}

impl Streamed {
    fn spec(&self) -> KernelSpec {
        let Self { matrix: Stacked { outputs, inputs, is_gated, activations, .. }, x, norm, ending, out, .. } = *self;
        let (runs, tokens) = (inputs.div_ceil(RUN), if norm.is_some() { NORMED_ROWS } else { MOST_ROWS });
        let warps = (8..=12).min_by_key(|&warps| runs.next_multiple_of(warps)).unwrap_or(8);
        let normed_bytes = norm.map_or(0, |_| tokens * ((inputs.next_multiple_of(64) + 32) * size_of::<Half>() + 64));
        let own_octets = outputs.div_ceil(8 * BLOCKS_PER_MULTIPROCESSOR * MULTIPROCESSORS);
        let tiles = own_octets.div_ceil(if normed_bytes > SHARED_BYTES / 2 { 2 } else { 4 });
        let octets = own_octets.div_ceil(tiles);
        let stage_bytes = warps * octets * 8 * RUN * size_of::<Half>();
        let other_bytes = warps * octets * tokens * 8 * size_of::<f32>() + normed_bytes;
        let depth = (SHARED_BYTES.saturating_sub(other_bytes) / stage_bytes).max(2).min(tiles * runs.div_ceil(warps));
        let name = format!("streamed_{outputs}x{inputs}");
        KernelSpec::new(name, "linear/streamed.cu", 32 * warps, depth * stage_bytes + other_bytes)
            .with_operand(activations)
            .define("N", outputs)
            .define("K", inputs)
            .define("IN_STRIDE", x.stride)
            .define("OUT_STRIDE", out.stride)
            .define("TOKENS", tokens)
            .define("OCTETS", octets)
            .define("DEPTH", depth)
            .define("NORMED", u8::from(norm.is_some()))
            .define("GATED", is_gated)
            .define("WIDE", out.element == Operand::F32)
            .define("ADDS", ending == Ending::Add)
            .using::<StreamedParams>()
    }

    /// For calls with 1 to [`MOST_ROWS`] rows, or with a norm to [`most_normed_rows`].
    pub fn record(self, b: &mut Builder) {
        let Self { matrix, x, norm, out, .. } = self;
        let Rms { gain, epsilon } = norm.unwrap_or(Rms { gain: Value::NONE, epsilon: 0.0 });
        b.step().reads(x).reads_early(gain).writes(out).launch(move |kernels, _| {
            let kernel = kernels.add(self.spec());
            move |frame, launcher| {
                let params = StreamedParams {
                    weights: self.weights.values.cast().into(),
                    x: frame.ptr(x.values),
                    gain: frame.ptr(gain),
                    out: frame.ptr(out.values),
                    rows: x.rows(frame) as i32,
                    epsilon,
                };
                let blocks = matrix.outputs.div_ceil(8).min(BLOCKS_PER_MULTIPROCESSOR * launcher.multiprocessors());
                // SAFETY: the tensors have the matrix's sizes, and the rows are few enough for the kernel.
                unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
            }
        });
    }
}
