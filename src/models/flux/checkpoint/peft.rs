//! The settings that diffusers saves in the header of a LoRA file. They are those of PEFT's `LoraConfig`.

use super::listing::parse;
use crate::checkpoint::TensorFile;
use crate::host::{Error, Result};
use regex::RegexBuilder;
use serde_json::{Map, Value};

const NOTE: &str = "lora_adapter_metadata";
/// Under any of these, an adapter is more than a product that is added.
const VARIANTS: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
];
/// The others, such as PiSSA, also change the model's own weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// A model has about 500 linear layers.
const MOST_PATTERNS: usize = 2048;
const LONGEST_PATTERN: usize = 1024;
const LARGEST_COMPILED_PATTERN: usize = 1 << 20;

pub struct PeftConfig {
    what: String,
    fields: Map<String, Value>,
}

impl PeftConfig {
    pub fn of(file: &TensorFile) -> Result<Self> {
        let what = format!("{NOTE} of {}", file.path().display());
        let config = Self { fields: parse(&what, file.note(NOTE).unwrap_or("{}"))?, what };
        if let Some(field) = VARIANTS.into_iter().find(|field| config.is_set(field)) {
            return Err(config.refusal(field, "which would not be applied"));
        }
        match config.get("init_lora_weights").and_then(Value::as_str) {
            Some(start) if !PLAIN_STARTS.contains(&start) => {
                Err(config.refusal("init_lora_weights", "which needs a changed model"))
            }
            _ => Ok(config),
        }
    }

    /// What alpha is divided by.
    pub fn divisor(&self, rank: usize) -> f32 {
        if self.is_set("use_rslora") { (rank as f32).sqrt() } else { rank as f32 }
    }

    /// Of each of these modules. The first pattern that matches the end of its name decides.
    pub fn alphas(&self, modules: &[&str]) -> Result<Vec<Option<f32>>> {
        let mut alphas = vec![None; modules.len()];
        let wrong = || self.refusal("alpha_pattern", "which cannot be used");
        let patterns = self
            .get("alpha_pattern")
            .map(|patterns| patterns.as_object().filter(|patterns| patterns.len() <= MOST_PATTERNS).ok_or_else(wrong));
        for (pattern, alpha) in patterns.transpose()?.into_iter().flatten() {
            let compile =
                || RegexBuilder::new(&format!(r"(^|\.)({pattern})$")).size_limit(LARGEST_COMPILED_PATTERN).build().ok();
            let pattern = (pattern.len() <= LONGEST_PATTERN).then(compile).flatten().ok_or_else(wrong)?;
            let alpha = number(alpha).ok_or_else(wrong)?;
            for (module, chosen) in modules.iter().zip(&mut alphas) {
                *chosen = chosen.or_else(|| pattern.is_match(module).then_some(alpha));
            }
        }
        let usual = self
            .get("lora_alpha")
            .map(|alpha| number(alpha).ok_or_else(|| self.refusal("lora_alpha", "which is no finite number")));
        let usual = usual.transpose()?;
        Ok(alphas.into_iter().map(|alpha| alpha.or(usual)).collect())
    }

    /// A pipeline saves it under its part's name, and a model alone does not.
    fn get(&self, field: &str) -> Option<&Value> {
        self.fields.get(&format!("transformer.{field}")).or(self.fields.get(field)).filter(|value| !value.is_null())
    }

    fn is_set(&self, field: &str) -> bool {
        self.get(field).is_some_and(|value| *value != Value::Bool(false))
    }

    fn refusal(&self, field: &str, why: &str) -> Error {
        let value = self.get(field).unwrap_or(&Value::Null).to_string();
        error!(Unsupported, "{field} in {} is {value:.200}, {why}; use a plain LoRA", self.what)
    }
}

fn number(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32).filter(|number| number.is_finite())
}
