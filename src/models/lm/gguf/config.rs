//! GGUF's keys as the fields of config.json, so that each architecture has one reader and one set of limits.

use super::Family;
use crate::checkpoint::{Keys, TensorFile};
use crate::host::{Error, Result};
use crate::models::checks::{in_file, require, size};
use crate::models::lm::architecture::MOST_LAYERS;
use crate::models::lm::checkpoint::Config;
use crate::models::lm::{Architecture, granite, llama, mamba2, qwen};
use serde_json::{Map, Value, json};

pub struct Translation<'a> {
    keys: &'a Keys,
    /// Of the model's keys.
    prefix: &'a str,
    family: Family,
    config: Config,
    /// The key that each field came from.
    sources: Vec<(&'static str, String)>,
    /// Those of the multi-token head, which follow the model's.
    pub head_layers: usize,
}

impl<'a> Translation<'a> {
    pub fn of(keys: &'a Keys, prefix: &'a str, family: Family, tensors: &TensorFile) -> Result<Self> {
        let mut all = Self { keys, prefix, family, config: Config(Map::new()), sources: Vec::new(), head_layers: 0 };
        let (layers, width) = (all.layers()?, all.count("hidden_size", "embedding_length")?);
        all.set("vocab_size", tensors.shape("token_embd.weight")?[0]);
        all.sources.push(("vocab_size", "the length of token_embd.weight".into()));
        all.count("max_position_embeddings", "context_length")?;
        let epsilon = if family == Family::Mamba2 { "layer_norm_epsilon" } else { "rms_norm_eps" };
        all.set_from(epsilon, "attention.layer_norm_rms_epsilon", all.required("attention.layer_norm_rms_epsilon")?);
        all.refuse_unless("expert_count", 0.0, "0, since experts are not implemented")?;
        let has_conv_bias = tensors.names().iter().any(|name| name.ends_with(".ssm_conv1d.bias"));
        match family {
            Family::Llama => all.attention(width, "intermediate_size")?,
            Family::Qwen => all.qwen(width)?,
            Family::Granite => all.granite(width, layers, has_conv_bias)?,
            Family::Mamba2 => {
                all.set("use_conv_bias", has_conv_bias);
                all.recurrent(["n_groups", "num_heads", "state_size", "head_dim", "conv_kernel"])?;
            }
        }
        Ok(all)
    }

    /// Errors name the keys.
    pub fn read(&self, check: impl FnOnce(&Architecture) -> Result) -> Result<Architecture> {
        let read = match self.family {
            Family::Llama => llama::read,
            Family::Qwen => qwen::read,
            Family::Granite => granite::read,
            Family::Mamba2 => mamba2::read,
        };
        let key_of =
            |word: &str| self.sources.iter().find(|(field, _)| *field == word).map_or(word, |(_, key)| key).to_owned();
        in_file(self.keys.path(), || {
            read(&self.config).and_then(|model| check(&model).map(|()| model)).map_err(|cause| {
                let words = Vec::from_iter(cause.message.split(' ').map(key_of));
                Error { message: words.join(" "), status: cause.status }
            })
        })
    }

    /// How many the model itself has.
    fn layers(&mut self) -> Result<usize> {
        let (key, blocks) = (self.key("block_count"), self.keys.required(&self.key("block_count"), Keys::count)?);
        self.head_layers = self.keys.count(&self.key("nextn_predict_layers"))?.unwrap_or(0);
        let layers = blocks.saturating_sub(self.head_layers);
        in_file(self.keys.path(), || {
            size(&key, blocks, MOST_LAYERS)?;
            require(layers > 0, &key, blocks, "more than nextn_predict_layers")
        })?;
        self.set("num_hidden_layers", layers);
        self.set("mtp_num_hidden_layers", self.head_layers);
        Ok(layers)
    }

    /// With RoPE, and the MLP's width under this field.
    fn attention(&mut self, width: usize, mlp_field: &'static str) -> Result {
        self.count(mlp_field, "feed_forward_length")?;
        let heads = self.count("num_attention_heads", "attention.head_count")?;
        if self.keys.contains(&self.key("attention.head_count_kv")) {
            self.count("num_key_value_heads", "attention.head_count_kv")?;
        }
        let head_size = self.keys.count(&self.key("attention.key_length"))?.unwrap_or(width / heads.max(1));
        self.set_from("head_dim", "attention.key_length", head_size);
        self.refuse_unless("attention.value_length", head_size as f64, "attention.key_length")?;
        self.refuse_unless("attention.causal", 1.0, "true")?;
        self.refuse_unless("attention.sliding_window", 0.0, "0, since windows are not implemented")?;

        self.set_from("rope_theta", "rope.freq_base", self.optional("rope.freq_base")?);
        let turned = self.optional("rope.dimension_count")?.unwrap_or(head_size as f64);
        self.set("partial_rotary_factor", turned / head_size.max(1) as f64);
        self.sources.push(("partial_rotary_factor", self.key("rope.dimension_count over the size of a head")));
        self.refuse_unless("rope.scaling.attn_factor", 1.0, "1")?;
        let key = self.key("rope.scaling.type");
        let kind = self.keys.text(&key)?.unwrap_or("linear");
        in_file(self.keys.path(), || require(["none", "linear"].contains(&kind), &key, kind, "none or linear"))?;
        let factor = self.optional("rope.scaling.factor")?.or(self.optional("rope.scale_linear")?);
        if let Some(factor) = factor.filter(|&factor| factor != 0.0 && kind == "linear") {
            self.set("rope_scaling", json!({ "rope_type": "linear", "factor": factor }));
        }
        Ok(())
    }

