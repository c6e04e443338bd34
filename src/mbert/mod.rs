//! ModernBERT: token and pooled embeddings.

mod architecture;
mod cpu;
mod cuda;
mod engine;
mod model;
mod pooling;
mod sentence;
mod tensors;
mod text;

pub use engine::{Engine, Forward, Settings};
pub use model::Model;
pub use pooling::{Pooling, Summary};
pub use text::Texts;
