//! RoPE's frequencies for one kind of layer: plain, linearly scaled, or YaRN.

use crate::host::Result;
use crate::models::checks::{require, unsupported};
use crate::models::rope::{FIELDS, Parameters, bounded};
use crate::ops::attention::Rope;
use serde_json::{Map, Value};

/// An entry of `rope_parameters`, or `rope_scaling`.
pub type RopeObject = Map<String, Value>;

impl Rope {
    /// `theta` serves where neither object has one.
    pub fn new([own, scaling]: [Option<&RopeObject>; 2], theta: f64, head: usize, positions: usize) -> Result<Self> {
        let given = Parameters::read([own, scaling])?;
        let theta = bounded("rope_theta", given.rope_theta.unwrap_or(theta), 1.0)?;
        let share = given.partial_rotary_factor.unwrap_or(1.0);
        require(share == 1.0, "partial_rotary_factor", share, 1)?;

        let kind = given.rope_type.as_deref().or(given.r#type.as_deref()).unwrap_or("default");
        // Releases of transformers disagree on which of the two names wins.
        let old = scaling.and_then(|scaling| scaling.get("type")?.as_str()).filter(|_| kind == "default");
        let kind = old.unwrap_or(kind);
        let original = given.original_max_position_embeddings.unwrap_or(positions as f64);
        let factor = || bounded("the RoPE factor", given.factor.unwrap_or(positions as f64 / original), 1.0);
        // The pairs from `ramp[1]` on rotate `factor` times slower, and those up to `ramp[0]` as before.
        let (factor, ramp, gain) = match kind {
            "default" => (1.0, [-2.0, -1.0], 1.0),
            "linear" => (factor()?, [-2.0, -1.0], 1.0),
            "yarn" => (factor()?, given.yarn_ramp(theta, head as f64, original)?, given.yarn_gain(factor()?)?),
            _ => return Err(unsupported(&format!("the rope_type of {FIELDS}"), kind, "default, linear or yarn")),
        };
        let frequencies = std::array::from_fn(|index| {
            let pair = (index % (head / 2)) as f64;
            // The reference rounds each step to f32.
            let period = theta.powf(2.0 * pair / head as f64) as f32;
            let kept = 1.0 - ((pair - ramp[0]) as f32 / (ramp[1] - ramp[0]) as f32).clamp(0.0, 1.0);
            1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
        });
        Ok(Self { frequencies, gain: gain as f32 })
    }
}

/// In transformers, zero stands for a value that is not given.
fn non_zero(value: Option<f64>) -> Option<f64> {
    value.filter(|&value| value != 0.0)
}

impl Parameters {
    fn yarn_ramp(&self, theta: f64, head: f64, original: f64) -> Result<[f64; 2]> {
        require(self.truncate != Some(false), "YaRN's truncate", false, true)?;
        require(theta > 1.0, "rope_theta", theta, "above 1 with YaRN")?;
        let original = bounded("original_max_position_embeddings", original, 1.0)?;
        let pair_with = |turns: f64| head * (original / (turns * std::f64::consts::TAU)).ln() / (2.0 * theta.ln());
        let low = pair_with(bounded("beta_fast", non_zero(self.beta_fast).unwrap_or(32.0), 1e-6)?).floor().max(0.0);
        let high =
            pair_with(bounded("beta_slow", non_zero(self.beta_slow).unwrap_or(1.0), 1e-6)?).ceil().min(head - 1.0);
        Ok([low, if high == low { high + 0.001 } else { high }])
    }

    fn yarn_gain(&self, factor: f64) -> Result<f64> {
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.ln();
        let weights = non_zero(self.mscale).zip(non_zero(self.mscale_all_dim));
        let implied = weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
        bounded("attention_factor", self.attention_factor.unwrap_or(implied), 1e-6)
    }
}
