//! The kernel for plain weights. A lane adds its products one after the other, so no tiling changes its sum.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all one kernel, under the rule of `Kernel::run`")]

use super::layout::PANEL;
use crate::ops::simd::{Factors, Kernel, Vectors, prefetch, run_apart};
use std::marker::PhantomData;

/// The most rows whose sums are in registers at once.
pub const TILE_ROWS: usize = 6;

/// The lines between one burst of prefetches and the next. Among the multiplications, they would upset their order.
const BURST: usize = 16;

/// How a line of weights meets the words of x.
pub trait Element {
    const FACTORS: Factors = Factors::Floats;
    /// The words of x for one line.
    const STEPS: usize = 1;
    /// From one output to the next.
    const LANE_BYTES: usize = 4;

    /// # Safety
    /// As for [`Vectors`].
    #[inline(always)]
    unsafe fn load<V: Vectors>(line: *const u8, _step: usize) -> V::Floats {
        V::load(line.cast())
    }
}

pub struct F32;
pub struct F16;
pub struct Bf16;
/// Both the weights and x are bf16.
pub struct Pairs;

impl Element for F32 {}

impl Element for F16 {
    const STEPS: usize = 2;
    const LANE_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vectors>(line: *const u8, step: usize) -> V::Floats {
        V::load_f16(line.add(step * PANEL * Self::LANE_BYTES))
    }
}

impl Element for Bf16 {
    const STEPS: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vectors>(line: *const u8, step: usize) -> V::Floats {
        let words = V::load_words(line);
        V::as_floats(if step == 0 { V::shift(words, 16) } else { V::and(words, 0xffff_0000) })
    }
}

impl Element for Pairs {
    const FACTORS: Factors = Factors::Pairs;
}

/// sums = x·weights, or sums plus that. Strides of x and of the sums are in words, and the others in bytes.
#[derive(Clone, Copy)]
pub struct FloatProduct {
    /// `[rows][steps]`
    pub x: *const f32,
    pub x_stride: usize,
    pub rows: usize,
    pub steps: usize,
    /// `[panels][lines]`
    pub weights: *const u8,
    pub panels: usize,
    pub panel_stride: usize,
    pub line_stride: usize,
    /// From each line to one that will be needed soon, and may still be in memory. With zero, nothing is prefetched.
    pub ahead: usize,
    /// `[rows][panels · PANEL]`
    pub sums: *mut f32,
    pub sums_stride: usize,
    pub adds: bool,
}

pub struct Typed<'a, E>(&'a FloatProduct, PhantomData<E>);

impl FloatProduct {
    /// The kernel for such weights.
    pub fn of<E: Element>(&self) -> Typed<'_, E> {
        Typed(self, PhantomData)
    }
}

impl<E: Element> Kernel for Typed<'_, E> {
    const FACTORS: Factors = E::FACTORS;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        let (mut column, columns) = (0, self.0.panels * PANEL);
        while column < columns {
            column += match (columns - column) / V::LANES {
                4.. if 4 * self.0.rows.min(TILE_ROWS) <= V::KEPT => self.columns::<V, 4>(column),
                1 if const { V::LANES == PANEL } => self.columns::<V, 1>(column),
                _ => self.columns::<V, 2>(column),
            };
        }
    }
}

impl<E: Element> Typed<'_, E> {
    /// Does `ACROSS` vectors of columns, and returns how many columns those are.
    #[inline(always)]
    unsafe fn columns<V: Vectors, const ACROSS: usize>(&self, column: usize) -> usize {
        let mut row = 0;
        while row < self.0.rows {
            row += match self.0.rows - row {
                TILE_ROWS.. if const { TILE_ROWS * ACROSS <= V::KEPT } => {
                    self.tile::<V, TILE_ROWS, ACROSS>(row, column)
                }
                4.. if const { 4 * ACROSS <= V::KEPT } => self.tile::<V, 4, ACROSS>(row, column),
                3.. => self.tile::<V, 3, ACROSS>(row, column),
                2 => self.tile::<V, 2, ACROSS>(row, column),
                _ => self.tile::<V, 1, ACROSS>(row, column),
            };
        }
        ACROSS * V::LANES
    }

    /// Returns `ROWS`.
    #[inline(always)]
    unsafe fn tile<V: Vectors, const ROWS: usize, const ACROSS: usize>(&self, row: usize, column: usize) -> usize {
        run_apart::<V, _>(Tile::<E, ROWS, ACROSS> { product: self.0, row, column, element: PhantomData });
        ROWS
    }
}

