//! Matrices by their names, whatever the files that they come from.

use crate::checkpoint::Blocks;
use crate::host::{Precision, Result};
use std::ops::Range;

/// Serves each matrix by rows, to several threads at once. A matrix's name is that of its module.
pub trait Source: Send + Sync {
    /// The GGUF type in which a matrix stays, if any.
    fn blocks(&self, name: &str) -> Option<Blocks>;

    fn rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>>;

    /// The same as they are stored, if that is in this precision, it has 16 bits, and nothing changes them.
    fn half_rows(&self, name: &str, rows: Range<usize>, precision: Precision) -> Result<Option<Vec<u16>>>;

    /// In e4m3, with a scale for each row.
    fn fp8_rows(&self, name: &str, rows: Range<usize>) -> Result<(Vec<u8>, Vec<f32>)>;

    /// As a file of the type that [`Self::blocks`] gives has them.
    fn block_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<u8>>;

    /// A bias or a norm's scales, under its whole name.
    fn vector(&self, name: &str) -> Result<Vec<f32>>;
}
