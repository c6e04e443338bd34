//! The `inlay_` exports: what serves every family.

mod device;
mod files;
pub mod library;
mod parallel_for;
