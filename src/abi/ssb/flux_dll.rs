//! The seven exports of the Flux DLL, and a way to compile for them, on the same engine as `ssb_engine_`.
#![allow(clippy::too_many_arguments)]

use super::engine::{LARGEST_BATCH, MOST_TOKENS, WeightFormat, linear};
use crate::abi::convert::{self, buffer};
use crate::abi::guard::{self, guard, guard_keeping_error, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::{inlay_runtime, runtime_or_default};
use crate::cuda::{ContextChoice, Gpu, Limits};
use crate::device::Target;
use crate::flux::{Engine, Finish, HEAD, Input, Prepared, Settings, Shape, Types};
use crate::host::error::{Result, in_range};
use crate::host::memory::{ALIGNMENT, Buffer, Uses};
use crate::program::Placement;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

/// In `fp8_mask`: `mod_w` is e4m3 with one f32 scale on the device. Otherwise it is f16, and its scale is not read.
pub const SSB_FP8_MOD_W: c_int = 1;
/// The same for `l1w`.
pub const SSB_FP8_L1_W: c_int = 2;
/// The same for `l2w`. All other bits are ignored.
pub const SSB_FP8_L2_W: c_int = 4;

const SHAPE: Shape = Shape::FLUX1;

struct DllEngine;

impl Handle for DllEngine {
    type Value = Engine;
    const NAME: &'static str = "engine of ssb_create";
}

fn settings(runtime: *const inlay_runtime, batch: c_int, seq_len: c_int) -> Result<Settings> {
    let batch = in_range("batch", batch, 1, LARGEST_BATCH)?;
    Ok(Settings {
        max_tokens: batch * in_range("seq_len", seq_len, 1, MOST_TOKENS / batch)?,
        max_batch: batch,
        placement: Placement {
            target: Target::Cuda(ContextChoice::CurrentOrPrimary(0)),
            runtime: runtime_or_default("runtime", runtime)?,
            max_threads: 16,
            limits: Limits { portable: false, shared_bytes: usize::MAX },
        },
        shape: SHAPE,
        types: Types::Dll,
        widen_fp8: false,
        attention_8bit: false,
    })
}

/// The host's workspace need only be aligned to 16, so there is room to align it further.
fn workspace_size(settings: &Settings) -> usize {
    settings.workspace_size() + ALIGNMENT
}

fn format(mask: c_int, flag: c_int) -> WeightFormat {
    if mask & flag == 0 { WeightFormat::Half } else { WeightFormat::Fp8 }
}

/// One compute call.
struct Call<'a> {
    engine: &'a Engine,
    uses: Uses,
    batch: usize,
    length: usize,
    /// In x, and in each buffer of its shape.
    values: usize,
}

fn call(engine: *mut c_void, body: impl FnOnce(&mut Call) -> Result) -> c_int {
    guard_status(|| {
        handles::exclusively("engine", engine.cast::<DllEngine>(), |engine| {
            let Settings { max_batch: batch, max_tokens: tokens, .. } = engine.settings;
            body(&mut Call {
                engine,
                uses: engine.uses(),
                batch,
                length: tokens / batch,
                values: tokens * SHAPE.hidden(),
            })
        })
    })
}

/// A weight, its scale and its bias.
type Parameters = (*const c_void, *const f32, *const c_void);

impl Call<'_> {
    fn input(
        &mut self,
        [d_x, d_vec, d_pe, qns, kns]: [*const c_void; 5],
        modulation: Parameters,
        linear1: Parameters,
        mask: c_int,
    ) -> Result<Input> {
        let (uses, (mod_w, mod_w_scale, mod_b), (l1w, l1w_scale, l1b)) = (&mut self.uses, modulation, linear1);
        let (mod_format, l1_format) = (format(mask, SSB_FP8_MOD_W), format(mask, SSB_FP8_L1_W));
        Ok(Input {
            batch: self.batch,
            length: self.length,
            x: uses.input("d_x", d_x, self.values, 16)?,
            vec: uses.input("d_vec", d_vec, self.batch * SHAPE.hidden(), 16)?,
            table: uses.input::<u16>("d_pe", d_pe, self.length * HEAD, 16)?.bytes(),
            table_for_each_item: false,
            modulation: linear(
                uses,
                SHAPE.modulation(),
                mod_format,
                named!(mod_w),
                named!(mod_w_scale),
                Some(named!(mod_b)),
            )?,
            linear1: linear(uses, SHAPE.linear1(), l1_format, named!(l1w), named!(l1w_scale), Some(named!(l1b)))?,
            gains: [uses.input("qns", qns, HEAD, 16)?, uses.input("kns", kns, HEAD, 16)?],
        })
    }
}

