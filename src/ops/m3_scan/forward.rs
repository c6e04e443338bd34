//! The recurrence that `head` states, for a run of heads at once: what each head has one of fills a vector's lanes.
//!
//! No lane depends on another head's, so a result has the same bits in any run.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all one kernel, under the rules of `Kernel::run` and `ops::rows`")]

use super::update::{OfWidth, Update};
use super::{Activation, Mix, Shape};
use crate::cuda::Ptr;
use crate::host::Fault;
use crate::ops::math::{branchless, inverse_rms, sin_cos};
use crate::ops::rows::{row, row_mut};
use crate::ops::sequences::{Seat, report};
use crate::ops::simd::math::silu;
use crate::ops::simd::{Factors, Kernel, Vectors, prefetch, run_apart};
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
            run_apart::<V, _>(MakeKeys(&run, projected, scratch));
            for (index, head) in run.heads.clone().enumerate() {
                let update = Update {
                    s: s.as_mut_ptr().add(index * size * keys),
                    keys: [&*k, &*scratch.keys[0], &*scratch.keys[1]].map(|all| all.as_ptr().add(index * keys)),
                    values: [&*v, x].map(|all| all.as_ptr().add(index * size)),
                    factors: [gates.decay[index], gates.earlier[index], gates.own[index], row(p.weights.d, head, 1)[0]],
                    y: y.as_mut_ptr().add(index * size),
                    size,
                    width: keys,
                    ahead,
                };
                // Spread over the heads, these do not fill the queue of loads.
                for (piece, skipped) in
                    [(&*v, ahead), (&*k, ahead), (&*angles, ahead), (projected, size_of_val(projected))]
                {
                    let mut at = index * LANES;
                    while at < piece.len() {
                        prefetch(piece.as_ptr().add(at).cast::<u8>().wrapping_add(skipped));
                        at += run.heads.len() * LANES;
                    }
                }
                // With a short row, finding the rows of S would take as long as updating them.
                match keys {
                    16 => run_apart::<V, _>(OfWidth::<16>(&update)),
                    32 => run_apart::<V, _>(OfWidth::<32>(&update)),
                    _ => run_apart::<V, _>(OfWidth::<0>(&update)),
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
            run.gate::<V>(y, &projected[channels.clone()]);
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
        let (each, starts, mut group) = (shape.heads() / shape.groups, shape.columns().keys, 0..0);
        for (index, head) in self.heads.clone().enumerate() {
            if !group.contains(&head) {
                group = head / each * each..(head / each + 1) * each;
                for (side, gain) in [weights.b_norm, weights.c_norm].into_iter().enumerate() {
                    let raw = &projected[starts[side] + head / each * size..][..size];
                    let factor = inverse_rms(raw, shape.mixer_epsilon);
                    for ((normed, raw), gain) in scratch.normed[side].iter_mut().zip(raw).zip(row(gain, 0, size)) {
                        *normed = raw * factor * gain;
                    }
                }
            }
            let Scratch { normed: [b, c], keys: [k, q], sines, cosines, .. } = scratch;
            let keys = Keys {
                out: [k.as_mut_ptr().add(index * size), q.as_mut_ptr().add(index * size)],
                normed: [b.as_ptr(), c.as_ptr()],
                biases: [row(weights.b_bias, head, size).as_ptr(), row(weights.c_bias, head, size).as_ptr()],
                sines: sines.as_ptr().add(index * pairs),
                cosines: cosines.as_ptr().add(index * pairs),
            };
            // A head may have few pairs, so it goes by the most that short vectors hold.
            let mut pair = 0;
            while pair + 4 <= pairs {
                pair += keys.write::<4>(pair, true);
            }
            while pair < pairs {
                pair += keys.write::<1>(pair, true);
            }
            while pair + 4 <= size / 2 {
                pair += keys.write::<4>(pair, false);
            }
            while pair < size / 2 {
                pair += keys.write::<1>(pair, false);
            }
        }
    }

    /// In place, with the output norm first.
    #[inline(always)]
    unsafe fn gate<V: Vectors>(&self, y: &mut [f32], z: &[f32]) {
        if self.shape.output_norm {
            for (y, head) in y.chunks_mut(self.shape.head_size).zip(self.heads.clone()) {
                let (factor, gains) =
                    (inverse_rms(y, self.shape.mixer_epsilon), row(self.p.weights.norm, head, y.len()));
                for (y, gain) in y.iter_mut().zip(gains) {
                    *y *= factor * gain;
                }
            }
        }
        let (whole, mut last) = (y.len() - y.len() % V::LANES, [0.0; LANES]);
        for at in (0..whole).step_by(V::LANES) {
            let y = y.as_mut_ptr().add(at);
            V::store(y, V::mul(V::load(y), silu::<V>(V::load(z.as_ptr().add(at)))));
        }
        if whole < y.len() {
            last[..y.len() - whole].copy_from_slice(&z[whole..]);
            V::store(last.as_mut_ptr(), silu::<V>(V::load(last.as_ptr())));
            for (y, gate) in y[whole..].iter_mut().zip(last) {
                *y *= gate;
            }
        }
    }
}

/// [`Run::keys`] as a kernel of its own, which keeps its few registers.
struct MakeKeys<'a, 'b>(&'a Run<'a>, &'a [f32], &'a mut Scratch<'b>);

impl Kernel for MakeKeys<'_, '_> {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        self.0.keys(self.1, self.2)
    }
}

