//! The seven exports of the Flux DLL, and ways to give them a runtime, on the same engine as `ssb_engine_`.
#![allow(clippy::too_many_arguments)]

use super::engine::{self, Input, LARGEST_BATCH, MOST_TOKENS, WeightFormat, linear, ssb_config};
use crate::abi::buffers::buffer;
use crate::abi::convert::{Growable, Named};
use crate::abi::guard::{self, exclusive, guard, guard_keeping_error, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::{inlay_runtime, runtime_or_default};
use crate::cuda::{Gpu, Half};
use crate::device::DeviceKind;
use crate::host::{ALIGNMENT, Buffer, Precision, Result, Uses, in_range};
use crate::models::flux::{ATTENDED, GATE, MATRICES, MLP, NORMS, OUT, QKV, SingleStream, VEC, X};
use crate::ops::linear::lent::{Block, HEAD, HostMatrix};
use crate::program::{Call, Capacity, Engine, Settings, Value};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

/// In `fp8_mask`: `mod_w` is e4m3 with one f32 scale on the device. Otherwise it is f16, and its scale is not read.
pub const SSB_FP8_MOD_W: c_int = 1;
/// The same for `l1w`.
pub const SSB_FP8_L1_W: c_int = 2;
/// The same for `l2w`. All other bits are ignored.
pub const SSB_FP8_L2_W: c_int = 4;

struct DllEngine;

impl Handle for DllEngine {
    type Value = Engine<SingleStream>;
    const NAME: &'static str = "engine of ssb_create";
    const ARGUMENT: &'static str = "engine";
}

fn settings(runtime: *const inlay_runtime, batch: c_int, seq_len: c_int) -> Result<Settings<SingleStream>> {
    let items = in_range("batch", batch, 1, LARGEST_BATCH)?;
    let (max_batch, max_tokens) =
        (batch.into(), (items * in_range("seq_len", seq_len, 1, MOST_TOKENS / items)?) as i64);
    let (device, precision) = (DeviceKind::Cuda as i32, Precision::F16 as i32);
    let mut settings = engine::settings(&ssb_config { device, precision, max_batch, max_tokens, ..Growable::DEFAULT })?;
    settings.description.block.dll_types = true;
    settings.placement.runtime = runtime_or_default("runtime", runtime)?;
    Ok(settings)
}

/// A call while its arguments are checked. It always has the engine's whole batch, and all its buffers are 16-bit.
struct Arguments<'a> {
    block: &'a SingleStream,
    fp8_mask: c_int,
    uses: Uses,
    buffers: Vec<(Value, Buffer<u8>)>,
    matrices: [Option<HostMatrix>; 3],
}

impl Arguments<'_> {
    /// The bytes of the buffer that stands for `value`.
    fn size_of(&self, value: Value) -> usize {
        let (Capacity { tokens, sequences }, Block { hidden, mlp, .. }) = (self.block.capacity, self.block.block);
        let count = match value {
            _ if [VEC, GATE].contains(&value) => sequences * hidden,
            _ if NORMS.gains.contains(&value) => HEAD,
            _ if value == NORMS.table => tokens / sequences * HEAD,
            _ if value == MLP => tokens * mlp,
            _ => tokens * hidden,
        };
        count * size_of::<Half>()
    }

    fn inputs(&mut self, inputs: &[(Value, Input)]) -> Result {
        for &(value, given) in inputs {
            self.buffers.push((value, self.uses.input(given, self.size_of(value), 16)?));
        }
        Ok(())
    }

    /// It may be exactly one of the `inputs`.
    fn output(&mut self, value: Value, given: Named<*mut c_void>, inputs: &[&str]) -> Result {
        let checked = buffer(given, self.size_of(value), 16)?;
        self.buffers.push((value, self.uses.overwrite(given.0, checked, inputs)));
        Ok(())
    }

    /// `flag` is its bit of the mask.
    fn matrix(&mut self, flag: c_int, weight: Input, scale: Named<*const f32>, bias: Option<Input>) -> Result {
        let format = if self.fp8_mask & flag == 0 { WeightFormat::Half } else { WeightFormat::Fp8 };
        let index = flag.trailing_zeros() as usize;
        let shape = self.block.matrices()[index].shape;
        self.matrices[index] =
            Some(linear(&mut self.uses, shape, (format, size_of::<Half>()), (weight, scale, bias), None)?);
        Ok(())
    }
}

