//! The `m3_` exports: Mamba-3.

mod calls;
mod engine;
mod mixer;
mod model;
mod trainer;
mod training;
