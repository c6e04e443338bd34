//! The Mamba-2 recurrence in plain f32, token by token in every call.
//!
//! Every unsafe function here needs its pointers to lead to host memory of the sizes that the header gives.

use super::{Layer, Scan, SsdScan};
use crate::cuda::{Half, Ptr};
use crate::host::{Buffer, Fault, Precision, parallel};
use crate::ops::conv::Convolution;
use crate::ops::math::{dot, inverse_rms, silu, softplus, vectorised};
use crate::ops::sequences::{Flush, Numbers, Place, State, rounded};
use crate::program::Builder;

/// How many tokens pass through the convolution, the scan and the norm together.
const BLOCK: usize = 32;

struct Stages {
    conv: Option<Convolution>,
    scan: Scan,
    /// Null for no norm.
    norm_weight: Ptr<Half>,
}

pub fn scan(b: &mut Builder, scan: SsdScan) {
    let layer = scan.layer;
    let scratch = [layer.state_values(), BLOCK * layer.channels(), BLOCK * layer.width()].map(|len| b.value(len));
    scan.step(b).reads(scan.conv).reads(scan.norm_weight).writes(scratch).compute(move |frame| {
        let stages = Stages {
            conv: scan.conv.map(|conv| conv.get(frame, scan.state.pools(frame).conv)),
            scan: scan.params(frame),
            norm_weight: scan.norm_weight.map(|weight| frame.ptr(weight)).unwrap_or_default(),
        };
        // SAFETY: the scratch has the sizes that `run` asks for, and is this step's alone.
        unsafe { run(&layer, &stages, scratch.map(|value| frame.get(value))) };
    });
}

/// The CPU leaves nothing pending, but reports bad slots as CUDA does.
pub fn flush(b: &mut Builder, state: State, flush: Flush) {
    b.step().updates(state).compute(move |frame| {
        // SAFETY: the slots' arrays are buffers of the call.
        unsafe { flush.slots(state.slots(frame)).places().for_each(drop) };
    });
}

/// `scratch` holds one sequence's states, a block's inputs as `[token][x, B and C]`, and its results as
/// `[head][token][channel]`.
unsafe fn run(layer: &Layer, stages: &Stages, scratch: [Buffer<f32>; 3]) {
    let (scan, formats, head_values) = (&stages.scan, &layer.formats, layer.head * layer.state);
    let stored = |slot: usize, head: usize| {
        Numbers::new(scan.states, formats.state, slot * scan.state_stride as usize + head * head_values)
    };
    // SAFETY: the module's rule. Threads take different heads or tokens.
    unsafe {
        let ([states, inputs], results) = ([scratch[0], scratch[1]].map(|buffer| buffer.as_mut_slice()), scratch[2]);
        for place in scan.slots.places() {
            let place = &place;
            parallel::each_chunk(states, head_values, 1, |head, state| match place.fresh {
                true => state.fill(0.0),
                false => stored(place.source, head).read(state),
            });
            for first in (0..place.length).step_by(BLOCK) {
                let positions = first..place.length.min(first + BLOCK);
                let inputs = &mut inputs[..positions.len() * layer.channels()];
                parallel::each_chunk(inputs, layer.channels(), 1, |at, row| {
                    load(layer, stages, place, first + at, row)
                });
                parallel::each_chunk(states, head_values, 1, |head, state| {
                    let results = results.part(head * BLOCK * layer.head, BLOCK * layer.head).as_mut_slice();
                    for ((row, y), position) in
                        inputs.chunks(layer.channels()).zip(results.chunks_mut(layer.head)).zip(first..)
                    {
                        let update = scan.trace.update(layer.trace_shape(), place.start + position, head);
                        step(layer, scan, (head, scan.delta(layer, place, position, head)), (state, update), row, y);
                    }
                });
                parallel::each_chunk(inputs, layer.channels(), 1, |at, row| {
                    for (to, from) in row.chunks_mut(layer.head).zip(results.as_slice().chunks(BLOCK * layer.head)) {
                        to.copy_from_slice(&from[at * layer.head..][..layer.head]);
                    }
                    finish(layer, stages, place, first + at, &mut row[..layer.width()]);
                });
            }
            if let Some(conv) = stages.conv.filter(|_| !scan.trace.inputs.is_null()) {
                conv.trace(formats, place, scan.trace.inputs);
                continue;
            }
            parallel::each_chunk(states, head_values, 1, |head, state| stored(place.destination, head).write(state));
            if let Some(conv) = stages.conv {
                conv.store(formats, place, place.length, conv.pool.slot(formats, place.destination));
            }
        }
    }
}

