//! The decoder of FLUX.1's VAE: from a latent to pixels.

mod checkpoint;
mod names;

pub use checkpoint::Checkpoint;

use crate::host::Result;
use crate::ops::Activation::{Identity, Silu};
use crate::ops::group_norm::GroupNorm;
use crate::ops::image::{Image, Rgb};
use crate::program::{Builder, Capacity, Description, Value};
use crate::weights::{Affine, Modules};
use std::sync::Arc;

pub const LATENT: Value<f32> = Value::of_host("latent");
pub const RGB: Rgb =
    Rgb { bytes: Value::of_host("pixels"), values: Value::of_host("values"), status: Value::of_host("status") };

const EPSILON: f32 = 1e-6;

pub struct Decoder {
    pub checkpoint: Arc<Checkpoint>,
    /// The most that a latent may have.
    pub latent_pixels: usize,
}

impl Description for Decoder {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: self.latent_pixels, sequences: 1 }
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let Checkpoint { ref stages, names, latent_channels, .. } = *self.checkpoint;
        let root = self.checkpoint.modules();
        let (w, middle) = (root.under("decoder"), stages[0].width);

        let mut x = b.image_of_planes(LATENT, latent_channels, self.checkpoint.scaling, self.checkpoint.shift);
        if self.checkpoint.has_post_quant_conv {
            x = b.conv2d(x, filter(&root, "post_quant_conv", x, latent_channels, 1)?);
        }
        x = b.conv2d(x, filter(&w, "conv_in", x, middle, 3)?);
        x = self.residual_block(b, x, &w.under(names.middle[0]), middle)?;
        if self.checkpoint.has_attention {
            x = self.attention(b, x, &w.under(names.attention))?;
        }
        x = self.residual_block(b, x, &w.under(names.middle[1]), middle)?;
        for (index, stage) in stages.iter().enumerate() {
            let w = w.under(&names.stage(index, stages.len()));
            for block in 0..stage.blocks {
                x = self.residual_block(b, x, &w.under(&format!("{}.{block}", names.blocks)), stage.width)?;
            }
            if index + 1 < stages.len() {
                x = b.upsample_and_conv2d(x, filter(&w, names.upsampler, x, stage.width, 3)?);
            }
        }
        x = b.group_norm(x, self.norm(&w, names.last_norm, x)?, Silu, x);
        x = b.conv2d_to_f32(x, filter(&w, "conv_out", x, 3, 3)?);
        b.store_rgb(x, RGB);
        root.check_all_are_used(|name| self.checkpoint.has_no_effect(name))
    }
}

impl Decoder {
    /// It overwrites `x`.
    fn residual_block(&self, b: &mut Builder, x: Image, w: &Modules, width: usize) -> Result<Image> {
        let (sums, room) = match x.channels == width {
            true => (x, b.image_like(x)),
            false => (b.conv2d(x, filter(w, self.checkpoint.names.shortcut, x, width, 1)?), x),
        };
        let h = b.group_norm(x, self.norm(w, "norm1", x)?, Silu, room);
        let h = b.conv2d(h, filter(w, "conv1", h, width, 3)?);
        let h = b.group_norm(h, self.norm(w, "norm2", h)?, Silu, h);
        Ok(b.add_conv2d(h, filter(w, "conv2", h, width, 3)?, sums))
    }

    fn attention(&self, b: &mut Builder, x: Image, w: &Modules) -> Result<Image> {
        let (names, room) = (self.checkpoint.names, b.image_like(x));
        let shape = &[x.channels, x.channels, 1, 1][..names.projection_axes];
        let [q, k, v, out] = names.projections.map(|name| w.get(name, shape, true));
        let h = b.group_norm(x, self.norm(w, names.attention_norm, x)?, Identity, room);
        let h = b.attend_among_pixels(h, [q?, k?, v?]);
        Ok(b.add_conv2d(h, out?, x))
    }

    fn norm(&self, w: &Modules, name: &str, x: Image) -> Result<GroupNorm> {
        Ok(GroupNorm { weights: w.get(name, &[x.channels], true)?, groups: self.checkpoint.groups, epsilon: EPSILON })
    }
}

fn filter(w: &Modules, name: &str, x: Image, outputs: usize, side: usize) -> Result<Affine> {
    w.get(name, &[outputs, x.channels, side, side], true)
}
