//! `mbert_model_`: a ModernBERT checkpoint and its weights.

use crate::abi::convert::{self, Growable, init, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles::{self, Handle};
use crate::host::error::in_range;
use crate::host::precision::Precision;
use crate::jobs::modernbert::Model;
use crate::models::modernbert::Task;
use crate::ops::pool::Pooling;
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

/// A ModernBERT checkpoint for one device and precision. Once it is loaded, engines on any threads may share it.
pub struct mbert_model;

impl Handle for mbert_model {
    type Value = Model;
    const NAME: &'static str = "mbert_model";
}

#[repr(C)]
pub struct mbert_model_config {
    pub struct_size: u64,
    /// A Hugging Face or sentence-transformers folder. No default.
    pub folder: *const c_char,
    /// An `inlay_device_kind`. No default.
    pub device: i32,
    /// The GPU whose primary context is used when there is no other. Default: 0.
    pub device_index: i32,
    /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
    /// `mbert_model_load`, else the primary one.
    pub context: *mut c_void,
    /// An `inlay_precision`: F32 on the CPU; any on CUDA, where the default is F16.
    pub precision: i32,
    /// 0 leaves tokenizer.json unread, for a host that has its own ids. Default: 1.
    pub load_tokenizer: i32,
    /// The most threads that `mbert_model_load` starts. With 1, it works on the caller's. Default: 16.
    pub max_threads: i64,
}

// SAFETY: only integers and nullable pointers, without padding.
unsafe impl Growable for mbert_model_config {
    const DEFAULT: Self = Self {
        struct_size: 0,
        folder: null(),
        device: 0,
        device_index: 0,
        context: null_mut(),
        precision: 0,
        load_tokenizer: 1,
        max_threads: 16,
    };
}

#[repr(C)]
pub struct mbert_model_info {
    pub struct_size: u64,
    /// The width of a token embedding.
    pub hidden_size: i32,
    /// The width of a pooled vector, unless a call cuts it. 0 for a reranker that gives none.
    pub dimension: i32,
    pub vocabulary_size: i32,
    /// The longest sequence that the encoder takes.
    pub max_positions: i32,
    /// Where the checkpoint cuts texts, special tokens included.
    pub max_length: i32,
    /// The checkpoint's `mbert_pooling`, or 0 if it joins several.
    pub pooling: i32,
    /// 1 if the checkpoint scales its vectors to unit length.
    pub normalize: i32,
    /// The `inlay_precision` in use.
    pub precision: i32,
    /// The most that a call's `dimension` can be: the width before the checkpoint's own cut.
    pub max_dimension: i32,
    /// 0 if pooling leaves out a prompt's tokens.
    pub include_prompt: i32,
    /// How many logits the classifier gives, or 0 if there is none. Most rerankers give one.
    pub labels: i32,
    /// 1 if it gives them for each token, and not for each sequence.
    pub classifies_tokens: i32,
}

// SAFETY: only integers, without padding.
unsafe impl Growable for mbert_model_info {
    // SAFETY: zero is an integer.
    const DEFAULT: Self = unsafe { std::mem::zeroed() };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_model_config_init(config: *mut mbert_model_config, struct_size: usize) {
    // SAFETY: the calling rules.
    unsafe { init(config, struct_size) }
}

/// Reads and checks everything but the weights' values. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_model_open(config: *const mbert_model_config) -> *mut mbert_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules.
        let folder = unsafe { optional_text("config.folder", config.folder) }?;
        let folder =
            folder.ok_or_else(|| error!(InvalidArgument, "config.folder is NULL; name the checkpoint's folder"))?;
        Ok(handles::insert(Model::open(
            folder.as_ref(),
            convert::residence(
                convert::target(config.device, config.device_index, config.context)?,
                config.max_threads,
            )?,
            convert::precision(
                "config.precision",
                config.precision,
                &[Precision::Tf32, Precision::Int8, Precision::Fp8],
            )?,
            convert::flag("config.load_tokenizer", config.load_tokenizer)?,
        )?))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_model_get_info(
    model: *const mbert_model,
    info: *mut mbert_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let model = handles::share("model", model)?;
        let (vectors, scores) = (model.head(Task::Embed).ok(), model.head(Task::Score).ok());
        let pooling = match vectors.or(scores).map(|head| &head.poolings[..]) {
            Some(&[only]) => only,
            _ => Pooling::Checkpoint,
        };
        let value = mbert_model_info {
            struct_size: 0,
            hidden_size: model.architecture.hidden as i32,
            dimension: vectors.map_or(0, |head| head.dimension as i32),
            vocabulary_size: model.architecture.vocabulary as i32,
            max_positions: model.architecture.max_length as i32,
            max_length: model.sentence.max_length as i32,
            pooling: pooling as i32,
            normalize: vectors.is_some_and(|head| head.normalise).into(),
            precision: model.operand.precision() as i32,
            max_dimension: vectors.map_or(0, |head| head.width as i32),
            include_prompt: vectors.or(scores).is_some_and(|head| head.pools_prompt).into(),
            labels: model.labels.len() as i32,
            classifies_tokens: scores.is_some_and(|head| head.is_per_token()).into(),
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

/// The name of one of the classifier's labels, or NULL on failure. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mbert_model_label(model: *const mbert_model, index: i32) -> *const c_char {
    guard(null(), || {
        let model = handles::share("model", model)?;
        let last = model.head(Task::Score)?.width - 1;
        Ok(model.labels[in_range("index", index, 0, last)?].as_ptr())
    })
}

/// The bytes that `mbert_model_load` needs, or 0 on failure.
#[unsafe(no_mangle)]
pub extern "C" fn mbert_model_weights_size(model: *const mbert_model) -> usize {
    guard(0, || Ok(handles::share("model", model)?.weights_size))
}

/// Reads the weights into `weights`, once for each model. Waits for the stream.
///
/// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine on this
/// model has finished. Its layout is private and may change in any release, so do not store it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_model_load(
    model: *mut mbert_model,
    weights: *mut c_void,
    weights_size: usize,
    stream: *mut c_void,
) -> i32 {
    guard_status(|| {
        handles::exclusively("model", model, |model| {
            let weights = convert::sized_buffer(
                "weights",
                weights,
                weights_size,
                model.weights_size,
                "mbert_model_weights_size",
            )?;
            // SAFETY: the calling rules; size and alignment were checked.
            unsafe { model.load(weights, convert::stream(stream)) }
        })
    })
}

/// Engines on the model keep working, as long as its weight buffer lasts.
#[unsafe(no_mangle)]
pub extern "C" fn mbert_model_destroy(model: *mut mbert_model) -> i32 {
    guard_status(|| handles::remove("model", model).map(drop))
}
