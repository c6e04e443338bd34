//! Text to token ids through `tokenizer.json`, reading no more of a text than its truncation keeps.

use super::files::{malformed, read_text};
use super::tokenizer_limits;
use crate::error::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams, truncate_encodings};

/// Tokens near the end of a prefix may differ from the whole text's. This many are not trusted.
const UNSETTLED_TOKENS: usize = 64;
/// A first guess that suffices for ordinary text.
const BYTES_PER_TOKEN: usize = 6;
/// Published tokenizers put two to four special tokens around a text.
const MOST_FRAMING: usize = 256;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// How many special tokens frame a text.
    pub framing: usize,
    /// How many frame a pair of texts.
    pub pair_framing: usize,
}

/// The tokens of the start of a text.
struct Prefix {
    encoding: Encoding,
    /// How many bytes of the text were read.
    bytes: usize,
    is_whole: bool,
}

/// The ids of a text or of a pair.
pub struct Tokens {
    pub ids: Vec<i32>,
    /// On request, the bytes of its text that each token covers. Empty for the framing and the prompt.
    pub spans: Vec<[i64; 2]>,
}

impl Tokenizer {
    /// The most that is read of one text: 64 bytes a token, or 256 KiB. Only a longer text can be refused.
    pub fn byte_limit(max_length: usize) -> usize {
        (64 * max_length).max(256 << 10)
    }

