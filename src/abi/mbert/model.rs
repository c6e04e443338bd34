//! `mbert_model_`: a ModernBERT checkpoint and its weights.

use crate::abi::convert::{self, flag, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::host::{Precision, in_range};
use crate::jobs::modernbert::Model;
use crate::models::modernbert::Task;
use crate::ops::pool::Pooling;
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

handle! {
    /// A ModernBERT checkpoint for one device and precision. Once it is loaded, engines on any threads may share it.
    mbert_model(model) = Model
}

c_struct! {
    struct mbert_model_config filled by mbert_model_config_init(config) {
        /// A Hugging Face or sentence-transformers folder. No default.
        folder: *const c_char,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
        /// `mbert_model_load`, else the primary one.
        context: *mut c_void,
        /// An `inlay_precision`: F32, the default, BF16 or INT8 on the CPU; any on CUDA, where the default is F16.
        precision: i32,
        /// 0 leaves tokenizer.json unread, for a host that has its own ids. Default: 1.
        load_tokenizer: i32 = 1,
        /// The most threads that `mbert_model_load` uses, counting the caller's. Default: 16.
        max_threads: i64 = 16,
        /// Gives the files. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `mbert_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct mbert_model_info {
        /// The width of a token embedding.
        hidden_size: i32,
        /// The width of a pooled vector, unless a call cuts it. 0 for a reranker that gives none.
        dimension: i32,
        vocabulary_size: i32,
        /// The longest sequence that the encoder takes.
        max_positions: i32,
        /// Where the checkpoint cuts texts, special tokens included.
        max_length: i32,
        /// The checkpoint's `mbert_pooling`, or 0 if it joins several.
        pooling: i32,
        /// 1 if the checkpoint scales its vectors to unit length.
        normalize: i32,
        /// The `inlay_precision` in use.
        precision: i32,
        /// The most that a call's `dimension` can be: the width before the checkpoint's own cut.
        max_dimension: i32,
        /// 0 if pooling leaves out a prompt's tokens.
        include_prompt: i32,
        /// How many logits the classifier gives, or 0 if there is none. Most rerankers give one.
        labels: i32,
        /// 1 if it gives them for each token, and not for each sequence.
        classifies_tokens: i32,
    }
}

/// Reads and checks everything but the weights' values. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mbert_model_open(config: *const mbert_model_config) -> *mut mbert_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules: the struct has the size that it states.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules: the name ends in a NUL.
        let folder = unsafe { optional_text(named!(config.folder)) }?;
        let folder =
            folder.ok_or_else(|| error!(InvalidArgument, "config.folder is NULL; name the checkpoint's folder"))?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        // SAFETY: the calling rules: the callback and the flag last until the model is loaded.
        let residence = unsafe { residence!(config, target, "mbert_model_load") };
        let others = [Precision::Tf32, Precision::Int8, Precision::Fp8];
        let precision = convert::precision(named!(config.precision), &others)?;
        Ok(handles::insert(Model::open(
            &residence.runtime.files.at(folder),
            residence,
            precision,
            flag(named!(config.load_tokenizer))?,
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
        // SAFETY: the calling rules: `info` has `struct_size` bytes.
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

model_exports! {
    mbert_model {
        weights_size: mbert_model_weights_size,
        load: mbert_model_load,
        destroy: mbert_model_destroy,
    }
}
