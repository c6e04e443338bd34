//! GroupNorm over a whole image. Runs of pixels are summed by themselves, and then in a fixed order.

mod cpu;
mod cuda;

use super::Activation;
use super::image::Image;
use crate::program::{Builder, Value};
use crate::weights::Affine;

pub struct GroupNorm {
    /// A gain and a bias for each channel.
    pub weights: Affine,
    /// They divide the channels.
    pub groups: usize,
    pub epsilon: f32,
}

/// A norm whose weights have their places.
#[derive(Clone, Copy)]
struct Loaded {
    gain: Value<f32>,
    bias: Value<f32>,
    groups: usize,
    epsilon: f32,
    activation: Activation,
}

impl Builder {
    /// Returns `out`, which may be `x`. The activation must keep zero.
    pub fn group_norm(&mut self, x: Image, norm: GroupNorm, activation: Activation, out: Image) -> Image {
        let GroupNorm { weights, groups, epsilon } = norm;
        assert!(weights.outputs == x.channels && x.channels.is_multiple_of(groups) && activation.apply(0.0) == 0.0);
        assert!((out.channels, out.scale) == (x.channels, x.scale));
        let gain = self.vector(weights.clone(), |value| value);
        let bias = self.floats(x.channels, move || weights.read_bias(0..x.channels));
        let norm = Loaded { gain, bias, groups, epsilon, activation };
        match self.is_cpu() {
            true => cpu::group_norm(self, x, norm, out),
            false => cuda::group_norm(self, x, norm, out),
        }
        out
    }
}