    /// The file's own padding and truncation are switched off.
    pub fn open(path: &Path, lower_case: bool) -> Result<Self> {
        let text = read_text(path, None)?;
        tokenizer_limits::check(path, &text)?;
        let inner = caught(|| {
            let mut inner: tokenizers::Tokenizer = text.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            if lower_case {
                let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned()).collect();
                inner.with_normalizer(Some(Sequence::new(steps)))?;
            }
            Ok(inner)
        })
        .map_err(|cause| malformed(path, &cause))?;
        let framing = |pair| inner.get_post_processor().map_or(0, |framing| framing.added_tokens(pair));
        let most = framing(false).max(framing(true));
        ensure!(
            most <= MOST_FRAMING,
            Unsupported,
            "{} puts {most} special tokens around a text, and the limit is {MOST_FRAMING}; use another copy",
            path.display()
        );
        Ok(Self { framing: framing(false), pair_framing: framing(true), inner })
    }

    /// The ids of `prompt` followed by `text`, cut on the right to `max_length` with the framing kept.
    /// Call this inside an engine's thread pool. An error is the end of a sentence about the text.
    pub fn encode(&self, prompt: &str, text: &str, max_length: usize) -> Result<Vec<i32>> {
        Ok(self.tokens(prompt, (text, None), max_length, false)?.ids)
    }

    /// The same for a text or a pair, of which the longer is cut first.
    pub fn tokens(
        &self,
        prompt: &str,
        (text, second): (&str, Option<&str>),
        max_length: usize,
        with_spans: bool,
    ) -> Result<Tokens> {
        let kept = max_length.saturating_sub(if second.is_some() { self.pair_framing } else { self.framing });
        let limit = Self::byte_limit(max_length);
        let enough = |prompt, text| {
            let mut bytes = (kept + UNSETTLED_TOKENS) * BYTES_PER_TOKEN;
            loop {
                let prefix = self.prefix(prompt, text, bytes, with_spans)?;
                if prefix.is_whole || prefix.encoding.len() >= kept + UNSETTLED_TOKENS {
                    return Ok(prefix);
                }
                ensure!(
                    bytes < limit,
                    InvalidArgument,
                    "has only {} tokens in its first {limit} bytes; shorten it",
                    prefix.encoding.len()
                );
                bytes = (4 * bytes).min(limit);
            }
        };
        let (mut first, mut other) = (enough(prompt, text)?, second.map(|second| enough("", second)).transpose()?);
        if let (Some(other), Some(second)) = (&mut other, second) {
            // When both are cut to half of an odd number, the longer keeps one token more. Read on to see which it is.
            while kept % 2 == 1 && !first.is_known_shorter_than(other) && !other.is_known_shorter_than(&first) {
                let can_grow = |prefix: &Prefix| !prefix.is_whole && prefix.bytes < limit;
                let (prefix, prompt, text) = match (can_grow(&first), can_grow(other)) {
                    (true, both) if !both || first.bytes <= other.bytes => (&mut first, prompt, text),
                    (_, true) => (&mut *other, "", second),
                    _ => break,
                };
                *prefix = self.prefix(prompt, text, (4 * prefix.bytes).min(limit), with_spans)?;
            }
        }
        let tokens =
            self.frame(first.encoding, other.map(|other| other.encoding), kept, with_spans.then_some(prompt.len()))?;
        if tokens.ids.len() > max_length {
            return Err(faulty(&format_args!("its post_processor gives {} tokens of {max_length}", tokens.ids.len())));
        }
        Ok(tokens)
    }

    /// How many tokens a text starts with because of this prompt: its own and the framing before them.
    pub fn prompt_tokens(&self, prompt: &str, max_length: usize) -> Result<usize> {
        let ids = self.encode("", prompt, max_length)?;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_special = |&id: &i32| added.get(&(id as u32)).is_some_and(|token| token.special);
        Ok(ids.len() - usize::from(ids.last().is_some_and(is_special)))
    }

    fn prefix(&self, prompt: &str, text: &str, bytes: usize, with_spans: bool) -> Result<Prefix> {
        let joined = [prompt, &text[..text.floor_char_boundary(bytes)]].concat();
        let encoding =
            attempt(
                || if with_spans { self.inner.encode(joined, false) } else { self.inner.encode_fast(joined, false) },
            )?;
        Ok(Prefix { encoding, bytes, is_whole: bytes >= text.len() })
    }

    /// Cuts to `kept` tokens and adds the framing. With `prompt_bytes`, also gives the spans.
    fn frame(
        &self,
        mut first: Encoding,
        mut second: Option<Encoding>,
        kept: usize,
        prompt_bytes: Option<usize>,
    ) -> Result<Tokens> {
        let rule = TruncationParams { max_length: kept, direction: TruncationDirection::Right, ..Default::default() };
        (first, second) = attempt(|| truncate_encodings(first, second, &rule))?;
        for encoding in [Some(&mut first), second.as_mut()].into_iter().flatten() {
            encoding.take_overflowing();
        }
        let framed = attempt(|| self.inner.post_process(first, second, true))?;
        let spans = prompt_bytes.map_or(vec![], |prompt| {
            let span = |(&(start, end), which): (&(usize, usize), Option<usize>)| {
                [start, end].map(|byte| byte.saturating_sub(if which == Some(1) { 0 } else { prompt }) as i64)
            };
            framed.get_offsets().iter().zip(framed.get_sequence_ids()).map(span).collect()
        });
        Ok(Tokens { ids: framed.get_ids().iter().map(|&id| id as i32).collect(), spans })
    }
}

impl Prefix {
    /// How many of the tokens are also the whole text's.
    fn settled(&self) -> usize {
        self.encoding.len().saturating_sub(if self.is_whole { 0 } else { UNSETTLED_TOKENS })
    }

    fn is_known_shorter_than(&self, other: &Self) -> bool {
        self.is_whole && self.encoding.len() < other.settled()
    }
}

fn faulty(cause: &dyn std::fmt::Display) -> Error {
    error!(BadFile, "cannot be tokenised by tokenizer.json ({cause}); use another copy of that")
}

/// The tokenizers crate panics on some inconsistent files.
fn caught<T>(step: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err("its parts disagree".into()))
}

/// Some faults of a file show only on some texts.
fn attempt<T>(step: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    caught(step).map_err(|cause| faulty(&cause))
}
