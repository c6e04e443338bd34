//! What a checkpoint's configs say about generating: where a reply ends, and how its tokens are drawn.

use super::Keys;
use super::files::{read_optional_json, read_python_json};
use crate::host::{Location, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::path::Path;

/// Settings of transformers' `generate` that have no counterpart here, each with the value at which it does nothing.
const UNAPPLIED: [(&str, f64); 13] = [
    ("bad_words_ids", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("presence_penalty", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
    ("suppress_tokens", 0.0),
    ("typical_p", 1.0),
];

pub struct Generation {
    /// Sorted.
    pub end_tokens: Vec<i32>,
    /// 0 unless the file asks for sampling.
    pub temperature: f32,
    /// 0 for all.
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    /// The settings that the file has, and that have no effect.
    pub unapplied: Vec<&'static str>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an id or a list of ids")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ConfigFile {
    eos_token_id: Option<Ids>,
    text_config: Option<Box<ConfigFile>>,
}

#[derive(Deserialize, Default)]
#[serde(expecting = "an object")]
struct GenerationFile {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Generation {
    /// Unites the end tokens of both configs with the tokenizer's. Those outside the `vocabulary` are never drawn, and
    /// are left out.
    pub fn read(folder: &Location, vocabulary: usize, tokenizers_ends: &[u32]) -> Result<Self> {
        let (config, path) =
            (read_python_json::<ConfigFile>(&folder.join("config.json"))?, folder.join("generation_config.json"));
        let mut file: GenerationFile = read_optional_json(&path)?.unwrap_or_default();
        let of_text = config.text_config.and_then(|text| text.eos_token_id);
        let named = [config.eos_token_id, of_text, file.eos_token_id.take()].into_iter().flatten();
        let named = named.flat_map(|ids| match ids {
            Ids::One(id) => vec![id],
            Ids::Several(ids) => ids,
        });
        Self::new(path.path(), &file, united(named, tokenizers_ends, vocabulary))
    }

    /// The same for a GGUF file, which asks for sampling by giving a temperature.
    pub fn of_gguf(keys: &Keys, vocabulary: usize, tokenizers_ends: &[u32]) -> Result<Self> {
        let named = ["eos", "eot", "eom"].map(|role| keys.number(&format!("tokenizer.ggml.{role}_token_id")));
        let named = named.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().map(|id| id as i64);
        let setting = |name| Result::Ok(keys.number(&format!("general.sampling.{name}"))?.map(|value| value as f32));
        let file = GenerationFile {
            do_sample: Some(setting("temp")?.is_some()),
            temperature: setting("temp")?,
            top_k: setting("top_k")?.map(|count| count as i32),
            top_p: setting("top_p")?,
            min_p: setting("min_p")?,
            repetition_penalty: setting("penalty_repeat")?,
            ..GenerationFile::default()
        };
        let mut generation = Self::new(keys.path(), &file, united(named, tokenizers_ends, vocabulary))?;
        for key in ["general.sampling.mirostat", "general.sampling.xtc_probability"] {
            generation.unapplied.extend(keys.number(key)?.filter(|&value| value != 0.0).map(|_| key));
        }
        Ok(generation)
    }

    fn new(path: &Path, file: &GenerationFile, end_tokens: Vec<i32>) -> Result<Self> {
        let number = |field: &str, value: Option<f32>, default: f32, low: f32, high: f32| {
            let value = value.unwrap_or(default);
            let file = path.display();
            ensure!(
                (low..=high).contains(&value),
                BadFile,
                "{file}: {field} is {value}; it must be from {low} to {high}"
            );
            Ok(value)
        };
        let is_set = |&(field, neutral): &(&str, f64)| match file.others.get(field) {
            None | Some(Value::Null) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(value) => value.as_f64() != Some(neutral),
        };
        let temperature = number("temperature", file.temperature, 1.0, 0.0, 1e3)?;
        Ok(Self {
            end_tokens,
            temperature: if file.do_sample == Some(true) { temperature } else { 0.0 },
            top_k: file.top_k.unwrap_or(0).max(0),
            top_p: number("top_p", file.top_p, 1.0, 1e-9, 1.0)?,
            min_p: number("min_p", file.min_p, 0.0, 0.0, 1.0)?,
            repetition_penalty: number("repetition_penalty", file.repetition_penalty, 1.0, 1e-6, 1e6)?,
            unapplied: UNAPPLIED.into_iter().filter(is_set).map(|(field, _)| field).collect(),
        })
    }
}

fn united(named: impl Iterator<Item = i64>, tokenizers: &[u32], vocabulary: usize) -> Vec<i32> {
    let known = named.chain(tokenizers.iter().map(|&id| id.into())).filter(|id| (0..vocabulary as i64).contains(id));
    let mut all = Vec::from_iter(known.map(|id| id as i32));
    all.sort_unstable();
    all.dedup();
    all
}