    /// Takes the fields in the order of `Recurrent`'s, and gives the width of its result.
    fn recurrent(&mut self, [key_heads, heads, key_size, head_size, conv_width]: [&'static str; 5]) -> Result<usize> {
        self.count(key_heads, "ssm.group_count")?;
        self.count(key_size, "ssm.state_size")?;
        self.count(conv_width, "ssm.conv_kernel")?;
        let (heads, key) = (self.count(heads, "ssm.time_step_rank")?, self.key("ssm.inner_size"));
        let width = self.keys.required(&key, Keys::count)?;
        let is_whole = heads > 0 && width.is_multiple_of(heads);
        in_file(self.keys.path(), || require(is_whole, &key, width, "a multiple of ssm.time_step_rank"))?;
        self.set_from(head_size, "ssm.inner_size over ssm.time_step_rank", width / heads);
        Ok(width)
    }

    fn qwen(&mut self, width: usize) -> Result {
        self.attention(width, "intermediate_size")?;
        self.recurrent([
            "linear_num_key_heads",
            "linear_num_value_heads",
            "linear_key_head_dim",
            "linear_value_head_dim",
            "linear_conv_kernel_dim",
        ])?;
        let interval = self.keys.count(&self.key("full_attention_interval"))?;
        self.set_from("full_attention_interval", "full_attention_interval", interval);
        self.layer_types("attention.recurrent_layers", |is_recurrent| is_recurrent == 0.0)
    }

    fn granite(&mut self, width: usize, layers: usize, has_conv_bias: bool) -> Result {
        self.attention(width, "shared_intermediate_size")?;
        let inner =
            self.recurrent(["mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head", "mamba_d_conv"])?;
        self.set_from("mamba_expand", "ssm.inner_size over embedding_length", inner / width.max(1));
        self.set("mamba_conv_bias", has_conv_bias);
        self.set("num_local_experts", 0);
        let has_rope = self.keys.flag(&self.key("rope.scaling.finetuned"))? != Some(false);
        self.set("position_embedding_type", if has_rope { "rope" } else { "nope" });
        // To llama.cpp, a multiplier of 0 is none.
        let usual_scale = self.config.0["head_dim"].as_f64().map(|size| size.sqrt().recip());
        for (field, key, default) in [
            ("embedding_multiplier", "embedding_scale", None),
            ("residual_multiplier", "residual_scale", None),
            ("logits_scaling", "logit_scale", None),
            ("attention_multiplier", "attention.scale", usual_scale),
        ] {
            self.set_from(field, key, self.optional(key)?.filter(|&scale| scale != 0.0).or(default));
        }
        self.set("layer_types", vec!["attention"; layers]);
        self.layer_types("attention.head_count_kv", |kv_heads| kv_heads > 0.0)
    }

    /// From a key that has a number for each layer, if it is that.
    fn layer_types(&mut self, key: &str, attends: fn(f64) -> bool) -> Result {
        let (keys, whole_key) = (self.keys, self.key(key));
        if let Some(numbers) = keys.numbers(&whole_key)?.filter(|numbers| numbers.len() > 1) {
            let layers = numbers.len().saturating_sub(self.head_layers).min(MOST_LAYERS + 1);
            let kinds = numbers.take(layers).map(|number| if attends(number) { "attention" } else { "mamba" });
            self.set_from("layer_types", key, Vec::from_iter(kinds));
        }
        Ok(())
    }

    /// A key may have a count for each layer. Those that have any must agree.
    fn count(&mut self, field: &'static str, key: &str) -> Result<usize> {
        let (keys, whole_key) = (self.keys, self.key(key));
        let mut counts = keys.required(&whole_key, Keys::numbers)?.filter(|&count| count != 0.0);
        let count = keys.whole(&whole_key, counts.next().unwrap_or(0.0))?;
        if let Some(other) = counts.find(|&other| other != count as f64) {
            in_file(keys.path(), || require(false, &whole_key, [count as f64, other], "the same in every layer"))?;
        }
        self.set_from(field, key, count);
        Ok(count)
    }

    /// For a key that may be absent, and has no effect at this value.
    fn refuse_unless(&self, key: &str, neutral: f64, wanted: &str) -> Result {
        let value = self.optional(key)?.unwrap_or(neutral);
        in_file(self.keys.path(), || require(value == neutral, &self.key(key), format_args!("{value}"), wanted))
    }

    fn optional(&self, key: &str) -> Result<Option<f64>> {
        self.keys.number(&self.key(key))
    }

    fn required(&self, key: &str) -> Result<f64> {
        self.keys.required(&self.key(key), Keys::number)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.prefix)
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.config.0.insert(field.into(), value.into());
    }

    fn set_from(&mut self, field: &'static str, key: &str, value: impl Into<Value>) {
        self.sources.push((field, self.key(key)));
        self.set(field, value);
    }
}
