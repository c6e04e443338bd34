//! `gdn_verify_`: the engine of Gated DeltaNet.

use crate::abi::convert::{self, flag, float};
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::capacity;
use crate::host::{Precision, Result, in_range};
use crate::models::gdn::Gdn;
use crate::ops::conv::LONGEST_CONV;
use crate::ops::delta_rule::{LONGEST_WINDOW, Layer};
use crate::ops::sequences::{Formats, LONGEST_WRITE_INTERVAL};
use crate::program::{Engine, Settings};
use std::ffi::c_void;

handle! {
    /// Runs Gated DeltaNet layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
    gdn_verify_engine(engine) = Engine<Gdn>
}

layer_config! {
    /// The convolution has `channels` = 2 * key_heads * key_size + value_heads * value_size: q, then k, then v.
    struct gdn_verify_config filled by gdn_verify_config_init(config) {
        /// Up to 256. No default.
        key_heads: i32,
        /// A multiple of `key_heads`, up to 256. Value head h uses key head h / (value_heads / key_heads). No default.
        value_heads: i32,
        /// Multiples of 32 up to 256, whose product is at most 32,768. Default: 128 each.
        key_size: i32 = 128,
        value_size: i32 = 128,
        /// The most tokens of one sequence in a verify, up to 16. Default: 4.
        max_window: i32 = 4,
        /// 1 lays a head's state out as `[value_size][key_size]`, as vLLM and SGLang do. Default: 0, for
        /// `[key_size][value_size]`, as transformers does.
        keys_innermost: i32,
        /// 1 takes Qwen3-Next's projections, which are interleaved by key head. Default: 0.
        interleaved: i32,
        /// 1 gates the output by sigmoid(z). Default: 0, for SiLU(z).
        sigmoid_gate: i32,
        /// 1 keeps the decay from 1e-6 to 1 - 1e-6. Default: 0.
        limit_alpha: i32,
        /// 1 scales a head's state down to a Frobenius norm of 1,000 after any token that takes it higher. Such an
        /// engine cannot prefill. Default: 0.
        clamp_norm: i32,
        /// Multiplies sigmoid(b), up to 2. Default: 1.
        beta_scale: f32 = 1.0,
        /// Of the gated norm. Default: 1e-6.
        norm_epsilon: f32 = 1e-6,
        /// From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode and deferred replay, and
        /// keeps those in between pending in `records`, which every call then needs. It changes no bit of any result.
        /// Default: 1.
        write_interval: i64 = 1,
    }
}

fn settings(config: &gdn_verify_config) -> Result<Settings<Gdn>> {
    let key_heads = in_range("config.key_heads", config.key_heads, 1, 256)?;
    let key = convert::multiple(named!(config.key_size), 32, 256)?;
    let layer = Layer {
        formats: formats(config)?,
        key_heads,
        heads: convert::multiple(named!(config.value_heads), key_heads, 256)?,
        key,
        value: convert::multiple(named!(config.value_size), 32, (32768 / key).min(256))?,
        window: in_range("config.max_window", config.max_window, 1, LONGEST_WINDOW)?,
        keys_innermost: flag(named!(config.keys_innermost))?,
        interleaved: flag(named!(config.interleaved))?,
        tiles_output: false,
        sigmoid_gate: flag(named!(config.sigmoid_gate))?,
        limit_alpha: flag(named!(config.limit_alpha))?,
        clamp_norm: flag(named!(config.clamp_norm))?,
        beta_scale: float(named!(config.beta_scale), 0.0..=2.0)?,
        epsilon: convert::epsilon(named!(config.norm_epsilon))?,
    };
    Ok(Settings { placement: placement!(config), description: Gdn { layer } })
}

engine_exports! {
    gdn_verify_engine(engine) from gdn_verify_config {
        workspace_size: gdn_verify_workspace_size,
        precompile: gdn_verify_precompile,
        create: gdn_verify_create,
        destroy: gdn_verify_destroy,
        last_error: gdn_verify_last_error,
    }
    sizes {
        /// The bytes of one slot's replay records, or 0 for a bad config. Needs no GPU.
        gdn_verify_records_size: |settings| settings.description.layer.records_bytes(),
    }
}
