//! What a family's handles do around their program: opening and loading a model, saved files, and text.

pub mod flux;
pub mod lm;
pub mod mamba3;
pub mod modernbert;
