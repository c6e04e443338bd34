//! `ssd_`: the engine of the Mamba-2 scan.

use crate::abi::convert::{self, flag};
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::capacity;
use crate::host::{Precision, Result, in_range};
use crate::models::ssd::Ssd;
use crate::ops::conv::LONGEST_CONV;
use crate::ops::sequences::{Formats, LONGEST_WRITE_INTERVAL};
use crate::ops::ssd_scan::{Layer, records_bytes};
use crate::program::{Engine, Settings};
use std::ffi::c_void;

handle! {
    /// Runs Mamba-2 layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
    ssd_engine(engine) = Engine<Ssd>
}

layer_config! {
    /// The convolution has `channels` = heads * head_size + 2 * groups * state_size: x, then B, then C.
    struct ssd_config filled by ssd_config_init(config) {
        /// A multiple of `groups`. Times `head_size`, at most 32,768. No default.
        heads: i32,
        /// A multiple of 16, up to 256. Default: 64.
        head_size: i32 = 64,
        /// A multiple of 16, up to 256. Default: 128.
        state_size: i32 = 128,
        /// Head h reads B and C of group h / (heads / groups). Default: 1.
        groups: i32 = 1,
        /// How many equal runs of heads the norm treats apart. Default: -1, for `groups`.
        norm_groups: i32 = -1,
        /// 1 gates by z after the norm. Default: 0, for before it.
        gate_after_norm: i32,
        /// Default: 1e-5.
        norm_epsilon: f64 = 1e-5,
        /// From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode, and keeps those in
        /// between pending in `records`, which every call then needs. It changes no bit of any result. Default: 1.
        write_interval: i64 = 1,
    }
}

fn settings(config: &ssd_config) -> Result<Settings<Ssd>> {
    let head = convert::multiple(named!(config.head_size), 16, 256)?;
    let groups = in_range("config.groups", config.groups, 1, 32768 / head)?;
    let heads = convert::multiple(named!(config.heads), groups, 32768 / head)?;
    let norm_groups =
        if config.norm_groups == -1 { groups } else { in_range("config.norm_groups", config.norm_groups, 1, heads)? };
    ensure!(
        heads.is_multiple_of(norm_groups),
        InvalidArgument,
        "config.norm_groups is {norm_groups}; it must divide the {heads} heads"
    );
    let layer = Layer {
        formats: formats(config)?,
        heads,
        head,
        state: convert::multiple(named!(config.state_size), 16, 256)?,
        groups,
        norm_groups,
        gate_after_norm: flag(named!(config.gate_after_norm))?,
        epsilon: convert::epsilon(named!(config.norm_epsilon))?,
    };
    Ok(Settings { placement: placement!(config), description: Ssd { layer } })
}

engine_exports! {
    ssd_engine(engine) from ssd_config {
        workspace_size: ssd_workspace_size,
        precompile: ssd_precompile,
        create: ssd_create,
        destroy: ssd_destroy,
        last_error: ssd_last_error,
    }
    sizes {
        /// The bytes of one slot's records, or 0 for a bad config. Needs no GPU.
        ssd_records_size: |settings| records_bytes(&settings.description.layer),
    }
}
