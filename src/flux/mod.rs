//! The single-stream block of FLUX.1.

mod block;
mod cpu;
mod cuda;
mod engine;

pub(crate) use block::HEAD;
pub use block::{Finish, Input, Linear, Prepared, Quantised, Shape, Types};
pub use engine::{Engine, Settings};
