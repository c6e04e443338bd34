//! The kernel that makes q, k and v and attends, for the smallest batches: kernels/linear/short_attention.cu.

use super::folded::LinearParams;
use super::gemm::Rows;
use crate::cuda::{Gpu, Half, Kernel, KernelSpec, Kernels, Launcher, Ptr};
use crate::host::{Buffer, Result};
use crate::ops::attention::Heads;
use crate::ops::residual::Stack;
use crate::ops::sequences::{Tile, WorkList};
use crate::program::Call;

const MOST_TOKENS: usize = Rows::Tiny.most();
/// Blocks for each head. Larger clusters would not all find room beside the previous kernel.
const CLUSTER: usize = 4;
const WARPS: usize = 8;

device_struct! {
    struct ShortAttentionParams {
        input: Ptr<Half>,
        weights: Ptr<Half>,
        /// Each is a whole sequence.
        tiles: Ptr<Tile>,
        tile_bound: i32,
        tokens: i32,
        window: i32,
        /// The scores' scale times log2(e).
        scale_log2: f32,
    }
}

/// Which calls use the kernel.
#[derive(Clone, Copy)]
pub struct Choice {
    pub is_possible: bool,
}

impl Choice {
    /// Wider models have too many weights to hold in registers, or too many clusters.
    pub fn new(gpu: &Gpu, &Stack { hidden, head_size, operand, .. }: &Stack) -> Self {
        let fits = operand.stored().bytes() == 2 && hidden <= 768 && hidden / head_size <= 16;
        Self { is_possible: gpu.has_hopper_path() && fits }
    }

    pub fn is_taken(self, call: &Call, launcher: &Launcher) -> bool {
        self.is_possible && call.tokens <= MOST_TOKENS && launcher.allows_large_clusters()
    }
}

pub struct ShortAttention {
    kernel: Kernel,
}

impl ShortAttention {
    /// `specialise` adds what kernels/linear/folded.cuh needs.
    pub fn new(kernels: &mut Kernels, stack: &Stack, specialise: impl FnOnce(KernelSpec) -> KernelSpec) -> Self {
        let (hidden, head_columns) = (stack.hidden, 3 * stack.head_size);
        let columns = head_columns / CLUSTER;
        let token_bytes = WARPS * columns * size_of::<f32>() + head_columns * size_of::<Half>();
        // The work list, the tokens' factors and positions, and the barrier take less than 2 KiB.
        let shared_bytes = MOST_TOKENS * token_bytes + 2048;
        let spec = KernelSpec::new("mbert_short_attention", "linear/short_attention.cu", 32 * WARPS, shared_bytes)
            .clustered(CLUSTER)
            .define("MIXED", u8::from(stack.operand.is_quantised()))
            .define("SPLITS", WARPS)
            .define("N", 3 * hidden)
            .define("K", hidden)
            .define("TILE_M", MOST_TOKENS)
            .define("TILE_N", columns);
        Self { kernel: kernels.add(specialise(spec).using::<ShortAttentionParams>()) }
    }

    /// Writes attention's result to the `out` of `linear`.
    ///
    /// # Safety
    /// As for the product that it stands for ([`crate::ops::linear::gemm::Gemm::launch`]). The call must be one that
    /// takes the [`Choice`].
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        heads: Heads,
        (list, tokens): (&WorkList, usize),
        [input, weights]: [Buffer<Half>; 2],
        linear: &LinearParams,
    ) -> Result {
        assert!(tokens <= MOST_TOKENS);
        let params = ShortAttentionParams {
            input: input.part(0, tokens * heads.count * heads.size).into(),
            weights: weights.into(),
            tiles: list.tiles.into(),
            tile_bound: list.tiles.len as i32,
            tokens: tokens as i32,
            window: heads.window.unwrap_or(MOST_TOKENS).min(MOST_TOKENS) as i32,
            scale_log2: std::f32::consts::LOG2_E / (heads.size as f32).sqrt(),
        };
        // SAFETY: the caller's promise. A list has no more tiles than tokens, so the kernel has room for it.
        unsafe { launcher.launch(self.kernel, heads.count * CLUSTER, arguments!(&params, linear)) }
    }
}
