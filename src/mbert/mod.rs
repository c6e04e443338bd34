//! ModernBERT: token embeddings, pooled vectors and classification.

mod activation;
mod architecture;
mod batches;
mod checks;
mod classifier;
mod cpu;
mod cuda;
mod engine;
mod head;
mod model;
mod modules;
mod pooling;
mod rope;
mod sentence;
mod tensors;
mod text;

pub use engine::{Engine, Forward, Output, Settings};
pub use head::{Head, Summary, Task};
pub use model::Model;
pub use pooling::Pooling;
pub use text::Texts;
