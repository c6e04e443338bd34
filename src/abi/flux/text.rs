//! `flux_text_`: FLUX.1's two text encoders, each a model and an engine of its own.

use crate::abi::buffers::buffer;
use crate::abi::convert::{self, flag, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::cuda::Stream;
use crate::host::{Precision, Result, in_range};
use crate::jobs::flux::{TextModel, TokenizerPlace};
use crate::models::text_encoders::{self as names, Encoder, TextEncoder};
use crate::program::{Call, Engine, Settings};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

handle! {
    /// CLIP's text model or T5's encoder, for one device and precision. Once it is loaded, engines on any threads may
    /// share it.
    flux_text_model(model) = TextModel
}

handle! {
    /// Runs a text encoder on one text at a time.
    flux_text_engine(engine) = Engine<Encoder>
}

c_struct! {
    struct flux_text_model_config filled by flux_text_model_config_init(config) {
        /// diffusers' folder of the encoder or of its pipeline, a safetensors file, an index of shards, or for T5 a
        /// GGUF file. No default.
        path: *const c_char,
        /// The folder of the tokenizer or of a pipeline. Default: NULL, for the one that goes with the folder at
        /// `path`. A single file has none.
        tokenizer_path: *const c_char,
        /// A `flux_text_encoder`. No default.
        encoder: i32,
        /// 0 reads no tokenizer, for a host that has the ids. Default: 1.
        load_tokenizer: i32 = 1,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
        /// `flux_text_model_load`, else the primary one.
        context: *mut c_void,
        /// An `inlay_precision`: F32 on the CPU, and on CUDA BF16 or FP8. FP8 holds the matrices in e4m3, and multiplies
        /// in BF16. In the others, GGUF's quantised matrices stay so. The default on CUDA is FP8 if the file is in
        /// e4m3, and else BF16.
        precision: i32,
        /// The most threads that `flux_text_model_load` uses, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// Gives the files, and is told of texts that are cut. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `flux_text_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct flux_text_model_info {
        hidden_size: i32,
        layers: i32,
        vocabulary_size: i32,
        /// The length to which diffusers cuts and pads a prompt: 77 for CLIP-L, and 512 for T5.
        usual_length: i32,
        /// The most tokens that it can take.
        max_length: i32,
        /// The `inlay_precision` in use.
        precision: i32,
    }
}

c_struct! {
    struct flux_text_config filled by flux_text_config_init(config) {
        /// Gives the device, the context and the precision. No default.
        model: *const flux_text_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// Up to the model's `max_length`. Default: -1, for its `usual_length`.
        max_tokens: i64 = -1,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
    }
}

c_struct! {
    /// Pointers are to dense memory of the model's device.
    struct flux_text_args filled by flux_text_args_init(args) {
        /// From 1 to `max_tokens`, with any padding. T5 attends to that too, so it changes the image.
        tokens: i64,
        /// `[tokens]`. One that is outside the vocabulary makes all results NaN, and sets `INLAY_FAULT_BAD_INDEX`.
        token_ids: *const i32,
        /// Receives `[tokens][hidden_size]`, aligned to 16. T5's are the `text` of `flux_step_args`. With CLIP it may
        /// be NULL.
        hidden_states: *mut f32,
        /// NULL, or with CLIP it receives `[hidden_size]`, aligned to 16: the `pooled` of `flux_modulate_args`.
        pooled: *mut f32,
        /// NULL, or a status word.
        status: *mut u32,
    }
}

/// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
/// engines are destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_text_model_open(config: *const flux_text_model_config) -> *mut flux_text_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules.
        let (path, folder) =
            unsafe { (optional_text(named!(config.path))?, optional_text(named!(config.tokenizer_path))?) };
        let path =
            path.ok_or_else(|| error!(InvalidArgument, "config.path is NULL; name the encoder's file or folder"))?;
        let kind = convert::choice(named!(config.encoder), &[TextEncoder::Clip, TextEncoder::T5], |kind| kind as i32)?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        let precision = convert::precision(named!(config.precision), &[Precision::Fp8])?;
        // SAFETY: the calling rules.
        let residence = unsafe { residence!(config, target, "flux_text_model_load") };
        let files = residence.runtime.files.clone();
        let tokenizer = match flag(named!(config.load_tokenizer))? {
            true => folder.map_or(TokenizerPlace::WithTheModel, |folder| TokenizerPlace::At(files.at(folder))),
            false => TokenizerPlace::None,
        };
        Ok(handles::insert(TextModel::open(&files.at(path), kind, tokenizer, residence, precision)?))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_text_model_get_info(
    model: *const flux_text_model,
    info: *mut flux_text_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let opened = handles::share("model", model)?;
        let sizes = opened.sizes();
        let value = flux_text_model_info {
            struct_size: 0,
            hidden_size: sizes.hidden as i32,
            layers: sizes.layers as i32,
            vocabulary_size: sizes.vocabulary as i32,
            usual_length: opened.usual_length() as i32,
            max_length: sizes.max_length as i32,
            precision: opened.precision as i32,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

model_exports! {
    flux_text_model {
        weights_size: flux_text_model_weights_size,
        load: flux_text_model_load,
        destroy: flux_text_model_destroy,
    }
}

/// Writes exactly `length` ids to host memory: the text's, cut if it has more, and then padding. Returns how many are
/// not padding, or -1. Needs no GPU, and no loaded weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_text_tokenize(
    model: *const flux_text_model,
    text: *const c_char,
    token_ids: *mut i32,
    length: i64,
) -> i64 {
    guard(-1, || {
        // SAFETY: the calling rules.
        let text = unsafe { optional_text(named!(text)) }?;
        let text = text.ok_or_else(|| error!(InvalidArgument, "text is NULL; pass a prompt, which may be empty"))?;
        let (ids, count) = handles::share("model", model)?.tokenise(named!(text), named!(length))?;
        // SAFETY: the calling rules.
        unsafe { buffer(named!(token_ids), ids.len(), align_of::<i32>())?.as_mut_slice() }.copy_from_slice(&ids);
        Ok(count as i64)
    })
}

fn settings(config: &flux_text_config) -> Result<Settings<Encoder>> {
    let opened = handles::share("config.model", config.model)?;
    let max_tokens = match config.max_tokens {
        -1 => opened.usual_length(),
        given => in_range("config.max_tokens", given, 1, opened.sizes().max_length)?,
    };
    Ok(Settings {
        description: Encoder { max_tokens, ..opened.encoder.clone() },
        placement: placement!(config on opened),
    })
}

unsafe fn forward(engine: &Engine<Encoder>, args: &flux_text_args, stream: Stream) -> Result {
    let (encoder, mut uses) = (&engine.description, engine.uses());
    let (hidden, is_clip) = (encoder.checkpoint.sizes.hidden, encoder.checkpoint.kind() == TextEncoder::Clip);
    let tokens = in_range("args.tokens, which config.max_tokens bounds,", args.tokens, 1, encoder.max_tokens)?;
    ensure!(
        is_clip || args.pooled.is_null(),
        InvalidArgument,
        "args.pooled is given, but T5 has no such vector; pass NULL"
    );
    let states = match args.pooled.is_null() {
        true => Some(uses.output(named!(args.hidden_states), tokens * hidden, 16)?),
        false => uses.optional_output(named!(args.hidden_states), tokens * hidden, 16)?,
    };
    let call = Call::new(tokens, 1)
        .with_buffer(names::IDS, uses.input(named!(args.token_ids), tokens, align_of::<i32>())?)
        .with_buffer(names::STATES, states)
        .with_buffer(names::POOLED, uses.optional_output(named!(args.pooled), hidden, 16)?)
        .with_buffer(names::STATUS, uses.optional_output(named!(args.status), 1, align_of::<u32>())?);
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.run(&call, &uses, stream) }
}

engine_exports! {
    flux_text_engine(engine) from flux_text_config {
        workspace_size: flux_text_workspace_size,
        precompile: flux_text_precompile,
        /// The model must be loaded.
        create: flux_text_create,
        destroy: flux_text_destroy,
    }
}

compute_exports! {
    flux_text_engine(engine) with flux_text_args {
        /// Encodes one text. On CUDA it only enqueues, so it can be captured in a graph.
        flux_text_forward: forward,
    }
}
