//! `lm_model_`: a language model's checkpoint and its weights.

use crate::abi::convert::{self, flag, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::host::{Precision, in_range};
use crate::jobs::lm::Model;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

handle! {
    /// A language model for one device and precision. Once it is loaded, engines on any threads may share it.
    lm_model(model) = Model
}

c_struct! {
    struct lm_model_config filled by lm_model_config_init(config) {
        /// A Hugging Face folder or a GGUF file of Qwen3.5, a dense Granite 4.0-H, Mamba-2 or Llama. Any part of a split
        /// GGUF file stands for all. No default.
        folder: *const c_char,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
        /// `lm_model_load`, else the primary one.
        context: *mut c_void,
        /// An `inlay_precision`: quantised matrices stay as the file has them in each, and INT8 quantises the others to
        /// Q8_0 as they load. On the CPU, F32 keeps a product's input exact and BF16 rounds it. INT8 and the default
        /// round it to 8 bits where the matrix is quantised. On CUDA, F16 or BF16 is the type of the activations and
        /// of plain matrices. INT8 and the default take F16 if the embedding table is stored in that, and else BF16.
        precision: i32,
        /// 0 leaves the tokenizer and the chat template unread, for a host that has its own ids. A GGUF file that has no
        /// tokenizer opens either way. Default: 1.
        load_tokenizer: i32 = 1,
        /// The most threads that `lm_model_load` uses, counting the caller's. Default: 16.
        max_threads: i64 = 16,
        /// 1 also loads Qwen3.5's multi-token head, for `lm_draft`, and refuses a checkpoint that has none. -1 loads it if
        /// there is one. Slots then hold its cache too, which every call keeps up. Default: 0.
        multi_token_head: i64,
        /// Gives the files. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `lm_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct lm_model_info {
        /// The width of a row of logits. It may be padded beyond the tokenizer's ids.
        vocabulary_size: i32,
        /// The width of a hidden state.
        hidden_size: i32,
        /// The most that `max_context` can be.
        max_positions: i32,
        /// The `inlay_precision` in use. The CPU's default gives INT8 if any matrix is quantised, and else F32.
        precision: i32,
        /// How many of the ids the tokenizer has, or 0 without one.
        tokenizer_size: i32,
        /// 1 if a prompt can be messages.
        has_chat_template: i32,
        /// 1 if the model loads one.
        has_multi_token_head: i32,
        reserved: i32,
    }
}

/// Reads and checks everything but the weights' values. Needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_model_open(config: *const lm_model_config) -> *mut lm_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules.
        let folder = unsafe { optional_text(named!(config.folder)) }?;
        let folder = folder.ok_or_else(|| {
            error!(InvalidArgument, "config.folder is NULL; name the checkpoint's folder or GGUF file")
        })?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        // SAFETY: the calling rules.
        let residence = unsafe { residence!(config, target, "lm_model_load") };
        let precision = convert::precision(named!(config.precision), &[Precision::Int8])?;
        let with_head = match config.multi_token_head {
            -1 => None,
            given => Some(in_range("config.multi_token_head, unless -1,", given, 0, 1)? == 1),
        };
        Ok(handles::insert(Model::open(
            &residence.runtime.files.at(folder),
            residence,
            precision,
            flag(named!(config.load_tokenizer))?,
            with_head,
        )?))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_model_get_info(
    model: *const lm_model,
    info: *mut lm_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let model = handles::share("model", model)?;
        let value = lm_model_info {
            struct_size: 0,
            vocabulary_size: model.architecture.vocabulary as i32,
            hidden_size: model.architecture.width as i32,
            max_positions: model.architecture.max_positions as i32,
            precision: model.precision_in_use() as i32,
            tokenizer_size: model.text.as_ref().map_or(0, |_| model.drawable() as i32),
            has_chat_template: model.text.as_ref().is_some_and(|text| text.has_template()).into(),
            has_multi_token_head: model.has_head.into(),
            reserved: 0,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

model_exports! {
    lm_model {
        weights_size: lm_model_weights_size,
        load: lm_model_load,
        destroy: lm_model_destroy,
    }
}
