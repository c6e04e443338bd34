//! `lm_chat_`: conversations in a frame loop.

use super::engine::{lm_config, settings};
use super::text::{lm_prompt, required_text, with_prompt};
use crate::abi::buffers::{buffer, byte_count, optional_buffer, sized_buffer};
use crate::abi::convert::{Growable, check_struct, flag, read_struct, write_struct};
use crate::abi::guard::{destroy, guard};
use crate::abi::handles;
use crate::host::{Result, in_range, try_collect};
use crate::jobs::lm::{Chat, Reply, Rules, mask_words};
use crate::ops::sample;
use std::ffi::{c_char, c_void};
use std::sync::Mutex;

const MOST_STOPS: usize = 256;
const LONGEST_STOP: usize = 1024;

handle! {
    /// Conversations with one model, numbered from 0, and an engine of their own. One call at a time.
    lm_chat(chat) = Mutex<Chat>
}

c_struct! {
    /// How one reply is drawn, and where it ends. Pointers are to host memory.
    struct lm_turn filled by lm_turn_init(turn) {
        /// 0 only reads the prompt, for later turns to reuse. Default: -1, for as many as the context holds.
        max_new_tokens: i64 = -1,
        /// With the same seed, the same prompt gets the same reply. Default: 0.
        seed: u64,
        /// These five are as in `lm_sampling`. Default for each: -1, for that of `lm_model_get_sampling`.
        temperature: f32 = -1.0,
        top_k: i32 = -1,
        top_p: f32 = -1.0,
        min_p: f32 = -1.0,
        repetition_penalty: f32 = -1.0,
        /// Is subtracted once from the logit of each token of the reply so far. Default: 0.
        presence_penalty: f32,
        /// `[stop_count]`: at most 256 strings of 1 to 1,024 bytes. The reply ends before the first that it completes.
        stop: *const *const c_char,
        stop_count: i64,
        /// `[(vocabulary_size + 31) / 32]`: token t may be drawn if bit t % 32 of word t / 32 is set.
        /// Default: NULL, for all.
        allowed: *const u32,
        /// 1 goes on past the model's end tokens. Default: 0.
        ignore_end_tokens: i32,
        /// 0 reads the whole prompt afresh, so that not even its rounding depends on earlier turns. Default: 1.
        reuse: i32 = 1,
        /// The most drafts that a step verifies, below the config's `max_window`. They come from the multi-token head if
        /// that is loaded, and else from the text so far. They change no token. Default: -1, for `max_window` - 1.
        drafts: i64 = -1,
    }
}

c_struct! {
    /// A reply so far. Its pointers last until the conversation's next poll, wait, turn or load.
    struct lm_reply {
        /// What has come since the last poll, in whole UTF-8 characters and with a NUL after it. It may be empty.
        /// Text that could be the start of a stop string comes only once it is known not to be.
        piece: *const c_char,
        piece_bytes: i64,
        /// All the pieces so far, with a NUL after them: the content of the assistant's message in the next turn.
        text: *const c_char,
        text_bytes: i64,
        /// `[token_count]`: all that were drawn, with any that ended the reply.
        token_ids: *const i32,
        token_count: i64,
        /// The length of the prompt, and how much of that did not have to be read again.
        prompt_tokens: i64,
        reused_tokens: i64,
        /// How many drafts were verified, and how many of `token_ids` were among those.
        drafted_tokens: i64,
        accepted_tokens: i64,
        /// An `lm_end`: 0 while the reply goes on.
        end: i32,
        reserved: i32,
    }
}

/// The guard of a call on a chat.
fn on_chat<T>(failure: T, chat: *mut lm_chat, body: impl FnOnce(&mut Chat) -> Result<T>) -> T {
    let broken = || error!(Internal, "an earlier call on the chat had an internal error; create another");
    guard(failure, || handles::exclusively(chat, |chat| body(&mut *chat.lock().map_err(|_| broken())?)))
}

