//! The `flux_` exports: the whole of FLUX.1.

mod model;

mod engine;
mod text;
mod vae;

mod pipeline;

mod blocks;