/// A token's x, B and C.
unsafe fn load(layer: &Layer, stages: &Stages, place: &Place, position: usize, row: &mut [f32]) {
    // SAFETY: the module's rule.
    unsafe {
        if let Some(conv) = &stages.conv {
            return conv.apply(&layer.formats, place, position, 0, row);
        }
        let (x, keys) = row.split_at_mut(layer.width());
        let (b, c) = keys.split_at_mut(layer.groups * layer.state);
        for (view, values) in [(stages.scan.x, x), (stages.scan.b, b), (stages.scan.c, c)] {
            view.at(layer.formats.rows(), place, position, 0).read(values);
        }
    }
}

impl Scan {
    unsafe fn delta(&self, layer: &Layer, place: &Place, position: usize, head: usize) -> f32 {
        let precision = if self.dt_is_f32 != 0 { Precision::F32 } else { layer.formats.rows() };
        // SAFETY: the module's rule.
        let biased =
            unsafe { self.dt.at(precision, place, position, head).get(0) + self.dt_bias.get(head).unwrap_or(0.0) };
        if self.dt_softplus != 0 { softplus(biased) } else { biased }.clamp(self.dt_min, self.dt_max)
    }
}

/// state = exp(A·Δ)·state + Δ·x·Bᵀ and y = state·C + D·x, for one head, whose `update` in a trace it fills.
unsafe fn step(
    layer: &Layer,
    scan: &Scan,
    (head, delta): (usize, f32),
    (state, update): (&mut [f32], Option<&mut [f32]>),
    row: &[f32],
    y: &mut [f32],
) {
    let group = head / (layer.heads / layer.groups);
    let [b, c] = [0, layer.groups].map(|part| &row[layer.width() + (part + group) * layer.state..][..layer.state]);
    // SAFETY: the module's rule.
    let (a, skip) = unsafe {
        let skip = |channel| scan.d.get(if scan.d_per_channel != 0 { channel } else { head }).unwrap_or(0.0);
        (scan.a.get(head).unwrap_or(0.0), skip)
    };
    let decay = (delta * if scan.a_is_log != 0 { -a.exp() } else { a }).exp();
    if let Some(update) = update {
        let inputs = row[head * layer.head..][..layer.head].iter().map(|x| delta * x);
        update.iter_mut().zip(inputs.chain(b.iter().copied()).chain([decay])).for_each(|(to, value)| *to = value);
    }
    vectorised(
        #[inline(always)]
        || {
            for ((state, y), channel) in state.chunks_mut(layer.state).zip(y).zip(head * layer.head..) {
                let x = row[channel];
                state.iter_mut().zip(b).for_each(|(value, b)| *value = decay * *value + delta * x * b);
                *y = dot(state, c) + skip(channel) * x;
            }
        },
    );
}

/// Gates, normalises and stores a token's y.
unsafe fn finish(layer: &Layer, stages: &Stages, place: &Place, position: usize, y: &mut [f32]) {
    let (scan, half, width) = (&stages.scan, layer.formats.rows(), layer.width() / layer.norm_groups);
    // SAFETY: the module's rule.
    unsafe {
        let gate = |y: &mut [f32], now: bool| {
            if now && !scan.z.base.is_null() {
                let z = scan.z.at(half, place, position, 0);
                y.iter_mut().enumerate().for_each(|(channel, y)| *y *= silu(z.get(channel)));
            }
        };
        gate(y, !layer.gate_after_norm);
        for (group, y) in y.chunks_mut(width).enumerate().filter(|_| !stages.norm_weight.is_null()) {
            let (factor, weight) =
                (inverse_rms(y, layer.epsilon), Numbers::new(stages.norm_weight, half, group * width));
            y.iter_mut().enumerate().for_each(|(channel, y)| *y *= factor * weight.get(channel));
        }
        gate(y, layer.gate_after_norm);
        if !y.iter().all(|&y| rounded(y, half).is_finite()) {
            scan.slots.report(Fault::NonFinite);
        }
        scan.out.at(half, place, position, 0).write(y);
    }
}
