//! The CPU's products on weights in panels, which loading has packed or a task packs as it goes.
//!
//! A row's result has the same bits whatever the other rows, its place among them and the number of threads. Nothing
//! is allocated.

mod blocks;
mod finish;
pub mod floats;
mod inputs;
pub mod layout;
mod low_rank;
mod product;
mod strided;
#[cfg(test)]
mod tests;

pub use finish::Finish;
pub use low_rank::RightFactor;
pub use product::{Product, room_bytes};
pub use strided::{Matrix, strided_product};

use super::MOST_PARTS;
use crate::host::{Buffer, Precision};
use layout::{Format, PANEL};

/// Some outputs in one format. The last panel is made up with zeros.
#[derive(Clone, Copy)]
pub struct Part {
    pub format: Format,
    pub outputs: usize,
    pub panels: Buffer<u8>,
}

/// Parts, one below the other.
#[derive(Clone, Copy)]
pub struct Packed {
    pub parts: [Option<Part>; MOST_PARTS],
    pub inputs: usize,
    /// Int8 rounds the input of quantised parts. Bf16 rounds that of bf16 parts, if the CPU multiplies in that type.
    pub rounding: Precision,
}

impl Packed {
    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().flatten()
    }

    /// Whether the part's input is rounded on some CPU.
    fn rounds(&self, part: &Part) -> bool {
        matches!((self.rounding, part.format), (Precision::Int8, Format::Blocks(_)) | (Precision::Bf16, Format::Bf16))
    }

    /// # Safety
    /// The matrix must be loaded, on the CPU.
    pub unsafe fn widen_row(&self, mut row: usize, values: &mut [f32]) {
        for part in self.parts() {
            if row < part.outputs {
                let bytes = part.format.panel_bytes(self.inputs);
                // SAFETY: the caller's promise.
                let panel = unsafe { part.panels.part(row / PANEL * bytes, bytes).as_slice() };
                return part.format.widen(panel, row % PANEL, values);
            }
            row -= part.outputs;
        }
        unreachable!("the row is one of the matrix's")
    }
}
