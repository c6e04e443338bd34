//! One sequence's rows of an embedding table, with learned positions and no norm.

use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::Fault;
use crate::ops::math::add_to;
use crate::ops::rows::{put, row, row_mut};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Builder, Frame, Value};
use crate::weights::{Affine, pieces};

device_struct! {
    struct TokenRows {
        ids: Ptr<i32>,
        /// In f32 on the CPU.
        table: Ptr<Half>,
        positions: Ptr<f32>,
        out: Ptr<f32>,
        status: Ptr<u32>,
        tokens: i32,
        width: i32,
        vocabulary: i32,
    }
}

impl Builder {
    /// Starts a stream in f32 at table[id] + positions[index]. The table is held in the type of the `activations`, and
    /// there must be a position for each token of the capacity. An id outside the table gives NaN, and is reported.
    pub fn embed_tokens(
        &mut self,
        (ids, status): (Value<i32>, Value<u32>),
        table: Affine,
        positions: Option<Affine>,
        activations: Operand,
    ) -> Tensor {
        let (vocabulary, width) = (table.outputs, table.inputs);
        let positions = positions.map_or(Value::NONE, |positions| self.vector(positions, |value| value));
        let (values, row_bytes) =
            (self.weight::<u8>(vocabulary * width * activations.bytes()), width * activations.bytes());
        self.load_pieces(pieces(0..vocabulary, width, 1), move |loader, rows| {
            let bytes = activations.round_checked(&table.name, &table.read_rows(rows.clone())?.weight)?;
            loader.write(values.part(rows.start * row_bytes, bytes.len()), &bytes)
        });
        let h = self.tensor(Per::Token, width, Operand::F32);
        let params = move |frame: &Frame| TokenRows {
            ids: frame.ptr(ids),
            table: values.cast().into(),
            positions: frame.ptr(positions),
            out: frame.ptr(h.values.cast()),
            status: frame.ptr(status),
            tokens: frame.tokens as i32,
            width: width as i32,
            vocabulary: vocabulary as i32,
        };
        let spec = KernelSpec::new("embed_tokens", "embed/tokens.cu", 256, 0).with_operand(activations);
        let (step, spec) =
            (self.step().reads(ids).writes(status).writes(h), spec.with_status_bits().using::<TokenRows>());
        // SAFETY: there is an id and a position for each of the call's rows, and ids are checked against the table.
        unsafe { step.compute_or_kernel(params, |p| p.compute(), spec, |p| [p.tokens as usize, 1]) };
        h
    }
}

impl TokenRows {
    unsafe fn compute(&self) {
        let width = self.width as usize;
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for (index, &id) in self.ids.buffer(0, self.tokens as usize).as_slice().iter().enumerate() {
                let out = row_mut(self.out, index, width);
                if (0..self.vocabulary).contains(&id) {
                    out.copy_from_slice(row(self.table, id as usize, width));
                } else {
                    out.fill(f32::NAN);
                    self.status.get(0).inspect(|bits| put(self.status, 0, bits | Fault::BadIndex as u32));
                }
                if !self.positions.is_null() {
                    add_to(out, row(self.positions, index, width));
                }
            }
        }
    }
}
