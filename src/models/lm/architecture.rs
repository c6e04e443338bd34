//! What sets one decoder apart from another.

use crate::host::Result;
use crate::models::checks::{one_of, require, size};
use crate::ops::causal_attention::LARGEST_HEAD;
use crate::ops::contexts::SlotLayout;
use crate::ops::conv::LONGEST_CONV;
use crate::ops::ssd_scan::Options;
use serde::Deserialize;

pub(super) const WIDEST: usize = 1 << 17;
pub(super) const MOST_HEADS: usize = 512;
pub(super) const MOST_LAYERS: usize = 256;
const MOST_POSITIONS: usize = 1 << 24;

pub struct Architecture {
    pub vocabulary: usize,
    pub width: usize,
    pub max_positions: usize,
    pub(super) epsilon: f32,
    /// What the norms add to their weights.
    pub(super) gain_offset: f32,
    pub(super) multipliers: Multipliers,
    pub(super) names: Names,
    /// Whether a checkpoint without a head uses its embedding table.
    pub(super) may_tie: bool,
    /// For each layer, whether its mixer is `attention` and not `recurrent`.
    pub(super) attends: Vec<bool>,
    pub attention: Option<Attention>,
    pub recurrent: Option<Recurrent>,
    pub mlp: Option<Mlp>,
}

pub(super) struct Multipliers {
    pub embedding: f32,
    /// Of what each mixer and MLP adds to the stream.
    pub residual: f32,
    pub logits: f32,
}

pub(super) struct Names {
    /// The module that holds all but the head.
    pub body: &'static str,
    pub embedding: &'static str,
    pub mixer_norm: &'static str,
    pub recurrent: &'static str,
    pub last_norm: &'static str,
}

pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    /// Of RoPE, for each pair of the channels that it turns.
    pub frequencies: Vec<f32>,
    /// Whether it norms each head of q and k, and gates its result.
    pub is_gated: bool,
}

/// For Mamba-2, a key head is a group's B and C, and the key size is the state size.
pub struct Recurrent {
    pub key_heads: usize,
    pub heads: usize,
    pub key_size: usize,
    pub head_size: usize,
    pub conv_width: usize,
    pub kind: Recurrence,
    /// Whether the last projection takes the first head of each key head, then the second of each, and so on.
    pub has_tiled_output: bool,
}

pub enum Recurrence {
    DeltaRule,
    Mamba2 { has_conv_bias: bool, norm_groups: usize, options: Options },
}

pub struct Mlp {
    pub width: usize,
    /// Whether one matrix holds the gates' rows and then the values'.
    pub is_fused: bool,
}

/// The fields of config.json that every architecture has.
#[derive(Deserialize)]
pub(super) struct Common {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
}

/// `value`, if it lies in a range that holds every real use.
pub(super) fn positive(field: &str, value: f32) -> Result<f32> {
    require((1e-12..=1e6).contains(&value), field, value, "from 1e-12 to 1e6").map(|()| value)
}

pub(super) fn refuse_flag(field: &str, value: Option<bool>) -> Result {
    require(value != Some(true), field, true, false)
}

impl Common {
    /// With Llama's names, attention in every layer, and no mixer or MLP yet.
    pub fn start(self) -> Result<Architecture> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        require(["silu", "swish"].contains(&activation), "hidden_act", activation, "silu")?;
        refuse_flag("attention_bias", self.attention_bias)?;
        refuse_flag("mlp_bias", self.mlp_bias)?;
        let positions = self.max_position_embeddings.unwrap_or(MOST_POSITIONS).min(MOST_POSITIONS);
        Ok(Architecture {
            vocabulary: size("vocab_size", self.vocab_size, 1 << 19)?,
            width: size("hidden_size", self.hidden_size, 1 << 15)?,
            max_positions: size("max_position_embeddings", positions, MOST_POSITIONS)?,
            epsilon: positive("rms_norm_eps", self.rms_norm_eps.unwrap_or(1e-6))?,
            gain_offset: 0.0,
            multipliers: Multipliers { embedding: 1.0, residual: 1.0, logits: 1.0 },
            names: Names {
                body: "model",
                embedding: "embed_tokens",
                mixer_norm: "input_layernorm",
                recurrent: "",
                last_norm: "norm",
            },
            may_tie: self.tie_word_embeddings != Some(false),
            attends: vec![true; size("num_hidden_layers", self.num_hidden_layers, MOST_LAYERS)?],
            attention: None,
            recurrent: None,
            mlp: None,
        })
    }
}

