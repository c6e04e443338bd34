//! RoPE's frequencies in a decoder: plain, linearly scaled, or scaled as Llama 3 does.

use super::checkpoint::Config;
use crate::host::Result;
use crate::models::checks::{require, unsupported};
use crate::models::rope::{FIELDS, Parameters, bounded};
use serde::Deserialize;
use serde_json::{Map, Value};

/// Releases of transformers keep them at the top of the config, or in one of two objects.
#[derive(Deserialize)]
struct Places {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_parameters: Option<Map<String, Value>>,
    rope_scaling: Option<Map<String, Value>>,
}

fn required(field: &str, value: Option<f64>, least: f64) -> Result<f32> {
    let value = value.ok_or_else(|| unsupported(field, format_args!("absent"), "given"))?;
    bounded(field, value, least).map(|value| value as f32)
}

/// One for each pair of channels that is turned. `share` is as for [`super::llama::read_rotating`].
pub fn frequencies(config: &Config, head_size: usize, share: Option<f64>) -> Result<Vec<f32>> {
    let places: Places = config.fields()?;
    let given = Parameters::read([places.rope_parameters.as_ref(), places.rope_scaling.as_ref()])?;
    let theta = bounded("rope_theta", given.rope_theta.or(places.rope_theta).unwrap_or(1e4), 1.0)? as f32;
    let turned = given.partial_rotary_factor.or(places.partial_rotary_factor).or(share).unwrap_or(1.0);
    require(share.is_some() || turned == 1.0, "partial_rotary_factor", turned, 1)?;
    let channels = (head_size as f64 * turned) as usize;
    let is_whole = (2..=head_size).contains(&channels) && channels.is_multiple_of(2);
    require(is_whole, "head_dim times partial_rotary_factor", channels, "even, and from 2 to head_dim")?;
    // The reference rounds each step to f32.
    let plain =
        (0..channels / 2).map(|pair| 1.0 / f64::from(theta).powf((2.0 * pair as f32 / channels as f32).into()) as f32);

    let kinds = [&given.rope_type, &given.r#type].into_iter().flatten();
    let factor = || required("the RoPE factor", given.factor, 1.0);
    match kinds.map(String::as_str).find(|&kind| kind != "default") {
        None => Ok(plain.collect()),
        Some("linear") => factor().map(|factor| plain.map(|frequency| frequency / factor).collect()),
        Some("llama3") => {
            let (factor, low) = (factor()?, required("low_freq_factor", given.low_freq_factor, 1e-3)?);
            let high = required("high_freq_factor", given.high_freq_factor, f64::from(low) + 1e-3)?;
            let original = required("original_max_position_embeddings", given.original_max_position_embeddings, 1.0)?;
            let scale = |frequency: f32| {
                let kept = ((original * frequency / std::f32::consts::TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            Ok(plain.map(scale).collect())
        }
        Some(other) => Err(unsupported(&format!("the rope_type of {FIELDS}"), other, "default, linear or llama3")),
    }
}
