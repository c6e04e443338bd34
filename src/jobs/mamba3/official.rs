//! The config.json of the authors' language models.

use crate::checkpoint::read_json;
use crate::host::Result;
use crate::models::mamba3::{Activation, Shape};
use serde::Deserialize;
use std::path::Path;

/// The defaults are those of the authors' `MambaConfig`.
#[derive(Deserialize)]
#[serde(default)]
struct Config {
    d_model: u32,
    d_intermediate: u32,
    n_layer: u32,
    vocab_size: u32,
    pad_vocab_size_multiple: u32,
    tie_embeddings: bool,
    rms_norm: bool,
    attn_layer_idx: Option<Vec<i64>>,
    ssm_cfg: Mixer,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            d_model: 2560,
            d_intermediate: 0,
            n_layer: 64,
            vocab_size: 50277,
            pad_vocab_size_multiple: 8,
            tie_embeddings: true,
            rms_norm: true,
            attn_layer_idx: None,
            ssm_cfg: Mixer::default(),
        }
    }
}

/// `mimo_rank` means nothing without `is_mimo`. `chunk_size` and the `dt_` fields steer only rounding and
/// initialisation.
#[derive(Deserialize)]
#[serde(default)]
struct Mixer {
    layer: String,
    d_state: u32,
    expand: f64,
    headdim: u32,
    ngroups: u32,
    rope_fraction: f32,
    #[serde(rename = "A_floor")]
    a_floor: f32,
    is_mimo: bool,
    is_outproj_norm: bool,
}

impl Default for Mixer {
    fn default() -> Self {
        Self {
            layer: "Mamba1".into(),
            d_state: 128,
            expand: 2.0,
            headdim: 64,
            ngroups: 1,
            rope_fraction: 0.5,
            a_floor: 1e-4,
            is_mimo: false,
            is_outproj_norm: false,
        }
    }
}

pub fn read_shape(path: &Path) -> Result<Shape> {
    let (config, file): (Config, _) = (read_json(path)?, path.display());
    let (mixer, attention) = (config.ssm_cfg, config.attn_layer_idx.unwrap_or_default());
    ensure!(
        mixer.layer == "Mamba3",
        Unsupported,
        "{file} does not set ssm_cfg.layer to Mamba3, but means {}; use a Mamba-3 checkpoint",
        mixer.layer
    );
    ensure!(
        !mixer.is_mimo,
        Unsupported,
        "{file} sets ssm_cfg.is_mimo, but MIMO is not supported; use a SISO checkpoint"
    );
    ensure!(
        attention.is_empty(),
        Unsupported,
        "{file} has attn_layer_idx {attention:?}, but attention layers are not supported; use a checkpoint without them"
    );
    ensure!(config.rms_norm, Unsupported, "{file} sets rms_norm to false, but LayerNorm is not supported");
    let vocabulary = (config.vocab_size as usize).checked_next_multiple_of(config.pad_vocab_size_multiple as usize);
    let vocabulary = vocabulary.filter(|&size| size > 0).ok_or_else(|| {
        error!(BadFile, "{file} has a vocab_size or a pad_vocab_size_multiple of 0; both must be positive")
    })?;
    Ok(Shape {
        hidden_size: config.d_model as usize,
        layers: config.n_layer as usize,
        inner_size: (mixer.expand * f64::from(config.d_model)) as usize,
        head_size: mixer.headdim as usize,
        state_size: mixer.d_state as usize,
        groups: mixer.ngroups as usize,
        rope_fraction: mixer.rope_fraction,
        a_activation: Activation::HeavyTail,
        a_floor: mixer.a_floor,
        output_norm: mixer.is_outproj_norm,
        mlp_size: (config.d_intermediate as usize).next_multiple_of(128),
        vocabulary_size: vocabulary,
        input_size: 0,
        logits_size: vocabulary,
        tie_embeddings: config.tie_embeddings,
        norm_epsilon: 1e-5,
        mixer_epsilon: 1e-5,
    })
}
