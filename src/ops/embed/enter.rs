//! The start of each token's residual: its embedding, its features, or the bias of their projection.

use crate::cuda::{Ptr, Real};
use crate::ops::linear::product::padded;
use crate::ops::m3_scan::{Shape, warp_blocks};
use crate::ops::rows::{each_row, put, row, row_mut};
use crate::ops::sequences::roster_cpu::admit;
use crate::ops::sequences::{Admit, BATCH, Method, Seating};
use crate::program::{Builder, Call, Frame, Value};

device_struct! {
    pub struct Enter {
        admit: Admit,
        features: Ptr<f32>,
        table: Ptr<Real>,
        bias: Ptr<f32>,
        /// Null for the mixer alone.
        residual: Ptr<f32>,
        /// The operand of the features' projection.
        inputs: Ptr<Real>,
        /// Null, or receives the ids, with -1 outside the sequences.
        kept_ids: Ptr<i32>,
        /// Null, or a mixer's result, whose rows outside the sequences are cleared.
        gated: Ptr<Real>,
        /// Whether this also does the admitting, which needs sequences of one token.
        admits: i32,
    }
}

/// What a residual starts from. All that the model lacks is [`Value::NONE`].
#[derive(Clone, Copy)]
pub struct Entry {
    pub seating: Seating,
    pub ids: Value<i32>,
    pub features: Value<f32>,
    pub table: Value<Real>,
    pub bias: Value<f32>,
}

/// What entering writes, as in [`Enter`].
#[derive(Clone, Copy)]
pub struct Entered {
    pub residual: Value<f32>,
    pub inputs: Value<Real>,
    pub kept_ids: Value<i32>,
    pub gated: Value<Real>,
}

impl Entered {
    pub const NOTHING: Self =
        Self { residual: Value::NONE, inputs: Value::NONE, kept_ids: Value::NONE, gated: Value::NONE };
}

impl Entry {
    pub(in crate::ops) fn params(&self, frame: &Frame, entered: &Entered, admits: bool) -> Enter {
        Enter {
            admit: self.seating.admission(frame, self.ids),
            features: frame.ptr(self.features),
            table: frame.ptr(self.table),
            bias: frame.ptr(self.bias),
            residual: frame.ptr(entered.residual),
            inputs: frame.ptr(entered.inputs),
            kept_ids: frame.ptr(entered.kept_ids),
            gated: frame.ptr(entered.gated),
            admits: admits.into(),
        }
    }
}

impl Builder {
    /// Admits the sequences and starts their residuals. Rows outside them start from zeros.
    pub fn enter(&mut self, entry: Entry, entered: Entered) {
        let is_step = |call: &Call| call.argument(BATCH).method == Method::Step;
        if entry.seating.setup.windows {
            self.when(move |call| !is_step(call), |b| b.admit(entry.seating, entry.ids));
        }
        self.enter_rows(entry, entered, is_step);
    }

    /// Clears the rows of a mixer's result that its scan will not write, in a call that can have any.
    pub fn clear_skipped_rows(&mut self, seating: Seating, gated: Value<Real>) {
        let may_skip = |call: &Call| {
            let (slots, method) = (&call.argument(BATCH).slots, call.argument(BATCH).method);
            // The chunked scan clears them itself.
            method != Method::Chunked && ![slots.offsets, slots.sources, slots.destinations].iter().all(|p| p.is_null())
        };
        let entry = Entry { seating, ids: Value::NONE, features: Value::NONE, table: Value::NONE, bias: Value::NONE };
        self.when(may_skip, |b| b.enter_rows(entry, Entered { gated, ..Entered::NOTHING }, |_| false));
    }

    fn enter_rows(&mut self, entry: Entry, entered: Entered, admits: fn(&Call) -> bool) {
        let (setup, Entered { residual, inputs, kept_ids, gated }) = (entry.seating.setup, entered);
        let step = self.step().reads(entry.ids).reads([entry.features, entry.bias]).reads(entry.table);
        let step = step.writes(entry.seating).writes(residual).writes([inputs, gated]).writes(kept_ids);
        let params = move |frame: &Frame| entry.params(frame, &entered, admits(frame));
        let (spec, blocks) = (setup.by_warp("enter", "embed/enter.cu"), |p: &Enter| warp_blocks(p.admit.roster.tokens));
        // SAFETY: each value has a row for every token, and the table one for every id that is admitted.
        unsafe { step.compute_or_kernel(params, move |p| enter(&setup.shape, p), spec, blocks) }
    }
}

unsafe fn enter(shape: &Shape, p: &Enter) {
    let (roster, width, inputs) = (p.admit.roster, shape.hidden_size, shape.input_size);
    if p.admits != 0 {
        // SAFETY: the rule of `ops::rows`.
        unsafe { admit(&p.admit) };
    }
    // SAFETY: the rule of `ops::rows`. A live row's id has been checked.
    each_row(roster.tokens, |index| unsafe {
        let (live, id) = (roster.is_live(index), p.admit.ids.get(index));
        if !live {
            row_mut(p.gated, index, shape.inner_size).fill(0.0);
        }
        if let Some(id) = id.filter(|_| !p.kept_ids.is_null()) {
            put(p.kept_ids, index, if live { id } else { -1 });
        }
        if p.residual.is_null() {
            return;
        }
        let (residual, operand) = (row_mut(p.residual, index, width), row_mut(p.inputs, index, padded(inputs)));
        operand.fill(0.0);
        match id {
            _ if !live => residual.fill(0.0),
            Some(id) => residual.copy_from_slice(row(p.table, id as usize, width)),
            None if inputs == 0 => residual.copy_from_slice(row(p.features, index, width)),
            None => {
                residual.copy_from_slice(row(p.bias, 0, width));
                operand[..inputs].copy_from_slice(row(p.features, index, inputs));
            }
        }
    });
}