unsafe fn rules(turn: &lm_turn, chat: &Chat) -> Result<Rules> {
    let model = chat.model();
    let (defaults, or) = (&model.generation, |given: f32, default| if given == -1.0 { default } else { given });
    let sampling = sample::Settings {
        seed: turn.seed,
        temperature: or(turn.temperature, defaults.temperature),
        top_k: if turn.top_k == -1 { defaults.top_k } else { turn.top_k },
        top_p: or(turn.top_p, defaults.top_p),
        min_p: or(turn.min_p, defaults.min_p),
        repetition_penalty: or(turn.repetition_penalty, defaults.repetition_penalty),
        presence_penalty: turn.presence_penalty,
        ..sample::Settings::default()
    };
    sampling.check()?;
    let allowed = optional_buffer::<u32>(named!(turn.allowed), mask_words(model.architecture.vocabulary), 4)?;
    // SAFETY: the calling rules.
    let allowed = allowed.map(|mask| try_collect(unsafe { mask.as_slice() }.iter().copied())).transpose()?;
    let rules = Rules {
        sampling,
        allowed,
        max_new_tokens: match turn.max_new_tokens {
            -1 => usize::MAX,
            given => in_range("turn.max_new_tokens, unless -1,", given, 0, i64::MAX as usize)?,
        },
        ignores_end_tokens: flag(named!(turn.ignore_end_tokens))?,
        reuses: flag(named!(turn.reuse))?,
        drafts: match turn.drafts {
            -1 => chat.most_drafts(),
            given => in_range("turn.drafts, which config.max_window bounds,", given, 0, chat.most_drafts())?,
        },
    };
    let allows_any = (0..model.drawable() as i32).any(|token| rules.allows(token));
    ensure!(allows_any, InvalidArgument, "turn.allowed allows no token; allow at least one");
    Ok(rules)
}

unsafe fn stops(turn: &lm_turn) -> Result<Vec<String>> {
    let count = in_range("turn.stop_count", turn.stop_count, 0, MOST_STOPS)?;
    let copy = |(index, &stop): (usize, &*const c_char)| {
        // SAFETY: the calling rules.
        let stop = unsafe { required_text(format_args!("turn.stop[{index}]"), stop) }?;
        in_range(format_args!("the length of turn.stop[{index}] in bytes"), stop.len() as u64, 1, LONGEST_STOP)?;
        Ok(stop.into())
    };
    // SAFETY: the calling rules.
    unsafe { buffer(named!(turn.stop), count, align_of::<usize>())?.as_slice() }.iter().enumerate().map(copy).collect()
}

/// Fills the host's struct from what `poll` gives. A bad struct is refused first, so that no text is lost.
unsafe fn report<'a>(
    target: *mut lm_reply,
    struct_size: usize,
    poll: impl FnOnce() -> Result<&'a mut Reply>,
) -> Result<i32> {
    check_struct("reply", target, || struct_size as u64)?;
    let reply = poll()?;
    let (text, seen) = reply.transcript.show()?;
    reply.polled_ids = reply.ids.len();
    let value = lm_reply {
        piece: text[seen..].as_ptr().cast(),
        piece_bytes: (text.len() - seen) as i64,
        text: text.as_ptr().cast(),
        text_bytes: text.len() as i64,
        token_ids: reply.ids.as_ptr(),
        token_count: reply.ids.len() as i64,
        prompt_tokens: reply.prompt_tokens as i64,
        reused_tokens: reply.reused_tokens as i64,
        drafted_tokens: reply.drafted_tokens as i64,
        accepted_tokens: reply.accepted_tokens as i64,
        end: reply.end as i32,
        ..lm_reply::DEFAULT
    };
    // SAFETY: the calling rules.
    unsafe { write_struct("reply", target, struct_size, &value) }.map(|()| 0)
}

/// The bytes that `lm_chat_create` needs, or 0 for a bad config. Needs no GPU, and no loaded weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_memory_size(config: *const lm_config) -> usize {
    // SAFETY: the calling rules.
    guard(0, || Chat::memory_size(&settings(&unsafe { read_struct("config", config) }?)?))
}

/// Makes `max_sequences` conversations of up to `max_context` tokens each, as `lm_create` makes an engine. The model
/// must be loaded. `memory` is memory of its device, aligned to 256. It may hold anything now, and is the chat's alone
/// until it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_create(
    config: *const lm_config,
    memory: *mut c_void,
    memory_size: usize,
) -> *mut lm_chat {
    // SAFETY: the calling rules; the memory's size and alignment are checked.
    guard(std::ptr::null_mut(), || unsafe {
        let settings = settings(&read_struct("config", config)?)?;
        let memory = sized_buffer(named!(memory), memory_size, Chat::memory_size(&settings)?, "lm_chat_memory_size")?;
        Ok(handles::insert(Mutex::new(Chat::start(settings, memory)?)))
    })
}

/// Waits for a step that is still running.
#[unsafe(no_mangle)]
pub extern "C" fn lm_chat_destroy(chat: *mut lm_chat) -> i32 {
    destroy(chat)
}

