//! From a path to a VAE's tensors and its architecture, which diffusers' config gives if there is one.

use super::names::{BFL, DIFFUSERS, Names};
use crate::checkpoint::{TensorFile, read_optional_json};
use crate::host::{Location, Result};
use crate::models::checks::{in_file, require, size};
use crate::models::flux::checkpoint::files::{config_beside, open_safetensors, weights_at};
use crate::weights::Modules;
use std::sync::Arc;

/// What comes before the names in the VAE's own file, and in those that have a whole pipeline.
const PREFIXES: [&str; 3] = ["", "vae.", "first_stage_model."];
const MOST_STAGES: usize = 5;
const MOST_BLOCKS: usize = 16;
const MOST_CHANNELS: usize = 2048;

pub struct Checkpoint {
    file: Arc<TensorFile>,
    prefix: &'static str,
    pub(super) names: &'static Names,
    /// In running order.
    pub(super) stages: Vec<Stage>,
    pub(super) groups: usize,
    pub(super) has_attention: bool,
    pub(super) has_post_quant_conv: bool,
    pub latent_channels: usize,
    /// The decoder takes latent / scaling + shift.
    pub scaling: f32,
    pub shift: f32,
}

pub struct Stage {
    pub width: usize,
    pub blocks: usize,
}

config_file! {
    /// Of diffusers' AutoencoderKL, with its defaults.
    struct Config {
        _class_name: String = "AutoencoderKL".into(),
        act_fn: String = "silu".into(),
        block_out_channels: Vec<usize> = vec![64],
        up_block_types: Vec<String> = vec!["UpDecoderBlock2D".into()],
        layers_per_block: usize = 1,
        latent_channels: usize = 4,
        out_channels: usize = 3,
        norm_num_groups: usize = 32,
        scaling_factor: f32 = 0.18215,
        shift_factor: Option<f32>,
        latents_mean: Option<Vec<f32>>,
        latents_std: Option<Vec<f32>>,
        use_post_quant_conv: bool = true,
        mid_block_add_attention: bool = true,
    }
}

impl Config {
    /// FLUX.1's, with as many stages and blocks as the file has, and their widths. The description checks the rest.
    fn of_tensors(file: &TensorFile, prefix: &str, names: &Names) -> Result<Self> {
        let norm = |stage: String, block| format!("{prefix}decoder.{stage}.{}.{block}.norm2.weight", names.blocks);
        let has = |count, index, block| file.contains(&norm(names.stage(index, count), block));
        let count = (2..=MOST_STAGES).take_while(|&count| has(count, 0, 0) && has(count, count - 1, 0)).count() + 1;
        let width = |index| Ok(file.shape(&norm(names.stage(index, count), 0))?.first().copied().unwrap_or(0));
        Ok(Self {
            block_out_channels: (0..count).rev().map(width).collect::<Result<_>>()?,
            up_block_types: vec!["UpDecoderBlock2D".into(); count],
            layers_per_block: (2..MOST_BLOCKS).take_while(|&block| has(count, 0, block)).count() + 1,
            latent_channels: 16,
            scaling_factor: 0.3611,
            shift_factor: Some(0.1159),
            use_post_quant_conv: false,
            ..Self::default()
        })
    }

    fn check(&self) -> Result {
        let Self { _class_name: class, block_out_channels: widths, up_block_types: kinds, .. } = self;
        require(class == "AutoencoderKL", "_class_name", class, "AutoencoderKL")?;
        require(["silu", "swish"].contains(&&*self.act_fn), "act_fn", &self.act_fn, "silu")?;
        require(self.out_channels == 3, "out_channels", self.out_channels, 3)?;
        size("the length of block_out_channels", widths.len(), MOST_STAGES)?;
        let are_plain = kinds.len() == widths.len() && kinds.iter().all(|kind| kind == "UpDecoderBlock2D");
        require(are_plain, "up_block_types", kinds, "UpDecoderBlock2D for each of block_out_channels")?;
        size("layers_per_block", self.layers_per_block, MOST_BLOCKS - 1)?;
        size("latent_channels", self.latent_channels, MOST_CHANNELS)?;
        let groups = size("norm_num_groups", self.norm_num_groups, MOST_CHANNELS)?;
        for &width in widths {
            size("a stage's width in block_out_channels", width, MOST_CHANNELS)?;
            let wanted = format_args!("a multiple of norm_num_groups, {groups}");
            require(width.is_multiple_of(groups), "a stage's width in block_out_channels", width, wanted)?;
        }
        require(self.scaling_factor.is_normal(), "scaling_factor", self.scaling_factor, "finite, and not 0")?;
        require(self.shift_factor.is_none_or(f32::is_finite), "shift_factor", self.shift_factor, "finite")?;
        [("latents_mean", &self.latents_mean), ("latents_std", &self.latents_std)]
            .into_iter()
            .try_for_each(|(field, values)| require(values.is_none(), field, values.as_deref().unwrap_or(&[]), "null"))
    }
}

impl Checkpoint {
    /// Recording a description then checks the tensors.
    pub fn open(path: &Location) -> Result<Self> {
        let path = weights_at(path, "vae")?;
        let file = open_safetensors(&path)?;
        let has = |prefix: &str, module: &str| file.contains(&format!("{prefix}decoder.{module}.weight"));
        let prefix = PREFIXES.into_iter().find(|prefix| has(prefix, "conv_in")).ok_or_else(|| {
            error!(
                BadFile,
                "{} has no tensor decoder.conv_in.weight; name FLUX.1's ae.safetensors, or diffusers' vae folder",
                path.display()
            )
        })?;
        let names = if has(prefix, BFL.last_norm) { &BFL } else { &DIFFUSERS };
        let stated =
            config_beside(&path).map(|path| Ok(read_optional_json::<Config>(&path)?.map(|config| (config, path))));
        let (config, source) = match stated.transpose()?.flatten() {
            Some(stated) => stated,
            None => (Config::of_tensors(&file, prefix, names)?, path),
        };
        in_file(source.path(), || config.check())?;
        let stage = |&width| Stage { width, blocks: config.layers_per_block + 1 };
        Ok(Self {
            file: file.into(),
            prefix,
            names,
            stages: config.block_out_channels.iter().rev().map(stage).collect(),
            groups: config.norm_num_groups,
            has_attention: config.mid_block_add_attention,
            has_post_quant_conv: config.use_post_quant_conv,
            latent_channels: config.latent_channels,
            scaling: config.scaling_factor,
            shift: config.shift_factor.unwrap_or(0.0),
        })
    }

    /// A picture's sides over its latent's.
    pub fn scale(&self) -> usize {
        1 << (self.stages.len() - 1)
    }

    pub(super) fn modules(&self) -> Modules {
        Modules::new(&self.file, self.prefix)
    }

    /// Whether a tensor belongs to the encoder, or to another part of a pipeline.
    pub(super) fn has_no_effect(&self, name: &str) -> bool {
        name.strip_prefix(self.prefix).is_none_or(|own| own.starts_with("encoder.") || own.starts_with("quant_conv."))
    }
}
