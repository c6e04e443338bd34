//! The `ssb_` exports: FLUX.1's single-stream block.

mod engine;
mod flux_dll;