/// # Safety
/// The calling rules, for all that `check` adds.
unsafe fn call(
    engine: *mut c_void,
    fp8_mask: c_int,
    stream: *mut c_void,
    check: impl FnOnce(&mut Arguments) -> Result,
) -> c_int {
    exclusive(engine.cast::<DllEngine>(), |engine| {
        let block = &engine.description;
        let mut arguments =
            Arguments { block, fp8_mask, uses: engine.uses(), buffers: Vec::new(), matrices: [None; 3] };
        check(&mut arguments)?;
        let call = Call::new(block.capacity.tokens, block.capacity.sequences);
        let call = arguments.buffers.iter().fold(call, |call, &(value, buffer)| call.with_buffer(value, buffer));
        let matrices = MATRICES.into_iter().zip(&arguments.matrices);
        let call = matrices.fold(call, |call, (argument, matrix)| call.with(argument, matrix));
        // SAFETY: the caller's promise; sizes and alignments were checked, and this call has the engine to itself.
        unsafe { engine.run(&call, &arguments.uses, stream.into()) }
    })
}

/// The first of the Flux DLL's seven functions, which run on CUDA in the thread's current context, else GPU 0's
/// primary one. Their buffers are dense device memory aligned to 16, and f16 unless a comment says otherwise.
///
/// Gives the bytes that `ssb_create` needs, or 0 unless both sizes are positive, `batch` is at most 65,536 and their
/// product at most 4,194,304. Needs no GPU. Success leaves the last error in place.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_workspace_size(batch: c_int, seq_len: c_int) -> usize {
    // The host's workspace need only be aligned to 16, so there is room to align it further.
    guard_keeping_error(0, || Ok(settings(null(), batch, seq_len)?.workspace_size()? + ALIGNMENT))
}

/// Not one of the DLL's: puts the kernels that `ssb_create` would need on a GPU of this compute capability into the
/// runtime's cache, which `ssb_create` then finds through `INLAY_CACHE_DIR`. Needs NVRTC but no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_precompile(
    runtime: *const inlay_runtime,
    batch: c_int,
    seq_len: c_int,
    compute_capability: i32,
) -> i32 {
    guard_status(|| settings(runtime, batch, seq_len)?.precompile(Gpu::of_capability(compute_capability)?))
}

/// An engine for exactly this size. It holds no weights, and its workspace is scratch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_create(
    batch: c_int,
    seq_len: c_int,
    workspace_buf: *mut c_void,
    workspace_buf_size: usize,
) -> *mut c_void {
    // SAFETY: the calling rules.
    unsafe { ssb_create_with_runtime(null(), batch, seq_len, workspace_buf, workspace_buf_size) }
}

/// Not one of the DLL's: `ssb_create` with a runtime's cache, shipped kernels and log. NULL gives default settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_create_with_runtime(
    runtime: *const inlay_runtime,
    batch: c_int,
    seq_len: c_int,
    workspace_buf: *mut c_void,
    workspace_buf_size: usize,
) -> *mut c_void {
    guard(null_mut(), || {
        let aligned = |used| {
            let needed = used + ALIGNMENT;
            ensure!(
                workspace_buf_size >= needed,
                InvalidArgument,
                "workspace_buf has {workspace_buf_size} bytes, but {needed} are needed; ask ssb_workspace_size"
            );
            Ok(Buffer::new(buffer::<u8>(named!(workspace_buf), needed, 16)?.address.next_multiple_of(ALIGNMENT), used))
        };
        // SAFETY: the calling rules; the aligned part lies within the host's buffer.
        let engine = unsafe { settings(runtime, batch, seq_len)?.start(aligned) }?;
        Ok(handles::insert::<DllEngine>(engine).cast())
    })
}

/// Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_destroy(engine: *mut c_void) -> c_int {
    guard::destroy(engine.cast::<DllEngine>())
}

