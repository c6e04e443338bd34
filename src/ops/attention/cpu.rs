//! Attention in plain f32, by an online softmax over tiles of keys.

use super::{Heads, Rope};
use crate::ops::linear::matrix::{Matrix, product};
use crate::ops::math::{exp2, reduce, vectorised};
use crate::ops::sequences::{Packed, Sequence};
use crate::ops::{Operand, Per, Tensor};
use crate::program::Builder;
use gemm::Parallelism;
use rayon::prelude::*;
use std::ops::Range;

const KEYS: usize = 512;
const GLOBAL_QUERIES: usize = 128;
/// Fewer, since every query of a tile is multiplied with all the keys that any of them sees.
const LOCAL_QUERIES: usize = 48;
const LARGEST_HEAD: usize = 128;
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
            positions.for_each(|(position, row)| rotate(&mut row[..2 * width], position, heads.size, &rope));
            attention(results, width, rows, heads);
        });
    });
    out
}

fn rotate(heads: &mut [f32], position: usize, size: usize, rope: &Rope) {
    let rotations = rope.frequencies.map(|frequency| (position as f32 * frequency).sin_cos());
    let rotations = rotations.map(|(sin, cos)| (sin * rope.gain, cos * rope.gain));
    for head in heads.chunks_mut(size) {
        let (first, second) = head.split_at_mut(size / 2);
        for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(rotations) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// out = softmax(q·kᵀ / sqrt(size))·v for one sequence. A row of `qkv` is all heads of q, then of k, then of v.
fn attention(out: &mut [f32], stride: usize, qkv: &[f32], heads: Heads) {
    let width = heads.count * heads.size;
    let tile = if heads.window.is_some() { LOCAL_QUERIES } else { GLOBAL_QUERIES };
    out.par_chunks_mut(tile * stride).enumerate().for_each(|(index, out)| {
        let queries = index * tile..index * tile + out.len().div_ceil(stride);
        let (mut scores, mut sums) = ([0.0; GLOBAL_QUERIES * KEYS], [0.0; GLOBAL_QUERIES * LARGEST_HEAD]);
        for head in 0..heads.count {
            let sums = &mut sums[..queries.len() * heads.size];
            attend(sums, &mut scores, &qkv[head * heads.size..], qkv.len() / (3 * width), queries.clone(), heads);
            for (out, sums) in out.chunks_mut(stride).zip(sums.chunks(heads.size)) {
                out[head * heads.size..][..heads.size].copy_from_slice(sums);
            }
        }
    });
}

/// One head, whose q starts at `qkv[0]`, for a tile of queries.
fn attend(out: &mut [f32], scores: &mut [f32], qkv: &[f32], length: usize, queries: Range<usize>, heads: Heads) {
    let (width, reach) = (heads.count * heads.size, heads.window.unwrap_or(length));
    let rows = |part: usize, tokens: &Range<usize>| {
        Matrix::new(&qkv[(3 * tokens.start + part) * width..], [tokens.len(), heads.size], 3 * width)
    };
    let scale = std::f32::consts::LOG2_E / (heads.size as f32).sqrt();
    let (mut peaks, mut totals) = ([-1e30; GLOBAL_QUERIES], [0.0; GLOBAL_QUERIES]);
    out.fill(0.0);

    let end = (queries.end + reach).min(length);
    for first in (queries.start.saturating_sub(reach)..end).step_by(KEYS) {
        let keys = first..(first + KEYS).min(end);
        let scores = &mut scores[..queries.len() * keys.len()];
        product(scores, rows(0, &queries), rows(1, &keys).transposed(), false, Parallelism::None);
        for (row, (scores, out)) in scores.chunks_mut(keys.len()).zip(out.chunks_mut(heads.size)).enumerate() {
            let query = queries.start + row;
            let [low, high] =
                [query.saturating_sub(reach), query + reach + 1].map(|key| key.clamp(first, keys.end) - first);
            scores[..low].fill(0.0);
            scores[high..].fill(0.0);
            let seen = &mut scores[low..high];
            vectorised(
                #[inline(always)]
                || {
                    let peak = reduce(seen, peaks[row], |score| score, |a, b| if b > a { b } else { a });
                    let correction = exp2((peaks[row] - peak) * scale);
                    seen.iter_mut().for_each(|score| *score = exp2((*score - peak) * scale));
                    out.iter_mut().for_each(|value| *value *= correction);
                    totals[row] = totals[row] * correction + reduce(seen, 0.0, |weight| weight, |a, b| a + b);
                    peaks[row] = peak;
                },
            );
        }
        let weights = Matrix::new(scores, [queries.len(), keys.len()], keys.len());
        product(out, weights, rows(2, &keys), true, Parallelism::None);
    }
    for (out, total) in out.chunks_mut(heads.size).zip(totals) {
        out.iter_mut().for_each(|value| *value /= total);
    }
}
