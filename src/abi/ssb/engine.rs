//! `ssb_engine_`: the whole single-stream block of FLUX.1.

use crate::abi::buffers::buffer;
use crate::abi::convert::{self, Named, flag};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::{Half, Stream};
use crate::host::{ALIGNMENT, Arena, Result, Uses, in_range};
use crate::models::flux::{FLUX1, MATRICES, NORMS, OUT, SingleStream, UNROUNDED, VEC, X};
use crate::ops::linear::lent::{Block, HEAD, HostMatrix};
use crate::program::{Call, Capacity, Engine, Settings};
use std::ffi::c_void;

pub(super) const MOST_TOKENS: usize = 1 << 22;
pub(super) const LARGEST_BATCH: usize = 1 << 16;

handle! {
    /// Runs single-stream blocks within fixed capacities. It holds no weights, so one serves a whole model. One call at
    /// a time.
    ssb_engine(engine) = Engine<SingleStream>
}

/// How a weight matrix is stored. The true weight is the stored one times its scale.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightFormat {
    /// The config's precision, without a scale.
    Half = 0,
    /// e4m3 (the "fn" kind), with one scale.
    Fp8 = 1,
    /// e4m3, with a scale for each output.
    Fp8PerRow = 2,
}

c_struct! {
    struct ssb_config filled by ssb_config_init(config) {
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
        context: *mut c_void,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens in one call, text and image, over the whole batch; up to 4,194,304. Default: 4,608.
        max_tokens: i64 = 4608,
        /// The most batch items, up to 65,536. Default: 8.
        max_batch: i64 = 8,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
        /// An `inlay_precision`, BF16 (the default) or F16: the type of 16-bit weights, biases and norm scales.
        precision: i32,
        /// 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
        widen_fp8: i32,
        /// Up to 64. The hidden size is 128 times this. Default: 24.
        heads: i32 = (FLUX1.hidden / HEAD) as i32,
        /// A multiple of 128, up to 32,768. Default: 12,288.
        mlp_size: i32 = FLUX1.mlp as i32,
        /// 1 computes attention in 8 bits on CUDA, whatever the weights' formats, which is faster and less exact. The
        /// CPU computes it in f32 either way. Default: 0.
        attention_8bit: i64,
    }
}

c_struct! {
    /// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until
    /// the work is done. Weights are `[outputs][inputs]`, as PyTorch stores them, and are read anew by every call. A
    /// scale is not read when its format is `SSB_WEIGHT_FORMAT_HALF`. Biases and norm scales have the config's
    /// precision.
    struct ssb_forward_args filled by ssb_forward_args_init(args) {
        /// At most `max_batch`. Default: 1.
        batch: i64 = 1,
        /// Of each item, text tokens first. `batch` times this is at most `max_tokens`.
        length: i64,
        /// bf16 `[batch][length][hidden]`.
        x: *const c_void,
        /// bf16 `[batch][hidden]`: the time and guidance embedding, before SiLU.
        vec: *const c_void,
        /// `[length][64][2]`, or with `positions_per_item` `[batch][length][64][2]`: the cosine and sine by which each
        /// adjacent pair of a head's channels rotates.
        positions: *const f32,
        /// Receives bf16 `[batch][length][hidden]`. It may be `x`, and must overlap nothing else.
        out: *mut c_void,
        /// `[3 * hidden][hidden]`: the rows of shift, scale and gate.
        modulation_weight: *const c_void,
        modulation_scale: *const f32,
        modulation_bias: *const c_void,
        /// `[3 * hidden + mlp_size][hidden]`: the rows of q, k, v and the MLP.
        linear1_weight: *const c_void,
        linear1_scale: *const f32,
        linear1_bias: *const c_void,
        /// `[hidden][hidden + mlp_size]`.
        linear2_weight: *const c_void,
        linear2_scale: *const f32,
        linear2_bias: *const c_void,
        /// `[128]`, as is `key_norm`.
        query_norm: *const c_void,
        key_norm: *const c_void,
        /// An `ssb_weight_format`, as are the next two. Default: `SSB_WEIGHT_FORMAT_HALF`.
        modulation_format: i32,
        linear1_format: i32,
        linear2_format: i32,
        /// 1 or 0. Default: 0.
        positions_per_item: i32,
        /// For a host that keeps the first product's weights as four matrices, as diffusers does: those of k and v,
        /// each `[hidden][hidden]`, and of the MLP, `[mlp_size][hidden]`. `linear1_weight` is then q's alone. Give all
        /// three or none (the default).
        key_weight: *const c_void,
        value_weight: *const c_void,
        mlp_weight: *const c_void,
        /// `ssb_engine_fp8_scratch_size` bytes, aligned to 256. With them, `linear1` and `linear2` run in FP8 even if
        /// their weights are 16-bit: each call first rounds those, with a scale for each row. Default: NULL.
        fp8_scratch: *mut c_void,
    }
}

