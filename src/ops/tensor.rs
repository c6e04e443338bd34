//! Rows of numbers, as operations hand them to each other.

use super::{HalfType, Operand};
use crate::host::{Buffer, parallel};
use crate::program::{Builder, Call, Capacity, Frame, Recorded, Value};
use std::ops::Range;

/// So many that a short query stays on one thread between its products.
const VALUES_PER_TASK: usize = 1 << 15;

/// What a call has one row for.
#[derive(Clone, Copy, PartialEq)]
pub enum Per {
    Token,
    Sequence,
}

impl Per {
    pub fn rows(self, call: &Call) -> usize {
        if self == Self::Token { call.tokens } else { call.sequences }
    }

    pub fn most_rows(self, capacity: Capacity) -> usize {
        if self == Self::Token { capacity.tokens } else { capacity.sequences }
    }
}

/// A kernel gets the number of rows.
impl Recorded for Per {
    type Param = i32;

    fn param(&self, frame: &Frame) -> i32 {
        self.rows(frame) as i32
    }
}

#[derive(Clone, Copy)]
pub struct Tensor {
    pub values: Value,
    pub per: Per,
    pub element: Operand,
    pub width: usize,
    /// The elements from one row to the next.
    pub stride: usize,
}

made_of!(Tensor: values);

impl Builder {
    /// Dense rows in the workspace.
    pub fn tensor(&mut self, per: Per, width: usize, element: Operand) -> Tensor {
        let rows = per.most_rows(self.capacity);
        Tensor::dense(self.value(rows * width * element.bytes()), per, width, element)
    }

    /// Rows of f32 with room up to a multiple of 64 values, which any product may read.
    pub(super) fn padded_rows(&mut self, per: Per, width: usize) -> Tensor {
        Tensor { width, ..self.tensor(per, Operand::F32.padded(width), Operand::F32) }
    }
}

impl Tensor {
    pub fn dense(values: Value, per: Per, width: usize, element: Operand) -> Self {
        Self { values, per, element, width, stride: width }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.width);
        Self { values: self.values.skip(columns.start * self.element.bytes()), width: columns.len(), ..self }
    }

    pub fn rows(&self, call: &Call) -> usize {
        self.per.rows(call)
    }

    /// From the first of the call's elements to the last.
    fn span<T>(&self, frame: &Frame) -> Buffer<T> {
        assert!(size_of::<T>() == self.element.bytes());
        let len = self.rows(frame).checked_sub(1).map_or(0, |last| last * self.stride + self.width);
        frame.get(self.values.cast()).part(0, len)
    }

    /// # Safety
    /// The step must be on the CPU, and write none of these rows while the slice lives.
    pub unsafe fn slice<'a, T>(&self, frame: &Frame) -> &'a [T] {
        // SAFETY: the caller's promise, and the frame's.
        unsafe { self.span(frame).as_slice() }
    }

    /// # Safety
    /// The step must be on the CPU, and have no other slice of these rows while this one lives.
    pub unsafe fn slice_mut<'a, T>(&self, frame: &Frame) -> &'a mut [T] {
        // SAFETY: the caller's promise, and the frame's.
        unsafe { self.span(frame).as_mut_slice() }
    }

    /// Has the engine's threads do `work` on each row of f32, which it gets with its number.
    ///
    /// # Safety
    /// As for [`Self::slice_mut`].
    pub unsafe fn each_row(&self, frame: &Frame, work: impl Fn(usize, &mut [f32]) + Sync) {
        // SAFETY: the caller's promise.
        let (rows, least) = (unsafe { self.slice_mut(frame) }, VALUES_PER_TASK / self.width);
        parallel::each_chunk(rows, self.stride, least, |index, row| work(index, &mut row[..self.width]));
    }

    /// Records a step on the CPU that changes each row of f32 by itself.
    pub fn update_rows(self, b: &mut Builder, update: impl Fn(&mut [f32]) + Send + Sync + 'static) {
        b.step().writes(self).compute(move |frame| {
            // SAFETY: these are the step's only rows.
            unsafe { self.each_row(frame, |_, row| update(row)) };
        });
    }

    /// Of 16-bit elements.
    pub fn half_type(&self) -> HalfType {
        let Operand::Half(half) = self.element else { unreachable!("the rows are {:?}", self.element) };
        half
    }
}
