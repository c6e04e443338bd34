//! A language model's Hugging Face folder or GGUF file.

use super::{Architecture, gguf, granite, llama, mamba2, qwen};
use crate::checkpoint::{Keys, TensorFile, read_python_json};
use crate::host::{Location, Precision, Result};
use crate::models::checks::{in_file, one_of, unsupported};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::sync::Arc;

/// An object of config.json.
#[derive(serde::Deserialize)]
pub(super) struct Config(pub Map<String, Value>);

impl Config {
    /// Those of its fields that `T` has. Errors name the one that is wrong.
    pub fn fields<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.0).map_err(|cause| error!(BadFile, "it is malformed: {cause}"))
    }
}

type Read = fn(&Config) -> Result<Architecture>;

const ARCHITECTURES: [(&str, Read); 5] = [
    ("llama", llama::read),
    ("qwen3_5", qwen::read_text_part),
    ("qwen3_5_text", qwen::read),
    ("granitemoehybrid", granite::read),
    ("mamba2", mamba2::read),
];

pub struct Checkpoint {
    pub architecture: Arc<Architecture>,
    pub tensors: Arc<TensorFile>,
}

impl Checkpoint {
    /// Reads the config, and the names and shapes of the tensors. `check` may refuse the config.
    pub fn read(folder: &Location, check: impl FnOnce(&Architecture) -> Result) -> Result<Self> {
        let path = folder.join("config.json");
        let config: Config = read_python_json(&path)?;
        let mut architecture = in_file(path.path(), || {
            if config.0.get("quantization_config").is_some_and(|scheme| !scheme.is_null()) {
                return Err(unsupported("quantization_config", "given", "absent: use a checkpoint in bf16 or f16"));
            }
            let kind = config.0.get("model_type").and_then(Value::as_str);
            if let Some(kind) = kind.filter(|kind| kind.contains("_moe")) {
                return Err(unsupported(
                    "model_type",
                    kind,
                    "that of a dense model, since experts are not implemented",
                ));
            }
            let architecture = one_of("model_type", kind.unwrap_or_default(), kind, &ARCHITECTURES)?(&config)?;
            check(&architecture).map(|()| architecture)
        })?;
        let tensors = Arc::new(TensorFile::open_in(folder)?);
        // transformers keeps a whole Qwen3.5's names when it saves the text part of one.
        if tensors.contains("model.language_model.embed_tokens.weight") {
            architecture.names.body = "model.language_model";
        }
        Ok(Self { architecture: architecture.into(), tensors })
    }

    /// The same for a GGUF file.
    pub fn of_gguf(keys: &Keys, tensors: TensorFile, check: impl FnOnce(&Architecture) -> Result) -> Result<Self> {
        let (architecture, tensors) = gguf::read(keys, tensors, check)?;
        Ok(Self { architecture: architecture.into(), tensors: tensors.into() })
    }

    /// The 16-bit type that loses least of the weights.
    pub fn half(&self) -> Precision {
        let names = &self.architecture.names;
        let stored = self.tensors.precision(&format!("{}.{}.weight", names.body, names.embedding));
        stored.ok().filter(|&stored| stored == Precision::F16).unwrap_or(Precision::Bf16)
    }

    /// Whether the file has any of the decoder's matrices quantised.
    pub fn has_blocks(&self) -> bool {
        self.matrices().any(|name| matches!(self.tensors.blocks(&name), Ok(Some(_))))
    }

    /// Whether it has any that are not.
    pub fn has_plain_matrices(&self) -> bool {
        self.matrices().any(|name| matches!(self.tensors.blocks(&name), Ok(None)))
    }

    fn matrices(&self) -> impl Iterator<Item = String> {
        self.used_tensors().filter(|name| matches!(self.tensors.shape(name), Ok([_, _])))
    }

    /// The names of the tensors that the decoder uses.
    pub fn used_tensors(&self) -> impl Iterator<Item = String> {
        self.tensors.names().into_iter().filter(|name| !has_no_effect(name))
    }
}

/// Qwen3.5's vision tower and multi-token head, and tables of RoPE, which the architecture has taken in.
pub(super) fn has_no_effect(tensor: &str) -> bool {
    tensor.starts_with("model.visual.")
        || tensor.starts_with("mtp.")
        || tensor.ends_with(".rotary_emb.inv_freq")
        || tensor == gguf::ROPE_DIVISORS
}
