//! A tokenizer's model, which turns a word into tokens, with a cache of its own.
//!
//! The tokenizers crate keeps that of a BPE in a thread-local, which must never be on a host's thread. Only its builder
//! can leave it out, so a BPE is read here.

use once_cell::race::OnceBox;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{Model, ModelWrapper, Result, Token};
use xxhash_rust::xxh3::xxh3_64;

/// A word may have any place of one set, and keeps it. So the first ones stay, which are mostly the common ones.
const SETS: usize = 1 << 13;
const WAYS: usize = 4;
const LONGEST_CACHED: usize = 48;

pub struct Words {
    model: ModelWrapper,
    /// Empty unless it is a BPE. It has no lock that a fork could leave held.
    cache: Box<[[OnceBox<Cached>; WAYS]]>,
}

struct Cached {
    word: Box<str>,
    /// Each id, and the bytes of the word that it covers.
    tokens: Box<[(u32, [u16; 2])]>,
}

/// Without `dropout`, which is for training and would make a text's tokens random.
#[derive(Deserialize)]
struct SavedBpe {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is neither a text nor a pair of them")]
enum Merge {
    Pair(String, String),
    /// Both, with a space between them.
    Line(String),
}

impl SavedBpe {
    fn build(self) -> Result<BPE> {
        let pair = |merge| match merge {
            Merge::Pair(first, second) => Some(Ok((first, second))),
            Merge::Line(line) if line.starts_with("#version") => None,
            Merge::Line(line) => Some(match line.split_once(' ') {
                Some((first, second)) if !second.contains(' ') => Ok((first.into(), second.into())),
                _ => Err(format!("the merge {line:?} is not of two tokens").into()),
            }),
        };
        let mut builder = BPE::builder()
            .cache_capacity(0)
            .vocab_and_merges(self.vocab, self.merges.into_iter().filter_map(pair).collect::<Result<_>>()?)
            .fuse_unk(self.fuse_unk.unwrap_or(false))
            .byte_fallback(self.byte_fallback.unwrap_or(false))
            .ignore_merges(self.ignore_merges.unwrap_or(false));
        if let Some(token) = self.unk_token {
            builder = builder.unk_token(token);
        }
        if let Some(prefix) = self.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix);
        }
        if let Some(suffix) = self.end_of_word_suffix {
            builder = builder.end_of_word_suffix(suffix);
        }
        builder.build()
    }
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let saved = Value::deserialize(deserializer)?;
        // Old files do not name their model.
        if saved.get("merges").is_none() || saved["type"].as_str().is_some_and(|name| name != "BPE") {
            return Ok(Self { model: ModelWrapper::deserialize(saved).map_err(Error::custom)?, cache: Box::default() });
        }
        let model = SavedBpe::deserialize(saved).map_err(Error::custom)?.build().map_err(Error::custom)?;
        Ok(Self { model: model.into(), cache: (0..SETS).map(|_| Default::default()).collect() })
    }
}

impl Model for Words {
    type Trainer = <ModelWrapper as Model>::Trainer;

    fn tokenize(&self, word: &str) -> Result<Vec<Token>> {
        let set = self.cache.get(xxh3_64(word.as_bytes()) as usize % SETS).filter(|_| word.len() <= LONGEST_CACHED);
        let places = || set.into_iter().flatten();
        if let Some(cached) = places().map_while(OnceBox::get).find(|cached| *cached.word == *word) {
            let token = |&(id, [start, end]): &(u32, [u16; 2])| {
                Token::new(id, self.model.id_to_token(id).unwrap_or_default(), (start.into(), end.into()))
            };
            return Ok(cached.tokens.iter().map(token).collect());
        }
        let tokens = self.model.tokenize(word)?;
        if let Some(free) = places().find(|place| place.get().is_none()) {
            let compact =
                |token: &Token| Some((token.id, [token.offsets.0.try_into().ok()?, token.offsets.1.try_into().ok()?]));
            if let Some(tokens) = tokens.iter().map(compact).collect() {
                // Another thread may have been quicker.
                let _ = free.set(Box::new(Cached { word: word.into(), tokens }));
            }
        }
        Ok(tokens)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.model.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.model.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.model.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.model.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.model.save(folder, prefix)
    }

    fn get_trainer(&self) -> Self::Trainer {
        self.model.get_trainer()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_bpe_with_any_options_gives_the_crates_tokens_also_from_the_cache() {
        for options in 0..128u32 {
            let has = |bit: u32| options >> bit & 1 != 0;
            let (prefix, suffix) = (has(0).then_some("#"), has(1).then_some("$"));
            let pieces = ["a", "b", "ab", "#a", "#b", "a$", "b$", "#b$", "ab$", "aba", "?", "<0x63>"];
            let second = format!("{}b", prefix.unwrap_or(""));
            let saved = json!({
                "type": "BPE", "continuing_subword_prefix": prefix, "end_of_word_suffix": suffix,
                "unk_token": has(2).then_some("?"), "fuse_unk": has(3), "byte_fallback": has(4), "ignore_merges": has(5),
                "vocab": HashMap::<_, _>::from_iter(pieces.into_iter().zip(0..)),
                "merges": if has(6) { json!([["a", second]]) } else { json!(["#version: 0.2", format!("a {second}")]) },
            })
            .to_string();
            let (ours, theirs) = (serde_json::from_str::<Words>(&saved), serde_json::from_str::<ModelWrapper>(&saved));
            let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
            for seed in (0..256usize).chain(0..256) {
                let word = String::from_iter((0..1 + seed % 4).map(|at| ['a', 'b', 'c', 'é'][seed >> (2 * at) & 3]));
                assert_eq!(ours.tokenize(&word).unwrap(), theirs.tokenize(&word).unwrap(), "{word} with {saved}");
            }
        }
    }
}
