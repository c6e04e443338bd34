//! The `ssd_` exports: the Mamba-2 scan.

mod calls;
mod engine;
