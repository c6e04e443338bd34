//! Which kernels an engine needs, and which of them a call uses. A pure function of shapes and the GPU's limits.

use super::head::HeadPlan;
use super::weights::{GATED_DIVISOR, NARROW_DIVISOR, has_biases};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels};
use crate::mbert::architecture::{Architecture, Layer};
use crate::mbert::{Model, Pooling};
use crate::ops::attention::Attention;
use crate::ops::gemm::{Gemm, Rows, Shape, Tiling};
use crate::ops::operand::{Operand, Quantised};
use crate::ops::packing::{Packer, Sequence, Tile};

/// One warp each, in the kernels that work token by token.
pub(super) const TOKENS_PER_BLOCK: usize = 8;
/// How many tokens make one partial result of pooling.
pub(super) const SLICE: usize = 32;
/// Sequences shorter than this on average would leave large attention tiles mostly empty.
const SHORT_SEQUENCE: usize = 96;

device_struct! {
    /// kernels/mbert/residual.cuh describes it.
    #[derive(Clone, Copy)]
    pub struct ResidualStream {
        pub narrow: Ptr<Half>,
        pub remainder: Ptr<u8>,
        pub normed: Ptr<u8>,
        pub normed_largest: Ptr<f32>,
        /// Those of the [`Quantised`] that follows each norm.
        pub largest: Ptr<f32>,
        pub arrivals: Ptr<i32>,
    }
}

device_struct! {
    pub struct EmbedParams {
        pub token_ids: Ptr<i32>,
        pub table: Ptr<u8>,
        pub gain: Ptr<f32>,
        pub bias: Ptr<f32>,
        pub tiles: Ptr<Tile>,
        pub sequences: Ptr<Sequence>,
        pub stream: ResidualStream,
        pub first_input: Ptr<Half>,
        pub positions: Ptr<i32>,
        pub status: Ptr<u32>,
        pub vocabulary: u32,
        pub epsilon: f32,
    }
}

device_struct! {
    pub struct NormParams {
        pub stream: ResidualStream,
        pub gain: Ptr<f32>,
        pub tokens: i32,
        pub backwards: i32,
        pub epsilon: f32,
    }
}

