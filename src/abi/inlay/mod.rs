//! The `inlay_` exports: what serves every family.

pub mod library;

mod device;
mod files;
mod parallel_for;
