//! `mbert_`: the convenience calls that take text.

use super::convert::{self, Growable, init, optional_text, read_struct};
use super::guard::{guard, guard_status};
use super::handles;
use super::mbert::{mbert_engine, summary};
use crate::error::{Result, in_range};
use crate::mbert::{Engine, Texts};
use crate::memory::{Buffer, check_disjoint, try_with_capacity};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

/// Told after each batch how many of the texts are done. It runs on the calling thread and must not throw.
/// Returning anything but 0 stops the call, with `INLAY_STATUS_CANCELLED`.
pub type inlay_progress_callback = Option<unsafe extern "C" fn(user: *mut c_void, done: i64, total: i64) -> i32>;

/// All pointers are to host memory.
#[repr(C)]
pub struct mbert_text_args {
    pub struct_size: u64,
    /// `[count]` texts in UTF-8. An empty one is valid.
    pub texts: *const *const c_char,
    /// `[count]` lengths in bytes. Default: NULL, for NUL-terminated texts.
    pub lengths: *const u64,
    /// Any number up to INT32_MAX, whatever the engine's capacity.
    pub count: i64,
    /// Put before each text. Default: NULL, for `prompt_name`.
    pub prompt: *const c_char,
    /// One of the checkpoint's prompts; "query" and "document" always exist. Default: NULL, for its default, if any.
    pub prompt_name: *const c_char,
    /// Texts are cut to this many tokens, special tokens included. Default: -1, for the checkpoint's `max_length` or
    /// the engine's `max_tokens`, whichever is less.
    pub max_length: i64,
    /// For `mbert_embed`: an `mbert_pooling`. Default: the checkpoint's.
    pub pooling: i32,
    /// For `mbert_embed`: whether vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
    pub normalize: i32,
    /// For `mbert_embed`. Default: NULL.
    pub progress: inlay_progress_callback,
    /// Passed to `progress`.
    pub progress_user: *mut c_void,
}

// SAFETY: only integers and nullable pointers, without padding.
unsafe impl Growable for mbert_text_args {
    const DEFAULT: Self = Self {
        struct_size: 0,
        texts: null(),
        lengths: null(),
        count: 0,
        prompt: null(),
        prompt_name: null(),
        max_length: -1,
        pooling: 0,
        normalize: -1,
        progress: None,
        progress_user: null_mut(),
    };
}

/// The texts of a call. None may overlap `vectors`, which is written while they are read.
unsafe fn texts<'a>(engine: &'a Engine, args: &mbert_text_args, vectors: Option<Buffer<u8>>) -> Result<Texts<'a>> {
    let count = count(args)?;
    // SAFETY: the calling rules: both arrays have `count` entries, and each text its length or a NUL.
    unsafe {
        let pointers = convert::buffer("args.texts", args.texts, count, align_of::<usize>())?.as_slice();
        let lengths =
            convert::optional_buffer("args.lengths", args.lengths, count, 8)?.map(|lengths| lengths.as_slice());
        let mut texts = try_with_capacity(count)?;
        for (index, &pointer) in pointers.iter().enumerate() {
            ensure!(!pointer.is_null(), InvalidArgument, "texts[{index}] is NULL; pass \"\" for an empty text");
            let length =
                lengths.map_or_else(|| CStr::from_ptr(pointer).count_bytes(), |lengths| lengths[index] as usize);
            let bytes = convert::buffer("a text", pointer.cast::<u8>(), length, 1)?;
            vectors.map_or(Ok(()), |vectors| check_disjoint(&[("a text", bytes), ("vectors", vectors)]))?;
            texts.push(convert::utf8(format_args!("texts[{index}]"), bytes.as_slice())?);
        }
        let (prompt, name) =
            (optional_text("args.prompt", args.prompt)?, optional_text("args.prompt_name", args.prompt_name)?);
        let prompt = engine.settings.model.sentence.prompt(prompt, name)?;
        Texts::new(engine, texts, prompt, Some(args.max_length).filter(|&length| length != -1))
    }
}

fn count(args: &mbert_text_args) -> Result<usize> {
    in_range("args.count", args.count, 0, i32::MAX as usize)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_text_args_init(args: *mut mbert_text_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Turns texts into one vector each, in order, in as many batches as the engine's capacity needs. Waits.
///
/// `vectors` is host memory for `capacity` floats, and receives `[count][dimension]`. If the call is cancelled or a
/// batch fails, the rows of the batches before are filled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_embed(
    engine: *mut mbert_engine,
    args: *const mbert_text_args,
    vectors: *mut f32,
    capacity: usize,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        // SAFETY: the calling rules; `vectors` is checked for size, and against the texts and the engine's memory.
        handles::exclusively("engine", engine, |engine| unsafe {
            let (args, model) = (read_struct("args", args)?, &engine.settings.model);
            let (total, dimension) = (count(&args)?, model.architecture.hidden);
            ensure!(
                capacity >= total * dimension,
                InvalidArgument,
                "capacity is {capacity} floats, but {total} vectors of {dimension} need {}",
                total * dimension
            );
            let vectors = convert::buffer("vectors", vectors, total * dimension, 4)?;
            engine.check_apart(&[("vectors", vectors.bytes())])?;
            let summary = summary(model, args.pooling, args.normalize)?;
            let progress = |done: usize| {
                let stop = args.progress.is_some_and(|tell| tell(args.progress_user, done as i64, args.count) != 0);
                ensure!(!stop, Cancelled, "the progress callback stopped the call after {done} of {total} texts");
                Ok(())
            };
            let texts = texts(engine, &args, Some(vectors.bytes()))?;
            texts.embed(vectors.as_mut_slice(), summary, progress, convert::stream(stream))
        })
    })
}

/// Turns texts into the `token_ids` and `offsets` of `mbert_forward`, in host memory. Returns the number of ids, or -1.
///
/// `token_ids` has room for `capacity` ids, and `offsets` for `count + 1` values. With both NULL, it only counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_tokenize(
    engine: *mut mbert_engine,
    args: *const mbert_text_args,
    token_ids: *mut i32,
    capacity: usize,
    offsets: *mut i64,
) -> i64 {
    guard(-1, || {
        // SAFETY: the calling rules; the outputs are checked, and written only once the texts are no longer read.
        handles::exclusively("engine", engine, |engine| unsafe {
            let sequences = texts(engine, &read_struct("args", args)?, None)?.tokenise()?;
            let total: usize = sequences.iter().map(Vec::len).sum();
            if !token_ids.is_null() || !offsets.is_null() {
                ensure!(capacity >= total, InvalidArgument, "capacity is {capacity} ids, but the texts have {total}");
                let token_ids = convert::buffer("token_ids", token_ids, total, 4)?;
                let offsets = convert::buffer("offsets", offsets, sequences.len() + 1, 8)?;
                engine.check_apart(&[("token_ids", token_ids.bytes()), ("offsets", offsets.bytes())])?;
                let (token_ids, offsets) = (token_ids.as_mut_slice(), offsets.as_mut_slice());
                offsets[0] = 0;
                for (index, ids) in sequences.iter().enumerate() {
                    token_ids[offsets[index] as usize..][..ids.len()].copy_from_slice(ids);
                    offsets[index + 1] = offsets[index] + ids.len() as i64;
                }
            }
            Ok(total as i64)
        })
    })
}
