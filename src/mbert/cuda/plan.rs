//! Which kernels an engine needs, and which of them a call uses. A pure function of shapes and the GPU's limits.

use super::head::HeadPlan;
use super::short_attention::ShortAttention;
use super::weights::{GATED_DIVISOR, NARROW_DIVISOR, has_biases};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels};
use crate::mbert::architecture::{Architecture, Layer};
use crate::mbert::{Model, Pooling};
use crate::ops::attention::cuda::Attention;
use crate::ops::linear::gemm::{Gemm, Rows, Shape, Tiling};
use crate::ops::operand::{Operand, Quantised};
use crate::ops::sequences::packing::{Packer, Sequence, Tile};

/// One warp each, in the kernels that work token by token.
pub(super) const TOKENS_PER_BLOCK: usize = 8;
/// How many tokens make one partial result of pooling.
pub(super) const SLICE: usize = 32;
/// Sequences shorter than this on average would leave large attention tiles mostly empty.
const SHORT_SEQUENCE: usize = 96;

device_struct! {
    /// kernels/residual/stream.cuh describes it.
    #[derive(Clone, Copy)]
    pub struct ResidualStream {
        pub narrow: Ptr<Half>,
        pub remainder: Ptr<u8>,
        pub normed: Ptr<u8>,
        pub normed_largest: Ptr<f32>,
        /// That of the [`Quantised`] that follows each norm.
        pub largest: Ptr<f32>,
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
    pub struct QuantiseParams {
        pub rows: Ptr<Half>,
        pub out: Quantised,
        pub tokens: i32,
        pub backwards: i32,
    }
}

device_struct! {
    pub struct LinearParams {
        pub out: Ptr<Half>,
        pub stream: ResidualStream,
        pub moments: Ptr<f32>,
        pub positions: Ptr<i32>,
        pub scales: Ptr<f32>,
        pub mean_weights: Ptr<f32>,
        pub bias: Ptr<f32>,
        /// That of the LayerNorm that reads the residual next.
        pub next_gain: Ptr<f32>,
        /// In 8 bits: each token's largest input, or null if the input has no scale.
        pub input_largest: Ptr<f32>,
        /// For the input of the next product.
        pub quantised: Quantised,
        /// For that of the one after it, to be cleared.
        pub spent_largest: Ptr<f32>,
        /// Those of the next product, for a short call to prefetch.
        pub next_weights: Ptr<u8>,
        pub next_weight_bytes: i32,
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
    /// It takes the place of `qkv` and attention.
    pub short_attention: Option<ShortAttention>,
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

/// What the products of an 8-bit model read. Short calls keep the activations in f16, since the kernels and passes that
/// quantise them would take longer than they save.
#[derive(Clone, Copy, PartialEq)]
enum Inputs {
    /// f16, to which the products widen the weights.
    Wide,
    /// f16, which they quantise in registers, in tiles of at most so many columns.
    QuantisedOnUse(usize),
    /// The weights' own type, as in every other precision.
    Stored,
}

impl Inputs {
    const MIXED: [Self; 3] = [Self::Wide, Self::QuantisedOnUse(128), Self::QuantisedOnUse(192)];

    /// Where the next kind becomes faster on an H100, or 0 if this one is not used.
    fn most_tokens(self, operand: Operand, hopper: bool) -> usize {
        match (self, operand, hopper) {
            (Self::Wide, Operand::Int8 | Operand::Fp8, true) => Rows::Small.most(),
            (Self::Wide, Operand::Int8 | Operand::Fp8, false) => Rows::Tiny.most(),
            (Self::QuantisedOnUse(128), Operand::Int8, true) => 448,
            (Self::QuantisedOnUse(_), Operand::Int8, true) => 1024,
            _ => 0,
        }
    }
}

/// The longest call that keeps the activations of an 8-bit model in f16, on any GPU.
pub(super) fn most_mixed_tokens(operand: Operand) -> usize {
    Inputs::MIXED.iter().map(|inputs| inputs.most_tokens(operand, true)).max().unwrap_or(0)
}

/// The kernels for calls of up to `most_tokens`.
pub struct Class {
    most_tokens: usize,
    /// Whether the products multiply 8-bit weights by inputs in f16.
    pub mixed: bool,
    pub products: Products,
    /// For long sequences, and for short ones.
    tiled: [Tiled; 2],
}

pub struct Plan {
    /// From the smallest, as far as the capacity reaches.
    classes: Vec<Class>,
    /// In 8 bits.
    pub norm: Option<Kernel>,
    /// In INT8, for attention's result and for the gated values.
    pub quantise: Option<[Kernel; 2]>,
    pub pool: Kernel,
    pub heads: HeadPlan,
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, model: &Model, operand: Operand, max_tokens: usize) -> Self {
        let planner = Planner { gpu, architecture: &model.architecture, operand, inputs: Inputs::Stored };
        let most = |inputs: Inputs| inputs.most_tokens(operand, gpu.has_hopper_path());
        let mut limits: Vec<_> = Rows::ALL.map(Rows::most).into_iter().chain(Inputs::MIXED.map(most)).collect();
        limits.retain(|&limit| limit > 0);
        limits.sort_unstable();
        limits.dedup();
        limits.truncate(limits.partition_point(|&limit| limit < max_tokens) + 1);
        let class = |most_tokens| {
            let inputs = Inputs::MIXED.into_iter().find(|&inputs| most_tokens <= most(inputs));
            let (rows, planner) =
                (Rows::of(most_tokens), Planner { inputs: inputs.unwrap_or(Inputs::Stored), ..planner });
            let tiled = [rows, Rows::Tiny].map(|tile| planner.tiled(kernels, tile, rows));
            Class { most_tokens, mixed: inputs.is_some(), products: planner.products(kernels, rows), tiled }
        };
        let classes: Vec<_> = limits.into_iter().map(class).collect();
        let has_norm = operand.is_quantised() && classes.iter().any(|class| !class.mixed);
        let norm = planner.by_token(KernelSpec::new("mbert_norm", "norm/quantised.cu", 32 * TOKENS_PER_BLOCK, 0));
        let pool = KernelSpec::new("mbert_pool", "pool/pool.cu", 32 * model.architecture.hidden.div_ceil(128), 0);
        let quantise = |width: usize| {
            let spec = KernelSpec::new("mbert_quantise", "linear/quantise_input.cu", 32 * TOKENS_PER_BLOCK, 0);
            kernels.add(planner.common(spec).define("COLUMNS", width).using::<QuantiseParams>())
        };
        let widths = [model.architecture.hidden, operand.padded(model.architecture.intermediate)];
        Self {
            classes,
            quantise: (has_norm && operand == Operand::Int8).then(|| widths.map(quantise)),
            norm: has_norm.then(|| kernels.add(norm.using::<NormParams>())),
            pool: kernels.add(planner.output(pool, SLICE)),
            heads: HeadPlan::new(kernels, gpu, model),
        }
    }

    pub fn choose(&self, tokens: usize, sequences: usize) -> (&Class, &Tiled) {
        let class = &self.classes[self.classes.partition_point(|class| class.most_tokens < tokens)];
        (class, &class.tiled[usize::from(tokens < SHORT_SEQUENCE * sequences)])
    }
}

struct Planner<'a> {
    gpu: &'a Gpu,
    architecture: &'a Architecture,
    operand: Operand,
    inputs: Inputs,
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

    /// For a kernel that works token by token.
    fn by_token(&self, spec: KernelSpec) -> KernelSpec {
        self.common(spec).define("MIXED", u8::from(self.inputs != Inputs::Stored))
    }

    fn output(&self, spec: KernelSpec, tile: usize) -> KernelSpec {
        Self { inputs: Inputs::Stored, ..*self }
            .by_token(spec)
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
            let shape = Shape { n, k: inputs, least_width, host_weights: false };
            match self.inputs {
                Inputs::Wide => return Tiling::widening(self.gpu, rows, shape),
                Inputs::QuantisedOnUse(widest) => return Tiling::quantising(self.gpu, rows, shape, widest),
                Inputs::Stored => {}
            }
            let shape = Shape { k: operand.elements(operand.padded(inputs)), ..shape };
            let tiling = Tiling::for_operand(self.gpu, rows, shape, operand);
            // Only in 16 bits does the residual fit beside the sums of the largest tile.
            let crowded = n == hidden && least_width == 32 && operand.bytes() != 2;
            if crowded || operand.is_quantised() && has_biases(self.architecture) {
                tiling.with_spare_registers()
            } else {
                tiling
            }
        };
        // Both products that write the residual have the same width, and so the same strips.
        let parts = tiling(hidden, hidden, 32).strips_across();
        let linear = |spec| {
            self.common(spec)
                .define("PARTS", parts)
                .define("HEAD", self.architecture.head_size())
                .using::<LinearParams>()
        };
        let short_attention = (rows == Rows::Tiny && ShortAttention::serves(self.gpu, self.architecture, operand))
            .then(|| ShortAttention::new(kernels, self.architecture, operand, linear));
        let mut gemm = |name, epilogue, tiling| {
            Gemm::new(kernels, (name, "linear/folded.cu"), tiling, |spec| {
                linear(spec)
                    .define("EPILOGUE", epilogue)
                    .define("ACTIVATION", format_args!("{:?}", self.architecture.activation))
            })
        };
        let accumulate = if operand.is_quantised() { "AccumulateNarrow" } else { "Accumulate" };
        Products {
            short_attention,
            qkv: gemm("mbert_qkv", "Rotate", tiling(3 * hidden, hidden, 32)),
            attention_out: gemm("mbert_attention_out", accumulate, tiling(hidden, hidden, 32)),
            mlp_in: gemm("mbert_mlp_in", "Gate", tiling(2 * intermediate, hidden, 64)),
            mlp_out: gemm("mbert_mlp_out", accumulate, tiling(hidden, intermediate, 32)),
        }
    }

    /// With the tiles that suit `rows`, in the class for `class`.
    fn tiled(&self, kernels: &mut Kernels, rows: Rows, class: Rows) -> Tiled {
        let result = match (self.inputs, self.operand) {
            (Inputs::Wide, _) | (Inputs::Stored, Operand::Int8) => self.operand.stored(),
            _ => self.operand,
        };
        let tile = Attention::query_tile(self.gpu, rows, self.architecture.head_size(), result);
        let threads = 32 * TOKENS_PER_BLOCK;
        let embed = self.by_token(KernelSpec::new("mbert_embed", "embed/normed.cu", threads, 0));
        // A short call waits for the tokens that a warp takes one after another.
        let hidden = self.architecture.hidden;
        let warps = if class <= Rows::Small && hidden <= 1024 { 2 * TOKENS_PER_BLOCK } else { TOKENS_PER_BLOCK };
        let shares = warps * hidden * size_of::<f32>();
        let final_norm = KernelSpec::new("mbert_final_norm", "pool/final_norm.cu", 32 * warps, shares);
        let attention = |layer: &Layer| Attention::for_operand(kernels, self.gpu, rows, layer.heads, result);
        Tiled {
            tile,
            attention: self.architecture.layers.iter().map(attention).collect(),
            packer: Packer::new(kernels, tile),
            embed: kernels.add(embed.define("TILE", tile).using::<EmbedParams>()),
            final_norm: kernels.add(self.output(final_norm, tile)),
        }
    }
}
