//! The `gdn_` exports: Gated DeltaNet.

mod calls;
mod engine;
mod parts;
