//! CLIP's text model, without its projection.

use super::files::{Stored, agrees, epsilon};
use super::{Encoder, IDS, POOLED, STATES, STATUS, Sizes, curve};
use crate::host::Result;
use crate::models::checks::{require, size};
use crate::ops::attention::Heads;
use crate::ops::linear::Curve;
use crate::ops::norm::LayerNorm;
use crate::ops::{Operand, Tensor};
use crate::program::Builder;
use crate::weights::Modules;

pub const LAYERS: &str = "encoder.layers.";
/// One that every checkpoint has.
pub const MATRIX: &str = "encoder.layers.0.mlp.fc1.weight";
/// CLIP-L's. The wider models have another activation, which their tensors do not show.
const USUAL_WIDTH: usize = 768;

config_file! {
    struct Config {
        model_type: Option<String>,
        hidden_size: Option<usize>,
        intermediate_size: Option<usize>,
        num_hidden_layers: Option<usize>,
        vocab_size: Option<usize>,
        max_position_embeddings: Option<usize>,
        num_attention_heads: usize = 8,
        hidden_act: String = "quick_gelu".into(),
        layer_norm_eps: f64 = 1e-5,
        eos_token_id: u32 = 49407,
        // That of a whole CLIP, with its model of images.
        text_config: Option<Box<Config>>,
    }
}

pub struct Settings {
    curve: Curve,
    epsilon: f32,
    /// `None` for the highest id of a text.
    end: Option<i32>,
}

pub fn read(stored: &Stored) -> Result<(Sizes, Settings)> {
    let [vocabulary, hidden] = stored.shape("embeddings.token_embedding.weight")?;
    let ([max_length, _], [mlp, _]) = (stored.shape("embeddings.position_embedding.weight")?, stored.shape(MATRIX)?);
    let (layers, saved) = (stored.count_layers(LAYERS, "layer_norm1")?, stored.config::<Config>()?);
    stored.checking(|| {
        let wanted = format_args!("at most {USUAL_WIDTH}, as in CLIP-L, unless a config.json describes the model");
        require(saved.is_some() || hidden <= USUAL_WIDTH, "the hidden size", hidden, wanted)?;
        let usual = || Config { num_attention_heads: hidden.div_ceil(64), eos_token_id: 2, ..Config::default() };
        let mut config = saved.unwrap_or_else(usual);
        let config = config.text_config.take().map_or(config, |inner| *inner);
        let kind = config.model_type.as_deref().unwrap_or("clip_text_model");
        require(kind == "clip_text_model", "model_type", kind, "clip_text_model")?;
        agrees([
            ("hidden_size", config.hidden_size, hidden),
            ("intermediate_size", config.intermediate_size, mlp),
            ("num_hidden_layers", config.num_hidden_layers, layers),
            ("vocab_size", config.vocab_size, vocabulary),
            ("max_position_embeddings", config.max_position_embeddings, max_length),
        ])?;
        let count = size("num_attention_heads", config.num_attention_heads, hidden)?;
        require(hidden.is_multiple_of(count), "num_attention_heads", count, format_args!("a divisor of {hidden}"))?;
        let heads = Heads { count, size: hidden / count, window: None };
        // CLIP-L's own config has 2, which is no end token. transformers then takes the highest id.
        let end = (config.eos_token_id != 2).then_some(config.eos_token_id.min(i32::MAX as u32) as i32);
        let (curve, epsilon) =
            (curve("hidden_act", &config.hidden_act)?, epsilon("layer_norm_eps", config.layer_norm_eps)?);
        Ok((Sizes { hidden, mlp, layers, heads, vocabulary, max_length }.checked()?, Settings { curve, epsilon, end }))
    })
}

impl Settings {
    pub fn describe(&self, b: &mut Builder, encoder: &Encoder, w: &Modules) -> Result {
        let Sizes { hidden, mlp, layers, heads, vocabulary, max_length } = encoder.checkpoint.sizes;
        let table = w.get("embeddings.token_embedding", &[vocabulary, hidden], false)?;
        let positions = w.get("embeddings.position_embedding", &[max_length, hidden], false)?;
        let h = b.embed_tokens((IDS, STATUS), table, Some(positions), encoder.activations);
        let mask = b.causal_mask(heads);
        let normed = |b: &mut Builder, w: &Modules, name, element| -> Result<Tensor> {
            let norm = LayerNorm { tensor: w.get(name, &[hidden], true)?, epsilon: self.epsilon };
            Ok(b.layer_normed(h, &norm, element))
        };
        for index in 0..layers {
            let w = &w.under(&format!("{LAYERS}{index}"));
            let (attention, square) = (&w.under("self_attn"), [hidden; 2]);
            let qkv = encoder.layer(b, attention, &["q_proj", "k_proj", "v_proj"], square)?;
            let out = encoder.layer(b, attention, &["out_proj"], square)?;
            let x = normed(b, w, "layer_norm1", encoder.activations)?;
            let qkv = b.linear(x, qkv).through(Curve::IDENTITY);
            let mixed = b.biased_attention(qkv, heads, (heads.size as f32).sqrt().recip(), mask);
            b.linear(mixed, out).add_to(h);

            let up = encoder.layer(b, w, &["mlp.fc1"], [mlp, hidden])?;
            let down = encoder.layer(b, w, &["mlp.fc2"], [hidden, mlp])?;
            let x = normed(b, w, "layer_norm2", encoder.activations)?;
            let activated = b.linear(x, up).through(self.curve);
            b.linear(activated, down).add_to(h);
        }
        let states = normed(b, w, "final_layer_norm", Operand::F32)?;
        b.when(|call| call.has(STATES), |b| b.copy_rows(states, encoder.states()));
        b.when(|call| call.has(POOLED), |b| b.end_row(states, IDS, self.end, POOLED));
        Ok(())
    }
}
