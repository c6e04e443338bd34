//! `lm_`: the engine, prefill and decode.

use super::model::lm_model;
use crate::abi::handles;
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Stream;
use crate::host::{ALIGNMENT, LARGEST_BUFFER, Result, Uses, in_range};
use crate::jobs::lm::{Batch, Engine, Forward, Settings};
use crate::ops::windows::{self, LONGEST_WINDOW};
use crate::program::Capacity;
use std::ffi::c_void;

const MOST_TOKENS: usize = 1 << 20;
const MOST_SEQUENCES: usize = 1 << 12;
const USUAL_CONTEXT: usize = 4096;

handle! {
    /// Runs a language model within fixed capacities. One call at a time.
    lm_engine(engine) = Engine
}

c_struct! {
    struct lm_config filled by lm_config_init(config) {
        /// Gives the device, the context and the precision. No default.
        model: *const lm_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens in one prefill, up to 1,048,576. A longer prompt goes in pieces. Default: 2,048.
        max_tokens: i64 = 2048,
        /// The most sequences in one call, up to 4,096. Default: 64.
        max_sequences: i64 = 64,
        /// The most tokens in a slot, up to the model's `max_positions`. Default: -1, for 4,096 or that.
        max_context: i64 = -1,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
        /// The longest window of `lm_verify`, which is one more than the most drafts: up to 16. Default: 1, for an
        /// engine without that call, its kernels and its part of the workspace.
        max_window: i64 = 1,
    }
}

c_struct! {
    /// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
    /// workspace, and must last until the work is done.
    ///
    /// A sequence is skipped, with a bit in `status` and its slot as it was, if it has a bad id, slot or offset, if
    /// another names its slot too, or if its tokens do not fit in its slot. Its results are NaN, as are those of
    /// padding, and of rows that belong to no sequence.
    struct lm_forward_args filled by lm_forward_args_init(args) {
        /// `slot_count` slots of `lm_slot_size` bytes, aligned to 256. A slot must be reset before its first use.
        slots: *mut c_void,
        slot_count: i64,
        /// `[sequences]`: each one's slot, or -1 for padding. So a captured call can be replayed on a smaller batch.
        slot_ids: *const i32,
        /// `[tokens]` in a prefill, and `[sequences]` in a decode.
        token_ids: *const i32,
        /// Only for a prefill. `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A
        /// sequence may be empty, and the last may end before `tokens`.
        offsets: *const i32,
        /// Only for a prefill. At most `max_tokens`.
        tokens: i64,
        /// At most `max_sequences`.
        sequences: i64,
        /// Receives `[sequences][vocabulary_size]`, after each sequence's last token; aligned to 16, or NULL.
        logits: *mut f32,
        /// Receives a row of logits for each of `token_ids`; aligned to 16, or NULL.
        token_logits: *mut f32,
        /// Receives `hidden_size` values for each of `token_ids`, after the last norm; aligned to 16, or NULL.
        hidden_states: *mut f32,
        /// One word that gains `inlay_fault` bits, or NULL.
        status: *mut u32,
    }
}

pub fn settings(config: &lm_config) -> Result<Settings> {
    let model = handles::share("config.model", config.model)?;
    let positions = model.architecture.max_positions;
    let context = match config.max_context {
        -1 => USUAL_CONTEXT.min(positions),
        given => in_range("config.max_context, which the model's max_positions bounds,", given, 1, positions)?,
    };
    let tokens = in_range("config.max_tokens", config.max_tokens, 1, MOST_TOKENS)?;
    let sequences = in_range("config.max_sequences", config.max_sequences, 1, MOST_SEQUENCES)?;
    let window = in_range("config.max_window", config.max_window, 1, LONGEST_WINDOW)?;
    let verified = windows::most_rows(Capacity { tokens, sequences }, window);
    let step_tokens = tokens.max(sequences);
    let capacity = Capacity { tokens: step_tokens.max(verified), sequences };
    Ok(Settings { placement: placement!(config on model), model, capacity, step_tokens, context, window })
}

/// The fields of any call's arguments that name its sequences.
pub fn batch(
    engine: &Engine,
    uses: &mut Uses,
    slots: *mut c_void,
    slot_count: i64,
    slot_ids: *const i32,
    sequences: i64,
    status: *mut u32,
) -> Result<Batch> {
    let (slot_bytes, most) = (engine.settings.slot_layout().bytes(), engine.settings.capacity.sequences);
    let sequences = in_range("args.sequences, which config.max_sequences bounds,", sequences, 0, most)?;
    let slot_count = in_range("args.slot_count", slot_count, 1, (LARGEST_BUFFER / slot_bytes).min(i32::MAX as usize))?;
    Ok(Batch {
        pool: uses.output(("args.slots", slots), slot_count * slot_bytes, ALIGNMENT)?,
        slot_ids: uses.input(("args.slot_ids", slot_ids), sequences, 4)?,
        status: uses.optional_output(("args.status", status), 1, 4)?,
    })
}

unsafe fn forward(engine: &Engine, args: &lm_forward_args, stream: Stream, is_prefill: bool) -> Result {
    let (Settings { model, capacity, .. }, mut uses) = (&engine.settings, engine.uses());
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    let (sequences, vocabulary) = (batch.slot_ids.len, model.architecture.vocabulary);
    let tokens = match is_prefill {
        true => in_range("args.tokens, which config.max_tokens bounds,", args.tokens, 0, capacity.tokens)?,
        false => sequences,
    };
    if sequences == 0 {
        return Ok(());
    }
    let forward = Forward {
        batch,
        token_ids: uses.input(named!(args.token_ids), tokens, 4)?,
        offsets: is_prefill.then(|| uses.input(named!(args.offsets), sequences + 1, 4)).transpose()?,
        logits: uses.optional_output(named!(args.logits), sequences * vocabulary, 16)?,
        token_logits: uses.optional_output(named!(args.token_logits), tokens * vocabulary, 16)?,
        hidden_states: uses.optional_output(named!(args.hidden_states), tokens * model.architecture.width, 16)?,
    };
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.forward(&uses, &forward, stream) }
}

engine_exports! {
    lm_engine(engine) from lm_config {
        workspace_size: lm_workspace_size,
        precompile: lm_precompile,
        /// The model must be loaded.
        create: lm_create,
        destroy: lm_destroy,
        last_error: lm_last_error,
    }
    sizes {
        /// The bytes of one slot, a multiple of 256, or 0 for a bad config. Needs no GPU. Engines share slots if they
        /// have the same model and `max_context`. The layout is private: store a slot with `lm_slot_save`.
        lm_slot_size: |settings| settings.slot_layout().bytes(),
    }
}

compute_exports! {
    lm_engine(engine) with lm_forward_args {
        /// Appends any number of tokens to each sequence. On CUDA it only enqueues, so it can be captured in a graph.
        lm_prefill: forward(true),
        /// The same for one token each, which is faster.
        lm_decode: forward(false),
    }
}
