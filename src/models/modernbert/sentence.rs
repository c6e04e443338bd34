//! What a sentence-transformers folder says besides its modules: text length, prompts, and how results end.

use super::architecture::Architecture;
use super::modules::Modules;
use crate::checkpoint::{TokenizerConfig, read_optional_json};
use crate::host::{Location, Result};
use crate::models::checks::{in_file, require};
use crate::ops::Activation;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::collections::BTreeMap;

pub struct Sentence {
    /// Where texts are cut, special tokens included.
    pub max_length: usize,
    pub lower_case: bool,
    pub truncate_dim: Option<usize>,
    pub score_activation: Option<Activation>,
    prompts: BTreeMap<String, Option<String>>,
    default_prompt: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct TransformerFile {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
    transformer_task: Option<String>,
    modality_config: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct ModelFile {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
    activation_fn: Option<String>,
}

impl TransformerFile {
    /// Each of these changes the tokens or the model in a way that is not implemented.
    const REFUSED: [&str; 10] = [
        "processing_kwargs",
        "query_length",
        "document_length",
        "query_expansion",
        "model_args",
        "model_kwargs",
        "config_args",
        "config_kwargs",
        "tokenizer_args",
        "processor_kwargs",
    ];

    fn check(&self) -> Result {
        let task = self.transformer_task.as_deref().unwrap_or("feature-extraction");
        let known = matches!(task, "feature-extraction" | "sequence-classification");
        require(known, "transformer_task", task, "feature-extraction or sequence-classification")?;
        for modality in self.modality_config.iter().flat_map(Map::keys) {
            require(modality == "text", "a key of modality_config", modality, "\"text\"")?;
        }
        for (field, value) in self.others.iter().filter(|(field, _)| Self::REFUSED.contains(&field.as_str())) {
            // sentence-transformers drops that key, too.
            let is_empty = value.as_object().is_some_and(|map| map.keys().all(|key| key == "trust_remote_code"));
            require(value.is_null() || is_empty, field, format_args!("{value}"), "absent")?;
        }
        Ok(())
    }
}

fn read_if<T: DeserializeOwned + Default>(wanted: bool, path: &Location) -> Result<T> {
    Ok(if wanted { read_optional_json(path)? } else { None }.unwrap_or_default())
}

impl Sentence {
    pub fn read(
        folder: &Location,
        modules: &Modules,
        architecture: &Architecture,
        tokenizer: &TokenizerConfig,
    ) -> Result<Self> {
        let path = modules.encoder_folder.join("sentence_bert_config.json");
        let transformer: TransformerFile = read_if(modules.listed, &path)?;
        in_file(path.path(), || transformer.check())?;

        let max_length = transformer.max_seq_length.or(tokenizer.max_length);
        ensure!(
            max_length != Some(0),
            BadFile,
            "{}: max_seq_length or model_max_length is 0; it must be positive",
            folder.display()
        );

        let path = folder.join("config_sentence_transformers.json");
        let model: ModelFile = read_if(modules.listed, &path)?;
        let score_activation = in_file(path.path(), || {
            require(model.truncate_dim != Some(0), "truncate_dim", 0, "positive")?;
            model.activation_fn.map(|class| Activation::of_class("activation_fn", &class)).transpose()
        })?;
        Ok(Self {
            max_length: max_length.unwrap_or(usize::MAX).min(architecture.max_length),
            lower_case: transformer.do_lower_case,
            truncate_dim: model.truncate_dim,
            score_activation,
            prompts: model.prompts.unwrap_or_default(),
            default_prompt: model.default_prompt_name,
        })
    }

    /// The text to put before each input: `text`, else the prompt called `name`, else the default one.
    /// As in sentence-transformers, `query` and `document` always exist, and are empty unless defined.
    pub fn prompt<'a>(&'a self, text: Option<&'a str>, name: Option<&str>) -> Result<&'a str> {
        ensure!(text.is_none() || name.is_none(), InvalidArgument, "both prompt and prompt_name are set; give one");
        let (None, Some(name)) = (text, name.or(self.default_prompt.as_deref())) else { return Ok(text.unwrap_or("")) };
        let spellings: &[&str] = if name == "document" { &["document", "passage", "corpus"] } else { &[name] };
        let prompt = spellings.iter().find_map(|&spelling| self.prompts.get(spelling));
        ensure!(
            prompt.is_some() || matches!(name, "query" | "document"),
            InvalidArgument,
            "prompt_name is {name:?}, but the checkpoint defines {:?}; use one of those, or give a prompt",
            self.prompts.keys()
        );
        Ok(prompt.and_then(Option::as_deref).unwrap_or(""))
    }
}