pub(super) fn settings(config: &ssb_config) -> Result<Settings<SingleStream>> {
    let (mut placement, widen_fp8) = (placement!(config), flag(named!(config.widen_fp8))?);
    placement.limits.portable |= widen_fp8;
    let mlp = convert::multiple(named!(config.mlp_size), 128, 32768)?;
    let hidden = in_range("config.heads", config.heads, 1, 64)? * HEAD;
    let description = SingleStream {
        block: Block { hidden, mlp, half: convert::half_type(config.precision)?, widen_fp8, ..FLUX1 },
        capacity: Capacity {
            tokens: in_range("config.max_tokens", config.max_tokens, 1, MOST_TOKENS)?,
            sequences: in_range("config.max_batch", config.max_batch, 1, LARGEST_BATCH)?,
        },
        attention_8bit: flag(named!(config.attention_8bit))?,
    };
    Ok(Settings { description, placement })
}

pub(in crate::abi) type Input = Named<*const c_void>;

/// Each at the index of its number.
pub(in crate::abi) const WEIGHT_FORMATS: [WeightFormat; 3] =
    [WeightFormat::Half, WeightFormat::Fp8, WeightFormat::Fp8PerRow];

fn weight_format(given: Named<i32>) -> Result<WeightFormat> {
    convert::choice(given, &WEIGHT_FORMATS, |format| format as i32)
}

/// Checks a linear's weight, scale and bias. With `later` matrices for k, v and the MLP, the weight is only q's.
/// A value of the bias, or of a weight that is not FP8, takes `plain_bytes`.
pub(in crate::abi) fn linear(
    uses: &mut Uses,
    [outputs, inputs]: [usize; 2],
    (format, plain_bytes): (WeightFormat, usize),
    (weight, scale, bias): (Input, Named<*const f32>, Option<Input>),
    later: Option<[Input; 3]>,
) -> Result<HostMatrix> {
    let (value_bytes, scales) = match format {
        WeightFormat::Half => (plain_bytes, None),
        WeightFormat::Fp8 => (1, Some(uses.input(scale, 1, 4)?)),
        WeightFormat::Fp8PerRow => (1, Some(uses.input(scale, outputs, 16)?)),
    };
    let mut rows = |given, count: usize| uses.input(given, count * inputs * value_bytes, 16);
    Ok(HostMatrix {
        rows: rows(weight, if later.is_some() { inputs } else { outputs })?,
        later_rows: match later {
            Some([key, value, mlp]) => {
                Some([rows(key, inputs)?, rows(value, inputs)?, rows(mlp, outputs - 3 * inputs)?])
            }
            None => None,
        },
        scales,
        bias: bias.map(|bias| uses.input(bias, outputs * plain_bytes / size_of::<Half>(), 16)).transpose()?,
    })
}

/// The two large matrices in the host's scratch, in FP8 with a scale for each row.
fn fp8_copies(scratch: &mut Arena, block: &SingleStream) -> [HostMatrix; 2] {
    let [_, large @ ..] = block.matrices().map(|matrix| matrix.shape);
    large.map(|[outputs, inputs]| {
        let (rows, scales) = (scratch.take(outputs * inputs), Some(scratch.take(outputs)));
        HostMatrix { rows, later_rows: None, scales, bias: None }
    })
}

