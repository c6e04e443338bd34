//! The block's kernels, for 16-bit and for FP8 weights, since each call says which it has.

use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, TensorMap};
use crate::flux::block::INVERSE_EPSILON;
use crate::flux::{Linear, Settings, Types};
use crate::ops::attention::cuda::Attention;
use crate::ops::attention::eight_bit::Attention8;
use crate::ops::linear::gemm::{Gemm, Rows, Shape, Tiling};
use crate::ops::operand::Operand;

/// One warp each.
pub(super) const MODULATION_ROWS_PER_BLOCK: usize = 8;

device_struct! {
    pub struct Affine {
        pub scales: Ptr<f32>,
        pub bias: Ptr<Half>,
        pub per_row: i64,
    }
}

device_struct! {
    pub struct ModulateParams {
        pub affine: Affine,
        pub weight: Ptr<u8>,
        pub vec: Ptr<Half>,
        pub shift_scale: Ptr<f32>,
        pub gate: Ptr<Half>,
        pub batch: i32,
        pub first_row: i32,
    }
}

device_struct! {
    pub struct NormaliseParams {
        pub x: Ptr<Half>,
        pub shift_scale: Ptr<f32>,
        pub operand: Ptr<Half>,
        pub token_scales: Ptr<f32>,
        /// Cleared for the first product.
        pub stored_strips: Ptr<i32>,
        pub length: i32,
    }
}

device_struct! {
    pub struct Linear1Params {
        /// The weights of q, k, v and the MLP, for TMA and as they lie.
        pub maps: [TensorMap; 4],
        pub weights: [Ptr<Half>; 4],
        pub affine: Affine,
        pub token_scales: Ptr<f32>,
        pub gains: [Ptr<Half>; 2],
        pub table: Ptr<u8>,
        pub qkv: [Ptr<Half>; 3],
        pub mlp: Ptr<Half>,
        /// Null, or what takes the place of `mlp`: its columns of the second product's FP8 operand, and the largest
        /// magnitude in each strip of each token.
        pub rounded_mlp: Ptr<u8>,
        pub strip_largest: Ptr<f32>,
        /// Null, or the count of the strips of q, k and v that are in memory.
        pub stored_strips: Ptr<i32>,
        /// Of q, k and v, as are the next two.
        pub item_stride: i64,
        pub head_stride: i64,
        pub token_stride: i64,
        pub mlp_stride: i64,
        pub length: i32,
        pub table_for_each_item: i32,
        /// Whether to apply GELU.
        pub activate: i32,
    }
}

device_struct! {
    pub struct QuantiseParams {
        pub quarters: [Ptr<Half>; 4],
        pub weight: Ptr<Half>,
        pub scales: Ptr<f32>,
    }
}

device_struct! {
    pub struct JoinParams {
        pub attended: Ptr<Half>,
        pub mlp: Ptr<Half>,
        pub operand: Ptr<Half>,
        pub token_scales: Ptr<f32>,
        pub attended_stride: i64,
        pub mlp_stride: i64,
        pub activate: i32,
    }
}

device_struct! {
    pub struct JoinRoundedParams {
        pub attended: Ptr<Half>,
        pub strip_largest: Ptr<f32>,
        pub operand: Ptr<u8>,
        pub token_scales: Ptr<f32>,
    }
}

device_struct! {
    pub struct Linear2Params {
        pub affine: Affine,
        pub token_scales: Ptr<f32>,
        pub x: Ptr<Half>,
        pub gate: Ptr<Half>,
        pub out: Ptr<Half>,
        pub length: i32,
        pub x_is_f16: i32,
    }
}

impl From<&Linear> for Affine {
    fn from(linear: &Linear) -> Self {
        let per_row = linear.scales.is_some_and(|scales| scales.len > 1);
        Self { scales: linear.scales.into(), bias: linear.bias.into(), per_row: per_row.into() }
    }
}

/// The kernels for one format of weights.
pub struct Format {
    pub modulate: Kernel,
    pub normalise: Kernel,
    pub linear1: Gemm,
    /// How many of the first product's strips make a row of q, k and v.
    pub head_strips: usize,
    pub join: Kernel,
    /// For when both products are in FP8.
    pub join_rounded: Option<Kernel>,
    pub linear2: Vec<Gemm>,
    /// From 16-bit weights of each product to this format. The Flux DLL's calls have no use for it.
    pub quantise: Option<[Kernel; 2]>,
}