/// The first of the Flux DLL's seven functions, which run on CUDA in the thread's current context, else GPU 0's
/// primary one. Their buffers are dense device memory aligned to 16, and f16 unless a comment says otherwise.
///
/// Gives the bytes that `ssb_create` needs, or 0 unless both sizes are positive, `batch` is at most 65,536 and their
/// product at most 4,194,304. Needs no GPU. Success leaves the last error in place.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_workspace_size(batch: c_int, seq_len: c_int) -> usize {
    guard_keeping_error(0, || Ok(workspace_size(&settings(null(), batch, seq_len)?)))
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
    guard(null_mut(), || {
        let settings = settings(null(), batch, seq_len)?;
        let needed = workspace_size(&settings);
        ensure!(
            workspace_buf_size >= needed,
            InvalidArgument,
            "workspace_buf has {workspace_buf_size} bytes, but {needed} are needed; ask ssb_workspace_size"
        );
        let start =
            buffer::<u8>("workspace_buf", workspace_buf.cast(), needed, 16)?.address.next_multiple_of(ALIGNMENT);
        // SAFETY: the calling rules; the aligned part lies within the host's buffer.
        let engine = unsafe { Engine::new(settings, Buffer::new(start, needed - ALIGNMENT)) }?;
        Ok(handles::insert::<DllEngine>(engine).cast())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ssb_destroy(engine: *mut c_void) -> c_int {
    guard_status(|| handles::remove("engine", engine.cast::<DllEngine>()).map(drop))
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
    call(engine, |call| {
        let input =
            call.input([d_x, d_vec, d_pe, qns, kns], (mod_w, mod_w_scale, mod_b), (l1w, l1w_scale, l1b), fp8_mask)?;
        let (values, uses) = (call.values, &mut call.uses);
        let prepared = Prepared {
            qkv: [
                uses.output("d_q", d_q, values, 16)?,
                uses.output("d_k", d_k, values, 16)?,
                uses.output("d_v", d_v, values, 16)?,
            ],
            mlp: uses.output("d_mlp", d_mlp, call.batch * call.length * SHAPE.mlp, 16)?,
            gate: uses.output("d_gate", d_gate, call.batch * SHAPE.hidden(), 16)?,
        };
        // SAFETY: the calling rules; sizes and alignments were checked, and this call has the engine to itself.
        unsafe { call.engine.prepare(uses, &input, &prepared, convert::stream(stream_handle)) }
    })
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
    call(engine, |&mut Call { engine, ref mut uses, batch, length, values }| {
        let format = format(fp8_mask, SSB_FP8_L2_W);
        let whole = format == WeightFormat::Half;
        let call = Finish {
            batch,
            length,
            attended: uses.input("d_attn", d_attn, values, 16)?,
            mlp: uses.input("d_mlp", d_mlp, batch * length * SHAPE.mlp, 16)?,
            residual: match whole {
                true => Some([
                    uses.input("d_x", d_x, values, 16)?,
                    uses.input("d_gate", d_gate, batch * SHAPE.hidden(), 16)?,
                ]),
                false => None,
            },
            linear2: linear(
                uses,
                SHAPE.linear2(),
                format,
                named!(l2w),
                named!(l2w_scale),
                whole.then_some(named!(l2b)),
            )?,
            out: uses.overwrite("d_out", buffer("d_out", d_out.cast(), values, 16)?, &["d_attn", "d_x"]),
        };
        // SAFETY: the calling rules; sizes and alignments were checked, and this call has the engine to itself.
        unsafe { engine.finish(uses, &call, convert::stream(stream_handle)) }
    })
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
    call(engine, |call| {
        let input =
            call.input([d_x, d_vec, d_pe, qns, kns], (mod_w, mod_w_scale, mod_b), (l1w, l1w_scale, l1b), fp8_mask)?;
        let (uses, format) = (&mut call.uses, format(fp8_mask, SSB_FP8_L2_W));
        let linear2 = linear(uses, SHAPE.linear2(), format, named!(l2w), named!(l2w_scale), Some(named!(l2b)))?;
        let out = uses.overwrite("d_out", buffer("d_out", d_out.cast(), call.values, 16)?, &["d_x"]);
        // SAFETY: the calling rules; sizes and alignments were checked, and this call has the engine to itself.
        unsafe { call.engine.forward(uses, (&input, &linear2), None, out, convert::stream(stream_handle)) }
    })
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn ssb_last_error() -> *const c_char {
    guard::last_error()
}
