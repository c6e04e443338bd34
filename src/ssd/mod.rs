//! The Mamba-2 scan, alone or with its convolution and gated norm.

mod cpu;
mod cuda;
mod engine;
mod layer;

pub use cuda::records_bytes;
pub use engine::{Engine, Settings};
pub use layer::{Call, Layer, Scan};