pub enum AnyAttention {
    Half(Attention),
    EightBit(Attention8),
}

pub struct Plan {
    /// 16-bit, then FP8.
    formats: [Format; 2],
    pub attention: AnyAttention,
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, settings: &Settings) -> Self {
        let (heads, half) = (settings.shape.attention(), settings.types.half());
        let attention = match settings.attention_8bit {
            true => AnyAttention::EightBit(Attention8::new(kernels, gpu, heads.count, half)),
            false => AnyAttention::Half(Attention::new(kernels, gpu, Rows::Large, heads, half)),
        };
        Self { formats: [false, true].map(|fp8| Format::new(kernels, gpu, settings, fp8)), attention }
    }

    pub fn fp8(&self) -> &Format {
        &self.formats[1]
    }

    pub fn of(&self, linear: &Linear) -> &Format {
        &self.formats[usize::from(linear.scales.is_some())]
    }
}

impl Format {
    fn new(kernels: &mut Kernels, gpu: &Gpu, settings: &Settings, fp8: bool) -> Self {
        let (shape, hidden) = (settings.shape, settings.shape.hidden());
        let name = |stage: &str| format!("flux_{stage}{}", if fp8 { "_fp8" } else { "" });
        let common = |spec: KernelSpec| {
            spec.with_half(settings.types.half())
                .define("FP8", u8::from(fp8))
                .define("WIDEN_FP8", u8::from(fp8 && (settings.widen_fp8 || !gpu.has_fp8())))
                .define("DLL_TYPES", settings.types == Types::Dll)
                .define("HIDDEN", hidden)
                .define("MLP", shape.mlp)
                .define_reciprocal("EPSILON", INVERSE_EPSILON)
                .using::<Affine>()
                .quantising_to(Operand::Fp8)
        };
        // A block for each token or row, whose threads take at most `eights` eights of channels each.
        let by_token = |stage, file, width: usize, eights: usize| {
            let warps = width.div_ceil(8 * eights * 32);
            common(KernelSpec::new(name(stage), file, 32 * warps, warps * size_of::<f32>()))
        };
        let product = |[n, k]: [usize; 2], least_width| Shape {
            n,
            k: if fp8 { k / 2 } else { k },
            least_width,
            host_weights: true,
        };
        let modulate = KernelSpec::new(
            name("modulate"),
            "modulation/modulate.cu",
            32 * MODULATION_ROWS_PER_BLOCK,
            hidden * size_of::<f32>(),
        );
        let linear1 = Tiling::choose(gpu, Rows::Large, product(shape.linear1(), 128));
        Self {
            modulate: kernels.add(common(modulate).using::<ModulateParams>()),
            normalise: kernels.add(by_token("normalise", "norm/modulated.cu", hidden, 3).using::<NormaliseParams>()),
            linear1: Gemm::new(kernels, (&name("linear1"), "linear/heads_and_mlp.cu"), linear1, |spec| {
                common(spec).using::<Linear1Params>()
            }),
            head_strips: 3 * hidden / linear1.strip_width(),
            join: kernels.add(by_token("join", "linear/join.cu", hidden + shape.mlp, 5).using::<JoinParams>()),
            join_rounded: fp8.then(|| {
                let spec = by_token("join_rounded", "linear/join_rounded.cu", hidden, 3);
                kernels.add(spec.define("MLP_STRIP", linear1.strip_width()).using::<JoinRoundedParams>())
            }),
            linear2: Tiling::for_long_k(gpu, product(shape.linear2(), 64))
                .into_iter()
                .map(|tiling| {
                    Gemm::new(kernels, (&name("linear2"), "linear/gated_residual.cu"), tiling, |spec| {
                        common(spec).using::<Linear2Params>()
                    })
                })
                .collect(),
            quantise: (fp8 && settings.types != Types::Dll).then(|| {
                [("quantise1", hidden, 3), ("quantise2", hidden + shape.mlp, 5)].map(|(stage, width, eights)| {
                    let spec = by_token(stage, "linear/quantise_weights.cu", width, eights);
                    kernels.add(spec.define("ROW_WIDTH", width).using::<QuantiseParams>())
                })
            }),
        }
    }
}
