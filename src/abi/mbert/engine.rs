//! `mbert_`: the engine and its forward pass.

use super::model::mbert_model;
use crate::abi::convert::{self, Growable, init, read_struct};
use crate::abi::guard::{self, compute, guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Gpu;
use crate::host::error::{Result, in_range};
use crate::jobs::modernbert::{Engine, Forward, Settings};
use crate::models::modernbert::{Head, Task};
use crate::ops::pool::{Pooling, Summary};
use crate::program::Capacity;
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

/// The most tokens, and the most sequences, of an engine.
const LARGEST_CAPACITY: usize = 1 << 24;

/// Runs a model within fixed capacities. One call at a time.
pub struct mbert_engine;

impl Handle for mbert_engine {
    type Value = Engine;
    const NAME: &'static str = "mbert_engine";
}

#[repr(C)]
pub struct mbert_config {
    pub struct_size: u64,
    /// Gives the device, the context and the precision. No default.
    pub model: *const mbert_model,
    /// Default: NULL, for default settings.
    pub runtime: *const inlay_runtime,
    /// The most tokens in one forward pass, up to 16,777,216. Default: 16,384.
    pub max_tokens: i64,
    /// The most sequences in one forward pass, up to 16,777,216. Default: 1,024.
    pub max_sequences: i64,
    /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
    pub max_shared_bytes: i64,
    /// The most threads for CPU work, tokenising and compiling; never more than there are cores. Default: 16.
    pub max_threads: i32,
    /// 1 uses only the kernels that run on every supported GPU. Default: 0.
    pub portable: i32,
}

// SAFETY: only integers and nullable pointers, without padding.
unsafe impl Growable for mbert_config {
    const DEFAULT: Self = Self {
        struct_size: 0,
        model: null(),
        runtime: null(),
        max_tokens: 16384,
        max_sequences: 1024,
        max_shared_bytes: i64::MAX,
        max_threads: 16,
        portable: 0,
    };
}

/// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
/// workspace, and must last until the work is done.
#[repr(C)]
pub struct mbert_forward_args {
    pub struct_size: u64,
    /// `[tokens]`: all sequences one after another, with their special tokens and without padding.
    pub token_ids: *const i32,
    /// `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A sequence may be empty,
    /// and the last may end before `tokens`, so a captured call can be replayed on a smaller batch.
    pub offsets: *const i64,
    /// At most `max_tokens`.
    pub tokens: i64,
    /// At most `max_sequences`.
    pub sequences: i64,
    /// Receives `[tokens][hidden_size]`; aligned to 16, or NULL. Rows of no sequence are left as they were.
    pub token_embeddings: *mut f32,
    /// Receives `[sequences][dimension]`; aligned to 16, or NULL. An empty sequence gives zeros.
    pub pooled: *mut f32,
    /// One word that gains `inlay_fault` bits, or NULL. A skipped sequence's outputs are left as they were.
    pub status: *mut u32,
    /// An `mbert_pooling`. Default: the checkpoint's.
    pub pooling: i32,
    /// Whether pooled vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
    pub normalize: i32,
    /// Receives a classifier's or a reranker's logits: `[sequences][labels]`, or `[tokens][labels]` if it classifies
    /// tokens; aligned to 4, or NULL. The options above and `dimension` do not affect them.
    pub logits: *mut f32,
    /// Keeps only this many values of each pooled vector, for a Matryoshka model. With `normalize` at 1, what is kept
    /// gets unit length. Default: -1, for the checkpoint's `dimension`.
    pub dimension: i32,
    /// How many tokens at the start of each sequence are a prompt, with the special token before it. Pooling leaves
    /// them out if the checkpoint says so. Default: 0.
    pub prompt_tokens: i32,
}

// SAFETY: only integers and nullable pointers, without padding.
unsafe impl Growable for mbert_forward_args {
    const DEFAULT: Self = Self {
        struct_size: 0,
        token_ids: null(),
        offsets: null(),
        tokens: 0,
        sequences: 0,
        token_embeddings: null_mut(),
        pooled: null_mut(),
        status: null_mut(),
        pooling: 0,
        normalize: -1,
        logits: null_mut(),
        dimension: -1,
        prompt_tokens: 0,
    };
}

unsafe fn settings(config: *const mbert_config) -> Result<Settings> {
    // SAFETY: the calling rules.
    let config = unsafe { read_struct("config", config) }?;
    let model = handles::share("config.model", config.model)?;
    Ok(Settings {
        placement: placement!(config, model.residence.target),
        model,
        capacity: Capacity {
            tokens: in_range("config.max_tokens", config.max_tokens, 1, LARGEST_CAPACITY)?,
            sequences: in_range("config.max_sequences", config.max_sequences, 1, LARGEST_CAPACITY)?,
        },
    })
}

/// A call's `pooling`, `normalize` and `dimension` fields.
pub fn summary(head: &Head, pooling: i32, normalize: i32, dimension: i32) -> Result<Summary> {
    use Pooling::{Checkpoint, Cls, Last, Max, Mean, MeanSqrtLength, WeightedMean};
    let options = [Checkpoint, Cls, Mean, Max, MeanSqrtLength, WeightedMean, Last];
    let pooling = convert::choice("args.pooling", pooling, &options, |option| option as i32)?;
    ensure!((-1..=1).contains(&normalize), InvalidArgument, "args.normalize is {normalize}; it must be -1, 0 or 1");
    head.summary(pooling, (normalize != -1).then_some(normalize == 1), (dimension != -1).then_some(dimension))
}

/// # Safety
/// The calling rules, and this call must have the engine to itself.
unsafe fn forward(engine: &Engine, args: &mbert_forward_args, stream: *mut c_void) -> Result {
    let Settings { model, capacity, .. } = &engine.settings;
    let tokens = in_range("args.tokens, which config.max_tokens bounds,", args.tokens, 0, capacity.tokens)?;
    let sequences =
        in_range("args.sequences, which config.max_sequences bounds,", args.sequences, 0, capacity.sequences)?;
    let (hidden, max_length) = (model.architecture.hidden, model.architecture.max_length);
    let prompt_tokens = in_range("args.prompt_tokens", args.prompt_tokens, 0, max_length)?;
    let vectors = model.head(Task::Embed).ok().map(|head| summary(head, args.pooling, args.normalize, args.dimension));
    let vectors = vectors.transpose()?;
    if sequences == 0 {
        return Ok(());
    }
    ensure!(
        !args.token_embeddings.is_null() || !args.pooled.is_null() || !args.logits.is_null(),
        InvalidArgument,
        "args.token_embeddings and args.pooled are both NULL, as is args.logits; give at least one"
    );

    let mut uses = engine.uses();
    let token_ids = uses.input("args.token_ids", args.token_ids.cast(), tokens, 4)?;
    let offsets = uses.input("args.offsets", args.offsets.cast(), sequences + 1, 8)?;
    let status = (!args.status.is_null()).then(|| uses.output("args.status", args.status.cast(), 1, 4)).transpose()?;
    let mut floats = |name, pointer: *mut f32, len, alignment| uses.output(name, pointer.cast(), len, alignment);
    let token_embeddings = (!args.token_embeddings.is_null())
        .then(|| floats("args.token_embeddings", args.token_embeddings, tokens * hidden, 16))
        .transpose()?;
    let mut output = |name, pointer: *mut f32, alignment, task, chosen: Option<Summary>| -> Result<Option<_>> {
        if pointer.is_null() {
            return Ok(None);
        }
        let head = model.head(task)?;
        let mut summary = chosen.unwrap_or(head.as_saved());
        summary.skip = if head.pools_prompt { 0 } else { prompt_tokens };
        let values = floats(name, pointer, head.rows(tokens, sequences) * summary.dimension, alignment)?;
        Ok(Some((values, summary)))
    };
    let outputs = [
        output("args.pooled", args.pooled, 16, Task::Embed, vectors)?,
        output("args.logits", args.logits, 4, Task::Score, None)?,
    ];
    let call = Forward { token_ids, offsets, status, token_embeddings, outputs };
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.forward(&uses, &call, convert::stream(stream)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_config_init(config: *mut mbert_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// The bytes that `mbert_create` needs, or 0 for a bad config. Needs no GPU, and the model need not be loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_workspace_size(config: *const mbert_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || unsafe { settings(config) }?.workspace_size())
}

/// Puts the kernels that `mbert_create` would need on a GPU of this compute capability (such as 89) into the
/// runtime's cache. Needs NVRTC but no GPU, and the model need not be loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_precompile(config: *const mbert_config, compute_capability: i32) -> i32 {
    // SAFETY: the calling rules.
    guard_status(|| unsafe { settings(config) }?.precompile(Gpu::of_capability(compute_capability)?))
}

/// Starts the engine's threads and, on CUDA, compiles or loads its kernels. The model must be loaded.
///
/// `workspace` is memory of the model's device, aligned to 256. It is scratch: it may hold anything before a call,
/// so engines on one stream can share it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_create(
    config: *const mbert_config,
    workspace: *mut c_void,
    workspace_size: usize,
) -> *mut mbert_engine {
    // SAFETY: the calling rules; the workspace's size and alignment are checked.
    guard(null_mut(), || unsafe {
        let settings = settings(config)?;
        let workspace = convert::sized_buffer(
            "workspace",
            workspace,
            workspace_size,
            settings.workspace_size()?,
            "mbert_workspace_size",
        )?;
        Ok(handles::insert(Engine::new(settings, workspace)?))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_forward_args_init(args: *mut mbert_forward_args, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(args, struct_size) }
}

/// Embeds or classifies packed token ids. On CUDA it only enqueues, so it can be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_forward(
    engine: *mut mbert_engine,
    args: *const mbert_forward_args,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the calling rules; `compute` gives this call the engine to itself.
    unsafe { compute(engine, args, |engine, args| forward(engine, args, stream)) }
}

/// Ends the engine's threads and unloads its kernels. Its queued work must be done and its graphs gone.
#[unsafe(no_mangle)]
pub extern "C" fn mbert_destroy(engine: *mut mbert_engine) -> i32 {
    guard_status(|| handles::remove("engine", engine).map(drop))
}

/// The same as `inlay_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn mbert_last_error() -> *const c_char {
    guard::last_error()
}