/// One head's k and q, and what they are made of.
struct Keys {
    out: [*mut f32; 2],
    normed: [*const f32; 2],
    biases: [*const f32; 2],
    sines: *const f32,
    cosines: *const f32,
}

impl Keys {
    /// Returns `PAIRS`.
    #[inline(always)]
    unsafe fn write<const PAIRS: usize>(&self, first: usize, rotates: bool) -> usize {
        // It keeps the compiler from making wider vectors of the loop, whose checks would cost more than they save.
        let first = std::hint::black_box(first);
        for side in 0..2 {
            let mut pairs = self.normed[side].add(2 * first).cast::<[[f32; 2]; PAIRS]>().read();
            let biases = self.biases[side].add(2 * first).cast::<[[f32; 2]; PAIRS]>().read();
            for (index, (pair, bias)) in pairs.iter_mut().zip(biases).enumerate() {
                let (even, odd) = (pair[0] + bias[0], pair[1] + bias[1]);
                *pair = [even, odd];
                if rotates {
                    let (sin, cos) = (*self.sines.add(first + index), *self.cosines.add(first + index));
                    *pair = [even * cos - odd * sin, odd * cos + even * sin];
                }
            }
            self.out[side].add(2 * first).cast::<[[f32; 2]; PAIRS]>().write(pairs);
        }
        PAIRS
    }
}

#[cfg(test)]
mod tests {
    use super::super::head::Head;
    use super::*;
    use crate::host::Buffer;
    use crate::ops::seeded::Seeded;
    use crate::ops::simd::Isa;

    fn random_shape(random: &mut Seeded) -> Shape {
        let (head_size, groups) = (8 + 8 * random.below(4), 1 + random.below(3));
        Shape {
            hidden_size: 8,
            layers: 1,
            inner_size: head_size * groups * (1 + random.below(7)),
            head_size,
            state_size: [8, 16, 22, 32, 50][random.below(5)],
            groups,
            rope_fraction: [0.5, 1.0][random.below(2)],
            a_activation: [Activation::HeavyTail, Activation::Softplus][random.below(2)],
            a_floor: 0.5,
            output_norm: random.below(2) == 1,
            mlp_size: 0,
            vocabulary_size: 0,
            input_size: 0,
            logits_size: 0,
            tie_embeddings: false,
            norm_epsilon: 1e-5,
            mixer_epsilon: 1e-5,
        }
    }

    fn pointer<T>(values: *const f32) -> Ptr<T> {
        Buffer::new(values as usize, 1).into()
    }

    #[test]
    fn any_run_of_heads_has_the_same_bits_and_follows_the_recurrence() {
        const TOKENS: usize = 3;
        let random = &mut Seeded(1);
        for _ in 0..40 {
            let (shape, mut p) = (&random_shape(random), Mix::default());
            let [projected, weights, before] = [TOKENS * shape.row(), 2000, shape.slot()].map(|len| random.floats(len));
            let w = &mut p.weights;
            let all =
                [&mut w.dt_bias, &mut w.d, &mut w.b_norm, &mut w.c_norm, &mut w.b_bias, &mut w.c_bias, &mut w.norm];
            all.into_iter().enumerate().for_each(|(index, each)| *each = pointer(weights[index..].as_ptr()));
            p.projected = pointer(projected.as_ptr());
            let advance = |isa: Isa, each: usize| {
                let [mut y, mut gated, mut after] =
                    [TOKENS * shape.inner_size, TOKENS * shape.inner_size, shape.slot()].map(|len| vec![0.0; len]);
                let p = &mut { p };
                (p.scanned, p.gated) = (pointer(y.as_mut_ptr()), pointer(gated.as_mut_ptr()));
                let seat = Seat { length: TOKENS as i32, ..Seat::default() };
                for first in (0..shape.heads()).step_by(each) {
                    let (heads, next) = (first..shape.heads().min(first + each), Ptr::default());
                    let states = [pointer(before.as_ptr()), pointer(after.as_mut_ptr())];
                    let scratch = &mut vec![f32::NAN; scratch_floats(shape)];
                    // SAFETY: each buffer has the shape's size.
                    unsafe { isa.run(Advance(Run { shape, p, seat, heads, states, next }, scratch)) };
                }
                [y, gated, after]
            };
            let mut expected = vec![0.0; TOKENS * shape.inner_size];
            for index in 0..shape.heads() {
                // SAFETY: the same.
                let head = unsafe { Head::new(shape, &p.weights, index) };
                // SAFETY: the same.
                let mut state = unsafe { head.load(pointer(before.as_ptr())) };
                for (projected, y) in projected.chunks(shape.row()).zip(expected.chunks_mut(shape.inner_size)) {
                    head.step(&mut state, projected, &mut y[index * shape.head_size..]);
                }
            }
            for isa in Isa::all() {
                let together = advance(isa, most_heads(shape));
                assert_eq!(together, advance(isa, 1), "{shape:?}, {isa:?}");
                assert!(
                    together[0].iter().zip(&expected).all(|(y, exact)| (y - exact).abs() < 1e-4),
                    "{shape:?}, {isa:?}"
                );
            }
        }
    }
}
