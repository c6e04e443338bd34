//! The operations in plain f32. Call them inside an engine's thread pool.

mod attention;
mod linear;
mod math;

pub use attention::attention;
pub use linear::{Matrix, linear, linear_transposed};
pub use math::{gelu, gelu_tanh, inverse_rms, layer_norm, silu, vectorised};
