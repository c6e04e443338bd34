//! CLIP's pooling: the row of the token that ends the text.

use crate::cuda::{KernelSpec, Ptr};
use crate::ops::Tensor;
use crate::ops::rows::{row, row_mut};
use crate::program::{Builder, Frame, Value};
use std::cmp::Reverse;

device_struct! {
    struct EndRow {
        ids: Ptr<i32>,
        rows: Ptr<f32>,
        out: Ptr<f32>,
        tokens: i32,
        width: i32,
        end: i32,
    }
}

impl Builder {
    /// Of one sequence's dense rows of f32, that of the first token whose id is `end`, or else the first row. Without
    /// an `end`, that is the highest of the ids.
    pub fn end_row(&mut self, rows: Tensor, ids: Value<i32>, end: Option<i32>, out: Value<f32>) {
        let params = move |frame: &Frame| EndRow {
            ids: frame.ptr(ids),
            rows: frame.ptr(rows.values.cast()),
            out: frame.ptr(out),
            tokens: frame.tokens as i32,
            width: rows.width as i32,
            end: end.unwrap_or(-1),
        };
        let spec = KernelSpec::new("end_row", "pool/end_row.cu", 256, 0).using::<EndRow>();
        let step = self.step().reads(ids).reads(rows).writes(out);
        // SAFETY: there is an id and a row for each of the call's tokens, and the result is as wide as a row.
        unsafe { step.compute_or_kernel(params, |p| p.compute(), spec, |_| [1, 1]) }
    }
}

impl EndRow {
    unsafe fn compute(&self) {
        let width = self.width as usize;
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            let ids = self.ids.buffer(0, self.tokens as usize).as_slice();
            let rank =
                |&token: &usize| Reverse(if self.end < 0 { ids[token] } else { (ids[token] == self.end).into() });
            let token = (0..ids.len()).min_by_key(rank).expect("a call has tokens");
            row_mut(self.out, 0, width).copy_from_slice(row(self.rows, token, width));
        }
    }
}
