//! The `ssb_` exports: FLUX.1's single-stream block.

pub(super) mod engine;
mod flux_dll;
