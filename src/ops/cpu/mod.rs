//! The operations in plain f32. Call them inside an engine's thread pool.

mod attention;
mod conv;
mod copy_slots;
mod linear;
mod math;
mod product;
mod sample;
mod slots;

pub use attention::attention;
pub(crate) use conv::LONGEST_CONV;
pub use linear::{Matrix, linear, linear_transposed};
pub use math::{dot, gelu, gelu_tanh, inverse_rms, inverse_root, layer_norm, sigmoid, silu, softplus, vectorised};
pub use slots::{Numbers, Place, report, rounded};
