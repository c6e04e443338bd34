//! The 8-bit attention of kernels/attention/attention8.cuh: its workspace, plan and launch.

use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::ops::HalfType;
use crate::ops::operand::Quantised;

const HEAD: usize = 128;
const TILE: usize = 128;
const QUERY_TILE_BYTES: usize = TILE * (HEAD + size_of::<f32>());
const KEY_TILE_BYTES: usize = TILE * (2 * HEAD + 8);
const HOPPER_STAGES: usize = 4;

device_struct! {
    struct Attention8Params {
        qkv: Ptr<Half>,
        queries: Ptr<u8>,
        keys: Ptr<u8>,
        out: Ptr<Half>,
        /// See [`Progress`].
        ready: Ptr<i32>,
        out_stride: i64,
        ready_at: i32,
        sequences: i32,
        length: i32,
        heads: i32,
    }
}

/// Scratch for q, k and v in 8 bits. Each sequence takes whole tiles.
#[derive(Clone, Copy)]
pub struct Tiles {
    queries: Buffer<u8>,
    keys: Buffer<u8>,
}

impl Tiles {
    pub fn carve(arena: &mut Arena, heads: usize, max_tokens: usize, max_sequences: usize) -> Self {
        let tiles = heads * ((max_tokens + max_sequences.min(max_tokens) * (TILE - 1)) / TILE);
        Self { queries: arena.take(tiles * QUERY_TILE_BYTES), keys: arena.take(tiles * KEY_TILE_BYTES) }
    }
}

/// A count that the previous kernel raises, and that reaches `complete` once it has stored all of q, k and v.
/// Quantising then need not wait for the rest of its work.
#[derive(Clone, Copy)]
pub struct Progress {
    pub count: Buffer<i32>,
    pub complete: usize,
}

/// Dense sequences of one length. A row of `qkv` is all heads of q, then of k, then of v.
pub struct Call {
    pub sequences: usize,
    pub length: usize,
    pub qkv: Buffer<Half>,
    pub progress: Progress,
    pub out: Buffer<Half>,
    pub out_stride: usize,
}

/// For heads of 128 channels.
pub struct Attention8 {
    quantise: Kernel,
    attend: Kernel,
    heads: usize,
    hopper: bool,
}

impl Attention8 {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, heads: usize, half: HalfType) -> Self {
        let hopper = gpu.has_hopper_path();
        let mut add = |spec: KernelSpec| {
            kernels.add(
                spec.with_half(half)
                    .define("FP8_VALUES", u8::from(hopper))
                    .define("QUERY_TILE_BYTES", QUERY_TILE_BYTES)
                    .define("KEY_TILE_BYTES", KEY_TILE_BYTES)
                    .using::<Attention8Params>(),
            )
        };
        let attend = if hopper {
            // The barriers and the alignment take 1 KiB each.
            let shared = 2 * QUERY_TILE_BYTES.next_multiple_of(1024) + HOPPER_STAGES * KEY_TILE_BYTES + 2048;
            KernelSpec::new("attention8_fp8", "attention/attention8_sm90.cu", 384, shared)
                .define("STAGES", HOPPER_STAGES)
        } else {
            KernelSpec::new("attention8_int8", "attention/attention8_sm80.cu", 2 * TILE, 2 * KEY_TILE_BYTES)
        };
        let quantise = KernelSpec::new("attention8_quantise", "attention/attention8_quantise.cu", 2 * TILE, 2048);
        Self { quantise: add(quantise.using::<Quantised>()), attend: add(attend), heads, hopper }
    }

    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done. The call's progress must be that of
    /// this launcher's previous kernel, and cleared before it.
    pub unsafe fn launch(&self, launcher: &mut Launcher, call: &Call, scratch: Tiles) -> Result {
        let (series, tiles) = (call.sequences * self.heads, call.length.div_ceil(TILE));
        let (tokens, width) = (call.sequences * call.length, self.heads * HEAD);
        let params = Attention8Params {
            qkv: call.qkv.part(0, tokens * 3 * width).into(),
            queries: scratch.queries.part(0, series * tiles * QUERY_TILE_BYTES).into(),
            keys: scratch.keys.part(0, series * tiles * KEY_TILE_BYTES).into(),
            out: call.out.part(0, (tokens - 1) * call.out_stride + width).into(),
            ready: call.progress.count.into(),
            out_stride: call.out_stride as i64,
            ready_at: call.progress.complete as i32,
            sequences: call.sequences as i32,
            length: call.length as i32,
            heads: self.heads as i32,
        };
        let blocks = match self.hopper {
            // Two blocks can share a tile.
            true => (2 * series * tiles).min(launcher.multiprocessors()),
            false => series * tiles,
        };
        // SAFETY: the caller's promise; `part` has checked the sizes.
        unsafe {
            launcher.launch(self.quantise, 3 * series * tiles, arguments!(&params))?;
            launcher.launch(self.attend, blocks, arguments!(&params))
        }
    }
}
