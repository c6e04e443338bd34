//! The `mbert_` exports: ModernBERT.

mod engine;
mod model;
mod text;
