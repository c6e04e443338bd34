//! `flux_model_`: a FLUX.1 transformer's checkpoint, its LoRAs and its weights.

use crate::abi::buffers::{buffer, optional_buffer};
use crate::abi::convert::{self, flag, optional_text, read_struct, write_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::abi::inlay::library::{inlay_progress_callback, inlay_runtime};
use crate::host::{Files, Precision, Result, in_range};
use crate::jobs::flux::{Model, Parts};
use crate::models::flux::checkpoint::{Lora, find_single_block};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

const LAST_BLOCK: usize = 65535;
const MOST_LORAS: usize = 64;
const LARGEST_STRENGTH: f32 = 1000.0;

/// The bytes that `flux_find_single_block` may write.
const FOUND_BYTES: usize = 8192;

handle! {
    /// A FLUX.1 transformer for one device and precision. Once it is loaded, engines on any threads may share it.
    flux_model(model) = Model
}

c_struct! {
    struct flux_model_config filled by flux_model_config_init(config) {
        /// A safetensors or GGUF file, an index of shards, or diffusers' folder of the transformer or of its pipeline.
        /// No default.
        path: *const c_char,
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
        /// `flux_model_load`, else the primary one.
        context: *mut c_void,
        /// An `inlay_precision`: BF16, F16, FP8, or on the CPU F32. FP8 quantises the matrices of blocks and modulations
        /// as they load, with a scale for each row. In the others, GGUF's quantised matrices stay so. The default is F32
        /// on the CPU. On CUDA it is FP8 if the file has the blocks in e4m3, and else BF16.
        precision: i32,
        /// A `flux_parts`. Default: all.
        parts: i32,
        /// `[lora_count]` safetensors files, which loading merges into the weights. Read during `flux_model_open`.
        lora_paths: *const *const c_char,
        /// `[lora_count]`, from -1000 to 1000. Default: NULL, for 1 each.
        lora_strengths: *const f32,
        /// Up to 64. Default: 0.
        lora_count: i32,
        /// 1 passes over a LoRA's keys for the text encoders, which the host applies or does without. Default: 0, which
        /// refuses a file that has any.
        skip_text_encoder_loras: i32,
        /// The most threads that `flux_model_load` uses, counting the caller's. Default: 16.
        max_threads: i64 = 16,
        /// Gives the files. Default: NULL, for the disk.
        runtime: *const inlay_runtime,
        /// `flux_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
        progress: inlay_progress_callback,
        /// Passed to `progress`. Both must last until the model is loaded.
        progress_user: *mut c_void,
        /// A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
        /// `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
        cancel: *const i32,
    }
}

c_struct! {
    struct flux_model_info {
        /// 128 for each head.
        hidden_size: i32,
        mlp_size: i32,
        double_blocks: i32,
        single_blocks: i32,
        /// The values of an image token as it enters: 64, or 128 for Canny and Depth, or 384 for Fill.
        input_size: i32,
        /// The same as it leaves.
        output_size: i32,
        /// The width of T5's output.
        text_size: i32,
        /// The width of CLIP's pooled vector.
        pooled_size: i32,
        /// 0 for schnell, which ignores the guidance value.
        has_guidance: i32,
        /// The `inlay_precision` in use.
        precision: i32,
        /// How many of the checkpoint's matrices the LoRAs change, with q, k and v as one.
        merged_matrices: i64,
    }
}

/// # Safety
/// The calling rules, for the config's arrays.
unsafe fn loras(config: &flux_model_config, files: &Files) -> Result<Vec<Lora>> {
    let count = in_range("config.lora_count", config.lora_count, 0, MOST_LORAS)?;
    let skips_text_encoders = flag(named!(config.skip_text_encoder_loras))?;
    let paths = buffer::<*const c_char>(named!(config.lora_paths), count, align_of::<usize>())?;
    let strengths = optional_buffer::<f32>(named!(config.lora_strengths), count, align_of::<f32>())?;
    let lora = |index: usize| {
        // SAFETY: the caller's promise: both arrays have `count` entries, and each path ends with a NUL.
        let (path, strength) = unsafe {
            let path = optional_text(("a path in config.lora_paths", paths.as_slice()[index]))?;
            (path, strengths.map_or(1.0, |strengths| strengths.as_slice()[index]))
        };
        let path = path.ok_or_else(|| error!(InvalidArgument, "config.lora_paths[{index}] is NULL; name a file"))?;
        let strength =
            convert::float(("a value in config.lora_strengths", strength), -LARGEST_STRENGTH..=LARGEST_STRENGTH)?;
        Ok(Lora { path: files.at(path), strength, skips_text_encoders })
    };
    (0..count).map(lora).collect()
}

/// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
/// engines are destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_model_open(config: *const flux_model_config) -> *mut flux_model {
    guard(null_mut(), || {
        // SAFETY: the calling rules.
        let config = unsafe { read_struct("config", config) }?;
        // SAFETY: the calling rules.
        let path = unsafe { optional_text(named!(config.path)) }?;
        let path =
            path.ok_or_else(|| error!(InvalidArgument, "config.path is NULL; name the checkpoint's file or folder"))?;
        let target = convert::target(config.device, config.device_index, config.context)?;
        // SAFETY: the calling rules.
        let residence = unsafe { residence!(config, target, "flux_model_load") };
        // SAFETY: the calling rules.
        let loras = unsafe { loras(&config, &residence.runtime.files) }?;
        let precision = convert::precision(named!(config.precision), &[Precision::Fp8])?;
        let parts = convert::choice(named!(config.parts), &[Parts::All, Parts::Blocks, Parts::Modulations], |parts| {
            parts as i32
        })?;
        Ok(handles::insert(Model::open(&residence.runtime.files.at(path), &loras, residence, precision, parts)?))
    })
}

