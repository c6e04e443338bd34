//! The `m3_` exports: Mamba-3.

mod model;

mod engine;

mod calls;

mod trainer;
mod training;

mod mixer;
