//! The recurrence that `head` states, for a run of heads at once: what each head has one of fills a vector's lanes.
//!
//! No lane depends on another head's, so a result has the same bits in any run.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all one kernel, under the rules of `Kernel::run` and `ops::rows`")]

use super::{Activation, Mix, Shape};
use crate::cuda::Ptr;
use crate::host::Fault;
use crate::ops::math::{branchless, inverse_rms, silu, sin_cos};
use crate::ops::rows::{row, row_mut};
use crate::ops::sequences::{Seat, report};
use crate::ops::simd::math::reduce_each;
use crate::ops::simd::{Factors, Kernel, Vectors, prefetch};
use std::f64::consts::TAU;
use std::ops::Range;

const LANES: usize = 16;
/// Of the states of a run, unless one head has more. They stay in a cache from token to token.
const STATE_VALUES: usize = 1 << 14;

pub fn most_heads(shape: &Shape) -> usize {
    (STATE_VALUES / shape.state_pieces()[0]).clamp(1, LANES).min(shape.heads())
}

/// The sizes of a [`Scratch`]'s parts, in whole vectors.
fn scratch_parts(shape: &Shape) -> [usize; 10] {
    let (heads, keys, pairs) = (most_heads(shape), shape.state_size, shape.angles());
    let (angles, state) = (heads * pairs, heads * shape.state_pieces().iter().sum::<usize>());
    [pairs, angles, angles, angles, angles, keys, keys, heads * keys, heads * keys, state]
        .map(|size| size.next_multiple_of(LANES))
}

pub fn scratch_floats(shape: &Shape) -> usize {
    scratch_parts(shape).iter().sum()
}

struct Scratch<'a> {
    /// π·tanh(θ), which all heads share.
    rates: &'a mut [f32],
    /// These four are `[head][pair]`.
    turns: &'a mut [f32],
    angles: &'a mut [f32],
    sines: &'a mut [f32],
    cosines: &'a mut [f32],
    /// One group's B and C.
    normed: [&'a mut [f32]; 2],
    /// k and q, as `[head][key]`.
    keys: [&'a mut [f32]; 2],
}

/// Of each head, in a token.
#[derive(Default)]
struct Gates {
    delta: [f32; LANES],
    /// α, α·w and γ.
    decay: [f32; LANES],
    earlier: [f32; LANES],
    own: [f32; LANES],
}

/// Some heads of one sequence.
pub struct Run<'a> {
    pub shape: &'a Shape,
    pub p: &'a Mix,
    pub seat: Seat,
    pub heads: Range<usize>,
    /// The layer's state in the slot that is read, and in the one that is written. Either may be null.
    pub states: [Ptr<f32>; 2],
    /// The one that this thread will probably read next.
    pub next: Ptr<f32>,
}

/// The kernel, with [`scratch_floats`].
pub struct Advance<'a>(pub Run<'a>, pub &'a mut [f32]);

