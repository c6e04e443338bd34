//! The operations in plain f32. Call them inside an engine's thread pool.

mod attention;
mod linear;
mod math;

pub use attention::attention;
pub use linear::{Matrix, linear};
pub use math::{gelu, layer_norm, silu, vectorised};
