//! Products of matrices in f32 as the host stores them. A task packs a block of the right one into panels on its stack.

use super::finish::{Finish, Results};
use super::floats::{F32, FloatProduct, TILE_ROWS};
use super::layout::{LINE, PANEL};
use super::product::{LEAST_SHARED, STRIP, runs};
use crate::host::{Buffer, parallel};
use crate::ops::math::{dot, vectorised};
use crate::ops::simd::{Factors, Isa, Kernel, Vectors, on_stack, prefetch, transposed};
use std::ops::Range;

/// The terms that are summed by themselves, and then added to the result.
const DEPTH: usize = 256;
/// The most rows of a task, which all take one packed block.
const BAND: usize = 512;
/// The rows whose sums are held at once.
const ROWS: usize = 4 * TILE_ROWS;
/// Up to so many rows, the time goes into reading the right matrix, which is quickest in its own order.
const FEW_ROWS: usize = 2;
/// So many tasks for each thread even out their ends.
const TASKS_EACH: usize = 2;

/// A view of `values` in which element (r, c) is at `r·stride + c`, or if it is transposed at `c·stride + r`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    stride: usize,
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    /// Row-major, with `stride` between rows.
    pub fn new(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(fits(values.len(), shape, stride));
        Self { values, shape, stride, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], is_transposed: !self.is_transposed, ..self }
    }

    fn part(self, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let [major, minor] = if self.is_transposed { [columns.start, rows.start] } else { [rows.start, columns.start] };
        Self { values: &self.values[major * self.stride + minor..], shape: [rows.len(), columns.len()], ..self }
    }
}

fn fits(len: usize, [rows, columns]: [usize; 2], stride: usize) -> bool {
    columns <= stride && (rows == 0 || (rows - 1) * stride + columns <= len)
}

/// out = a·b, or out += a·b. Each sum has at least one term.
pub fn strided_product(out: &mut [f32], stride: usize, a: Matrix, b: Matrix, add: bool) {
    product_in(Isa::best(), (out, stride), a, b, add)
}

fn product_in(isa: Isa, (out, stride): (&mut [f32], usize), a: Matrix, b: Matrix, add: bool) {
    let ([m, k], n) = (a.shape, b.shape[1]);
    assert!(b.shape[0] == k && k > 0 && fits(out.len(), [m, n], stride));
    if m == 0 || n == 0 {
        return;
    }
    let (out, strips, threads) =
        (Buffer::<f32>::new(out.as_mut_ptr() as usize, out.len()), n.div_ceil(STRIP), parallel::threads());
    let kernel = if m <= FEW_ROWS && !a.is_transposed && b.is_transposed { dots } else { strip };
    // With a band or more for each thread, the rows that it writes are those that it reads in the next step.
    let bands = m.div_ceil(BAND).max((TASKS_EACH * threads).div_ceil(strips)).next_multiple_of(threads);
    let each = m.div_ceil(bands).next_multiple_of(TILE_ROWS).max(2 * ROWS);
    parallel::each(m.div_ceil(each) * strips, LEAST_SHARED / (each.min(m) * STRIP * k), |task| {
        let (row, column) = (task / strips * each, task % strips * STRIP);
        let (rows, columns) = (row..m.min(row + each), column..n.min(column + STRIP));
        let own = out.part(row * stride + column, (rows.len() - 1) * stride + columns.len());
        // SAFETY: they lie within `out`, and each task has results of its own.
        unsafe {
            kernel(isa, (own.address as *mut f32, stride), a.part(&rows, &(0..k)), b.part(&(0..k), &columns), add)
        }
    });
}

/// # Safety
/// `b` has at most a strip of columns, and nothing else touches the product's places in `out`.
unsafe fn strip(isa: Isa, (out, out_stride): (*mut f32, usize), a: Matrix, b: Matrix, add: bool) {
    let ([m, k], width, depth) = (a.shape, b.shape[1], DEPTH.min(a.shape[1]).next_multiple_of(PANEL));
    // SAFETY: the caller's promise. The room holds a block of b, and some rows of sums and of a. Each is written before
    // it is read.
    on_stack(depth * STRIP + ROWS * (STRIP + depth), |panels| unsafe {
        let (sums, copied) = (panels.add(depth * STRIP), panels.add((depth + ROWS) * STRIP));
        for steps in runs(0..k, DEPTH) {
            for (panel, columns) in runs(0..width, PANEL).enumerate() {
                let (from, to) = (b.part(&steps, &columns), panels.add(panel * depth * PANEL));
                if columns.len() < PANEL {
                    to.write_bytes(0, depth * PANEL);
                }
                isa.run(Gather { from, to, stride: PANEL });
            }
            for rows in runs(0..m, ROWS) {
                let mut x = a.part(&rows, &steps);
                if x.is_transposed {
                    isa.run(Gather { from: x, to: copied, stride: depth });
                    x.stride = depth;
                }
                let product = FloatProduct {
                    x: if x.is_transposed { copied } else { x.values.as_ptr() },
                    x_stride: x.stride,
                    rows: rows.len(),
                    steps: steps.len(),
                    weights: panels.cast(),
                    panels: width.div_ceil(PANEL),
                    panel_stride: depth * LINE,
                    line_stride: LINE,
                    ahead: 0,
                    sums,
                    sums_stride: STRIP,
                    adds: false,
                };
                isa.run(product.of::<F32>());
                let (finish, out) = (
                    if add || steps.start > 0 { Finish::Add } else { Finish::Store },
                    out.add(rows.start * out_stride),
                );
                isa.run(Results { finish, sums: [sums; 2], rows: rows.len(), width, out, out_stride });
            }
        }
    })
}

