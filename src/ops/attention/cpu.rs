//! Attention in plain f32.

use super::tile::{Head, MOST_QUERIES};
use super::{Heads, Rope};
use crate::host::Buffer;
use crate::ops::math::{rotate, vectorised};
use crate::ops::sequences::{Packed, Sequence};
use crate::ops::simd::Isa;
use crate::ops::{Operand, Per, Tensor};
use crate::program::Builder;
use rayon::prelude::*;

/// For one task, so that a short query stays on one thread.
const ROTATED_ROWS: usize = 32;

/// For sequences of one length.
pub fn attend_uniform(b: &mut Builder, qkv: Tensor, heads: Heads, out: Tensor) {
    b.step().reads(qkv).writes(out).compute(move |frame| {
        let length = frame.tokens / frame.sequences;
        // SAFETY: the frame's promise, for two different values.
        let (rows, results) = unsafe { (qkv.slice(frame), out.slice_mut(frame)) };
        for (results, rows) in results.chunks_mut(length * out.stride).zip(rows.chunks(length * qkv.stride)) {
            attention(results, out.stride, rows, heads);
        }
    });
}

/// For the good sequences of a packed batch, side by side. Other tokens get zeros.
pub fn rotate_and_attend(b: &mut Builder, qkv: Tensor, packed: Packed, heads: Heads, rope: Rope) -> Tensor {
    let width = heads.count * heads.size;
    let out = b.tensor(Per::Token, width, Operand::F32);
    let step = b.step().allocates(|call, _| call.sequences * size_of::<[&[f32]; 2]>());
    step.reads(packed).writes([qkv, out]).compute(move |frame| {
        // SAFETY: the frame's promise, for three different values.
        let (sequences, mut rows, mut results) =
            unsafe { (packed.sequences(frame).as_slice(), qkv.slice_mut::<f32>(frame), out.slice_mut(frame)) };
        results.fill(0.0);
        let (mut jobs, mut done) = (Vec::with_capacity(sequences.len()), 0);
        let good = sequences.iter().filter(|sequence| sequence.is_good()).map(Sequence::tokens);
        for tokens in good.filter(|tokens| !tokens.is_empty()) {
            let own = |rest: &mut &'static mut [f32], width: usize| {
                let taken = rest.split_off_mut(..(tokens.end - done) * width).expect("good sequences are in order");
                &mut taken[(tokens.start - done) * width..]
            };
            jobs.push((own(&mut rows, 3 * width), own(&mut results, width)));
            done = tokens.end;
        }
        jobs.into_par_iter().with_max_len(1).for_each(|(rows, results)| {
            let positions = rows.par_chunks_mut(3 * width).enumerate().with_min_len(ROTATED_ROWS);
            positions.for_each(|(position, row)| {
                vectorised(
                    #[inline(always)]
                    || {
                        rotate(
                            &mut row[..2 * width],
                            heads.size,
                            position,
                            &rope.frequencies[..heads.size / 2],
                            rope.gain,
                        )
                    },
                )
            });
            attention(results, width, rows, heads);
        });
    });
    out
}

/// out = softmax(q·kᵀ / sqrt(size))·v for one sequence. A row of `qkv` is all heads of q, then of k, then of v.
fn attention(out: &mut [f32], stride: usize, qkv: &[f32], Heads { count, size, window }: Heads) {
    let (width, isa, out) = (count * size, Isa::best(), Buffer::<f32>::new(out.as_mut_ptr() as usize, out.len()));
    let length = qkv.len() / (3 * width);
    let (tiles, reach) = (length.div_ceil(MOST_QUERIES), window.unwrap_or(length));
    (0..count * tiles).into_par_iter().for_each(|task| {
        let (channel, first) = (task / tiles * size, task % tiles * MOST_QUERIES);
        let (keys, values) = (&qkv[width + channel..], &qkv[2 * width + channel..]);
        Head { keys, values, stride: 3 * width, size, scale: (size as f32).sqrt().recip() }.attend(
            isa,
            MOST_QUERIES.min(length - first),
            |index, query| {
                let token = first + index;
                query.copy_from_slice(&qkv[3 * width * token + channel..][..size]);
                token.saturating_sub(reach)..length.min(token + reach + 1)
            },
            |index, result| {
                // SAFETY: it lies in `out`, and each task has its own head of its own tokens.
                unsafe { out.part((first + index) * stride + channel, size).as_mut_slice() }.copy_from_slice(result)
            },
        );
    });
}
