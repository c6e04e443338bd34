//! AdamW with clipping by the global norm. The CPU has no f16, and so no loss scale.

use super::Update;
use crate::host::{Fault, parallel};
use crate::ops::math::dot;
use crate::ops::rows::{row, row_mut};
use crate::ops::sequences::report;

/// No run of this many values from a multiple of it is in two tensors.
const RUN: usize = 8;

pub unsafe fn update(p: &Update) {
    let count = p.count as usize;
    // SAFETY: the rule of `ops::rows`.
    let (tuning, progress) =
        unsafe { (p.tuning.buffer(0, 1).as_slice()[0], &mut p.progress.buffer(0, 1).as_mut_slice()[0]) };
    // SAFETY: the same.
    let (gradients, rate) = unsafe { (row(p.gradients, 0, count), p.rate.get(0).unwrap_or(tuning.rate)) };
    let squares: f64 = gradients.chunks(256).map(|run| f64::from(dot(run, run))).sum();
    progress.gradient_norm = squares.sqrt() as f32;
    progress.applied = ((squares as f32).is_finite() && (0.0..=f32::MAX).contains(&rate)).into();
    if progress.applied == 0 {
        progress.skipped += 1;
        // SAFETY: the rule of `ops::rows`.
        return unsafe { report(p.status, Fault::NonFinite as u32) };
    }
    progress.steps += 1;
    let clip = (tuning.max_norm / (progress.gradient_norm + 1e-6)).min(1.0);
    let [bias1, bias2] = [tuning.beta1, tuning.beta2].map(|beta| 1.0 - beta.powf(progress.steps as f64));
    let (stride, correction) = ((f64::from(rate) / bias1) as f32, bias2.sqrt().recip() as f32);
    let [beta1, beta2, rest1, rest2] =
        [tuning.beta1, tuning.beta2, 1.0 - tuning.beta1, 1.0 - tuning.beta2].map(|factor| factor as f32);
    parallel::each(count / RUN, 4096, |run| {
        // SAFETY: the rule of `ops::rows`. The count is a multiple of a run.
        let [weights, first, second] = [p.master, p.first, p.second].map(|values| unsafe { row_mut(values, run, RUN) });
        let gradients = &gradients[run * RUN..];
        let decays = match (run * RUN) as i64 - p.matrices {
            ..0 => true,
            vector if vector < p.layer_vectors => vector % p.vector_stride >= i64::from(tuning.undecayed),
            _ => i64::from(tuning.undecayed) < p.vector_stride,
        };
        let kept = if decays { 1.0 - rate * tuning.weight_decay } else { 1.0 };
        for (((weight, m), v), gradient) in weights.iter_mut().zip(first).zip(second).zip(gradients) {
            let gradient = gradient * clip;
            *m = beta1 * *m + rest1 * gradient;
            *v = beta2 * *v + rest2 * gradient * gradient;
            *weight = *weight * kept - stride * *m / (v.sqrt() * correction + tuning.epsilon);
        }
    });
}
