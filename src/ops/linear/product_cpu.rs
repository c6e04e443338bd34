//! The products of product.rs in f32.

use super::packed::{Matrix, strided_product};
use super::product::Product;
use crate::cuda::Ptr;
use crate::cuda::blas::Layout;
use crate::host::Buffer;

impl Product {
    /// # Safety
    /// All buffers must be host memory of the product's sizes, of which nothing else touches `out`.
    pub unsafe fn compute(&self) {
        if self.rows == 0 {
            return;
        }
        let geometry = self.linear.geometry(self.role, self.rows);
        let span = |values: Ptr<f32>, Layout { shape: [rows, columns], stride, .. }| -> Buffer<f32> {
            values.buffer(0, (rows - 1) * stride + columns)
        };
        // SAFETY: the caller's promise.
        unsafe {
            let [left, right] =
                [(self.operands[0], geometry.left), (self.operands[1], geometry.right)].map(|(values, layout)| {
                    let matrix = Matrix::new(span(values.cast(), layout).as_slice(), layout.shape, layout.stride);
                    if layout.transposed { matrix.transposed() } else { matrix }
                });
            let out = span(self.out.cast(), geometry.out).as_mut_slice();
            if ![0, self.out.address()].contains(&self.added.address()) {
                out.copy_from_slice(span(self.added, geometry.out).as_slice());
            }
            strided_product(out, geometry.out.stride, left, right, !self.added.is_null());
        }
    }
}
