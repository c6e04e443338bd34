//! The `inlay_` exports: what serves every family.

mod device;
pub mod library;
