//! From token ids back to bytes, one token at a time.

use super::{Tokenizer, byte_level};
use crate::host::Result;
use serde_json::{Value, json};
use tokenizers::Model;

/// How SentencePiece writes a space.
pub(super) const SPACE: &str = "▁";

/// The steps of Llama 2's decoder. The last drops the space that its normalizer puts before a text.
pub(super) fn sentence_piece_decoders() -> [Value; 4] {
    [
        json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
        json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}),
    ]
}

/// How a vocabulary writes its tokens.
#[derive(Clone, Copy)]
pub enum Spelling {
    ByteLevel,
    /// With a sign for the space, and tokens such as `<0x0A>` for single bytes.
    SentencePiece {
        drops_first_space: bool,
    },
}

impl Spelling {
    /// An error is the end of a sentence about `tokenizer.json`.
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let decoder = serde_json::to_value(tokenizer.inner.get_decoder()).unwrap_or_default();
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        if matches!(steps, [only] if only["type"] == "ByteLevel") {
            return Ok(Self::ByteLevel);
        }
        let pieces = sentence_piece_decoders();
        ensure!(
            steps == pieces || steps == &pieces[..3],
            Unsupported,
            "has the decoder {decoder}, which is neither ByteLevel nor Llama's; work with ids instead of text"
        );
        Ok(Self::SentencePiece { drops_first_space: steps == pieces })
    }

    /// Whether a space at the start of a text is only the tokenizer's own.
    pub fn drops_first_space(self) -> bool {
        matches!(self, Self::SentencePiece { drops_first_space: true })
    }

    /// Empty for an id that the tokenizer lacks, and for a special token unless `with_special`.
    pub fn bytes(self, tokenizer: &Tokenizer, id: u32, with_special: bool) -> Vec<u8> {
        if let Some(added) = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            return if added.special && !with_special { Vec::new() } else { added.content.clone().into() };
        }
        let token = tokenizer.inner.get_model().id_to_token(id).unwrap_or_default();
        match self {
            Self::ByteLevel => token.chars().map(byte_level::byte_of).collect::<Option<_>>().unwrap_or(token.into()),
            Self::SentencePiece { .. } => {
                let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
                byte.map_or_else(|| token.replace(SPACE, " ").into(), |byte| vec![byte])
            }
        }
    }
}
