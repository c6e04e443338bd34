//! The encoder's shape and math, from `config.json` in its old or new spelling.

use super::rope::RopeObject;
use crate::checkpoint::read_json;
use crate::host::{Location, Result};
use crate::models::checks::{in_file, require, size, unsupported};
use crate::ops::Activation;
use crate::ops::attention::{Heads, Rope};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub heads: Heads,
    pub rope: Rope,
}

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub max_length: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub norm_bias: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    /// At least one. All have the same number and size of heads.
    pub layers: Vec<Layer>,
}

config_file! {
    /// The fields that affect the encoder's output, with the defaults of transformers.
    #[serde(expecting = "an object")]
    struct ConfigFile {
        model_type: String = "modernbert".into(),
        vocab_size: usize = 50368,
        hidden_size: usize = 768,
        intermediate_size: usize = 1152,
        num_hidden_layers: usize = 22,
        num_attention_heads: usize = 12,
        head_dim: Option<usize>,
        max_position_embeddings: usize = 8192,
        hidden_activation: String = "gelu".into(),
        norm_eps: f32 = 1e-5,
        norm_bias: bool,
        attention_bias: bool,
        mlp_bias: bool,
        local_attention: usize = 128,
        sliding_window: Option<usize>,
        global_attn_every_n_layers: usize = 3,
        layer_types: Option<Vec<String>>,
        global_rope_theta: f64 = 160_000.0,
        /// Null means the global value.
        local_rope_theta: Option<f64> = Some(10_000.0),
        rope_parameters: Option<RopeByKind>,
        rope_scaling: Option<RopeObject>,
        partial_rotary_factor: Option<f64>,
        is_causal: Option<bool>,
        quantization_config: Option<Map<String, Value>>,
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with full_attention and sliding_attention")]
struct RopeByKind {
    full_attention: Option<RopeObject>,
    sliding_attention: Option<RopeObject>,
}

impl Architecture {
    pub fn read(folder: &Location) -> Result<Self> {
        let path = folder.join("config.json");
        let file: ConfigFile = read_json(&path)?;
        in_file(path.path(), || file.architecture())
    }
}

impl ConfigFile {
    fn architecture(&self) -> Result<Architecture> {
        require(self.model_type == "modernbert", "model_type", &self.model_type, "\"modernbert\"")?;
        require(self.quantization_config.is_none(), "quantization_config", "set", "absent")?;
        require(self.is_causal != Some(true), "is_causal", true, false)?;
        let share = self.partial_rotary_factor.unwrap_or(1.0);
        require(share == 1.0, "partial_rotary_factor", share, 1)?;
        require(self.norm_eps > 0.0 && self.norm_eps <= 1.0, "norm_eps", self.norm_eps, "above 0 and at most 1")?;
        Ok(Architecture {
            vocabulary: size("vocab_size", self.vocab_size, 1 << 22)?,
            hidden: size("hidden_size", self.hidden_size, 2048)?,
            intermediate: size("intermediate_size", self.intermediate_size, 16384)?,
            max_length: size("max_position_embeddings", self.max_position_embeddings, 1 << 17)?,
            epsilon: self.norm_eps,
            activation: Activation::named("hidden_activation", &self.hidden_activation)?,
            norm_bias: self.norm_bias,
            attention_bias: self.attention_bias,
            mlp_bias: self.mlp_bias,
            layers: self.layers()?,
        })
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        let count = size("num_hidden_layers", self.num_hidden_layers, 256)?;
        let (global, local) = (self.layer(true)?, self.layer(false)?);
        let Some(kinds) = &self.layer_types else {
            let period = size("global_attn_every_n_layers", self.global_attn_every_n_layers, usize::MAX)?;
            return Ok((0..count).map(|index| if index % period == 0 { global } else { local }).collect());
        };
        require(kinds.len() == count, "the length of layer_types", kinds.len(), count)?;
        let layer = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(global),
            "sliding_attention" => Ok(local),
            other => Err(unsupported("an entry of layer_types", other, "full_attention or sliding_attention")),
        };
        kinds.iter().map(layer).collect()
    }

    fn layer(&self, global: bool) -> Result<Layer> {
        let (hidden, count) = (self.hidden_size, self.num_attention_heads);
        let head = [32, 64].into_iter().find(|&head| count.checked_mul(head) == Some(hidden));
        let head = head.ok_or_else(|| {
            unsupported(
                "num_attention_heads",
                count,
                format_args!("hidden_size ({hidden}) over a head size of 32 or 64"),
            )
        })?;
        require(self.head_dim.is_none_or(|given| given == head), "head_dim", self.head_dim.unwrap_or(0), head)?;
        let window = size("local_attention", self.local_attention, 1 << 20)? / 2;
        let given = self.sliding_window.unwrap_or(window);
        require(given == window, "sliding_window", given, format_args!("half of local_attention, {window}"))?;

        let by_kind = self.rope_parameters.as_ref();
        let own =
            by_kind.and_then(|kinds| if global { &kinds.full_attention } else { &kinds.sliding_attention }.as_ref());
        let theta = self.local_rope_theta.filter(|_| !global).unwrap_or(self.global_rope_theta);
        let rope = Rope::new([own, self.rope_scaling.as_ref()], theta, head, self.max_position_embeddings)?;
        Ok(Layer { heads: Heads { count, size: head, window: (!global).then_some(window) }, rope })
    }
}
