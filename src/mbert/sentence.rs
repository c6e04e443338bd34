//! What a sentence-transformers folder adds to the encoder: modules, text length and prompts.

use super::architecture::Architecture;
use super::{Pooling, Summary};
use crate::checkpoint::{module_folder, read_json, read_optional_json};
use crate::error::Result;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The chain of modules.json.
pub struct Modules {
    /// Holds config.json, the weights and the tokenizer.
    pub encoder_folder: PathBuf,
    pooling_folder: Option<PathBuf>,
    normalise: bool,
}

pub struct Sentence {
    pub summary: Summary,
    /// Where texts are cut, special tokens included.
    pub max_length: usize,
    pub lower_case: bool,
    pools_prompt: bool,
    prompts: BTreeMap<String, Option<String>>,
    default_prompt: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ModuleEntry {
    path: String,
    r#type: String,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct PoolingFile {
    pooling_mode: Option<OneOrMany>,
    pooling_mode_cls_token: bool,
    pooling_mode_max_tokens: bool,
    pooling_mode_mean_tokens: bool,
    pooling_mode_mean_sqrt_len_tokens: bool,
    pooling_mode_weightedmean_tokens: bool,
    pooling_mode_lasttoken: bool,
    include_prompt: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a name or a list of names")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct TransformerFile {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct TokenizerFile {
    /// A float, since "no limit" is saved as 1e30.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct PromptsFile {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

impl Modules {
    /// A folder without modules.json is a bare encoder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("modules.json");
        let Some(entries) = read_optional_json::<Vec<ModuleEntry>>(&path)? else {
            return Ok(Self { encoder_folder: folder.into(), pooling_folder: None, normalise: false });
        };
        // The classes have moved between packages, so only the first and last parts of their paths count.
        let classes: Vec<_> = entries
            .iter()
            .map(|entry| entry.r#type.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next()))
            .collect();
        ensure!(
            matches!(
                classes[..],
                [Some("Transformer"), Some("Pooling")] | [Some("Transformer"), Some("Pooling"), Some("Normalize")]
            ),
            Unsupported,
            "{} lists {:?}, which is not supported; it must be Transformer, Pooling and optionally Normalize",
            path.display(),
            entries.iter().map(|entry| &entry.r#type).collect::<Vec<_>>()
        );
        Ok(Self {
            encoder_folder: module_folder(folder, &entries[0].path)?,
            pooling_folder: Some(module_folder(folder, &entries[1].path)?),
            normalise: entries.len() == 3,
        })
    }
}

impl PoolingFile {
    fn pooling(&self, path: &Path) -> Result<Pooling> {
        let modes = [
            ("cls", Pooling::Cls, self.pooling_mode_cls_token),
            ("max", Pooling::Max, self.pooling_mode_max_tokens),
            ("mean", Pooling::Mean, self.pooling_mode_mean_tokens),
            ("mean_sqrt_len_tokens", Pooling::MeanSqrtLength, self.pooling_mode_mean_sqrt_len_tokens),
            ("weightedmean", Pooling::WeightedMean, self.pooling_mode_weightedmean_tokens),
            ("lasttoken", Pooling::Last, self.pooling_mode_lasttoken),
        ];
        let names: Vec<&str> = match &self.pooling_mode {
            Some(OneOrMany::One(name)) => vec![name],
            Some(OneOrMany::Many(names)) => names.iter().map(String::as_str).collect(),
            None if modes.iter().any(|mode| mode.2) => modes.iter().filter(|mode| mode.2).map(|mode| mode.0).collect(),
            None => vec!["mean"],
        };
        modes.iter().find(|mode| names == [mode.0]).map(|mode| mode.1).ok_or_else(|| {
            let known = modes.map(|mode| mode.0).join(", ");
            error!(
                Unsupported,
                "{}: pooling_mode is {names:?}, which is not supported; it must be one of {known}",
                path.display()
            )
        })
    }
}

impl Sentence {
    pub fn read(folder: &Path, modules: &Modules, architecture: &Architecture) -> Result<Self> {
        let (mut summary, mut pools_prompt) = (Summary { pooling: Pooling::Mean, normalise: modules.normalise }, true);
        let (mut transformer, mut prompts) = (TransformerFile::default(), PromptsFile::default());
        // Without modules.json, sentence-transformers reads none of its other files either.
        if let Some(pooling_folder) = &modules.pooling_folder {
            let path = pooling_folder.join("config.json");
            let file: PoolingFile = read_json(&path)?;
            (summary.pooling, pools_prompt) = (file.pooling(&path)?, file.include_prompt.unwrap_or(true));
            transformer =
                read_optional_json(&modules.encoder_folder.join("sentence_bert_config.json"))?.unwrap_or_default();
            prompts = read_optional_json(&folder.join("config_sentence_transformers.json"))?.unwrap_or_default();
        }
        let tokenizer: TokenizerFile =
            read_optional_json(&modules.encoder_folder.join("tokenizer_config.json"))?.unwrap_or_default();
        let place = folder.display();
        if let Some(width) = prompts.truncate_dim {
            return Err(error!(
                Unsupported,
                "{place}: truncate_dim is {width}, which is not supported; it must be absent"
            ));
        }
        if let Some(side) = tokenizer.truncation_side.filter(|side| side != "right") {
            return Err(error!(
                Unsupported,
                "{place}: truncation_side is {side:?}, which is not supported; it must be \"right\""
            ));
        }
        let max_length = transformer.max_seq_length.or(tokenizer.model_max_length.map(|length| length as usize));
        ensure!(
            max_length != Some(0),
            BadFile,
            "{place}: max_seq_length or model_max_length is 0; it must be positive"
        );
        Ok(Self {
            summary,
            max_length: max_length.unwrap_or(usize::MAX).min(architecture.max_length),
            lower_case: transformer.do_lower_case,
            pools_prompt,
            prompts: prompts.prompts.unwrap_or_default(),
            default_prompt: prompts.default_prompt_name,
        })
    }

    /// The text to put before each input: `text`, else the prompt called `name`, else the default one.
    /// As in sentence-transformers, `query` and `document` always exist, and are empty unless defined.
    pub fn prompt<'a>(&'a self, text: Option<&'a str>, name: Option<&str>) -> Result<&'a str> {
        ensure!(text.is_none() || name.is_none(), InvalidArgument, "both prompt and prompt_name are set; give one");
        let prompt = match (text, name.or(self.default_prompt.as_deref())) {
            (Some(text), _) => text,
            (None, Some(name)) => {
                ensure!(
                    self.prompts.contains_key(name) || matches!(name, "query" | "document"),
                    InvalidArgument,
                    "prompt_name is {name:?}, but the checkpoint defines {:?}; use one of those, or give a prompt",
                    self.prompts.keys()
                );
                self.prompts.get(name).and_then(Option::as_deref).unwrap_or("")
            }
            (None, None) => "",
        };
        ensure!(
            self.pools_prompt || prompt.is_empty(),
            Unsupported,
            "the checkpoint sets include_prompt to false, which is not supported with a prompt; give an empty one"
        );
        Ok(prompt)
    }
}
