//! Text to token ids through `tokenizer.json`, reading no more of a text than its truncation keeps.

use super::files::read_text;
use crate::error::Result;
use std::path::Path;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{PostProcessor, TruncationDirection};

/// Tokens near the end of a prefix may differ from the whole text's. This many are not trusted.
const UNSETTLED_TOKENS: usize = 64;
/// A first guess that suffices for ordinary text.
const BYTES_PER_TOKEN: usize = 6;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// How many special tokens frame a text.
    pub framing: usize,
}

impl Tokenizer {
    /// The most that is read of one text: 64 bytes a token, or 256 KiB. Only a longer text can be refused.
    pub fn byte_limit(max_length: usize) -> usize {
        (64 * max_length).max(256 << 10)
    }

    /// The file's own padding and truncation are switched off.
    pub fn open(path: &Path, lower_case: bool) -> Result<Self> {
        let malformed = |cause: &dyn std::fmt::Display| error!(BadFile, "{} is malformed: {cause}", path.display());
        let text = read_text(path, None)?;
        // The tokenizers crate panics on some inconsistent files.
        let parsed = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>());
        let mut inner = parsed.map_err(|_| malformed(&"its parts disagree"))?.map_err(|cause| malformed(&cause))?;
        inner.with_padding(None).with_truncation(None).map_err(|cause| malformed(&cause))?;
        if lower_case {
            let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned()).collect();
            inner.with_normalizer(Some(Sequence::new(steps))).map_err(|cause| malformed(&cause))?;
        }
        Ok(Self { framing: inner.get_post_processor().map_or(0, |framing| framing.added_tokens(false)), inner })
    }

    /// The ids of `prompt` followed by `text`, cut on the right to `max_length` with the framing kept.
    /// Call this inside an engine's thread pool. An error is the end of a sentence about the text.
    pub fn encode(&self, prompt: &str, text: &str, max_length: usize) -> std::result::Result<Vec<i32>, String> {
        let failed = |cause| format!("cannot be tokenised: {cause}");
        let (kept, limit) = (max_length.saturating_sub(self.framing), Self::byte_limit(max_length));
        let mut bytes = (kept + UNSETTLED_TOKENS) * BYTES_PER_TOKEN;
        loop {
            let prefix = &text[..text.floor_char_boundary(bytes)];
            let mut encoding = self.inner.encode_fast([prompt, prefix].concat(), false).map_err(failed)?;
            if prefix.len() == text.len() || encoding.len() >= kept + UNSETTLED_TOKENS {
                encoding.truncate(kept, 0, TruncationDirection::Right);
                encoding.take_overflowing();
                let framed = self.inner.post_process(encoding, None, true).map_err(failed)?;
                return Ok(framed.get_ids().iter().map(|&id| id as i32).collect());
            }
            if bytes >= limit {
                return Err(format!("has only {} tokens in its first {limit} bytes; shorten it", encoding.len()));
            }
            bytes = (4 * bytes).min(limit);
        }
    }
}
