//! The config.json of the authors' language models.

use crate::checkpoint::read_json;
use crate::host::{Location, Result};
use crate::models::mamba3::{Activation, Shape};

config_file! {
    /// The defaults are those of the authors' `MambaConfig`.
    struct Config {
        d_model: u32 = 2560,
        d_intermediate: u32 = 0,
        n_layer: u32 = 64,
        vocab_size: u32 = 50277,
        pad_vocab_size_multiple: u32 = 8,
        tie_embeddings: bool = true,
        rms_norm: bool = true,
        attn_layer_idx: Option<Vec<i64>>,
        ssm_cfg: Mixer,
    }
}

config_file! {
    /// `mimo_rank` means nothing without `is_mimo`. `chunk_size` and the `dt_` fields steer only rounding and
    /// initialisation.
    struct Mixer {
        layer: String = "Mamba1".into(),
        d_state: u32 = 128,
        expand: f64 = 2.0,
        headdim: u32 = 64,
        ngroups: u32 = 1,
        rope_fraction: f32 = 0.5,
        #[serde(rename = "A_floor")]
        a_floor: f32 = 1e-4,
        is_mimo: bool,
        is_outproj_norm: bool,
    }
}

pub fn read_shape(path: &Location) -> Result<Shape> {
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