impl Kernel for Advance<'_> {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        let Self(run, mut rest) = self;
        let Run { shape, p, seat, states: [_, to], next, .. } = run;
        let [rates, turns, angles, sines, cosines, b, c, k, q, spare] =
            scratch_parts(shape).map(|size| rest.split_off_mut(..size).expect("the step has asked for its scratch"));
        let scratch = &mut Scratch { rates, turns, angles, sines, cosines, normed: [b, c], keys: [k, q] };
        let [s, v, k, angles] = run.state(spare);
        // The states of many sequences come from memory, which is slower than the arithmetic on them.
        let mut ahead = if next.is_null() || to.is_null() { 0 } else { next.address().wrapping_sub(to.address()) };
        for piece in [&*v, &*k, &*angles] {
            for line in piece.chunks(LANES) {
                prefetch(line.as_ptr().cast::<u8>().wrapping_add(ahead));
            }
        }
        scratch.angles[..angles.len()].copy_from_slice(angles);
        let (columns, size, keys) = (shape.columns(), shape.head_size, shape.state_size);
        let channels = run.heads.start * size..run.heads.end * size;
        for token in seat.rows() {
            let projected = row(p.projected, token, shape.row());
            let own = |values: Ptr<_>| {
                row_mut(values.cast::<f32>().offset(token * shape.inner_size + channels.start), 0, channels.len())
            };
            let (x, y, gates) = (&projected[columns.x..][channels.clone()], own(p.gated), run.gates(projected));
            run.turn(&projected[columns.theta..columns.end], &gates, scratch);
            run.keys(projected, scratch);
            for (index, head) in run.heads.clone().enumerate() {
                let update = Update {
                    s: s.as_mut_ptr().add(index * size * keys),
                    keys: [&*k, &*scratch.keys[0], &*scratch.keys[1]].map(|all| all.as_ptr().add(index * keys)),
                    values: [&*v, x].map(|all| all.as_ptr().add(index * size)),
                    factors: [gates.decay[index], gates.earlier[index], gates.own[index], row(p.weights.d, head, 1)[0]],
                    y: y.as_mut_ptr().add(index * size),
                    width: keys,
                    ahead,
                };
                for first in (0..size).step_by(V::LANES) {
                    // A head's size is a multiple of 8.
                    if first + V::LANES <= size {
                        update.rows::<V>(first, V::LANES)
                    } else {
                        update.rows::<V>(first, V::LANES / 2)
                    }
                }
            }
            ahead = 0;
            v.copy_from_slice(x);
            k.copy_from_slice(&scratch.keys[0][..run.heads.len() * keys]);
            // Whatever is not finite in a state stays there, and reaches y.
            if token + 1 == seat.rows().end && !y.iter().fold(true, |finite, value| finite & value.is_finite()) {
                report(p.roster.status, Fault::NonFinite as u32);
            }
            if p.scanned.address() != p.gated.address() {
                own(p.scanned).copy_from_slice(y);
            }
            run.gate(y, &projected[channels.clone()]);
        }
        angles.copy_from_slice(&scratch.angles[..angles.len()]);
    }
}

