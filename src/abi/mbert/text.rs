//! `mbert_`: the convenience calls that take text.

use super::engine::{mbert_engine, summary};
use crate::abi::buffers::{buffer, byte_count, optional_buffer};
use crate::abi::convert::{self, flag, optional_text, read_struct};
use crate::abi::guard::{call_host, compute, guard};
use crate::abi::handles;
use crate::abi::inlay::library::inlay_progress_callback;
use crate::checkpoint::Tokens;
use crate::host::{Buffer, Cancel, Result, check_disjoint, in_range, try_with_capacity};
use crate::jobs::modernbert::{Engine, Texts};
use crate::models::modernbert::Task;
use crate::ops::Activation;
use std::ffi::{CStr, c_char, c_void};

c_struct! {
    /// All pointers are to host memory.
    struct mbert_text_args filled by mbert_text_args_init(args) {
        /// `[count]` texts in UTF-8. An empty one is valid.
        texts: *const *const c_char,
        /// `[count]` lengths in bytes. Default: NULL, for NUL-terminated texts.
        lengths: *const u64,
        /// Any number up to INT32_MAX, whatever the engine's capacity.
        count: i64,
        /// Put before each text. Default: NULL, for `prompt_name`.
        prompt: *const c_char,
        /// One of the checkpoint's prompts. "query" and "document" always exist, and the latter also finds one called
        /// "passage" or "corpus". Default: NULL, for its default, if any.
        prompt_name: *const c_char,
        /// Texts are cut to this many tokens, special tokens included. Default: -1, for the checkpoint's `max_length`
        /// or the engine's `max_tokens`, whichever is less.
        max_length: i64 = -1,
        /// For `mbert_embed`: an `mbert_pooling`. Default: the checkpoint's.
        pooling: i32,
        /// For `mbert_embed`: whether vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
        normalize: i32 = -1,
        /// For `mbert_embed` and `mbert_score`: told after each batch how many of the texts are done. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`.
        progress_user: *mut c_void,
        /// `[count]` texts that each make a pair with their entry of `texts`: for a reranker, the documents to those
        /// queries. The longer of the two is cut first. Default: NULL, for single texts.
        second_texts: *const *const c_char,
        /// As `lengths`, for `second_texts`.
        second_lengths: *const u64,
        /// For `mbert_tokenize`: receives `[ids][2]`, where in its text each token starts and ends, in bytes. Both are
        /// 0 for special tokens and a prompt's. It has room for `capacity` tokens. Default: NULL.
        token_spans: *mut i64,
        /// For `mbert_embed`: as in `mbert_forward_args`. Default: -1, for the checkpoint's `dimension`.
        dimension: i32 = -1,
        /// For `mbert_score`: 1 gives the logits as they are. Default: 0, for the checkpoint's activation.
        raw_logits: i32,
        /// A flag that any thread may set. Once it is not 0, the call stops with `INLAY_STATUS_CANCELLED`: within a
        /// batch on the CPU, and after the running one on CUDA. Default: NULL.
        cancel: *const i32,
        /// Receives how many texts or pairs lost tokens to `max_length`, if the call succeeds. Default: NULL.
        cut_count: *mut i64,
    }
}

/// One of a call's two lists of texts. None may overlap `results`, which is written while they are read.
unsafe fn list<'a>(
    name: &str,
    (pointers, lengths): (*const *const c_char, *const u64),
    count: usize,
    results: Buffer<u8>,
    cancel: Cancel,
) -> Result<Vec<&'a str>> {
    // SAFETY: the calling rules: both arrays have `count` entries, and each text its length or a NUL.
    unsafe {
        let pointers =
            buffer::<*const c_char>((&format!("args.{name}"), pointers), count, align_of::<usize>())?.as_slice();
        let lengths_name = format!("args.{}", name.replace("texts", "lengths"));
        let lengths = optional_buffer((&lengths_name, lengths), count, 8)?.map(|lengths| lengths.as_slice());
        let mut texts = try_with_capacity(count)?;
        for (index, &pointer) in pointers.iter().enumerate() {
            cancel.check()?;
            ensure!(!pointer.is_null(), InvalidArgument, "{name}[{index}] is NULL; pass \"\" for an empty text");
            let length = match lengths {
                Some(lengths) => byte_count(format_args!("{lengths_name}[{index}]"), lengths[index])?,
                None => CStr::from_ptr(pointer).count_bytes(),
            };
            let bytes = buffer(("a text", pointer), length, 1)?;
            check_disjoint(&[("a text", bytes), ("the result", results)])?;
            texts.push(convert::utf8(format_args!("{name}[{index}]"), bytes.as_slice())?);
        }
        Ok(texts)
    }
}

/// The texts of a call, which must keep clear of `results`.
unsafe fn texts<'a>(engine: &'a Engine, args: &mbert_text_args, results: Buffer<u8>) -> Result<Texts<'a>> {
    let count = count(args)?;
    // SAFETY: the calling rules: the texts, the prompt, its name and the flag last until the call returns.
    unsafe {
        let cancel = convert::cancel(named!(args.cancel))?;
        let firsts = list("texts", (args.texts, args.lengths), count, results, cancel)?;
        let pairs = if args.second_texts.is_null() { 0 } else { count };
        let seconds = list("second_texts", (args.second_texts, args.second_lengths), pairs, results, cancel)?;
        let mut texts = try_with_capacity(count)?;
        texts.extend(firsts.into_iter().enumerate().map(|(index, first)| (first, seconds.get(index).copied())));
        let (prompt, name) = (optional_text(named!(args.prompt))?, optional_text(named!(args.prompt_name))?);
        let prompt = engine.settings.model.sentence.prompt(prompt, name)?;
        Texts::new(engine, texts, prompt, Some(args.max_length).filter(|&length| length != -1), cancel)
    }
}

