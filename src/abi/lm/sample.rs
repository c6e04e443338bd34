//! `lm_`: drawing tokens.

use super::engine::{batch, lm_engine};
use crate::cuda::Stream;
use crate::host::Result;
use crate::jobs::lm::{Engine, Sample, mask_words};
use crate::ops::sample::Settings;
use std::ffi::c_void;
use std::mem::offset_of;

/// How one sequence's token is drawn. The order is: repetition penalty, presence penalty, the call's mask, temperature,
/// top-k, top-p, min-p. Each filter keeps ties.
///
/// These lie in an array on the device, so they have no `struct_size`, and no init call. For plain greedy decoding,
/// `top_p` and `repetition_penalty` are 1, and all else is 0.
#[repr(C)]
pub struct lm_sampling {
    /// Any number. A draw's noise depends only on this and on the slot's length.
    pub seed: u64,
    /// Divides the logits: from 1e-6 to 1000. 0 takes the first of the likeliest tokens.
    pub temperature: f32,
    /// Keeps so many of the likeliest tokens. 0 keeps all.
    pub top_k: i32,
    /// Keeps the fewest of those that hold this share of their probability: above 0, up to 1.
    pub top_p: f32,
    /// Keeps those whose probability is at least this share of the likeliest one's: from 0 to 1.
    pub min_p: f32,
    /// Is subtracted once from the logit of each id in the slot from position `reply_start` on: from -1e6 to 1e6.
    pub presence_penalty: f32,
    /// Divides the logit of each id in the slot, or multiplies it if it is negative: from 1e-6 to 1e6.
    pub repetition_penalty: f32,
    /// 0 or more, such as the length of the prompt.
    pub reply_start: i32,
    /// Must be 0.
    pub reserved: i32,
}

macro_rules! assert_same_layout {
    ($($field:ident),*) => {
        const _: () = assert!(
            size_of::<lm_sampling>() == size_of::<Settings>()
                $(&& offset_of!(lm_sampling, $field) == offset_of!(Settings, $field))*
        );
    };
}

assert_same_layout!(seed, temperature, top_k, top_p, min_p, presence_penalty, repetition_penalty, reply_start);

c_struct! {
    /// Pointers are to dense memory of the engine's device that lasts until the work is done.
    struct lm_sample_args filled by lm_sample_args_init(args) {
        /// As in `lm_forward_args`. The slots give each sequence's tokens so far, and are left unchanged.
        slots: *mut c_void,
        slot_count: i64,
        /// `[sequences]`. -1 is padding, which gets the token -1 without a fault.
        slot_ids: *const i32,
        /// At most `max_sequences`.
        sequences: i64,
        /// `[sequences][vocabulary_size]`, left unchanged. Minus infinity rules a token out.
        logits: *const f32,
        /// `[sequences]`.
        sampling: *const lm_sampling,
        /// `[sequences][(vocabulary_size + 31) / 32]`: token t may be drawn if bit t % 32 of word t / 32 is set.
        /// Default: NULL, for all.
        allowed: *const u32,
        /// Receives `[sequences]`. An id that the model's tokenizer lacks is never drawn.
        token_ids: *mut i32,
        /// One word that gains `inlay_fault` bits, or NULL. A sequence with a bad slot, bad settings, a NaN or plus
        /// infinity among its logits, or no token left to draw gets the token -1.
        status: *mut u32,
    }
}

unsafe fn sample(engine: &Engine, args: &lm_sample_args, stream: Stream) -> Result {
    let mut uses = engine.uses();
    let batch = batch(engine, &mut uses, args.slots, args.slot_count, args.slot_ids, args.sequences, args.status)?;
    let (rows, vocabulary) = (batch.slot_ids.len, engine.settings.model.architecture.vocabulary);
    let sample = Sample {
        batch,
        logits: uses.input(named!(args.logits), rows * vocabulary, 4)?,
        settings: uses.input(named!(args.sampling), rows, 8)?,
        allowed: uses.optional_input(named!(args.allowed), rows * mask_words(vocabulary), 4)?,
        token_ids: uses.output(named!(args.token_ids), rows, 4)?,
    };
    // SAFETY: the calling rules, for buffers whose sizes and alignments were checked.
    unsafe { engine.sample(&uses, &sample, stream) }
}

compute_exports! {
    lm_engine(engine) with lm_sample_args {
        /// Draws each sequence's next token. On CUDA it only enqueues, so with `lm_decode` it makes a graph that feeds
        /// itself.
        lm_sample: sample,
    }
}
