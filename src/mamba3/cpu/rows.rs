//! The operations around the mixer.

use super::{add_scaled, inverse_rms, put, rms_backward, row, row_mut, runs, silu_slope};
use crate::host::error::Fault;
use crate::mamba3::Shape;
use crate::mamba3::ops::{Admit, EmbeddingBackward, Enter, Fold, Norm, NormBackward, Roster, Seat, Swiglu};
use crate::ops::linear::product::padded;
use crate::ops::math::silu;
use crate::ops::sequences::cpu::report;
use rayon::prelude::*;

/// Fewer rows are not worth another thread.
const LEAST_ROWS: usize = 16;

pub fn each_row(rows: i32, work: impl Fn(usize) + Send + Sync) {
    (0..rows as usize).into_par_iter().with_min_len(LEAST_ROWS).for_each(work);
}

impl Roster {
    pub(super) unsafe fn seats<'a>(&self) -> &'a [Seat] {
        // SAFETY: the module's rule.
        unsafe { self.seats.buffer(0, self.sequences as usize).as_slice() }
    }

    pub(super) unsafe fn is_live(&self, row: usize) -> bool {
        // SAFETY: the module's rule.
        unsafe { self.owners.get(row) != Some(-1) }
    }
}

pub unsafe fn admit(p: &Admit) {
    // SAFETY: the module's rule. A place lies within the tokens.
    unsafe {
        let owners = p.roster.owners.buffer(0, p.roster.tokens as usize).as_mut_slice();
        owners.fill(-1);
        for (sequence, place) in p.slots.locate().into_iter().enumerate() {
            let known = |row| p.ids.get(row).is_none_or(|id| (0..p.vocabulary).contains(&id));
            let skipped = |fault: Option<Fault>| Seat {
                start: 0,
                length: 0,
                source: -1,
                destination: -1 - fault.map_or(0, |fault| fault as i32),
            };
            let seat = match place {
                Ok(place) if (place.start..place.start + place.length).all(known) => {
                    owners[place.start..][..place.length].fill(sequence as i32);
                    let source = if place.fresh { -1 } else { place.source as i32 };
                    Seat {
                        start: place.start as i32,
                        length: place.length as i32,
                        source,
                        destination: place.destination as i32,
                    }
                }
                Ok(_) => {
                    p.slots.report(Fault::BadIndex);
                    skipped(Some(Fault::BadIndex))
                }
                Err(fault) => skipped(fault),
            };
            put(p.roster.seats, sequence, seat);
        }
    }
}

pub unsafe fn enter(shape: &Shape, p: &Enter) {
    let (roster, width, inputs) = (p.admit.roster, shape.hidden_size, shape.input_size);
    if p.admits != 0 {
        // SAFETY: the module's rule.
        unsafe { admit(&p.admit) };
    }
    // SAFETY: the module's rule. A live row's id has been checked.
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

pub unsafe fn norm(shape: &Shape, p: &Norm) {
    let width = shape.hidden_size;
    // SAFETY: the module's rule.
    each_row(p.rows, |index| unsafe {
        let source = match p.last_only != 0 {
            true => Some(p.roster.seats()[index])
                .filter(|seat| seat.length > 0)
                .map(|seat| (seat.start + seat.length - 1) as usize),
            false => Some(index),
        };
        for out in [p.out.cast(), p.wide_out].into_iter().filter(|out| !out.is_null()) {
            let out = row_mut(out, index, width);
            let Some(x) = source.map(|source| row(p.residual, source, width)) else {
                out.fill(0.0);
                continue;
            };
            let factor = inverse_rms(x, shape.norm_epsilon);
            out.iter_mut().zip(x).zip(row(p.gain, 0, width)).for_each(|((out, x), gain)| *out = x * factor * gain);
            if factor.is_nan() {
                report(p.roster.status, Fault::NonFinite as u32);
            }
        }
    });
}

pub unsafe fn swiglu(shape: &Shape, p: &Swiglu) {
    let width = shape.mlp_size;
    // SAFETY: the module's rule.
    each_row(p.rows, |index| unsafe {
        let ((values, gates), out) = (row(p.hidden, index, 2 * width).split_at(width), row_mut(p.out, index, width));
        if p.d_hidden.is_null() {
            return out.iter_mut().zip(values).zip(gates).for_each(|((out, value), &gate)| *out = value * silu(gate));
        }
        let (d_values, d_gates) = row_mut(p.d_hidden, index, 2 * width).split_at_mut(width);
        for column in 0..width {
            d_values[column] = out[column] * silu(gates[column]);
            d_gates[column] = out[column] * values[column] * silu_slope(gates[column]);
        }
    });
}

pub unsafe fn norm_backward(shape: &Shape, p: &NormBackward) {
    let width = shape.hidden_size;
    // SAFETY: the module's rule.
    let of_run = |run: std::ops::Range<usize>| unsafe {
        let mut d_gain = vec![0.0; width];
        for index in run {
            let gradient = row_mut(p.operand, index, width);
            gradient.copy_from_slice(row(p.d_out, index, width));
            rms_backward(
                gradient,
                &mut d_gain,
                row(p.residual, index, width),
                row(p.gain, 0, width),
                shape.norm_epsilon,
            );
            if !p.earlier.is_null() {
                add_scaled(gradient, 1.0, row(p.earlier, index, width));
            }
            row_mut(p.d_residual, index, width).copy_from_slice(gradient);
        }
        d_gain
    };
    for share in runs(p.rows as usize).into_par_iter().map(of_run).collect::<Vec<_>>() {
        // SAFETY: the module's rule.
        add_scaled(unsafe { row_mut(p.d_gain, 0, width) }, 1.0, &share);
    }
}

pub unsafe fn fold(p: &Fold) {
    for index in 0..p.rows as usize {
        // SAFETY: the module's rule.
        unsafe { add_scaled(row_mut(p.target, 0, p.columns as usize), 1.0, row(p.source, index, p.stride as usize)) };
    }
}

pub unsafe fn embedding_backward(shape: &Shape, p: &EmbeddingBackward) {
    let width = shape.hidden_size;
    // SAFETY: the module's rule. The kept ids have been checked.
    unsafe {
        for (index, &id) in p.ids.buffer(0, p.tokens as usize).as_slice().iter().enumerate().filter(|(_, id)| **id >= 0)
        {
            add_scaled(row_mut(p.gradient, id as usize, width), 1.0, row(p.d_residual, index, width));
        }
    }
}