fn fp8_scratch_size(block: &SingleStream) -> usize {
    Arena::measure(|arena| fp8_copies(arena, block))
}

unsafe fn forward(engine: &Engine<SingleStream>, args: &ssb_forward_args, stream: Stream) -> Result {
    let (block, mut uses) = (&engine.description, engine.uses());
    let (Capacity { tokens, sequences }, hidden) = (block.capacity, block.block.hidden);
    let batch =
        in_range("args.batch, which config.max_batch and max_tokens bound,", args.batch, 1, sequences.min(tokens))?;
    let length =
        in_range("args.length, which config.max_tokens over the batch bounds,", args.length, 1, tokens / batch)?;
    let tables = if flag(named!(args.positions_per_item))? { batch } else { 1 };
    let (bytes, shapes) = (batch * length * hidden * size_of::<Half>(), block.matrices().map(|matrix| matrix.shape));
    macro_rules! linear {
        ($shape:expr, $format:ident, $weight:ident, $scale:ident, $bias:ident, $later:expr) => {{
            let given = (named!(args.$weight), named!(args.$scale), Some(named!(args.$bias)));
            linear(&mut uses, $shape, (weight_format(named!(args.$format))?, size_of::<Half>()), given, $later)?
        }};
    }
    let mut call = Call::new(batch * length, batch)
        .with_buffer(X, uses.input(named!(args.x), bytes, 16)?)
        .with_buffer(VEC, uses.input(named!(args.vec), bytes / length, 16)?)
        .with_buffer(NORMS.table, uses.input::<f32>(named!(args.positions), tables * length * HEAD, 16)?.bytes());
    let modulation = linear!(shapes[0], modulation_format, modulation_weight, modulation_scale, modulation_bias, None);
    let later = [named!(args.key_weight), named!(args.value_weight), named!(args.mlp_weight)];
    let later = later.iter().any(|(_, rows)| !rows.is_null()).then_some(later);
    let linear1 = linear!(shapes[1], linear1_format, linear1_weight, linear1_scale, linear1_bias, later);
    for (gain, values) in NORMS.gains.into_iter().zip([named!(args.query_norm), named!(args.key_norm)]) {
        call = call.with_buffer(gain, uses.input(values, HEAD * size_of::<Half>(), 16)?);
    }
    let given = [linear1, linear!(shapes[2], linear2_format, linear2_weight, linear2_scale, linear2_bias, None)];
    let out = uses.overwrite("args.out", buffer(named!(args.out), bytes, 16)?, &["args.x"]);
    let scratch = uses.optional_output(named!(args.fp8_scratch), fp8_scratch_size(block), ALIGNMENT)?;
    let copies = scratch.map(|scratch| fp8_copies(&mut Arena::at(scratch), block));
    let copies = [0, 1].map(|index| {
        let copy = copies.filter(|_| given[index].scales.is_none())?[index];
        Some(HostMatrix { bias: given[index].bias, ..copy })
    });
    call = call.with_buffer(OUT, out).with(MATRICES[0], &modulation);
    for (index, (given, copy)) in given.iter().zip(&copies).enumerate() {
        call = call
            .with(MATRICES[1 + index], copy.as_ref().unwrap_or(given))
            .with(UNROUNDED[index], copy.and(Some(given)));
    }
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.run(&call, &uses, stream) }
}

engine_exports! {
    ssb_engine(engine) from ssb_config {
        workspace_size: ssb_engine_workspace_size,
        precompile: ssb_engine_precompile,
        create: ssb_engine_create,
        destroy: ssb_engine_destroy,
    }
    sizes {
        /// The bytes of `ssb_forward_args.fp8_scratch`, or 0 for a bad config. Needs no GPU.
        ssb_engine_fp8_scratch_size: |settings| fp8_scratch_size(&settings.description),
    }
}

compute_exports! {
    ssb_engine(engine) with ssb_forward_args {
        /// Runs one block. On CUDA it only enqueues, so it can be captured in a graph.
        ssb_engine_forward: forward,
    }
}