impl Architecture {
    /// Takes `layer_types`, under the names that any release of transformers saves.
    pub(super) fn set_layers(&mut self, kinds: &[String]) -> Result {
        let layers = self.attends.len();
        require(kinds.len() == layers, "the length of layer_types", kinds.len(), format_args!("{layers}"))?;
        let known = [("full_attention", true), ("attention", true), ("linear_attention", false), ("mamba", false)];
        let attends = kinds.iter().map(|kind| one_of("layer_types", kind, Some(kind), &known));
        self.attends = attends.collect::<Result<_>>()?;
        Ok(())
    }

    /// With values of so many bytes.
    pub fn slot_layout(&self, context: usize, value_bytes: usize) -> SlotLayout {
        let attention_layers = self.attends.iter().filter(|&&attends| attends).count();
        let (attention, recurrent) = (self.attention.as_ref(), self.recurrent.as_ref());
        SlotLayout {
            context,
            recurrent_layers: self.attends.len() - attention_layers,
            state_values: recurrent.map_or(0, |mixer| mixer.heads * mixer.key_size * mixer.head_size),
            conv_values: recurrent.map_or(0, |mixer| (mixer.conv_width - 1) * mixer.channels()),
            hidden_values: 0,
            attention_layers,
            kv_heads: attention.map_or(0, |mixer| mixer.kv_heads),
            head_size: attention.map_or(0, |mixer| mixer.head_size),
            value_bytes,
        }
    }

    /// The numbers that change the result but no tensor. Saved slots depend on their order.
    pub fn constants(&self) -> Vec<f32> {
        let Multipliers { embedding, residual, logits } = self.multipliers;
        let mut all = vec![self.epsilon, self.gain_offset, embedding, residual, logits];
        self.attention.iter().for_each(|mixer| all.extend(mixer.frequencies.iter().chain([&mixer.scale])));
        all.extend(self.scan_options().iter().flat_map(|options| [options.dt_min, options.dt_max]));
        all
    }

    pub fn scan_options(&self) -> Option<&Options> {
        match &self.recurrent.as_ref()?.kind {
            Recurrence::Mamba2 { options, .. } => Some(options),
            Recurrence::DeltaRule => None,
        }
    }
}

/// The fields of config.json that every attention has.
#[derive(Deserialize)]
pub(super) struct Heads {
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
}

impl Heads {
    /// Without RoPE.
    pub fn attention(self, width: usize) -> Result<Attention> {
        let heads = size("num_attention_heads", self.num_attention_heads, MOST_HEADS)?;
        let kv_heads = size("num_key_value_heads", self.num_key_value_heads.unwrap_or(heads), heads)?;
        require(heads.is_multiple_of(kv_heads), "num_key_value_heads", kv_heads, "a divisor of num_attention_heads")?;
        let head_size = size("head_dim", self.head_dim.unwrap_or(width / heads), LARGEST_HEAD)?;
        let scale = (head_size as f64).sqrt().recip() as f32;
        Ok(Attention { heads, kv_heads, head_size, scale, frequencies: Vec::new(), is_gated: false })
    }
}

impl Recurrent {
    /// Takes each size with the name of its field, in the order of the struct's.
    pub fn new(
        [key_heads, heads, key_size, head_size, conv_width]: [(&str, usize); 5],
        kind: Recurrence,
    ) -> Result<Self> {
        let within = |(field, value): (&str, usize), most| size(field, value, most);
        let mixer = Self {
            key_heads: within(key_heads, MOST_HEADS)?,
            key_size: within(key_size, 256)?,
            head_size: within(
                head_size,
                if matches!(kind, Recurrence::DeltaRule) { 256.min(32768 / key_size.1) } else { 256 },
            )?,
            heads: within(heads, MOST_HEADS.min(32768 / head_size.1))?,
            conv_width: within(conv_width, LONGEST_CONV)?,
            kind,
            has_tiled_output: false,
        };
        require(mixer.conv_width > 1, conv_width.0, conv_width.1, "at least 2")?;
        require(
            heads.1.is_multiple_of(key_heads.1),
            key_heads.0,
            key_heads.1,
            format_args!("a divisor of {}", heads.0),
        )?;
        Ok(mixer)
    }

    /// Of its result.
    pub fn width(&self) -> usize {
        self.heads * self.head_size
    }

    /// Of its convolution.
    pub fn channels(&self) -> usize {
        self.width() + 2 * self.key_heads * self.key_size
    }
}
