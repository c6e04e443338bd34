//! Attention within one sequence, by an online softmax over tiles of keys.

use crate::ops::attention::Heads;
use crate::ops::linear::matrix::{Matrix, product};
use crate::ops::math::{exp2, reduce, vectorised};
use gemm::Parallelism;
use rayon::prelude::*;
use std::ops::Range;

const KEYS: usize = 512;
const GLOBAL_QUERIES: usize = 128;
/// Fewer, since every query of a tile is multiplied with all the keys that any of them sees.
const LOCAL_QUERIES: usize = 48;
const LARGEST_HEAD: usize = 128;

/// out = softmax(q·kᵀ / sqrt(size))·v. A row of `qkv` is all heads of q, then of k, then of v.
pub fn attention(out: &mut [f32], qkv: &[f32], heads: Heads) {
    let width = heads.count * heads.size;
    let tile = if heads.window.is_some() { LOCAL_QUERIES } else { GLOBAL_QUERIES };
    out.par_chunks_mut(tile * width).enumerate().for_each(|(index, out)| {
        let queries = index * tile..index * tile + out.len() / width;
        let (mut scores, mut sums) = ([0.0; GLOBAL_QUERIES * KEYS], [0.0; GLOBAL_QUERIES * LARGEST_HEAD]);
        for head in 0..heads.count {
            let sums = &mut sums[..queries.len() * heads.size];
            attend(sums, &mut scores, &qkv[head * heads.size..], qkv.len() / (3 * width), queries.clone(), heads);
            for (out, sums) in out.chunks_mut(width).zip(sums.chunks(heads.size)) {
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
