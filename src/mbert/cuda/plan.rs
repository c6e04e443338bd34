//! Which kernels an engine needs, and which of them a call uses. A pure function of shapes and the GPU's limits.

use super::padded_intermediate;
use super::weights::{GATED_DIVISOR, NARROW_DIVISOR};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels};
use crate::mbert::Pooling;
use crate::mbert::architecture::{Activation, Architecture, Layer};
use crate::ops::HalfType;
use crate::ops::attention::Attention;
use crate::ops::gemm::{Gemm, Rows, Shape, Tiling};
use crate::ops::packing::{Packer, Sequence, Tile};

/// One warp each, in the kernels that work token by token.
pub(super) const TOKENS_PER_BLOCK: usize = 8;
/// How many tokens make one partial result of pooling.
pub(super) const SLICE: usize = 32;
/// Sequences shorter than this on average would leave large attention tiles mostly empty.
const SHORT_SEQUENCE: usize = 96;

device_struct! {
    pub struct EmbedParams {
        pub token_ids: Ptr<i32>,
        pub table: Ptr<Half>,
        pub gain: Ptr<f32>,
        pub tiles: Ptr<Tile>,
        pub sequences: Ptr<Sequence>,
        pub residual: Ptr<f32>,
        pub narrow: Ptr<Half>,
        pub positions: Ptr<i32>,
        pub status: Ptr<u32>,
        pub vocabulary: u32,
        pub epsilon: f32,
    }
}

device_struct! {
    pub struct LinearParams {
        pub out: Ptr<Half>,
        pub residual: Ptr<f32>,
        pub squares: Ptr<f32>,
        pub positions: Ptr<i32>,
        /// Whether a LayerNorm comes before the product.
        pub normalise: i32,
        pub epsilon: f32,
        pub frequencies: [f32; 32],
    }
}

device_struct! {
    pub struct OutputParams {
        pub residual: Ptr<f32>,
        pub gain: Ptr<f32>,
        pub tiles: Ptr<Tile>,
        pub sequences: Ptr<Sequence>,
        pub partials: Ptr<f32>,
        pub token_embeddings: Ptr<f32>,
        pub pooled: Ptr<f32>,
        pub status: Ptr<u32>,
        pub pooling: i32,
        pub normalise: i32,
        pub epsilon: f32,
    }
}

/// A layer's products for one range of token counts.
pub struct Products {
    pub qkv: Gemm,
    pub attention_out: Gemm,
    pub mlp_in: Gemm,
    pub mlp_out: Gemm,
}

/// The kernels that follow a work list with one size of tile.
pub struct Tiled {
    pub tile: usize,
    pub packer: Packer,
    pub embed: Kernel,
    /// One for each layer.
    pub attention: Vec<Attention>,
    pub final_norm: Kernel,
}

pub struct Plan {
    /// By [`Rows`], as far as the capacity reaches.
    classes: Vec<(Products, Tiled)>,
    pub pool: Kernel,
}

impl Plan {
    pub fn new(
        kernels: &mut Kernels,
        gpu: &Gpu,
        architecture: &Architecture,
        half: HalfType,
        max_tokens: usize,
    ) -> Self {
        let (hidden, planner) = (architecture.hidden, Planner { gpu, architecture, half });
        let classes = Rows::ALL.into_iter().filter(|&rows| rows <= Rows::of(max_tokens));
        let classes = classes.map(|rows| (planner.products(kernels, rows), planner.tiled(kernels, rows))).collect();
        let warps = hidden.div_ceil(128);
        let pool = KernelSpec::new("mbert_pool", "mbert/pool.cu", 32 * warps, warps * size_of::<f32>());
        Self { classes, pool: kernels.add(planner.output(pool, SLICE)) }
    }

    pub fn choose(&self, tokens: usize, sequences: usize) -> (&Products, &Tiled) {
        let rows = Rows::of(tokens);
        let short = tokens < SHORT_SEQUENCE * sequences;
        (&self.classes[rows as usize].0, &self.classes[if short { 0 } else { rows as usize }].1)
    }
}

struct Planner<'a> {
    gpu: &'a Gpu,
    architecture: &'a Architecture,
    half: HalfType,
}

impl Planner<'_> {
    fn common(&self, spec: KernelSpec) -> KernelSpec {
        spec.with_half(self.half)
            .with_status_bits()
            .define("HIDDEN", self.architecture.hidden)
            .define_reciprocal("NARROW_SCALE", NARROW_DIVISOR)
            .using::<Tile>()
            .using::<Sequence>()
    }

    fn output(&self, spec: KernelSpec, tile: usize) -> KernelSpec {
        self.common(spec)
            .define("TILE", tile)
            .define("SLICE", SLICE)
            .define("POOL_CLS", Pooling::Cls as i32)
            .define("POOL_MEAN", Pooling::Mean as i32)
            .define("POOL_MAX", Pooling::Max as i32)
            .define("POOL_MEAN_SQRT_LENGTH", Pooling::MeanSqrtLength as i32)
            .define("POOL_WEIGHTED_MEAN", Pooling::WeightedMean as i32)
            .define("POOL_LAST", Pooling::Last as i32)
            .using::<OutputParams>()
    }

    fn products(&self, kernels: &mut Kernels, rows: Rows) -> Products {
        let (hidden, intermediate) = (self.architecture.hidden, padded_intermediate(self.architecture));
        let tiling =
            |n, k, least_width| Tiling::choose(self.gpu, rows, Shape { n, k, least_width, host_weights: false });
        // Both products that write the residual have the same width, and so the same strips.
        let parts = tiling(hidden, hidden, 32).strips_across();
        let mut gemm = |name, epilogue, tiling| {
            Gemm::new(kernels, (name, "mbert/linear.cu"), tiling, |spec| {
                self.common(spec)
                    .define("EPILOGUE", epilogue)
                    .define("PARTS", parts)
                    .define("HEAD", self.architecture.head_size())
                    .define("SILU", self.architecture.activation == Activation::Silu)
                    .define_reciprocal("GATED_SCALE", GATED_DIVISOR)
                    .using::<LinearParams>()
            })
        };
        Products {
            qkv: gemm("mbert_qkv", "Rotate", tiling(3 * hidden, hidden, 32)),
            attention_out: gemm("mbert_attention_out", "Accumulate", tiling(hidden, hidden, 32)),
            mlp_in: gemm("mbert_mlp_in", "Gate", tiling(2 * intermediate, hidden, 64)),
            mlp_out: gemm("mbert_mlp_out", "Accumulate", tiling(hidden, intermediate, 32)),
        }
    }

    fn tiled(&self, kernels: &mut Kernels, rows: Rows) -> Tiled {
        let (tile, threads) =
            (Attention::query_tile(self.gpu, rows, self.architecture.head_size()), 32 * TOKENS_PER_BLOCK);
        let embed = self.common(KernelSpec::new("mbert_embed", "mbert/embed.cu", threads, 0));
        let shares = TOKENS_PER_BLOCK * self.architecture.hidden * size_of::<f32>();
        let final_norm = KernelSpec::new("mbert_final_norm", "mbert/final_norm.cu", threads, shares);
        let attention = |layer: &Layer| Attention::new(kernels, self.gpu, rows, layer.heads, self.half);
        Tiled {
            tile,
            attention: self.architecture.layers.iter().map(attention).collect(),
            packer: Packer::new(kernels, tile),
            embed: kernels.add(embed.define("TILE", tile).using::<EmbedParams>()),
            final_norm: kernels.add(self.output(final_norm, tile)),
        }
    }
}