impl Run<'_> {
    /// The four pieces of the heads' first state, where they are to end up. With no such place, they are in `spare`.
    #[inline(always)]
    unsafe fn state<'s>(&self, mut spare: &'s mut [f32]) -> [&'s mut [f32]; 4] {
        let ([from, to], mut start) = (self.states, 0);
        self.shape.state_pieces().map(|size| {
            let (at, len) = (start + self.heads.start * size, self.heads.len() * size);
            start += self.shape.heads() * size;
            let piece = match to.is_null() {
                true => spare.split_off_mut(..len).expect("the scratch holds a run's state"),
                false => row_mut(to.offset(at), 0, len),
            };
            if from.is_null() {
                piece.fill(0.0);
            } else if from.address() != to.address() {
                piece.as_mut_ptr().copy_from(from.offset(at).address() as *const f32, len);
            }
            piece
        })
    }

    #[inline(always)]
    unsafe fn gates(&self, projected: &[f32]) -> Gates {
        let (shape, columns, mut gates) = (self.shape, self.shape.columns(), Gates::default());
        let biases = row(self.p.weights.dt_bias, 0, shape.heads());
        let [dt, bias, mut sizes, trap] =
            [&projected[columns.dt..], biases, &projected[columns.a..], &projected[columns.trap..]].map(|all| {
                let mut own = [0.0; LANES];
                own[..self.heads.len()].copy_from_slice(&all[self.heads.clone()]);
                own
            });
        if shape.a_activation == Activation::Softplus {
            for raw in &mut sizes {
                *raw = branchless::softplus(*raw);
            }
        } else {
            for raw in &mut sizes {
                *raw = if *raw >= 0.0 { 1.0 + *raw } else { 1.0 / (1.0 - *raw) };
            }
        }
        for lane in 0..LANES {
            // The comparison keeps a NaN.
            let rate = if sizes[lane] < shape.a_floor { shape.a_floor } else { sizes[lane] };
            let (delta, blend) = (branchless::softplus(dt[lane] + bias[lane]), branchless::sigmoid(trap[lane]));
            let decay = branchless::exp(-rate * delta);
            (gates.delta[lane], gates.decay[lane]) = (delta, decay);
            (gates.earlier[lane], gates.own[lane]) = (decay * (1.0 - blend) * delta, blend * delta);
        }
        gates
    }

    /// Moves the angles on, and takes their sines and cosines.
    #[inline(always)]
    fn turn(&self, theta: &[f32], gates: &Gates, scratch: &mut Scratch) {
        let Scratch { rates, turns, angles, sines, cosines, .. } = scratch;
        rates[..theta.len()].copy_from_slice(theta);
        for rates in rates.as_chunks_mut::<LANES>().0 {
            for rate in rates {
                *rate = std::f32::consts::PI * branchless::tanh(*rate);
            }
        }
        for (index, delta) in gates.delta[..self.heads.len()].iter().enumerate() {
            for (turn, rate) in turns[index * theta.len()..].iter_mut().zip(&rates[..theta.len()]) {
                *turn = rate * delta;
            }
        }
        for vector in 0..(self.heads.len() * theta.len()).div_ceil(LANES) {
            let (mut moved, turns) = (angles.as_chunks::<LANES>().0[vector], turns.as_chunks::<LANES>().0[vector]);
            let [mut sine, mut cosine] = [[0.0; LANES]; 2];
            for lane in 0..LANES {
                let sum = f64::from(moved[lane]) + f64::from(turns[lane]);
                moved[lane] = (sum - (sum * TAU.recip()).floor() * TAU).clamp(0.0, TAU) as f32;
                (sine[lane], cosine[lane]) = sin_cos(moved[lane]);
            }
            angles.as_chunks_mut().0[vector] = moved;
            sines.as_chunks_mut().0[vector] = sine;
            cosines.as_chunks_mut().0[vector] = cosine;
        }
    }

    /// Makes k and q.
    #[inline(always)]
    unsafe fn keys(&self, projected: &[f32], scratch: &mut Scratch) {
        let (shape, weights, size, pairs) = (self.shape, &self.p.weights, self.shape.state_size, self.shape.angles());
        let (each, starts) = (shape.heads() / shape.groups, shape.columns().keys);
        for (side, (gain, biases)) in
            [(weights.b_norm, weights.b_bias), (weights.c_norm, weights.c_bias)].into_iter().enumerate()
        {
            let (normed, keys) = (&mut scratch.normed[side][..size], &mut *scratch.keys[side]);
            for group in self.heads.start / each..self.heads.end.div_ceil(each) {
                let raw = &projected[starts[side] + group * size..][..size];
                let factor = inverse_rms(raw, shape.mixer_epsilon);
                for ((normed, raw), gain) in normed.iter_mut().zip(raw).zip(row(gain, 0, size)) {
                    *normed = raw * factor * gain;
                }
                for head in self.heads.start.max(group * each)..self.heads.end.min((group + 1) * each) {
                    let index = head - self.heads.start;
                    let rotations = [&*scratch.sines, &*scratch.cosines].map(|all| &all[index * pairs..][..pairs]);
                    add_and_rotate(&mut keys[index * size..][..size], [normed, row(biases, head, size)], rotations);
                }
            }
        }
    }

    /// In place, with the output norm first.
    #[inline(always)]
    unsafe fn gate(&self, y: &mut [f32], z: &[f32]) {
        if self.shape.output_norm {
            for (y, head) in y.chunks_mut(self.shape.head_size).zip(self.heads.clone()) {
                let (factor, gains) =
                    (inverse_rms(y, self.shape.mixer_epsilon), row(self.p.weights.norm, head, y.len()));
                for (y, gain) in y.iter_mut().zip(gains) {
                    *y *= factor * gain;
                }
            }
        }
        for (y, &z) in y.iter_mut().zip(z) {
            *y *= silu(z);
        }
    }
}

