//! The rows of a decoder's residual stream: where they start, and those that the head takes. A row of no sequence is
//! NaN, so that no result that is made of it can pass for a real one.

use super::{Admitted, Contexts};
use crate::cuda::{KernelSpec, Ptr};
use crate::ops::linear::{Stacked, StackedStorage};
use crate::ops::rows::{put, row, row_mut};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Builder, Frame, Value};

const THREADS: usize = 256;

device_struct! {
    struct CopyRows {
        contexts: Contexts,
        ids: Ptr<i32>,
        /// The embedding table, or the stream.
        from: Ptr<u8>,
        to: Ptr<f32>,
        width: i32,
        multiplier: f32,
    }
}

fn spec(name: &str, file: &'static str) -> KernelSpec {
    KernelSpec::new(name, file, THREADS, 0).with_contexts().using::<CopyRows>()
}

impl Builder {
    /// Starts the stream at multiplier·table[id], and notes each row's owner.
    pub fn look_up(&mut self, admitted: Admitted, ids: Value<i32>, table: Stacked, multiplier: f32) -> Tensor {
        let h = self.tensor(Per::Token, table.inputs, Operand::F32);
        let params = move |frame: &Frame| CopyRows {
            contexts: admitted.get(frame),
            ids: frame.ptr(ids),
            from: match table.storage {
                StackedStorage::Cuda(weights) => weights.parts()[0].values.into(),
                StackedStorage::Cpu(_) => Ptr::default(),
            },
            to: frame.ptr(h.values.cast()),
            width: h.width as i32,
            multiplier,
        };
        let mut spec = spec("look_up", "contexts/look_up.cu").with_operand(table.activations);
        if let StackedStorage::Cuda(weights) = table.storage {
            spec = spec.define("WEIGHT_FORMAT", weights.parts()[0].format).define("K", table.inputs);
        }
        let step = self.step().reads(ids).writes(admitted).writes(h);
        // SAFETY: the extents lie within the call's rows, and their ids within the table.
        unsafe { step.compute_or_kernel(params, move |p| p.look_up(table), spec, |p| [p.contexts.tokens as usize, 1]) };
        h
    }

    /// Each sequence's last row of the stream.
    pub fn last_rows(&mut self, admitted: Admitted, h: Tensor) -> Tensor {
        let last = self.tensor(Per::Sequence, h.width, Operand::F32);
        let params = move |frame: &Frame| CopyRows {
            contexts: admitted.get(frame),
            from: frame.ptr(h.values),
            to: frame.ptr(last.values.cast()),
            width: h.width as i32,
            ..CopyRows::default()
        };
        let (step, spec) =
            (self.step().reads(admitted).reads(h).writes(last), spec("last_rows", "contexts/last_rows.cu"));
        // SAFETY: the extents lie within the stream's rows, and the result has one for each of them.
        unsafe { step.compute_or_kernel(params, |p| p.last_rows(), spec, |p| [p.contexts.sequences as usize, 1]) };
        last
    }
}

/// These follow the rule of `ops::rows`.
impl CopyRows {
    unsafe fn look_up(&self, table: Stacked) {
        let StackedStorage::Cpu(table) = table.storage else { unreachable!("the step is on the CPU") };
        let (width, tokens) = (self.width as usize, self.contexts.tokens as usize);
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            self.contexts.owners.buffer(0, tokens).as_mut_slice().fill(-1);
            self.to.buffer(0, tokens * width).as_mut_slice().fill(f32::NAN);
            for (sequence, extent) in self.contexts.extents().iter().enumerate() {
                for (index, &id) in
                    extent.rows().zip(self.ids.buffer(extent.start as usize, extent.rows().len()).as_slice())
                {
                    put(self.contexts.owners, index, sequence as i32);
                    let values = row_mut(self.to, index, width);
                    table.widen_row(id as usize, values);
                    values.iter_mut().for_each(|value| *value *= self.multiplier);
                }
            }
        }
    }

    unsafe fn last_rows(&self) {
        let width = self.width as usize;
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for (sequence, extent) in self.contexts.extents().iter().enumerate() {
                match extent.rows().next_back() {
                    Some(last) => row_mut(self.to, sequence, width).copy_from_slice(row(self.from, last, width)),
                    None => row_mut(self.to, sequence, width).fill(f32::NAN),
                }
            }
        }
    }
}
