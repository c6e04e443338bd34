//! `lm_`: prompts, and the calls on text that need only an opened model.

use super::model::lm_model;
use super::sample::lm_sampling;
use crate::abi::buffers::{buffer, byte_count, optional_buffer};
use crate::abi::convert::{self, flag, optional_text, read_struct};
use crate::abi::guard::{guard, guard_status};
use crate::abi::handles;
use crate::checkpoint::{Dialogue, Generation, Messages};
use crate::host::{Result, in_range, try_with_capacity};
use crate::jobs::lm::Prompt;
use std::ffi::{CStr, c_char};

const MOST_MESSAGES: usize = 1 << 20;

/// These lie in an array, so they have no `struct_size`. For messages with other fields, see `messages_json`.
#[repr(C)]
pub struct lm_message {
    /// Such as "system", "user" or "assistant".
    pub role: *const c_char,
    pub content: *const c_char,
}

c_struct! {
    /// What a model is to go on from: exactly one of `messages`, `messages_json`, `text` and `token_ids`, in host
    /// memory, of at most 16 MiB. Whatever messages and variables hold stays text, and never becomes a control token.
    struct lm_prompt filled by lm_prompt_init(prompt) {
        /// `[message_count]`: the whole conversation so far, for the checkpoint's chat template.
        messages: *const lm_message,
        message_count: i64,
        /// The same as a JSON list of objects, which may also hold tool calls and lists of parts.
        messages_json: *const c_char,
        /// A JSON object of further variables for the template, such as {"enable_thinking": false}, `tools` or
        /// `documents`. Default: NULL.
        variables: *const c_char,
        /// Plain text, for the model to continue.
        text: *const c_char,
        /// Default: -1, for a text that ends with a NUL.
        text_bytes: i64 = -1,
        /// `[token_count]`, taken as they are.
        token_ids: *const i32,
        token_count: i64,
        /// For messages: 1 (the default) ends the prompt with the opening of the assistant's turn.
        add_generation_prompt: i32 = 1,
        /// For `text`: 1 (the default) adds what the tokenizer puts around a text, such as a start token.
        add_special_tokens: i32 = 1,
        /// For `text`: 1 lets it spell control tokens, such as `<|im_end|>`. Never set it for a user's text. Default: 0.
        parse_control_tokens: i32,
        /// Must be 0.
        reserved: i32,
    }
}

/// Gives `take` the checked prompt.
pub unsafe fn with_prompt<T>(prompt: *const lm_prompt, take: impl FnOnce(Prompt) -> Result<T>) -> Result<T> {
    // SAFETY: the calling rules: each array has its count of entries, and each text its length or a NUL.
    unsafe {
        let prompt = read_struct("prompt", prompt)?;
        let add_generation_prompt = flag(named!(prompt.add_generation_prompt))?;
        let (framed, has_control_tokens) =
            (flag(named!(prompt.add_special_tokens))?, flag(named!(prompt.parse_control_tokens))?);
        in_range("prompt.reserved", prompt.reserved, 0, 0)?;
        let (json, variables) =
            (optional_text(named!(prompt.messages_json))?, optional_text(named!(prompt.variables))?);
        let dialogue = |messages| Prompt::Dialogue(Dialogue { messages, variables, add_generation_prompt });
        let messages = plain_messages(&prompt)?;
        let ids = in_range("prompt.token_count", prompt.token_count, 0, i32::MAX as usize)?;
        let ids = buffer(named!(prompt.token_ids), ids, 4)?.as_slice();
        let given = [
            (!prompt.messages.is_null()).then(|| dialogue(Messages::Plain(&messages))),
            json.map(|json| dialogue(Messages::Json(json))),
            plain_text(&prompt)?.map(|text| Prompt::Plain { text, has_control_tokens, framed }),
            (!prompt.token_ids.is_null()).then_some(Prompt::Ids(ids)),
        ];
        let given = Vec::from_iter(given.into_iter().flatten());
        let [only] = given[..] else {
            let count = given.len();
            return Err(error!(
                InvalidArgument,
                "prompt sets {count} of messages, messages_json, text and token_ids; set one"
            ));
        };
        let has_messages = matches!(only, Prompt::Dialogue(_));
        ensure!(
            has_messages || variables.is_none(),
            InvalidArgument,
            "prompt.variables is set without messages; make it NULL"
        );
        ensure!(
            !has_messages || !has_control_tokens,
            InvalidArgument,
            "prompt.parse_control_tokens is 1, but a message always stays text; make it 0, or pass text"
        );
        take(only)
    }
}

unsafe fn plain_messages<'a>(prompt: &lm_prompt) -> Result<Vec<(&'a str, &'a str)>> {
    let count = in_range("prompt.message_count", prompt.message_count, 0, MOST_MESSAGES)?;
    let mut messages = try_with_capacity(count)?;
    // SAFETY: the calling rules.
    let given = unsafe { buffer::<lm_message>(named!(prompt.messages), count, align_of::<usize>())?.as_slice() };
    for (index, message) in given.iter().enumerate() {
        // SAFETY: the calling rules.
        let text = |field, text| unsafe { required_text(format_args!("prompt.messages[{index}].{field}"), text) };
        messages.push((text("role", message.role)?, text("content", message.content)?));
    }
    Ok(messages)
}

