//! A tokenizer's pre-tokenizer, with regular expressions of its own.
//!
//! The tokenizers crate keeps those of `ByteLevel` and `Whitespace` in statics, whose scratch grows with every thread and
//! script that they meet. A host that reloads the library would lose all of that each time.

use serde::Deserialize;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    Normalizer, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior, normalizers,
};

/// GPT-2's rule for words.
const BYTE_LEVEL_WORD: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const WORD_OR_PUNCTUATION: &str = r"\w+|[^\w\s]+";

#[derive(Deserialize)]
#[serde(try_from = "PreTokenizerWrapper")]
pub struct Splitter(Vec<Step>);

enum Step {
    LeadingSpace,
    Split(PreTokenizerWrapper),
    /// Writes each byte as a printable character.
    SpellBytes,
}

impl TryFrom<PreTokenizerWrapper> for Splitter {
    type Error = tokenizers::Error;

    fn try_from(saved: PreTokenizerWrapper) -> tokenizers::Result<Self> {
        let split = |pattern: &str, behaviour, invert| {
            Split::new(SplitPattern::Regex(pattern.into()), behaviour, invert).map(|split| Step::Split(split.into()))
        };
        let mut steps = Vec::new();
        match saved {
            PreTokenizerWrapper::Sequence(sequence) => {
                for inner in sequence {
                    steps.extend(Self::try_from(inner)?.0);
                }
            }
            PreTokenizerWrapper::ByteLevel(options) => {
                steps.extend(options.add_prefix_space.then_some(Step::LeadingSpace));
                if options.use_regex {
                    steps.push(split(BYTE_LEVEL_WORD, SplitDelimiterBehavior::Isolated, false)?);
                }
                steps.push(Step::SpellBytes);
            }
            PreTokenizerWrapper::Whitespace(_) => {
                steps.push(split(WORD_OR_PUNCTUATION, SplitDelimiterBehavior::Removed, true)?);
            }
            other => steps.push(Step::Split(other)),
        }
        Ok(Self(steps))
    }
}

impl PreTokenizer for Splitter {
    fn pre_tokenize(&self, text: &mut PreTokenizedString) -> tokenizers::Result<()> {
        self.0.iter().try_for_each(|step| match step {
            Step::LeadingSpace => text.normalize(|piece| {
                if !piece.get().starts_with(' ') {
                    piece.prepend(" ");
                }
                Ok(())
            }),
            Step::Split(split) => split.pre_tokenize(text),
            Step::SpellBytes => text.normalize(|piece| normalizers::ByteLevel.normalize(piece)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::sample::random_bits;
    use tokenizers::pre_tokenizers::{
        byte_level::ByteLevel, digits::Digits, sequence::Sequence, whitespace::Whitespace,
    };
    use tokenizers::{OffsetReferential, OffsetType};

    fn pieces(splitter: &impl PreTokenizer, text: &str) -> Vec<(String, (usize, usize))> {
        let mut text = PreTokenizedString::from(text);
        text.split(|_, whole| Ok([whole])).and_then(|()| splitter.pre_tokenize(&mut text)).unwrap();
        let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        splits.into_iter().map(|(piece, span, _)| (piece.into(), span)).collect()
    }

    #[test]
    fn random_texts_split_as_the_crate_splits_them() {
        const PARTS: [&str; 14] =
            [" ", "  ", "\n", "\t", "'s", "'ll", "tide", "Größe", "潮", "42", "?!", "_", "e\u{301}", "🌊"];
        let byte_level = |space, regex| PreTokenizerWrapper::from(ByteLevel::new(space, true, regex));
        let nested = Sequence::new(vec![Digits::new(true).into(), byte_level(true, true)]);
        for saved in [byte_level(false, true), byte_level(true, false), Whitespace.into(), nested.into()] {
            let own = Splitter::try_from(saved.clone()).unwrap();
            for seed in 0..500 {
                let text: String =
                    (0..seed % 12).map(|at| PARTS[random_bits(seed, at) as usize % PARTS.len()]).collect();
                assert_eq!(pieces(&own, &text), pieces(&saved, &text), "{text:?}");
            }
        }
    }
}
