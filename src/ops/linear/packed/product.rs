//! Cutting a product into tasks, and choosing their kernels.

use super::blocks::{BlockPanels, ByteProduct, Widen};
use super::finish::{Finish, Results};
use super::floats::{Bf16, Element, F16, F32, FloatProduct, Pairs};
use super::inputs::{ByteGroup, RoundToBytes, round_to_pairs};
use super::layout::{Format, LINE, PANEL};
use super::{Packed, Part};
use crate::checkpoint::GROUP;
use crate::host::{Buffer, Precision, parallel};
use crate::ops::math::{add_to, vectorised};
use crate::ops::simd::{Isa, on_stack};
use std::ops::Range;

/// The rows and the outputs of a task.
const ROWS: usize = 96;
pub(super) const STRIP: usize = 4 * PANEL;
/// The rows that are rounded at once, so few that they are still in a cache when they are multiplied.
const BAND: usize = 8 * ROWS;
/// The lines of each panel that all a task's rows take before the next ones.
const LINES: usize = 256;
/// The same for weights that are widened first.
const WIDENED_GROUPS: usize = 2;
/// Fewer multiplications take less time than handing them to another thread.
pub(super) const LEAST_SHARED: usize = 1 << 15;
/// The same for values that are rounded.
const LEAST_ROUNDED: usize = 1 << 13;

/// Of [`Product::room`], for up to so many rows.
pub fn room_bytes(matrix: &Packed, rows: usize) -> usize {
    let row = match matrix.rounding {
        _ if !matrix.parts().any(|part| matrix.rounds(part)) => 0,
        Precision::Int8 => matrix.inputs / GROUP * size_of::<ByteGroup>(),
        _ => matrix.inputs.div_ceil(2) * size_of::<u32>(),
    };
    rows.min(BAND) * row
}

/// x·matrixᵀ + bias
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub isa: Isa,
    pub matrix: &'a Packed,
    /// It may be empty.
    pub bias: &'a [f32],
    pub finish: Finish,
    pub rows: usize,
    pub x: &'a [f32],
    pub x_stride: usize,
    pub room: Buffer<u8>,
    pub out: Buffer<f32>,
    pub out_stride: usize,
}

