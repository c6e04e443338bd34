//! A tokenizer's pre-tokenizer, with regular expressions of its own.
//!
//! The tokenizers crate keeps those of `ByteLevel` and `Whitespace` in statics, whose scratch grows with every thread
//! and script that they meet. A host that reloads the library would lose all of that each time.

use super::byte_level::{self, ByteLevelWords};
use serde::Deserialize;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    Normalizer, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior, normalizers,
};

const WORD_OR_PUNCTUATION: &str = r"\w+|[^\w\s]+";

#[derive(Deserialize)]
#[serde(try_from = "PreTokenizerWrapper")]
pub struct Splitter {
    steps: Vec<Step>,
    /// A quicker way to the same words, if the steps are just GPT-2's.
    pub plain_words: Option<ByteLevelWords>,
}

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
        let (mut steps, mut plain_words) = (Vec::new(), None);
        match saved {
            PreTokenizerWrapper::Sequence(sequence) => {
                for inner in sequence {
                    steps.extend(Self::try_from(inner)?.steps);
                }
            }
            PreTokenizerWrapper::ByteLevel(options) => {
                steps.extend(options.add_prefix_space.then_some(Step::LeadingSpace));
                if options.use_regex {
                    steps.push(split(byte_level::WORD, SplitDelimiterBehavior::Isolated, false)?);
                    plain_words = (!options.add_prefix_space).then(ByteLevelWords::new).transpose()?;
                }
                steps.push(Step::SpellBytes);
            }
            PreTokenizerWrapper::Whitespace(_) => {
                steps.push(split(WORD_OR_PUNCTUATION, SplitDelimiterBehavior::Removed, true)?);
            }
            other => steps.push(Step::Split(other)),
        }
        Ok(Self { steps, plain_words })
    }
}

impl PreTokenizer for Splitter {
    fn pre_tokenize(&self, text: &mut PreTokenizedString) -> tokenizers::Result<()> {
        self.steps.iter().try_for_each(|step| match step {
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

    /// Of telling parts, and of any characters of the first few scripts.
    fn random_text(seed: u64) -> String {
        const PARTS: [&str; 16] = [
            " ", "  ", "\n", "\t", "\u{a0}", "\u{3000}", "'s", "'ll", "tide", "Größe", "潮", "42", "?!", "_",
            "e\u{301}", "🌊",
        ];
        let part = |bits: u64| match (bits % 20, bits >> 8) {
            (16 | 17, code) => char::from(code as u8).into(),
            (18 | 19, code) => char::from_u32((code % 0x3100) as u32).unwrap().into(),
            (index, _) => String::from(PARTS[index as usize]),
        };
        (0..seed % 12).map(|at| part(xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed))).collect()
    }

    #[test]
    fn plain_words_are_the_crates() {
        let saved = PreTokenizerWrapper::from(ByteLevel::new(false, true, true));
        let words = Splitter::try_from(saved.clone()).unwrap().plain_words.unwrap();
        for text in (0..20_000).map(random_text) {
            let mut found = Vec::new();
            let keep = |word: &str| {
                found.push(word.to_owned());
                Ok(())
            };
            words.for_each(&text, keep).unwrap();
            assert_eq!(found, Vec::from_iter(pieces(&saved, &text).into_iter().map(|piece| piece.0)), "{text:?}");
        }
    }

    #[test]
    fn random_texts_split_as_the_crate_splits_them() {
        let byte_level = |space, regex| PreTokenizerWrapper::from(ByteLevel::new(space, true, regex));
        let nested = Sequence::new(vec![Digits::new(true).into(), byte_level(true, true)]);
        for saved in [byte_level(false, true), byte_level(true, false), Whitespace.into(), nested.into()] {
            let own = Splitter::try_from(saved.clone()).unwrap();
            for seed in 0..500 {
                let text = random_text(seed);
                assert_eq!(pieces(&own, &text), pieces(&saved, &text), "{text:?}");
            }
        }
    }
}
