//! The `flux_` exports: the whole of FLUX.1's transformer.

mod blocks;
mod engine;
mod model;
mod pipeline;
mod text;
mod vae;