/// Fills `info`, whose sizeof is `struct_size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_model_get_info(
    model: *const flux_model,
    info: *mut flux_model_info,
    struct_size: usize,
) -> i32 {
    guard_status(|| {
        let opened = handles::share("model", model)?;
        let sizes = opened.model.sizes;
        let value = flux_model_info {
            struct_size: 0,
            hidden_size: sizes.hidden as i32,
            mlp_size: sizes.mlp as i32,
            double_blocks: sizes.double_blocks as i32,
            single_blocks: sizes.single_blocks as i32,
            input_size: sizes.input as i32,
            output_size: sizes.output as i32,
            text_size: sizes.text as i32,
            pooled_size: sizes.pooled as i32,
            has_guidance: sizes.has_guidance.into(),
            precision: opened.model.precision as i32,
            merged_matrices: opened.changed_matrices as i64,
        };
        // SAFETY: the calling rules.
        unsafe { write_struct("info", info, struct_size, &value) }
    })
}

model_exports! {
    flux_model {
        weights_size: flux_model_weights_size,
        load: flux_model_load,
        destroy: flux_model_destroy,
    }
}

/// For a host that holds a checkpoint's tensors itself: names those of single-stream block `index`, and refuses what
/// `flux_model_open` would refuse of that block.
///
/// `header` is the JSON of a safetensors header, which needs no offsets. Its `__metadata__` also has the text of each
/// `.comfy_quant` tensor, under that name. `found` has 8,192 bytes, and receives JSON with a NUL: a list
/// of the modulation, linear1, linear2 and the norms of q and k, each a list of the parts to stack. A part has the names
/// `weight`, `bias` and `scale`, `fp8` if it may be multiplied so, and `copies`: a fused weight and bias that must agree.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flux_find_single_block(header: *const c_char, index: i32, found: *mut c_char) -> i32 {
    guard_status(|| {
        // SAFETY: the calling rules.
        let header = unsafe { optional_text(named!(header)) }?;
        let header =
            header.ok_or_else(|| error!(InvalidArgument, "header is NULL; pass the JSON that lists the tensors"))?;
        let found = buffer::<u8>(named!(found), FOUND_BYTES, 1)?;
        let text = find_single_block(header, in_range("index", index, 0, LAST_BLOCK)?)? + "\0";
        // SAFETY: the calling rules. The header is no longer read.
        unsafe { found.part(0, text.len()).as_mut_slice() }.copy_from_slice(text.as_bytes());
        Ok(())
    })
}
