//! The `mbert_` exports: ModernBERT.

mod model;

mod engine;
mod text;