impl Product<'_> {
    /// # Safety
    /// The matrix must be loaded. `room` and `out` must be aligned host memory that nothing else touches.
    pub unsafe fn compute(&self) {
        let parts = || self.matrix.parts().take(if self.is_gated() { 1 } else { usize::MAX });
        let strips: usize = parts().map(|part| part.outputs.div_ceil(STRIP)).sum();
        let least_tasks = (LEAST_SHARED / (self.rows.clamp(1, ROWS) * STRIP * self.matrix.inputs)).max(1);
        for band in runs(0..self.rows, BAND) {
            if self.matrix.parts().any(|part| self.rounds(part)) {
                let least = LEAST_ROUNDED.div_ceil(self.matrix.inputs);
                // SAFETY: the caller's promise, and each row has places of its own.
                parallel::each(band.len(), least, |row| unsafe { self.round(band.start + row) });
            }
            parallel::each(band.len().div_ceil(ROWS) * strips, least_tasks, |task| {
                let (rows, mut strip, mut first) = (self.tile_of(band.start + task / strips * ROWS), task % strips, 0);
                for part in parts() {
                    if strip * STRIP < part.outputs {
                        // SAFETY: the caller's promise. The band is rounded, and each task has results of its own.
                        return unsafe { self.task(rows, part, first, strip * STRIP) };
                    }
                    (strip, first) = (strip - part.outputs.div_ceil(STRIP), first + part.outputs);
                }
            });
        }
    }

    fn is_gated(&self) -> bool {
        matches!(self.finish, Finish::Gate(_))
    }

    fn rounds(&self, part: &Part) -> bool {
        self.matrix.rounds(part) && (part.format != Format::Bf16 || self.isa.has_pairs())
    }

    /// The rows that share their tasks with this one.
    fn tile_of(&self, row: usize) -> Range<usize> {
        let first = row - row % ROWS;
        first..self.rows.min(first + ROWS)
    }

    /// The rounded form of some rows of a band, each of `width` values.
    fn rounded<T>(&self, rows: &Range<usize>, width: usize) -> *mut T {
        self.room.cast::<T>().part(rows.start % BAND * width, rows.len() * width).address as *mut T
    }

    /// # Safety
    /// As for `compute`.
    unsafe fn round(&self, row: usize) {
        let values = &self.x[row * self.x_stride..][..self.matrix.inputs];
        if self.matrix.rounding == Precision::Bf16 {
            let width = values.len().next_multiple_of(2);
            // SAFETY: the caller's promise.
            let out = unsafe { std::slice::from_raw_parts_mut(self.rounded(&(row..row + 1), width), width) };
            return vectorised(
                #[inline(always)]
                || round_to_pairs(out, values),
            );
        }
        let tile = self.tile_of(row);
        let out = self.rounded::<ByteGroup>(&tile, values.len() / GROUP).wrapping_add(row - tile.start);
        // SAFETY: the caller's promise, for this row's places among the tile's.
        unsafe { self.isa.run(RoundToBytes { values, out, stride: tile.len() }) }
    }

    /// The strip from `column` of a part, whose outputs start at `first`.
    ///
    /// # Safety
    /// As for `compute`, with the rows rounded.
    unsafe fn task(&self, rows: Range<usize>, part: &Part, first: usize, column: usize) {
        let width = STRIP.min(part.outputs - column);
        let second = self.matrix.parts[1].as_ref().filter(|_| self.is_gated());
        let out =
            self.out.part(rows.start * self.out_stride + first + column, (rows.len() - 1) * self.out_stride + width);
        // SAFETY: the caller's promise. Each half of the room holds a strip, and is written before it is read.
        on_stack(2 * rows.len() * STRIP, |room| unsafe {
            let sums = [room, room.add(rows.len() * STRIP)];
            for (index, part) in std::iter::once(part).chain(second).enumerate() {
                self.multiply(&rows, part, column, sums[index]);
                for row in 0..if self.bias.is_empty() { 0 } else { rows.len() } {
                    let bias = &self.bias[first + index * part.outputs + column..];
                    add_to(std::slice::from_raw_parts_mut(sums[index].add(row * STRIP), width), bias);
                }
            }
            let (finish, out, out_stride) = (self.finish, out.address as *mut f32, self.out_stride);
            self.isa.run(Results { finish, sums, rows: rows.len(), width, out, out_stride });
        })
    }

    /// # Safety
    /// As for `task`. `sums` must have room for `[rows][STRIP]`.
    unsafe fn multiply(&self, rows: &Range<usize>, part: &Part, column: usize, sums: *mut f32) {
        let (inputs, panels) = (self.matrix.inputs, STRIP.min(part.outputs - column).div_ceil(PANEL));
        let panel_stride = part.format.panel_bytes(inputs);
        let weights = part.panels.part(column / PANEL * panel_stride, panels * panel_stride).address as *const u8;
        let whole = FloatProduct {
            x: self.x[rows.start * self.x_stride..(rows.end - 1) * self.x_stride + inputs].as_ptr(),
            x_stride: self.x_stride,
            rows: rows.len(),
            steps: inputs,
            weights,
            panels,
            panel_stride,
            line_stride: LINE,
            ahead: 0,
            sums,
            sums_stride: STRIP,
            adds: false,
        };
        // SAFETY: the caller's promise. The ranges of x, of its rounded form and of the panels are checked here.
        unsafe {
            match part.format {
                Format::F32 => self.floats::<F32>(whole),
                Format::F16 => self.floats::<F16>(whole),
                Format::Bf16 if self.rounds(part) => {
                    let steps = inputs.div_ceil(2);
                    self.floats::<Pairs>(FloatProduct { x: self.rounded(rows, steps), x_stride: steps, steps, ..whole })
                }
                Format::Bf16 => self.floats::<Bf16>(whole),
                Format::Blocks(blocks) => {
                    let weights = BlockPanels { blocks, start: weights, count: panels, inputs };
                    if !self.rounds(part) {
                        return self.widened(whole, weights);
                    }
                    let x = self.rounded(rows, inputs / GROUP);
                    self.isa.run(ByteProduct { x, rows: rows.len(), weights, sums, sums_stride: STRIP })
                }
            }
        }
    }

    /// # Safety
    /// As for the kernel.
    unsafe fn floats<E: Element>(&self, whole: FloatProduct) {
        for steps in runs(0..whole.steps, LINES * E::STEPS) {
            let skipped = steps.start / E::STEPS * LINE;
            let ahead =
                if steps.end < whole.steps { LINES * LINE } else { whole.panels * whole.panel_stride - skipped };
            // SAFETY: the caller's promise, for some of its steps.
            unsafe {
                let (x, weights) = (whole.x.add(steps.start), whole.weights.add(skipped));
                self.isa
                    .run(FloatProduct { x, weights, steps: steps.len(), ahead, adds: skipped > 0, ..whole }.of::<E>());
            }
        }
    }

    /// # Safety
    /// As for both kernels.
    unsafe fn widened(&self, whole: FloatProduct, weights: BlockPanels) {
        // SAFETY: the caller's promise, and the room holds some groups of a strip.
        on_stack(WIDENED_GROUPS * GROUP * STRIP, |out| unsafe {
            for groups in runs(0..whole.steps / GROUP, WIDENED_GROUPS) {
                let (first, steps) = (groups.start * GROUP, groups.len() * GROUP);
                self.isa.run(Widen { weights, groups, out });
                let (x, weights, panel_stride) = (whole.x.add(first), out.cast(), steps * LINE);
                self.isa.run(FloatProduct { x, weights, panel_stride, steps, adds: first > 0, ..whole }.of::<F32>());
            }
        })
    }
}

pub(super) fn runs(all: Range<usize>, each: usize) -> impl Iterator<Item = Range<usize>> {
    let end = all.end;
    all.step_by(each).map(move |first| first..end.min(first + each))
}
