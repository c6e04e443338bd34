//! Matrix products, through the gemm crate.

use gemm::Parallelism;

/// The crate packs a copy of an operand, and aborts if it cannot. In panels of this many rows and columns of the
/// result, that copy has a fixed size.
const PANEL: usize = 2048;

/// A view of `values` in which element (r, c) is at `r·strides[0] + c·strides[1]`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// Row-major, with `stride` between rows.
    pub fn new(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(fits(values.len(), shape, stride));
        Self { values, shape, strides: [stride, 1] }
    }

    pub fn transposed(self) -> Self {
        Self { values: self.values, shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]] }
    }
}

fn fits(len: usize, [rows, columns]: [usize; 2], stride: usize) -> bool {
    columns <= stride && (rows == 0 || (rows - 1) * stride + columns <= len)
}

/// out = a·b, or out += a·b.
pub(super) fn strided_product(out: &mut [f32], stride: usize, a: Matrix, b: Matrix, add: bool, threads: Parallelism) {
    let ([m, k], n) = (a.shape, b.shape[1]);
    assert!(b.shape[0] == k && fits(out.len(), [m, n], stride));
    let ([a_row, a_column], [b_row, b_column]) = (a.strides.map(|s| s as isize), b.strides.map(|s| s as isize));
    for (row, column) in (0..m).step_by(PANEL).flat_map(|row| (0..n).step_by(PANEL).map(move |column| (row, column))) {
        let out = out[row * stride + column..].as_mut_ptr();
        let a = a.values.as_ptr().wrapping_add(row * a.strides[0]);
        let b = b.values.as_ptr().wrapping_add(column * b.strides[1]);
        // SAFETY: each view was checked against its slice when it was made, and `out` just now. The panel is within
        // them.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                PANEL.min(m - row), PANEL.min(n - column), k, out, 1, stride as isize, add, a, a_column, a_row,
                b, b_column, b_row, 1.0, 1.0, false, false, false, threads,
            )
        };
    }
}