/// The part of a product whose sums are in registers.
struct Tile<'a, E, const ROWS: usize, const ACROSS: usize> {
    product: &'a FloatProduct,
    row: usize,
    column: usize,
    element: PhantomData<E>,
}

impl<E: Element, const ROWS: usize, const ACROSS: usize> Kernel for Tile<'_, E, ROWS, ACROSS> {
    const FACTORS: Factors = E::FACTORS;

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn run<V: Vectors>(self) {
        let Self { product, row, column, .. } = self;
        let FloatProduct { x_stride, steps, panel_stride, line_stride, ahead, sums_stride, adds, .. } = *product;
        let (mut x, out) = (product.x.add(row * x_stride), product.sums.add(row * sums_stride + column));
        let mut sums = [[V::splat(0.0); ACROSS]; ROWS];
        let mut line = product.weights.add(column / PANEL * panel_stride + column % PANEL * E::LANE_BYTES);
        let mut offsets = [0; ACROSS];
        for across in 0..ACROSS {
            let lane = across * V::LANES;
            offsets[across] = lane / PANEL * panel_stride + lane % PANEL * E::LANE_BYTES;
            for row in 0..if adds { ROWS } else { 0 } {
                sums[row][across] = V::load(out.add(row * sums_stride + lane));
            }
        }
        // The tiles of rows take turns to prefetch.
        let (mut lines, turns, mut wait) = (steps / E::STEPS, product.rows.div_ceil(TILE_ROWS), row / TILE_ROWS);
        while lines > 0 {
            let count = if ahead == 0 { lines } else { lines.min(BURST) };
            if ahead > 0 && wait == 0 {
                for index in 0..count {
                    for across in (0..ACROSS).step_by(PANEL / V::LANES) {
                        prefetch(line.wrapping_add(ahead + index * line_stride + offsets[across]));
                    }
                }
            }
            (lines, wait) = (lines - count, wait.checked_sub(1).unwrap_or(turns - 1));
            for _ in 0..count {
                for step in 0..E::STEPS {
                    Self::step::<V>(&mut sums, (x.add(step), x_stride), (line, &offsets), step);
                }
                (x, line) = (x.add(E::STEPS), line.wrapping_add(line_stride));
            }
        }
        if !steps.is_multiple_of(E::STEPS) {
            Self::step::<V>(&mut sums, (x, x_stride), (line, &offsets), 0);
        }
        for row in 0..ROWS {
            for across in 0..ACROSS {
                V::store(out.add(row * sums_stride + across * V::LANES), sums[row][across]);
            }
        }
    }
}

impl<E: Element, const ROWS: usize, const ACROSS: usize> Tile<'_, E, ROWS, ACROSS> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn step<V: Vectors>(
        sums: &mut [[V::Floats; ACROSS]; ROWS],
        (x, x_stride): (*const f32, usize),
        (line, offsets): (*const u8, &[usize; ACROSS]),
        step: usize,
    ) {
        let mut weights = [V::splat(0.0); ACROSS];
        for across in 0..ACROSS {
            weights[across] = E::load::<V>(line.add(offsets[across]), step);
        }
        for row in 0..ROWS {
            let x = V::splat(x.add(row * x_stride).read());
            for (sum, &weights) in sums[row].iter_mut().zip(&weights) {
                *sum = match E::FACTORS {
                    Factors::Pairs => V::dot_pairs(weights, x, *sum),
                    _ => V::mul_add(weights, x, *sum),
                };
            }
        }
    }
}
