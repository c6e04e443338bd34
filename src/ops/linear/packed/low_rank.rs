//! Adding a product of low rank to a matrix, on the calling thread.

use super::floats::{F32, FloatProduct};
use super::layout::{LINE, PANEL};
use crate::host::{Result, try_zeroed};
use crate::ops::math::{add_to, vectorised};
use crate::ops::simd::Isa;

/// The panels that all rows take before the next ones.
const STRIP: usize = 4;

#[derive(Clone, Default)]
#[repr(C, align(64))]
struct Line([f32; PANEL]);

/// The right factor, of `[rank, columns]`, in panels.
pub struct RightFactor {
    lines: Vec<Line>,
    rank: usize,
    columns: usize,
}

impl RightFactor {
    pub fn new(values: &[f32], rank: usize) -> Result<Self> {
        let columns = values.len() / rank;
        let mut lines = try_zeroed::<Line>(columns.div_ceil(PANEL) * rank)?;
        for (step, row) in values.chunks_exact(columns).enumerate() {
            for (panel, run) in row.chunks(PANEL).enumerate() {
                lines[panel * rank + step].0[..run.len()].copy_from_slice(run);
            }
        }
        Ok(Self { lines, rank, columns })
    }

    /// out += left·self. A row's bits do not depend on the other rows.
    pub fn add_product(&self, left: &[f32], out: &mut [f32]) -> Result {
        let (isa, rows, width) = (Isa::best(), left.len() / self.rank, STRIP * PANEL);
        assert_eq!(out.len(), rows * self.columns);
        let mut sums = try_zeroed::<f32>(rows * width)?;
        for (index, strip) in self.lines.chunks(STRIP * self.rank).enumerate() {
            let product = FloatProduct {
                x: left.as_ptr(),
                x_stride: self.rank,
                rows,
                steps: self.rank,
                weights: strip.as_ptr().cast(),
                panels: strip.len() / self.rank,
                panel_stride: self.rank * LINE,
                line_stride: LINE,
                ahead: STRIP * self.rank * LINE,
                sums: sums.as_mut_ptr(),
                sums_stride: width,
                adds: false,
            };
            // SAFETY: `left` has those rows, the strip has whole panels, and the sums have a strip for each row.
            unsafe { isa.run(product.of::<F32>()) };
            let columns = index * width..self.columns.min((index + 1) * width);
            vectorised(
                #[inline(always)]
                || {
                    for (row, sums) in out.chunks_mut(self.columns).zip(sums.chunks(width)) {
                        add_to(&mut row[columns.clone()], sums);
                    }
                },
            );
        }
        Ok(())
    }
}