/// Asks for a reply to `prompt`, which holds the whole conversation so far. Steps will read only the part of it that
/// neither this conversation nor another has read. `turn` may be NULL, for the defaults.
///
/// It tokenises, but does not wait for the device. It fails and changes nothing if the last reply has not ended, if the
/// template refuses the messages, or if the prompt leaves no room in the context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_begin(
    chat: *mut lm_chat,
    conversation: i32,
    prompt: *const lm_prompt,
    turn: *const lm_turn,
) -> i32 {
    // SAFETY: the calling rules.
    on_chat(-1, chat, |chat| unsafe {
        let turn = if turn.is_null() { lm_turn::DEFAULT } else { read_struct("turn", turn)? };
        let (index, rules, stops) = (chat.index(conversation)?, rules(&turn, chat)?, stops(&turn)?);
        with_prompt(prompt, |prompt| chat.begin(index, prompt, rules, stops)).map(|()| 0)
    })
}

/// Advances the conversations by at most `budget` tokens, and at most the greater of the config's `max_tokens` and
/// `max_sequences`: one for each reply, then prompts, and the rest for drafts. Returns how many it took, or -1. That is
/// 0 if there is nothing to do, or while the step before is still running. On CUDA it only enqueues, but cannot be
/// captured.
#[unsafe(no_mangle)]
pub extern "C" fn lm_chat_step(chat: *mut lm_chat, budget: i64, stream: *mut c_void) -> i64 {
    on_chat(-1, chat, |chat| Ok(chat.step(in_range("budget", budget, 0, i64::MAX as usize)?, stream.into())? as i64))
}

/// Fills `reply`, whose sizeof is `struct_size`, with what the finished steps have drawn. Never waits. It fails if the
/// turn has, as when the model overflows; the conversation can then begin another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_poll(
    chat: *mut lm_chat,
    conversation: i32,
    reply: *mut lm_reply,
    struct_size: usize,
) -> i32 {
    on_chat(-1, chat, |chat| {
        let index = chat.index(conversation)?;
        // SAFETY: the calling rules.
        unsafe { report(reply, struct_size, || chat.poll(index)) }
    })
}

/// For a program without a frame loop: steps until this conversation has a new token or its reply has ended, and then
/// polls it. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_wait(
    chat: *mut lm_chat,
    conversation: i32,
    reply: *mut lm_reply,
    struct_size: usize,
    stream: *mut c_void,
) -> i32 {
    on_chat(-1, chat, |chat| {
        let index = chat.index(conversation)?;
        // SAFETY: the calling rules.
        unsafe { report(reply, struct_size, || chat.wait(index, stream.into())) }
    })
}

/// Ends the conversation's reply at once, if it has one that goes on. The work done so far stays of use. Never waits.
#[unsafe(no_mangle)]
pub extern "C" fn lm_chat_cancel(chat: *mut lm_chat, conversation: i32) -> i32 {
    on_chat(-1, chat, |chat| chat.index(conversation).map(|index| chat.cancel(index)).map(|()| 0))
}

/// Writes the work of a conversation whose reply has ended, as `lm_slot_save` does, to host memory with room for
/// `capacity` bytes. Returns how many it has written, or 0. With NULL for `bytes`, it only counts them. The messages
/// are yours to save. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_save(
    chat: *mut lm_chat,
    conversation: i32,
    bytes: *mut c_void,
    capacity: usize,
    stream: *mut c_void,
) -> usize {
    on_chat(0, chat, |chat| {
        let (index, capacity) = (chat.index(conversation)?, byte_count("capacity", capacity as u64)?);
        let size = chat.saved_size(index, stream.into())?;
        match optional_buffer(named!(bytes), capacity.min(size), 1)? {
            // SAFETY: the calling rules.
            Some(bytes) => chat.save(index, unsafe { bytes.as_mut_slice() }, stream.into()),
            None => Ok(size),
        }
    })
}

/// Gives a conversation the work in `size` bytes from `lm_chat_save` or `lm_slot_save`, for its next turn to reuse. It
/// fails and changes nothing where `lm_slot_load` would, or if the last reply has not ended. Waits for the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_chat_load(
    chat: *mut lm_chat,
    conversation: i32,
    bytes: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> i32 {
    on_chat(-1, chat, |chat| {
        let (index, bytes) = (chat.index(conversation)?, buffer(named!(bytes), byte_count("size", size as u64)?, 1)?);
        // SAFETY: the calling rules.
        chat.load(index, unsafe { bytes.as_slice() }, stream.into()).map(|()| 0)
    })
}
