//! The tokenizers of CLIP and T5. As in transformers, their files give only the vocabulary: the steps are fixed.

use super::files::{malformed, read_json, read_optional_json, read_text};
use super::{Tokenizer, TokenizerConfig};
use crate::host::{Error, Location, Result, Room};
use serde_json::{Map, Value, json};
use std::path::Path;

const CLIP_WORDS: &str = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";
/// CLIP's has half a MiB.
const LARGEST_MERGES: u64 = 4 << 20;
/// What a merge takes as a JSON value, and a byte of any text once it is escaped.
const MERGE_BYTES: usize = 128;
const TEXT_BYTES: usize = 16;

pub struct PromptTokenizer {
    words: Tokenizer,
    start: Option<i32>,
    end: i32,
    padding: i32,
    /// What `tokenizer_config.json` says.
    pub max_length: Option<usize>,
}

impl PromptTokenizer {
    pub fn is_in(folder: &Location) -> Result<bool> {
        Ok(folder.join("tokenizer.json").exists()? || folder.join("vocab.json").exists()?)
    }

    /// From `tokenizer.json`, or else from `vocab.json` and `merges.txt`.
    pub fn clip(folder: &Location) -> Result<Self> {
        let (config, mut path) = (TokenizerConfig::read(folder)?, folder.join("tokenizer.json"));
        let (mut saved, _room) = match read_optional_json::<Map<_, _>>(&path)? {
            Some(saved) => (Value::Object(saved), None),
            None => {
                path = folder.join("vocab.json");
                let vocabulary: Value = read_json::<Map<_, _>>(&path)?.into();
                let text = read_text(folder.join("merges.txt").open()?, Some(LARGEST_MERGES))?;
                let room =
                    Room::reserve("reading merges.txt", text.lines().count() * MERGE_BYTES + text.len() * TEXT_BYTES)?;
                let merges = Value::from_iter(text.lines().filter(|line| !line.is_empty()));
                let model = Value::from_iter([("vocab", vocabulary), ("merges", merges)]);
                (Value::from_iter([("model", model)]), Some(room))
            }
        };
        if !saved["model"]["vocab"].is_object() || !saved["model"]["merges"].is_array() {
            return Err(malformed(path.path(), &"CLIP's tokenizer is a BPE, and this is none"));
        }
        let end = "<|endoftext|>";
        let roles = [("bos_token", "<|startoftext|>"), ("eos_token", end), ("pad_token", end), ("unk_token", end)];
        let [start, end, padding, unknown] = roles.map(|(role, usual)| named(&config, role).unwrap_or(usual));
        let mut whole = json!({
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "NFC"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}, {"type": "Lowercase"},
            ]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
            ]},
            "model": {"type": "BPE", "unk_token": unknown, "continuing_subword_prefix": "", "end_of_word_suffix": "</w>"},
        });
        for part in ["vocab", "merges"] {
            whole["model"][part] = saved["model"][part].take();
        }
        Self::of(path.path(), [whole, saved], &config, &roles, (Some(start), end, padding))
    }

    /// From `tokenizer.json`.
    pub fn t5(folder: &Location) -> Result<Self> {
        let (config, path) = (TokenizerConfig::read(folder)?, folder.join("tokenizer.json"));
        let mut saved = Value::Object(read_json(&path)?);
        if !saved["model"]["vocab"].is_array() {
            return Err(malformed(path.path(), &"T5's tokenizer is a Unigram, and this is none"));
        }
        let steps = saved["normalizer"]["normalizers"].as_array().into_iter().flatten().chain([&saved["normalizer"]]);
        let mut whole = json!({
            "normalizer": steps.into_iter().find(|step| step["type"] == "Precompiled"),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "WhitespaceSplit"},
                {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true},
            ]},
            "model": {"type": "Unigram", "unk_id": 2},
        });
        whole["model"]["vocab"] = saved["model"]["vocab"].take();
        let roles = [("eos_token", "</s>"), ("pad_token", "<pad>"), ("unk_token", "<unk>")];
        let [end, padding, _] = roles.map(|(role, usual)| named(&config, role).unwrap_or(usual));
        Self::of(path.path(), [whole, saved], &config, &roles, (None, end, padding))
    }

    fn of(
        path: &Path,
        [mut whole, mut saved]: [Value; 2],
        config: &TokenizerConfig,
        roles: &[(&str, &str)],
        (start, end, padding): (Option<&str>, &str, &str),
    ) -> Result<Self> {
        if let Some(side) = config.others.get("padding_side").filter(|&side| side != "right") {
            let file = path.with_file_name("tokenizer_config.json");
            let file = file.display();
            return Err(error!(
                Unsupported,
                "{file}: padding_side is {side}, which is not supported; it must be \"right\""
            ));
        }
        whole["added_tokens"] =
            Some(saved["added_tokens"].take()).filter(|tokens| !tokens.is_null()).unwrap_or(json!([]));
        let mut words = Tokenizer::parse(path, &whole.to_string(), config, false)?;
        words.add_special(roles.iter().filter(|(role, _)| named(config, role).is_none()).map(|&(_, usual)| usual))?;
        let id = |token: &str| {
            let id = words.id_of(token).and_then(|id| i32::try_from(id).ok());
            id.ok_or_else(|| malformed(path, &format_args!("it lacks the token {token:?}")))
        };
        let (start, end, padding) = (start.map(id).transpose()?, id(end)?, id(padding)?);
        Ok(Self { words, start, end, padding, max_length: config.max_length })
    }

    /// The tokens that even an empty text has.
    pub fn framing(&self) -> usize {
        1 + usize::from(self.start.is_some())
    }

    /// Fills `ids`, which must have room for the framing, with the text's tokens and then padding. Returns how many are
    /// not padding, and whether the text had more. `name` is the text's in errors.
    pub fn fill(&self, (name, text): (&str, &str), ids: &mut [i32]) -> Result<(usize, bool)> {
        let kept = ids.len() - self.framing();
        let _room = self.words.reserve("", &[(text, None)], kept, 1)?;
        let tokens = self.words.tokens("", (text, None), kept, false);
        let tokens = tokens.map_err(|cause| Error { message: format!("{name} {cause}"), ..cause })?;
        let framed = self.start.iter().chain(&tokens.ids).chain([&self.end]).chain(std::iter::repeat(&self.padding));
        ids.iter_mut().zip(framed).for_each(|(place, &id)| *place = id);
        Ok((tokens.ids.len() + self.framing(), tokens.is_cut))
    }
}

fn named<'a>(config: &'a TokenizerConfig, role: &str) -> Option<&'a str> {
    config.named_tokens().find(|&(name, _)| name == role).map(|(_, token)| token)
}