device_struct! {
    pub struct LinearParams {
        pub out: Ptr<Half>,
        pub stream: ResidualStream,
        pub squares: Ptr<f32>,
        pub positions: Ptr<i32>,
        pub scales: Ptr<f32>,
        pub bias: Ptr<f32>,
        /// In 8 bits: each token's largest input, or null if the input has no scale, and where the gated product goes from `out`.
        pub input_largest: Ptr<f32>,
        pub quantised: Quantised,
        /// Whether a LayerNorm comes before the product.
        pub normalise: i32,
        pub epsilon: f32,
        pub frequencies: [f32; 32],
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct OutputParams {
        pub stream: ResidualStream,
        pub gain: Ptr<f32>,
        pub bias: Ptr<f32>,
        pub tiles: Ptr<Tile>,
        pub sequences: Ptr<Sequence>,
        pub partials: Ptr<f32>,
        pub token_embeddings: Ptr<f32>,
        pub pooled: Ptr<f32>,
        pub status: Ptr<u32>,
        pub pooled_stride: i32,
        pub pooling: i32,
        pub skip: i32,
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
    /// In 8 bits.
    pub norm: Option<Kernel>,
    pub pool: Kernel,
    pub heads: HeadPlan,
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, model: &Model, operand: Operand, max_tokens: usize) -> Self {
        let planner = Planner { gpu, architecture: &model.architecture, operand };
        let classes = Rows::ALL.into_iter().filter(|&rows| rows <= Rows::of(max_tokens));
        let classes = classes.map(|rows| (planner.products(kernels, rows), planner.tiled(kernels, rows))).collect();
        let norm = planner.common(KernelSpec::new("mbert_norm", "mbert/norm.cu", 32 * TOKENS_PER_BLOCK, 0));
        let pool = KernelSpec::new("mbert_pool", "mbert/pool.cu", 32 * model.architecture.hidden.div_ceil(128), 0);
        Self {
            classes,
            norm: operand.is_quantised().then(|| kernels.add(norm.using::<NormParams>())),
            pool: kernels.add(planner.output(pool, SLICE)),
            heads: HeadPlan::new(kernels, gpu, model),
        }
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
    operand: Operand,
}

impl Planner<'_> {
    fn common(&self, spec: KernelSpec) -> KernelSpec {
        spec.with_operand(self.operand)
            .quantising_to(self.operand)
            .with_status_bits()
            .define("HIDDEN", self.architecture.hidden)
            .define("NORM_BIAS", self.architecture.norm_bias)
            .define("BIASES", has_biases(self.architecture))
            .define_reciprocal("NARROW_SCALE", NARROW_DIVISOR)
            .define_reciprocal("GATED_SCALE", GATED_DIVISOR)
            .using::<Tile>()
            .using::<Sequence>()
            .using::<ResidualStream>()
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
        let (operand, hidden) = (self.operand, self.architecture.hidden);
        let intermediate = operand.padded(self.architecture.intermediate);
        let tiling = |n, inputs, least_width| {
            let shape = Shape { n, k: operand.elements(operand.padded(inputs)), least_width, host_weights: false };
            let tiling = Tiling::for_operand(self.gpu, rows, shape, operand);
            if operand.is_quantised() && has_biases(self.architecture) { tiling.with_spare_registers() } else { tiling }
        };
        // Both products that write the residual have the same width, and so the same strips.
        let parts = tiling(hidden, hidden, 32).strips_across();
        let mut gemm = |name, epilogue, tiling| {
            Gemm::new(kernels, (name, "mbert/linear.cu"), tiling, |spec| {
                self.common(spec)
                    .define("EPILOGUE", epilogue)
                    .define("PARTS", parts)
                    .define("HEAD", self.architecture.head_size())
                    .define("ACTIVATION", format_args!("{:?}", self.architecture.activation))
                    .using::<LinearParams>()
            })
        };
        let accumulate = if operand.is_quantised() { "AccumulateNarrow" } else { "Accumulate" };
        let mlp_in = tiling(2 * intermediate, hidden, 64);
        let mlp_in = if operand == Operand::Int8 { mlp_in.in_whole_rows() } else { mlp_in };
        Products {
            qkv: gemm("mbert_qkv", "Rotate", tiling(3 * hidden, hidden, 32)),
            attention_out: gemm("mbert_attention_out", accumulate, tiling(hidden, hidden, 32)),
            mlp_in: gemm("mbert_mlp_in", "Gate", mlp_in),
            mlp_out: gemm("mbert_mlp_out", accumulate, tiling(hidden, intermediate, 32)),
        }
    }

    fn tiled(&self, kernels: &mut Kernels, rows: Rows) -> Tiled {
        let (tile, threads) =
            (Attention::query_tile(self.gpu, rows, self.architecture.head_size(), self.operand), 32 * TOKENS_PER_BLOCK);
        let embed = self.common(KernelSpec::new("mbert_embed", "mbert/embed.cu", threads, 0));
        let shares = TOKENS_PER_BLOCK * self.architecture.hidden * size_of::<f32>();
        let final_norm = KernelSpec::new("mbert_final_norm", "mbert/final_norm.cu", threads, shares);
        let attention = |layer: &Layer| Attention::for_operand(kernels, self.gpu, rows, layer.heads, self.operand);
        Tiled {
            tile,
            attention: self.architecture.layers.iter().map(attention).collect(),
            packer: Packer::new(kernels, tile),
            embed: kernels.add(embed.define("TILE", tile).using::<EmbedParams>()),
            final_norm: kernels.add(self.output(final_norm, tile)),
        }
    }
}
