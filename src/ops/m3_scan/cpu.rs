//! The mixer between its projections, and its gradient, for every sequence and head.

use super::forward::{self, Advance, Run};
use super::head::{Head, HeadGradients, State};
use super::{Mix, MixGradients, Shape};
use crate::cuda::{Ptr, Real};
use crate::host::parallel;
use crate::ops::math::vectorised;
use crate::ops::rows::{MOST_RUNS, add_scaled, row, row_mut, runs};
use crate::ops::sequences::Seat;
use crate::ops::simd::Isa;
use crate::program::Call;
use std::ops::Range;

impl Seat {
    pub(super) fn rows(&self) -> Range<usize> {
        self.start as usize..(self.start + self.length) as usize
    }
}

impl Mix {
    /// Null for a negative slot.
    fn slot(&self, pool: Ptr<f32>, slot: i32) -> Ptr<f32> {
        usize::try_from(slot).map_or_else(|_| Ptr::default(), |slot| pool.offset(slot * self.slot_stride as usize))
    }
}

/// One head's values of a token.
unsafe fn of_head<'a>(shape: &Shape, values: Ptr<Real>, token: usize, head: usize) -> &'a mut [f32] {
    // SAFETY: the rule of `ops::rows`.
    unsafe { row_mut(values, token * shape.heads() + head, shape.head_size) }
}

/// Its step needs [`forward::scratch_floats`].
pub unsafe fn forward(shape: &Shape, p: &Mix) {
    // SAFETY: the rule of `ops::rows`.
    let (seats, heads, isa) = (unsafe { p.roster.seats() }, shape.heads(), Isa::best());
    let each = (seats.len() * heads).div_ceil(parallel::threads()).clamp(1, forward::most_heads(shape));
    parallel::each_with_scratch(heads.div_ceil(each) * seats.len(), |task, scratch| {
        let (first, sequence) = (task / seats.len() * each, task % seats.len());
        let (seat, next) = (seats[sequence], seats.get(sequence + 1).map_or(-1, |next| next.source));
        let states = [p.slot(p.from, seat.source), p.slot(p.to, seat.destination)];
        let run = Run { shape, p, seat, heads: first..heads.min(first + each), states, next: p.slot(p.from, next) };
        // SAFETY: the rule of `ops::rows`. Each task has its own heads of its own sequence.
        unsafe { isa.run(Advance(run, scratch)) }
    });
    // SAFETY: the rule of `ops::rows`.
    unsafe {
        let skipped = (0..p.roster.tokens as usize).filter(|&token| !p.roster.is_live(token));
        skipped.for_each(|token| row_mut(p.gated, token, shape.inner_size).fill(0.0));
    }
}

fn run_length(tokens: usize) -> usize {
    tokens.isqrt().max(32)
}

pub fn backward_heap_bytes(shape: &Shape, call: &Call, threads: usize) -> usize {
    let (runs, state) = (MOST_RUNS.min(call.sequences), shape.state_pieces().iter().sum::<usize>());
    let states = threads.min(runs) * (2 * run_length(call.tokens) + 8) * state;
    // A head's small gradients, with the overhead of their five vectors.
    let shares = runs * shape.heads() * (4 * shape.state_size + shape.head_size + 64);
    (states + shares) * size_of::<f32>()
}

/// Keeps the state at the start of each of about √length runs, and finds those within a run again when it gets there.
#[inline(always)]
unsafe fn head_backward(
    shape: &Shape,
    (p, gradients): (&Mix, &MixGradients),
    (sequence, index): (usize, usize),
    small: &mut HeadGradients,
) {
    // SAFETY: the rule of `ops::rows`.
    unsafe {
        let (seat, head, width) = (p.roster.seats()[sequence], Head::new(shape, &p.weights, index), shape.row());
        let (rows, mut unused) = (seat.rows(), vec![0.0; shape.head_size]);
        let each = run_length(rows.len());
        let mut starts: Vec<State> = vec![head.load(p.slot(p.from, seat.source))];
        for first in rows.clone().step_by(each).filter(|first| first + each < rows.end) {
            let mut state = starts[starts.len() - 1].clone();
            for token in first..first + each {
                head.step(&mut state, row(p.projected, token, width), &mut unused);
            }
            starts.push(state);
        }
        let mut gradient = head.load(p.slot(gradients.to, sequence as i32));
        for (first, mut states) in rows.clone().step_by(each).zip(starts).rev() {
            let (run, size) = (first..rows.end.min(first + each), gradient.len());
            states.reserve_exact(run.len() * size);
            for token in run.clone() {
                let end = states.len();
                states.extend_from_within(end - size..);
                head.step(&mut states[end..], row(p.projected, token, width), &mut unused);
            }
            for token in run.rev() {
                let (projected, d_projected) =
                    (row(p.projected, token, width), row_mut(gradients.projected, token, width));
                let (dy, (before, after)) =
                    (of_head(shape, gradients.gated, token, index), states[(token - first) * size..].split_at(size));
                head.gate_backward(dy, [of_head(shape, p.scanned, token, index), projected], d_projected, small);
                head.step_backward(&mut gradient, [before, after, projected, dy], d_projected, small);
            }
        }
        if seat.destination >= 0 {
            head.store(p.slot(gradients.from, sequence as i32), &gradient);
        }
    }
}

pub(super) unsafe fn backward(shape: &Shape, p: &Mix, gradients: &MixGradients) {
    // SAFETY: the rule of `ops::rows`. Each run has its own sequences, whose heads all add to the same rows.
    unsafe {
        row_mut(gradients.projected, 0, p.roster.tokens as usize * shape.row()).fill(0.0);
        let of_head = |run: Range<usize>, index| {
            let mut small = Head::new(shape, &p.weights, index).zero_gradients();
            for sequence in run {
                vectorised(
                    #[inline(always)]
                    || head_backward(shape, (p, gradients), (sequence, index), &mut small),
                );
            }
            small
        };
        let of_run = |run: &Range<usize>| Vec::from_iter((0..shape.heads()).map(|index| of_head(run.clone(), index)));
        let (shares, all) = (parallel::map(&runs(p.roster.sequences as usize), of_run), gradients.weights);
        let add = |target: Ptr<f32>, index, share: &[f32]| add_scaled(row_mut(target, index, share.len()), 1.0, share);
        for (index, small) in shares.iter().flat_map(|heads| heads.iter().enumerate()) {
            add(all.dt_bias, index, &[small.dt_bias]);
            add(all.d, index, &[small.d]);
            for (side, (gain, bias)) in [(all.b_norm, all.b_bias), (all.c_norm, all.c_bias)].into_iter().enumerate() {
                add(gain, 0, &small.gains[side]);
                add(bias, index, &small.biases[side]);
            }
            if shape.output_norm {
                add(all.norm, index, &small.norm);
            }
        }
    }
}
