//! AdamW's settings, which a trainer gets from its config and from the file that it resumes.

use crate::host::Result;
use serde::{Deserialize, Serialize};

/// Which parameters have no weight decay.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoDecay {
    /// All decay, as in mamba-rs.
    Nothing = 0,
    /// dt_bias and D, as the authors have it.
    DtBiasAndD = 1,
    /// Those, and all norms' weights and all biases.
    AllVectors = 2,
}

/// A bit for each field of `m3_trainer_config` that is saved with the optimiser's state.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Setting {
    LearningRate = 1,
    Beta1 = 2,
    Beta2 = 4,
    Epsilon = 8,
    WeightDecay = 16,
    MaxGradientNorm = 32,
    GrowthInterval = 64,
    NoDecay = 128,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Optimiser {
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// `None` for no clipping.
    pub max_gradient_norm: Option<f64>,
    /// For f16.
    pub growth_interval: i32,
    pub no_decay: NoDecay,
}

impl Optimiser {
    pub const DEFAULT: Self = Self {
        learning_rate: 1e-3,
        beta1: 0.9,
        beta2: 0.999,
        epsilon: 1e-8,
        weight_decay: 0.01,
        max_gradient_norm: None,
        growth_interval: 2000,
        no_decay: NoDecay::DtBiasAndD,
    };

    /// `prefix` stands before a setting's name in an error.
    pub fn checked(self, prefix: &str) -> Result<Self> {
        let ranges = [
            ("learning_rate", self.learning_rate, 0.0..=1e6),
            ("beta1", self.beta1, 0.0..=0.999_999),
            ("beta2", self.beta2, 0.0..=0.999_999),
            ("epsilon", self.epsilon, 1e-30..=1.0),
            ("weight_decay", self.weight_decay, 0.0..=1e6),
            ("max_gradient_norm", self.max_gradient_norm.unwrap_or(1.0), 1e-9..=f32::INFINITY),
            ("growth_interval", self.growth_interval.into(), 1.0..=f32::INFINITY),
        ];
        for (name, value, range) in ranges {
            let (least, most) = (range.start(), range.end());
            ensure!(
                range.contains(&(value as f32)),
                InvalidArgument,
                "{prefix}{name} is {value:?}; it must be from {least:?} to {most:?}"
            );
        }
        Ok(self)
    }

    /// These settings where the host chose them, else the saved ones. It chose those that differ from their defaults,
    /// and those whose [`Setting`] is in `given`.
    pub(super) fn over(self, given: u32, saved: Self) -> Self {
        macro_rules! merged {
            ($($field:ident: $bit:ident),*) => {
                Self { $($field: match given & Setting::$bit as u32 != 0 || self.$field != Self::DEFAULT.$field {
                    true => self.$field,
                    false => saved.$field,
                }),* }
            };
        }
        merged!(
            learning_rate: LearningRate, beta1: Beta1, beta2: Beta2, epsilon: Epsilon, weight_decay: WeightDecay,
            max_gradient_norm: MaxGradientNorm, growth_interval: GrowthInterval, no_decay: NoDecay
        )
    }
}

/// What the host's config says about the optimiser.
#[derive(Clone, Copy)]
pub struct Chosen {
    pub optimiser: Optimiser,
    /// [`Setting`] bits.
    pub given: u32,
    /// For f16.
    pub initial_loss_scale: f32,
}