/// The block up to attention, for B = `batch` and S = `seq_len`.
///
/// Reads `d_x` (bf16 `[B][S][3072]`), `d_vec` (`[B][3072]`, before SiLU), `d_pe` (`[S][64][2]`: cos and sin), `mod_w`
/// (`[9216][3072]`), `l1w` (`[21504][3072]`), their biases, and the norm scales `qns` and `kns` (`[128]`).
/// Writes `d_q`, `d_k` and `d_v` (`[B][24][S][128]`; q and k normed and rotated), `d_mlp` (`[B][S][12288]`, before
/// GELU) and `d_gate` (`[B][3072]`). Values beyond f16's range saturate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_prepare(
    engine: *mut c_void,
    d_x: *const c_void,
    d_vec: *const c_void,
    d_pe: *const c_void,
    mod_w: *const c_void,
    mod_w_scale: *const f32,
    mod_b: *const c_void,
    l1w: *const c_void,
    l1w_scale: *const f32,
    l1b: *const c_void,
    qns: *const c_void,
    kns: *const c_void,
    fp8_mask: c_int,
    d_q: *mut c_void,
    d_k: *mut c_void,
    d_v: *mut c_void,
    d_mlp: *mut c_void,
    d_gate: *mut c_void,
    stream_handle: *mut c_void,
) -> c_int {
    let check = |args: &mut Arguments| {
        args.inputs(&[(X, named!(d_x)), (VEC, named!(d_vec)), (NORMS.table, named!(d_pe))])?;
        args.matrix(SSB_FP8_MOD_W, named!(mod_w), named!(mod_w_scale), Some(named!(mod_b)))?;
        args.matrix(SSB_FP8_L1_W, named!(l1w), named!(l1w_scale), Some(named!(l1b)))?;
        args.inputs(&[(NORMS.gains[0], named!(qns)), (NORMS.gains[1], named!(kns))])?;
        let outputs = [named!(d_q), named!(d_k), named!(d_v), named!(d_mlp), named!(d_gate)];
        QKV.into_iter().chain([MLP, GATE]).zip(outputs).try_for_each(|(value, given)| args.output(value, given, &[]))
    };
    // SAFETY: the calling rules.
    unsafe { call(engine, fp8_mask, stream_handle, check) }
}

/// The block after attention: z = [`d_attn` | GELU(`d_mlp`)] times the transpose of `l2w` (`[3072][15360]`), where
/// `d_attn` is `[B][S][3072]`. What `d_mlp` holds afterwards is unspecified.
///
/// With `SSB_FP8_L2_W`, `d_out` receives z alone, in bf16, and `d_x`, `d_gate` and `l2b` are not read. Without it,
/// `d_x` is read as f16, and `d_out` receives x + gate * (z + bias) in f16. `d_out` may be `d_attn` or `d_x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_finish(
    engine: *mut c_void,
    d_x: *const c_void,
    d_attn: *const c_void,
    d_mlp: *mut c_void,
    d_gate: *const c_void,
    d_out: *mut c_void,
    l2w: *const c_void,
    l2w_scale: *const f32,
    l2b: *const c_void,
    fp8_mask: c_int,
    stream_handle: *mut c_void,
) -> c_int {
    let check = |args: &mut Arguments| {
        args.inputs(&[(ATTENDED, named!(d_attn)), (MLP, ("d_mlp", d_mlp.cast_const()))])?;
        let is_whole = fp8_mask & SSB_FP8_L2_W == 0;
        if is_whole {
            args.inputs(&[(X, named!(d_x)), (GATE, named!(d_gate))])?;
        }
        args.matrix(SSB_FP8_L2_W, named!(l2w), named!(l2w_scale), is_whole.then_some(named!(l2b)))?;
        args.output(OUT, named!(d_out), &["d_attn", "d_x"])
    };
    // SAFETY: the calling rules.
    unsafe { call(engine, fp8_mask, stream_handle, check) }
}

/// The whole block, with the buffers of `ssb_prepare` and `ssb_finish`. `d_x` is bf16. `d_out`, which may be `d_x`,
/// receives the finished block: in bf16 with `SSB_FP8_L2_W`, else in f16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ssb_forward(
    engine: *mut c_void,
    d_x: *const c_void,
    d_vec: *const c_void,
    d_out: *mut c_void,
    d_pe: *const c_void,
    mod_w: *const c_void,
    mod_w_scale: *const f32,
    mod_b: *const c_void,
    l1w: *const c_void,
    l1w_scale: *const f32,
    l1b: *const c_void,
    l2w: *const c_void,
    l2w_scale: *const f32,
    l2b: *const c_void,
    qns: *const c_void,
    kns: *const c_void,
    fp8_mask: c_int,
    stream_handle: *mut c_void,
) -> c_int {
    let check = |args: &mut Arguments| {
        args.inputs(&[(X, named!(d_x)), (VEC, named!(d_vec)), (NORMS.table, named!(d_pe))])?;
        args.matrix(SSB_FP8_MOD_W, named!(mod_w), named!(mod_w_scale), Some(named!(mod_b)))?;
        args.matrix(SSB_FP8_L1_W, named!(l1w), named!(l1w_scale), Some(named!(l1b)))?;
        args.inputs(&[(NORMS.gains[0], named!(qns)), (NORMS.gains[1], named!(kns))])?;
        args.matrix(SSB_FP8_L2_W, named!(l2w), named!(l2w_scale), Some(named!(l2b)))?;
        args.output(OUT, named!(d_out), &["d_x"])
    };
    // SAFETY: the calling rules.
    unsafe { call(engine, fp8_mask, stream_handle, check) }
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_last_error() -> *const c_char {
    guard::last_error()
}