/// # Safety
/// As for [`strip`]. Only `b` is transposed.
unsafe fn dots(_: Isa, (out, out_stride): (*mut f32, usize), a: Matrix, b: Matrix, add: bool) {
    let ([m, k], width) = (a.shape, b.shape[1]);
    vectorised(
        #[inline(always)]
        || {
            for column in 0..width {
                for row in 0..m {
                    let sum = dot(&a.values[row * a.stride..][..k], &b.values[column * b.stride..][..k]);
                    // SAFETY: the caller's promise.
                    let out = unsafe { &mut *out.add(row * out_stride + column) };
                    *out = if add { *out + sum } else { sum };
                }
            }
        },
    )
}

/// Copies a matrix into rows that are `stride` apart.
struct Gather<'a> {
    from: Matrix<'a>,
    to: *mut f32,
    stride: usize,
}

impl Kernel for Gather<'_> {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn run<V: Vectors>(self) {
        let Self { from: Matrix { values, shape: [rows, columns], stride: from_stride, is_transposed }, to, stride } =
            self;
        let (from, whole_columns) = (values.as_ptr(), columns - columns % V::LANES);
        let whole_rows = if is_transposed { rows - rows % V::LANES } else { rows };
        // SAFETY: the caller's promise, for elements of the matrix, whose constructor has checked its values.
        unsafe {
            for column in (0..whole_columns).step_by(V::LANES) {
                for row in 0..if is_transposed { 0 } else { rows } {
                    V::store(to.add(row * stride + column), V::load(from.add(row * from_stride + column)));
                }
                for row in (0..if is_transposed { whole_rows } else { 0 }).step_by(V::LANES) {
                    let mut square = [V::splat(0.0); 16];
                    for lane in 0..V::LANES {
                        let at = from.add((column + lane) * from_stride + row);
                        // The same place in the next panel.
                        prefetch(at.wrapping_add(PANEL * from_stride).cast());
                        square[lane] = V::load(at);
                    }
                    let square = transposed::<V>(square);
                    for lane in 0..V::LANES {
                        V::store(to.add((row + lane) * stride + column), square[lane]);
                    }
                }
            }
            let [down, across] = if is_transposed { [1, from_stride] } else { [from_stride, 1] };
            for row in if whole_columns < columns { 0 } else { whole_rows }..rows {
                for column in if row < whole_rows { whole_columns } else { 0 }..columns {
                    to.add(row * stride + column).write(from.add(row * down + column * across).read());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::seeded::{Seeded, in_threads};

    #[test]
    fn any_layout_gives_the_product_with_the_same_bits_on_any_threads() {
        let random = &mut Seeded(1);
        for case in 0..48 {
            let ([m, k, n], add) =
                ([if case < 16 { 3 } else { 120 }, 600, 150].map(|most| 1 + random.below(most)), case & 4 != 0);
            let stored = [([m, k], case & 1 != 0), ([k, n], case & 2 != 0)].map(|([rows, columns], is_transposed)| {
                let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
                let stride = shape[1] + random.below(3);
                (random.floats((shape[0] - 1) * stride + shape[1]), shape, stride, is_transposed)
            });
            let [a, b] = stored.each_ref().map(|(values, shape, stride, is_transposed)| {
                let matrix = Matrix::new(values, *shape, *stride);
                if *is_transposed { matrix.transposed() } else { matrix }
            });
            let at =
                |matrix: Matrix, row, column| f64::from(matrix.part(&(row..row + 1), &(column..column + 1)).values[0]);
            let before = random.floats(m * (n + 1));
            let expected = Vec::from_iter(before.iter().enumerate().map(|(index, &old)| match index % (n + 1) {
                column if column == n => f64::from(old),
                column => {
                    let terms = (0..k).map(|step| at(a, index / (n + 1), step) * at(b, step, column));
                    terms.sum::<f64>() + if add { f64::from(old) } else { 0.0 }
                }
            }));
            for isa in Isa::all() {
                let [alone, shared] = [1, 3].map(|threads| {
                    let mut out = before.clone();
                    in_threads(threads, || product_in(isa, (&mut out, n + 1), a, b, add));
                    out
                });
                assert_eq!(alone, shared);
                let errors = alone.iter().zip(&expected).map(|(&value, exact)| (f64::from(value) - exact).abs());
                assert!(errors.into_iter().all(|error| error < 5e-5), "{case}, {isa:?}");
            }
        }
    }
}
