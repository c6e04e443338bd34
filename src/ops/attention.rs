//! The shared attention of kernels/ops/attention.cuh: tile choice and launch.

use super::HalfType;
use super::gemm::Rows;
use super::packing::{Tile, WorkList};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher, TensorMap};
use crate::error::Result;
use crate::memory::Buffer;

device_struct! {
    struct AttentionParams {
        q_map: TensorMap,
        k_map: TensorMap,
        v_map: TensorMap,
        q: Ptr<Half>,
        k: Ptr<Half>,
        v: Ptr<Half>,
        out: Ptr<Half>,
        tiles: Ptr<Tile>,
        tile_count: Ptr<i32>,
        /// Between tokens, in q, k and v.
        stride: i64,
        out_stride: i64,
        heads: i32,
        backwards: i32,
        /// The scores' scale times log2(e).
        scale_log2: f32,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    /// 32 or 64.
    pub size: usize,
    /// How far a query sees to each side. `None` is the whole sequence.
    pub window: Option<usize>,
}

pub struct Attention {
    kernel: Kernel,
    heads: Heads,
    hopper: bool,
    queries: usize,
    keys: usize,
}

impl Attention {
    /// The tile size of the work list that a plan needs. It does not depend on the window.
    pub fn query_tile(gpu: &Gpu, rows: Rows) -> usize {
        match (rows, gpu.has_hopper_path()) {
            (Rows::Large, true) => 192,
            (Rows::Medium, true) | (Rows::Large, false) => 128,
            _ => 64,
        }
    }

    pub fn new(kernels: &mut Kernels, gpu: &Gpu, rows: Rows, heads: Heads, half: HalfType) -> Self {
        let queries = Self::query_tile(gpu, rows);
        let hopper = gpu.has_hopper_path() && queries >= 128;
        let (keys, stages) = match (hopper, heads.window) {
            (true, None) => (128, 5),
            (true, Some(_)) => (64, 10),
            (false, _) => (64, if queries == 64 { 2 } else { 3 }),
        };
        let row_bytes = heads.size * size_of::<Half>();
        let name = format!("attention_{}_{queries}x{keys}", if heads.window.is_some() { "local" } else { "global" });
        let spec = if hopper {
            // Two tiles of queries; the barriers and the alignment take 1 KiB each.
            let shared = (2 * queries + 2 * stages * keys) * row_bytes + 2048;
            KernelSpec::new(name, "ops/attention_sm90.cu", 128 * (queries / 64 + 1), shared)
        } else {
            KernelSpec::new(name, "ops/attention_sm80.cu", 128, (queries + 2 * stages * keys) * row_bytes)
        };
        let spec = spec
            .with_half(half)
            .define("HEAD", heads.size)
            .define("WINDOW", format_args!("({})", heads.window.map_or(-1, |window| window as i64)))
            .define("TILE", queries)
            .define("KEYS", keys)
            .define("STAGES", stages)
            .using::<Tile>()
            .using::<AttentionParams>();
        Self { kernel: kernels.add(spec), heads, hopper, queries, keys }
    }

    /// Attends within each sequence of `list`. A row of `qkv` is all heads of q, then of k, then of v.
    ///
    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done. `list` must cover at most `tokens`
    /// tokens in tiles of [`Self::query_tile`], and must not have been written by this launcher's previous kernel.
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        list: &WorkList,
        tokens: usize,
        qkv: Buffer<Half>,
        out: Buffer<Half>,
    ) -> Result {
        let width = self.heads.count * self.heads.size;
        let [q, k, v] = [0, 1, 2].map(|index| qkv.part(index * width, (3 * tokens - 2) * width));
        let map = |values, rows| match self.hopper {
            true => TensorMap::ragged(values, [tokens, width], 3 * width, [rows, self.heads.size]),
            false => Ok(TensorMap::default()),
        };
        let params = AttentionParams {
            q_map: map(q, self.queries)?,
            k_map: map(k, self.keys)?,
            v_map: map(v, self.keys)?,
            q: q.into(),
            k: k.into(),
            v: v.into(),
            out: out.part(0, tokens * width).into(),
            tiles: list.tiles.into(),
            tile_count: list.tile_count.into(),
            stride: 3 * width as i64,
            out_stride: width as i64,
            heads: self.heads.count as i32,
            backwards: launcher.backwards(),
            scale_log2: std::f32::consts::LOG2_E / (self.heads.size as f32).sqrt(),
        };
        let units = list.tiles.len * self.heads.count;
        let blocks = if self.hopper { units.min(launcher.multiprocessors()) } else { units };
        // SAFETY: the caller's promise; `part` has checked the sizes.
        unsafe { launcher.launch(self.kernel, blocks, arguments!(&params)) }
    }
}