/// out = a + b, with its first pairs rotated. It goes by fours of pairs where it can, since a head may have few.
#[inline(always)]
fn add_and_rotate(out: &mut [f32], [a, b]: [&[f32]; 2], [sines, cosines]: [&[f32]; 2]) {
    let ((eights, rest), fours) = (out.as_chunks_mut::<8>(), sines.len() / 4);
    let ((a_eights, a_rest), (b_eights, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    for (index, ((out, a), b)) in eights.iter_mut().zip(a_eights).zip(b_eights).enumerate() {
        let mut sums = [0.0; 8];
        for at in 0..8 {
            sums[at] = a[at] + b[at];
        }
        if index < fours {
            let (sin, cos) = (sines.as_chunks::<4>().0[index], cosines.as_chunks::<4>().0[index]);
            for (pair, values) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                *values = rotated(*values, sin[pair], cos[pair]);
            }
        }
        *out = sums;
    }
    for ((out, a), b) in rest.iter_mut().zip(a_rest).zip(b_rest) {
        *out = a + b;
    }
    for pair in 4 * fours..sines.len() {
        let values = &mut out.as_chunks_mut().0[pair];
        *values = rotated(*values, sines[pair], cosines[pair]);
    }
}

#[inline(always)]
fn rotated([even, odd]: [f32; 2], sin: f32, cos: f32) -> [f32; 2] {
    [even * cos + odd * -sin, odd * cos + even * sin]
}

/// One head's S and y, in one token.
#[derive(Clone, Copy)]
struct Update {
    s: *mut f32,
    /// The k of the token before, and this one's k and q.
    keys: [*const f32; 3],
    /// The x of the token before, and this one's.
    values: [*const f32; 2],
    /// α, α·w, γ and D.
    factors: [f32; 4],
    y: *mut f32,
    /// The keys in a row of S.
    width: usize,
    /// The bytes from S to what is prefetched.
    ahead: usize,
}

impl Update {
    /// At most as many as there are lanes.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn rows<V: Vectors>(self, first: usize, count: usize) {
        let Self { keys: [k, key, query], factors: [decay, earlier, own, d], width, ahead, .. } = self;
        let (s, v, x) = (self.s.add(first * width), self.values[0].add(first), self.values[1].add(first));
        let (whole, mut sums, mut y) = (width - width % V::LANES, [V::splat(0.0); 16], [0.0; 16]);
        for at in (0..whole).step_by(V::LANES) {
            let (k, key) = (V::mul(V::load(k.add(at)), V::splat(earlier)), V::mul(V::load(key.add(at)), V::splat(own)));
            let query = V::load(query.add(at));
            for row in 0..count {
                let s = s.add(row * width + at);
                prefetch(s.cast::<u8>().wrapping_add(ahead));
                let carried = V::mul_add(k, V::splat(*v.add(row)), V::mul(V::load(s), V::splat(decay)));
                let state = V::mul_add(key, V::splat(*x.add(row)), carried);
                V::store(s, state);
                sums[row] = V::mul_add(state, query, sums[row]);
            }
        }
        V::store(y.as_mut_ptr(), reduce_each::<V, true>(sums));
        for row in 0..if whole < width { count } else { 0 } {
            for at in whole..width {
                let s = &mut *s.add(row * width + at);
                *s = decay * *s + earlier * *k.add(at) * *v.add(row) + own * *key.add(at) * *x.add(row);
                y[row] += *s * *query.add(at);
            }
        }
        for row in 0..count {
            y[row] += d * *x.add(row);
        }
        self.y.add(first).copy_from_nonoverlapping(y.as_ptr(), count);
    }
}