/// `mbert_embed` or `mbert_score`, whose result is called `name`.
unsafe fn run(
    engine: &Engine,
    args: &mbert_text_args,
    task: Task,
    (name, results, capacity): (&'static str, *mut f32, usize),
    stream: *mut c_void,
) -> Result {
    let model = &engine.settings.model;
    let activation = if task == Task::Embed || flag(named!(args.raw_logits))? {
        Activation::Identity
    } else {
        model.score_activation
    };
    let head = model.head(task)?;
    let summary = if task == Task::Embed {
        summary(head, args.pooling, args.normalize, args.dimension)?
    } else {
        head.as_saved()
    };
    let (total, width) = (count(args)?, summary.dimension);
    // SAFETY: the calling rules; the result is checked for size, and against the texts and the engine's memory.
    unsafe {
        let rows = if head.is_per_token() { texts(engine, args, Buffer::new(0, 0))?.count_tokens()? } else { total };
        ensure!(
            capacity >= rows * width,
            InvalidArgument,
            "capacity is {capacity} floats, but {rows} rows of {width} need {}",
            rows * width
        );
        let mut uses = engine.program.uses();
        let results = uses.output::<f32>((name, results), rows * width, 4)?;
        let cut_count = uses.optional_output(named!(args.cut_count), 1, 8)?;
        uses.check_apart()?;
        let after_batch = |done: usize, rows: &mut [f32]| {
            rows.iter_mut().for_each(|value| *value = activation.apply(*value));
            let stop =
                args.progress.is_some_and(|tell| call_host(|| tell(args.progress_user, done as i64, args.count)) != 0);
            ensure!(!stop, Cancelled, "the progress callback stopped the call after {done} of {total} texts");
            Ok(())
        };
        let texts = texts(engine, args, results.bytes())?;
        texts.run((task, summary), results.as_mut_slice(), after_batch, stream.into())?;
        tell_cut_count(&texts, cut_count);
        Ok(())
    }
}

/// # Safety
/// `target` must be host memory that the call may write.
unsafe fn tell_cut_count(texts: &Texts, target: Option<Buffer<i64>>) {
    // SAFETY: the caller's promise.
    target.inspect(|target| unsafe { target.as_mut_slice()[0] = texts.cut_count() as i64 });
}

fn count(args: &mbert_text_args) -> Result<usize> {
    in_range("args.count", args.count, 0, i32::MAX as usize)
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
    // SAFETY: the calling rules: `vectors` is host memory for `capacity` floats.
    unsafe {
        compute(engine, args, |engine, args| run(engine, args, Task::Embed, ("vectors", vectors, capacity), stream))
    }
}

/// Reranks pairs of texts, or classifies texts or their tokens, as `mbert_embed` embeds them. Waits.
///
/// `scores` is host memory for `capacity` floats. It receives `[count][labels]`, or if the checkpoint classifies
/// tokens, `[ids][labels]` for the ids of `mbert_tokenize`. Logits go through the activation that the checkpoint
/// names, or else through a sigmoid if there is one for each text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_score(
    engine: *mut mbert_engine,
    args: *const mbert_text_args,
    scores: *mut f32,
    capacity: usize,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules: `scores` is host memory for `capacity` floats.
    unsafe {
        compute(engine, args, |engine, args| run(engine, args, Task::Score, ("scores", scores, capacity), stream))
    }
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
    // SAFETY: the calling rules; the outputs are checked, and written only once the texts are no longer read.
    guard(-1, || unsafe {
        handles::exclusively(engine, |engine| {
            let args = &read_struct("args", args)?;
            let texts = texts(engine, args, Buffer::new(0, 0))?;
            let mut uses = engine.program.uses();
            let cut_count = uses.optional_output(named!(args.cut_count), 1, 8)?;
            if token_ids.is_null() && offsets.is_null() {
                let total = texts.count_tokens()?;
                tell_cut_count(&texts, cut_count);
                return Ok(total as i64);
            }
            let sequences = texts.tokenise(!args.token_spans.is_null())?;
            let total: usize = sequences.iter().map(|tokens| tokens.ids.len()).sum();
            ensure!(capacity >= total, InvalidArgument, "capacity is {capacity} ids, but the texts have {total}");
            let spans = if args.token_spans.is_null() { 0 } else { total };
            let token_ids = uses.output::<i32>(named!(token_ids), total, 4)?;
            let offsets = uses.output::<i64>(named!(offsets), sequences.len() + 1, 8)?;
            let spans = uses.output::<[i64; 2]>(named!(args.token_spans), spans, 8)?;
            uses.check_apart()?;
            let (token_ids, offsets) = (token_ids.as_mut_slice(), offsets.as_mut_slice());
            offsets[0] = 0;
            for (index, Tokens { ids, .. }) in sequences.iter().enumerate() {
                token_ids[offsets[index] as usize..][..ids.len()].copy_from_slice(ids);
                offsets[index + 1] = offsets[index] + ids.len() as i64;
            }
            let found = sequences.iter().flat_map(|tokens| &tokens.spans);
            spans.as_mut_slice().iter_mut().zip(found).for_each(|(span, found)| *span = *found);
            tell_cut_count(&texts, cut_count);
            Ok(total as i64)
        })
    })
}
