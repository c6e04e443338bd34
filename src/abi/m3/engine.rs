//! `m3_engine_`: the engine of Mamba-3 inference.

use super::model::m3_model;
use crate::abi::convert::flag;
use crate::abi::handles;
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::pools::capacity;
use crate::host::{Precision, Result, in_range};
use crate::models::mamba3::inference::Inference;
use crate::models::mamba3::{Setup, Shape};
use crate::program::{Capacity, Engine, Settings};

handle! {
    /// Runs a loaded `m3_model` on states of the host's. One call at a time.
    m3_engine(engine) = Engine<Inference>
}

c_struct! {
    /// The device and the precision are the model's.
    struct m3_engine_config filled by m3_engine_config_init(config) {
        /// No default.
        model: *const m3_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens in one call, up to 16,777,216. Default: 8,192.
        max_tokens: i64 = 8192,
        /// The most sequences in one call, up to 16,384. Default: 64.
        max_sequences: i64 = 64,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 stays within what every supported GPU has. Default: 0.
        portable: i32,
        /// The slot that marks a sequence as padding, which is skipped in silence. Default: -1.
        padding_slot: i32 = -1,
        /// 1 leaves out burn-in and prefill, and takes `max_sequences` for `max_tokens`. There is then less to compile.
        /// Default: 0.
        step_only: i32,
    }
}

/// For inference, which the other handles then change.
pub(super) fn setup(shape: Shape, precision: Precision, capacity: Capacity, padding: i32) -> Setup {
    Setup { shape, precision, capacity, padding, steps: true, windows: true, trains: false }
}

fn settings(config: &m3_engine_config) -> Result<Settings<Inference>> {
    let model = handles::share("config.model", config.model)?;
    let placement = placement!(config on model);
    let mut setup =
        setup(model.shape, model.precision, capacity(config.max_tokens, config.max_sequences)?, config.padding_slot);
    if flag(named!(config.step_only))? {
        (setup.windows, setup.capacity.tokens) = (false, setup.capacity.sequences);
    }
    Ok(Settings { description: Inference { setup, parameters: model.parameters.clone() }, placement })
}

engine_exports! {
    m3_engine(engine) from m3_engine_config {
        workspace_size: m3_engine_workspace_size,
        precompile: m3_engine_precompile,
        /// The model must be loaded.
        create: m3_engine_create,
        destroy: m3_engine_destroy,
        last_error: m3_last_error,
    }
}