pub unsafe fn required_text<'a>(name: impl std::fmt::Display, text: *const c_char) -> Result<&'a str> {
    ensure!(!text.is_null(), InvalidArgument, "{name} is NULL; pass a string");
    // SAFETY: the host's strings end with a NUL and last for the call.
    convert::utf8(name, unsafe { CStr::from_ptr(text) }.to_bytes())
}

unsafe fn plain_text<'a>(prompt: &lm_prompt) -> Result<Option<&'a str>> {
    // SAFETY: the calling rules.
    unsafe {
        if prompt.text_bytes == -1 {
            return optional_text(named!(prompt.text));
        }
        let bytes = byte_count("prompt.text_bytes", prompt.text_bytes as u64)?;
        let text = optional_buffer(named!(prompt.text), bytes, 1)?;
        text.map(|text| convert::utf8("prompt.text", text.as_slice())).transpose()
    }
}

/// Copies a call's result, unless `target` is NULL.
unsafe fn give<T: Copy>(values: &[T], target: (&str, *mut T), capacity: usize) -> Result {
    let (capacity, count) = (byte_count("capacity", capacity as u64)?, values.len());
    if let Some(target) = optional_buffer(target, count, align_of::<T>())? {
        ensure!(capacity >= count, InvalidArgument, "capacity is {capacity}, but the result needs {count}");
        // SAFETY: the calling rules; the size and alignment were checked.
        unsafe { target.as_mut_slice() }.copy_from_slice(values);
    }
    Ok(())
}

/// Returns how many ids a prompt has, or -1. Unless `token_ids` is NULL, it is host memory with room for `capacity` ids,
/// and receives them all. Needs no loaded weights. Messages are rendered on a thread of its own, which it joins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_tokenize(
    model: *const lm_model,
    prompt: *const lm_prompt,
    token_ids: *mut i32,
    capacity: usize,
) -> i64 {
    // SAFETY: the calling rules. The ids are written once the prompt is no longer read.
    guard(-1, || unsafe {
        let model = handles::share("model", model)?;
        let (ids, _) = with_prompt(prompt, |prompt| model.encode(prompt, false))?;
        give(&ids, named!(token_ids), capacity).map(|()| ids.len() as i64)
    })
}

/// Returns how many bytes the text of `count` ids has, or -1. Unless `text` is NULL, it has room for `capacity` bytes,
/// and receives them all and a NUL. Bytes that are no UTF-8 become U+FFFD. Special tokens are left out, unless
/// `keep_special_tokens` is 1. Needs no loaded weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_detokenize(
    model: *const lm_model,
    token_ids: *const i32,
    count: i64,
    keep_special_tokens: i32,
    text: *mut c_char,
    capacity: usize,
) -> i64 {
    // SAFETY: the calling rules. The text is written once the ids are no longer read.
    guard(-1, || unsafe {
        let (model, count) = (handles::share("model", model)?, in_range("count", count, 0, i32::MAX as usize)?);
        let ids = buffer(named!(token_ids), count, 4)?.as_slice();
        model.check_ids(ids)?;
        let mut decoded = model.text()?.decode(ids, flag(named!(keep_special_tokens))?)?;
        let length = decoded.len();
        decoded
            .try_reserve_exact(1)
            .map_err(|_| error!(OutOfMemory, "there is no host memory for the text; free some"))?;
        decoded.push('\0');
        give(decoded.as_bytes(), ("text", text.cast()), capacity).map(|()| length as i64)
    })
}

/// Returns how many tokens end a reply, or -1: all that the checkpoint's configs and its tokenizer name.
/// Unless `token_ids` is NULL, it is host memory with room for `capacity` ids, and receives them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_model_end_tokens(model: *const lm_model, token_ids: *mut i32, capacity: usize) -> i64 {
    guard(-1, || {
        let model = handles::share("model", model)?;
        let ids = &model.generation.end_tokens;
        // SAFETY: the calling rules.
        unsafe { give(ids, named!(token_ids), capacity) }.map(|()| ids.len() as i64)
    })
}

/// Fills `sampling`, in host memory, as generation_config.json or the GGUF file says. That is greedy unless the first
/// sets `do_sample`, or the second a temperature.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lm_model_get_sampling(model: *const lm_model, sampling: *mut lm_sampling) -> i32 {
    guard_status(|| {
        let Generation { temperature, top_k, top_p, min_p, repetition_penalty, .. } =
            handles::share("model", model)?.generation;
        let (seed, presence_penalty, reply_start, reserved) = (0, 0.0, 0, 0);
        let value = lm_sampling {
            seed,
            temperature,
            top_k,
            top_p,
            min_p,
            presence_penalty,
            repetition_penalty,
            reply_start,
            reserved,
        };
        buffer::<lm_sampling>(named!(sampling), 1, align_of::<lm_sampling>())?;
        // SAFETY: the calling rules; the pointer was checked.
        unsafe { sampling.write(value) };
        Ok(())
    })
}
