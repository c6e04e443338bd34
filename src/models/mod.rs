//! Each model, described once over the operations of [`crate::ops`]. Nothing here knows which device runs it.

pub mod checks;
#[macro_use]
mod config_file;
pub mod flux;
pub mod gdn;
pub mod lm;
pub mod mamba3;
pub mod modernbert;
mod rope;
pub mod ssd;
pub mod text_encoders;
