//! Matrix products, with what is fused before and after them.

pub mod gemm;
pub mod matrix;
pub mod product;
mod product_cpu;
