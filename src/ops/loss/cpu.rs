//! The losses, and the gradient of the outputs.

use super::{Loss, LossKind};
use crate::host::Fault;
use crate::ops::adamw::Progress;
use crate::ops::linear::product::padded;
use crate::ops::m3_scan::Shape;
use crate::ops::rows::{each_row, put, row, row_mut};
use crate::ops::sequences::report;

impl Loss {
    unsafe fn progress<'a>(&self) -> &'a mut Progress {
        // SAFETY: the rule of `ops::rows`.
        unsafe { &mut self.progress.buffer(0, 1).as_mut_slice()[0] }
    }

    unsafe fn counts(&self, row: usize) -> bool {
        // SAFETY: the rule of `ops::rows`.
        unsafe { self.roster.is_live(row) && self.targets.get(row) != Some(self.ignore_index) }
    }

    unsafe fn bad_target(&self, shape: &Shape, row: usize) -> Option<i32> {
        // SAFETY: the rule of `ops::rows`.
        unsafe { self.targets.get(row) }.filter(|&target| target as usize >= shape.outputs())
    }

    /// How many terms the mean has.
    fn terms(&self, shape: &Shape, counted: i32) -> f32 {
        match self.kind {
            kind if kind == LossKind::GivenGradient as i32 => 1.0,
            kind if kind == LossKind::SquaredError as i32 => counted.max(1) as f32 * shape.outputs() as f32,
            _ => counted.max(1) as f32,
        }
    }
}

pub(super) unsafe fn count_targets(shape: &Shape, p: &Loss) {
    // SAFETY: the rule of `ops::rows`.
    unsafe {
        let (progress, counted) = (p.progress(), || (0..p.roster.tokens as usize).filter(|&row| p.counts(row)));
        progress.counted = counted().count() as i32;
        progress.batch_faults =
            p.roster.seats().iter().fold(0, |faults, seat| faults | (-1 - seat.destination).max(0) as u32);
        if let Some(bad) = counted().find_map(|row| Some((row as i32, p.bad_target(shape, row)?))) {
            (progress.bad_row, progress.bad_target) = bad;
            progress.batch_faults |= Fault::BadIndex as u32;
        }
        progress.faults |= progress.batch_faults;
        report(p.roster.status, progress.batch_faults);
    }
}

pub(super) unsafe fn rows(shape: &Shape, p: &Loss) {
    // SAFETY: the rule of `ops::rows`.
    let (width, counted) = (shape.outputs(), unsafe { p.progress() }.counted);
    let factor = p.scale / p.terms(shape, counted);
    // SAFETY: the rule of `ops::rows`.
    each_row(p.rows, |index| unsafe {
        let (token, gradient) = (p.first as usize + index, row_mut(p.gradient, index, padded(width)));
        let (gradient, padding) = gradient.split_at_mut(width);
        padding.fill(0.0);
        let outputs = &row(p.outputs, index, padded(width))[..width];
        let loss = if !p.counts(token) || p.bad_target(shape, token).is_some() {
            gradient.fill(0.0);
            0.0
        } else if let Some(target) = p.targets.get(token) {
            let top = outputs.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            gradient.iter_mut().zip(outputs).for_each(|(gradient, logit)| *gradient = (logit - top).exp());
            let total = gradient.iter().copied().map(f64::from).sum::<f64>() as f32;
            gradient.iter_mut().for_each(|gradient| *gradient *= factor / total);
            gradient[target as usize] -= factor;
            total.ln() + (top - outputs[target as usize])
        } else if p.kind == LossKind::SquaredError as i32 {
            let misses = || outputs.iter().zip(row(p.values, token, width)).map(|(output, wanted)| output - wanted);
            gradient.iter_mut().zip(misses()).for_each(|(gradient, miss)| *gradient = 2.0 * factor * miss);
            misses().map(|miss| miss * miss).sum()
        } else {
            gradient
                .iter_mut()
                .zip(row(p.values, token, width))
                .for_each(|(gradient, given)| *gradient = factor * given);
            0.0
        };
        put(p.losses, token, loss);
    });
}

pub(super) unsafe fn mean(shape: &Shape, p: &Loss) {
    // SAFETY: the rule of `ops::rows`.
    unsafe {
        let (progress, total) =
            (p.progress(), row(p.losses, 0, p.roster.tokens as usize).iter().copied().map(f64::from).sum::<f64>());
        progress.loss = (total / f64::from(p.terms(shape, progress.counted))) as f32;
        if progress.batch_faults != 0 {
            progress.loss = f32::NAN;
            put(p.gradients, 0, f32::NAN);
        }
        if !p.loss.is_null() {
            put(p.loss, 0, progress.loss);
        }
    }
}
