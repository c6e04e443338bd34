//! Gated DeltaNet: verify, commit, decode and prefill.

mod cpu;
mod cuda;
mod engine;
mod layer;

pub use engine::{Engine, Settings};
pub(crate) use layer::LONGEST_WINDOW;
pub use layer::{CommitParams, ConvolveParams, Gates, Layer, Rule, Snapshots, StepParams};
