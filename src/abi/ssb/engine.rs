//! `ssb_engine_`: the whole single-stream block of FLUX.1.

use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{compute, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Gpu;
use crate::cuda::params::Half;
use crate::host::error::{Result, in_range};
use crate::host::memory::{ALIGNMENT, Arena, Buffer, Uses};
use crate::models::flux::{FLUX1, MATRICES, NORMS, OUT, SingleStream, UNROUNDED, VEC, X};
use crate::ops::linear::lent::{Block, HEAD, HostMatrix};
use crate::program::{Call, Capacity, Engine, Settings};
use std::ffi::c_void;
use std::ptr::{null, null_mut};

pub(super) const MOST_TOKENS: usize = 1 << 22;
pub(super) const LARGEST_BATCH: usize = 1 << 16;

/// Runs single-stream blocks within fixed capacities. It holds no weights, so one serves a whole model. One call at
/// a time.
pub struct ssb_engine;

impl Handle for ssb_engine {
    type Value = Engine<SingleStream>;
    const NAME: &'static str = "ssb_engine";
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

#[repr(C)]
pub struct ssb_config {
    pub struct_size: u64,
    /// An `inlay_device_kind`. No default.
    pub device: i32,
    /// The GPU whose primary context is used when there is no other. Default: 0.
    pub device_index: i32,
    /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
    pub context: *mut c_void,
    /// Default: NULL, for default settings.
    pub runtime: *const inlay_runtime,
    /// The most tokens in one call, text and image, over the whole batch; up to 4,194,304. Default: 4,608.
    pub max_tokens: i64,
    /// The most batch items, up to 65,536. Default: 8.
    pub max_batch: i64,
    /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
    pub max_shared_bytes: i64,
    /// The most threads for CPU work and compiling; never more than there are cores. Default: 16.
    pub max_threads: i32,
    /// 1 uses only the kernels that run on every supported GPU. Default: 0.
    pub portable: i32,
    /// An `inlay_precision`, BF16 (the default) or F16: the type of 16-bit weights, biases and norm scales.
    pub precision: i32,
    /// 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
    pub widen_fp8: i32,
    /// Up to 64. The hidden size is 128 times this. Default: 24.
    pub heads: i32,
    /// A multiple of 128, up to 32,768. Default: 12,288.
    pub mlp_size: i32,
    /// 1 computes attention in 8 bits on CUDA, whatever the weights' formats, which is faster and less exact. The CPU
    /// computes it in f32 either way. Default: 0.
    pub attention_8bit: i64,
}

// SAFETY: only integers and nullable pointers, without padding.
unsafe impl Growable for ssb_config {
    const DEFAULT: Self = Self {
        struct_size: 0,
        device: 0,
        device_index: 0,
        context: null_mut(),
        runtime: null(),
        max_tokens: 4608,
        max_batch: 8,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        portable: 0,
        precision: 0,
        widen_fp8: 0,
        heads: (FLUX1.hidden / HEAD) as i32,
        mlp_size: FLUX1.mlp as i32,
        attention_8bit: 0,
    };
}

/// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until the
/// work is done. Weights are `[outputs][inputs]`, as PyTorch stores them, and are read anew by every call. A scale is
/// not read when its format is `SSB_WEIGHT_FORMAT_HALF`. Biases and norm scales have the config's precision.
#[repr(C)]
pub struct ssb_forward_args {
    pub struct_size: u64,
    /// At most `max_batch`. Default: 1.
    pub batch: i64,
    /// Of each item, text tokens first. `batch` times this is at most `max_tokens`.
    pub length: i64,
    /// bf16 `[batch][length][hidden]`.
    pub x: *const c_void,
    /// bf16 `[batch][hidden]`: the time and guidance embedding, before SiLU.
    pub vec: *const c_void,
    /// `[length][64][2]`, or with `positions_per_item` `[batch][length][64][2]`: the cosine and sine by which each
    /// adjacent pair of a head's channels rotates.
    pub positions: *const f32,
    /// Receives bf16 `[batch][length][hidden]`. It may be `x`, and must overlap nothing else.
    pub out: *mut c_void,
    /// `[3 * hidden][hidden]`: the rows of shift, scale and gate.
    pub modulation_weight: *const c_void,
    pub modulation_scale: *const f32,
    pub modulation_bias: *const c_void,
    /// `[3 * hidden + mlp_size][hidden]`: the rows of q, k, v and the MLP.
    pub linear1_weight: *const c_void,
    pub linear1_scale: *const f32,
    pub linear1_bias: *const c_void,
    /// `[hidden][hidden + mlp_size]`.
    pub linear2_weight: *const c_void,
    pub linear2_scale: *const f32,
    pub linear2_bias: *const c_void,
    /// `[128]`, as is `key_norm`.
    pub query_norm: *const c_void,
    pub key_norm: *const c_void,
    /// An `ssb_weight_format`, as are the next two. Default: `SSB_WEIGHT_FORMAT_HALF`.
    pub modulation_format: i32,
    pub linear1_format: i32,
    pub linear2_format: i32,
    /// 1 or 0. Default: 0.
    pub positions_per_item: i32,
    /// For a host that keeps the first product's weights as four matrices, as diffusers does: those of k and v, each
    /// `[hidden][hidden]`, and of the MLP, `[mlp_size][hidden]`. `linear1_weight` is then q's alone. Give all three or none
    /// (the default).
    pub key_weight: *const c_void,
    pub value_weight: *const c_void,
    pub mlp_weight: *const c_void,
    /// `ssb_engine_fp8_scratch_size` bytes, aligned to 256. With them, `linear1` and `linear2` run in FP8 even if their
    /// weights are 16-bit: each call first rounds those, with a scale for each row. Default: NULL.
    pub fp8_scratch: *mut c_void,
}

// SAFETY: only integers and nullable pointers, without padding, for which zeros are valid.
unsafe impl Growable for ssb_forward_args {
    // SAFETY: the same.
    const DEFAULT: Self = Self { batch: 1, ..unsafe { std::mem::zeroed() } };
}

unsafe fn settings(config: *const ssb_config) -> Result<Settings<SingleStream>> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    let (mut placement, widen_fp8) = (placement!(config), convert::flag("config.widen_fp8", config.widen_fp8)?);
    placement.limits.portable |= widen_fp8;
    let mlp = convert::multiple("config.mlp_size", config.mlp_size, 128, 32768)?;
    let hidden = in_range("config.heads", config.heads, 1, 64)? * HEAD;
    let description = SingleStream {
        block: Block { hidden, mlp, half: convert::half_type(config.precision)?, widen_fp8, ..FLUX1 },
        capacity: Capacity {
            tokens: in_range("config.max_tokens", config.max_tokens, 1, MOST_TOKENS)?,
            sequences: in_range("config.max_batch", config.max_batch, 1, LARGEST_BATCH)?,
        },
        attention_8bit: in_range("config.attention_8bit", config.attention_8bit, 0, 1)? == 1,
    };
    Ok(Settings { description, placement })
}

impl WeightFormat {
    fn value_bytes(self) -> usize {
        if self == Self::Half { 2 } else { 1 }
    }
}

fn weight_format((name, value): (&str, i32)) -> Result<WeightFormat> {
    convert::choice(name, value, &[WeightFormat::Half, WeightFormat::Fp8, WeightFormat::Fp8PerRow], |format| {
        format as i32
    })
}

fn scales(
    uses: &mut Uses,
    outputs: usize,
    format: WeightFormat,
    (name, scale): (&'static str, *const f32),
) -> Result<Option<Buffer<f32>>> {
    Ok(match format {
        WeightFormat::Half => None,
        WeightFormat::Fp8 => Some(uses.input(name, scale.cast(), 1, 4)?),
        WeightFormat::Fp8PerRow => Some(uses.input(name, scale.cast(), outputs, 16)?),
    })
}

/// Checks a linear's weight, scale and bias, each given with its name.
pub(super) fn linear(
    uses: &mut Uses,
    [outputs, inputs]: [usize; 2],
    format: WeightFormat,
    (weight_name, weight): (&'static str, *const c_void),
    scale: (&'static str, *const f32),
    bias: Option<(&'static str, *const c_void)>,
) -> Result<HostMatrix> {
    let scales = scales(uses, outputs, format, scale)?;
    Ok(HostMatrix {
        rows: uses.input(weight_name, weight, outputs * inputs * format.value_bytes(), 16)?,
        later_rows: None,
        scales,
        bias: bias.map(|(name, bias)| uses.input(name, bias, outputs, 16)).transpose()?,
    })
}

/// The first product, whose weights may be four matrices.
fn linear1(uses: &mut Uses, [outputs, hidden]: [usize; 2], args: &ssb_forward_args) -> Result<HostMatrix> {
    let (format, mlp) = (weight_format(named!(args.linear1_format))?, outputs - 3 * hidden);
    let (weight, scale, bias) = (named!(args.linear1_weight), named!(args.linear1_scale), named!(args.linear1_bias));
    let later =
        [(named!(args.key_weight), hidden), (named!(args.value_weight), hidden), (named!(args.mlp_weight), mlp)];
    if later.iter().all(|((_, rows), _)| rows.is_null()) {
        return linear(uses, [outputs, hidden], format, weight, scale, Some(bias));
    }
    let row_bytes = hidden * format.value_bytes();
    let [key, value, mlp] = later.map(|((name, rows), count)| uses.input(name, rows, count * row_bytes, 16));
    Ok(HostMatrix {
        rows: uses.input(weight.0, weight.1, hidden * row_bytes, 16)?,
        later_rows: Some([key?, value?, mlp?]),
        scales: scales(uses, outputs, format, scale)?,
        bias: Some(uses.input(bias.0, bias.1, outputs, 16)?),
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

/// # Safety
/// The calling rules, and this call has the engine to itself.
unsafe fn forward(engine: &Engine<SingleStream>, args: &ssb_forward_args, stream: *mut c_void) -> Result {
    let (block, mut uses) = (&engine.description, engine.uses());
    let (Capacity { tokens, sequences }, hidden) = (block.capacity, block.block.hidden);
    let batch =
        in_range("args.batch, which config.max_batch and max_tokens bound,", args.batch, 1, sequences.min(tokens))?;
    let length =
        in_range("args.length, which config.max_tokens over the batch bounds,", args.length, 1, tokens / batch)?;
    let tables = if convert::flag("args.positions_per_item", args.positions_per_item)? { batch } else { 1 };
    let (bytes, shapes) = (batch * length * hidden * size_of::<Half>(), block.matrices().map(|matrix| matrix.shape));
    macro_rules! linear {
        ($shape:expr, $format:ident, $weight:ident, $scale:ident, $bias:ident) => {{
            let format = weight_format(named!(args.$format))?;
            linear(&mut uses, $shape, format, named!(args.$weight), named!(args.$scale), Some(named!(args.$bias)))?
        }};
    }
    let mut call = Call::new(batch * length, batch)
        .with_buffer(X, uses.input("args.x", args.x, bytes, 16)?)
        .with_buffer(VEC, uses.input("args.vec", args.vec, bytes / length, 16)?)
        .with_buffer(
            NORMS.table,
            uses.input::<f32>("args.positions", args.positions.cast(), tables * length * HEAD, 16)?.bytes(),
        );
    let modulation = linear!(shapes[0], modulation_format, modulation_weight, modulation_scale, modulation_bias);
    let linear1 = linear1(&mut uses, shapes[1], args)?;
    for (gain, (name, values)) in NORMS.gains.into_iter().zip([named!(args.query_norm), named!(args.key_norm)]) {
        call = call.with_buffer(gain, uses.input::<Half>(name, values, HEAD, 16)?.bytes());
    }
    let given = [linear1, linear!(shapes[2], linear2_format, linear2_weight, linear2_scale, linear2_bias)];
    let out = uses.overwrite("args.out", convert::buffer("args.out", args.out.cast(), bytes, 16)?, &["args.x"]);
    let scratch =
        convert::optional_buffer("args.fp8_scratch", args.fp8_scratch.cast(), fp8_scratch_size(block), ALIGNMENT)?;
    let copies = scratch.map(|scratch| fp8_copies(&mut Arena::at(uses.write("args.fp8_scratch", scratch)), block));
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
    unsafe { engine.run(&call, &uses, convert::stream(stream)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_config_init(config: *mut ssb_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `ssb_engine_create` needs, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_engine_workspace_size(config: *const ssb_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.workspace_size())
}

/// The bytes of `ssb_forward_args.fp8_scratch`, or 0 for a bad config. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_engine_fp8_scratch_size(config: *const ssb_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Ok(fp8_scratch_size(&unsafe { settings(config) }?.description)))
}

/// Puts the kernels that `ssb_engine_create` would need on a GPU of this compute capability into the runtime's cache.
/// Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_engine_precompile(config: *const ssb_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.precompile(Gpu::of_capability(compute_capability)?))
}

/// `workspace` is scratch memory of the device, aligned to 256.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_engine_create(
    config: *const ssb_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut ssb_engine {
    // SAFETY: the calling rules; the workspace's size and alignment are checked.
    guard(null_mut(), || unsafe {
        let settings = settings(config)?;
        let needed = settings.workspace_size()?;
        let workspace =
            convert::sized_buffer("workspace", workspace, workspace_size, needed, "ssb_engine_workspace_size")?;
        Ok(handles::insert(Engine::new(settings, workspace)?))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_forward_args_init(args: *mut ssb_forward_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Runs one block. On CUDA it only enqueues, so it can be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_engine_forward(
    engine: *mut ssb_engine,
    args: *const ssb_forward_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules; `compute` gives this call the engine to itself.
    unsafe { compute(engine, args, |engine, args| forward(engine, args, stream)) }
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_engine_destroy(engine: *mut ssb_engine) -> i32 {
    guard_status(|| handles::remove("engine", engine).map(drop))
}
