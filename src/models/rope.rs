//! What a config of transformers says about RoPE. Each family makes its own frequencies of that, since they have other
//! kinds of scaling, and round at other steps.

use super::checks::require;
use crate::host::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

pub const FIELDS: &str = "rope_parameters or rope_scaling";

#[derive(Deserialize)]
pub struct Parameters {
    pub rope_theta: Option<f64>,
    pub rope_type: Option<String>,
    pub r#type: Option<String>,
    pub partial_rotary_factor: Option<f64>,
    pub factor: Option<f64>,
    pub original_max_position_embeddings: Option<f64>,
    // Llama 3's.
    pub low_freq_factor: Option<f64>,
    pub high_freq_factor: Option<f64>,
    // YaRN's.
    pub attention_factor: Option<f64>,
    pub beta_fast: Option<f64>,
    pub beta_slow: Option<f64>,
    pub mscale: Option<f64>,
    pub mscale_all_dim: Option<f64>,
    pub truncate: Option<bool>,
}

impl Parameters {
    /// Lays `rope_scaling` over `rope_parameters`, as transformers does.
    pub fn read([parameters, scaling]: [Option<&Map<String, Value>>; 2]) -> Result<Self> {
        let merged = parameters.into_iter().chain(scaling).flat_map(Map::clone).collect();
        serde_path_to_error::deserialize(Value::Object(merged))
            .map_err(|cause| error!(BadFile, "{FIELDS} is malformed: {cause}"))
    }
}

/// `value`, if it lies in a range that holds every real use.
pub fn bounded(field: &str, value: f64, least: f64) -> Result<f64> {
    require((least..=1e12).contains(&value), field, value, format_args!("from {least} to 1e12")).map(|()| value)
}
