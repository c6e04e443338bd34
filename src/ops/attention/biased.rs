//! Attention over one sequence, whose scores get a term for their head and for the distance from query to key.

use super::Heads;
use super::cuda::{Attention, Sequences};
use super::tile::{Head, MOST_QUERIES, scratch_floats};
use crate::cuda::Ptr;
use crate::host::{Result, parallel, try_zeroed};
use crate::ops::simd::Isa;
use crate::ops::{Quantised, Tensor};
use crate::program::{Builder, Value};
use std::f32::consts::LOG2_E;

/// `[heads][2·reach + 1]`, for key − query from `-reach` on. A longer distance counts as `reach`.
#[derive(Clone, Copy)]
pub struct DistanceBias {
    terms: Value<f32>,
    reach: usize,
}

device_struct! {
    struct BiasParams {
        terms: Ptr<f32>,
    }
}

impl Builder {
    /// `terms` gives each head's for a distance, when the model is loaded.
    pub fn distance_bias(
        &mut self,
        heads: Heads,
        reach: usize,
        terms: impl Fn(isize) -> Result<Vec<f32>> + Sync + 'static,
    ) -> DistanceBias {
        let width = 2 * reach + 1;
        let terms = self.floats(heads.count * width, move || {
            let mut table = try_zeroed(heads.count * width)?;
            for column in 0..width {
                let of_heads = terms(column as isize - reach as isize)?;
                table.chunks_mut(width).zip(of_heads).for_each(|(row, term)| row[column] = term);
            }
            Ok(table)
        });
        DistanceBias { terms, reach }
    }

    /// Hides the keys after each query.
    pub fn causal_mask(&mut self, heads: Heads) -> DistanceBias {
        self.distance_bias(heads, 1, move |distance| {
            Ok(vec![if distance > 0 { f32::NEG_INFINITY } else { 0.0 }; heads.count])
        })
    }

    /// softmax((q·kᵀ + bias)·scale)·v, where a dense row of `qkv` is all heads of q, then of k, then of v.
    pub fn biased_attention(&mut self, qkv: Tensor, heads: Heads, scale: f32, bias: DistanceBias) -> Tensor {
        let out = self.tensor(qkv.per, heads.count * heads.size, qkv.element);
        let record = if self.is_cpu() { on_cpu } else { on_cuda };
        record(self, [qkv, out], heads, scale, bias);
        out
    }
}

fn on_cpu(
    b: &mut Builder,
    [qkv, out]: [Tensor; 2],
    heads: Heads,
    scale: f32,
    DistanceBias { terms, reach }: DistanceBias,
) {
    let (Heads { count, size, .. }, width) = (heads, out.width);
    b.step().reads(qkv).writes(out).scratch(scratch_floats(size)).compute(move |frame| {
        let (length, results) = (frame.tokens, frame.get(out.values.cast::<f32>()));
        // SAFETY: the frame's promise, and the step writes neither.
        let (rows, terms, tiles) =
            unsafe { (qkv.slice::<f32>(frame), frame.get(terms).as_slice(), length.div_ceil(MOST_QUERIES)) };
        parallel::each_with_scratch(count * tiles, |tile, scratch| {
            let (head, first) = (tile / tiles, tile % tiles * MOST_QUERIES);
            let (rows, terms) = (&rows[head * size..], &terms[head * (2 * reach + 1)..]);
            Head { keys: &rows[width..], values: &rows[2 * width..], stride: qkv.stride, size, scale }.attend_adjusted(
                Isa::best(),
                MOST_QUERIES.min(length - first),
                scratch,
                |index, query| {
                    query.copy_from_slice(&rows[(first + index) * qkv.stride..][..size]);
                    0..length
                },
                |index, first_key, scores| {
                    for (key, score) in (first_key..).zip(scores) {
                        *score += terms[(key + reach).saturating_sub(first + index).min(2 * reach)] * (scale * LOG2_E);
                    }
                },
                |index, result| {
                    // SAFETY: these results are this tile's alone.
                    unsafe { results.part((first + index) * width + head * size, size).as_mut_slice() }
                        .copy_from_slice(result)
                },
            );
        });
    });
}

fn on_cuda(
    b: &mut Builder,
    [qkv, out]: [Tensor; 2],
    heads: Heads,
    scale: f32,
    DistanceBias { terms, reach }: DistanceBias,
) {
    b.step().reads(qkv).writes(out).launch(move |kernels, _| {
        let attention = Attention::adjusted(
            kernels,
            ("attention_biased", "attention/biased.cu"),
            heads,
            (qkv.element, scale),
            |spec| spec.define("REACH", reach).using::<BiasParams>(),
        );
        move |frame, launcher| {
            let (sequences, bias) = (Sequences::Uniform(frame.tokens), BiasParams { terms: frame.ptr(terms) });
            let (qkv, out) = (frame.get(qkv.values.cast()), (frame.get(out.values.cast()), out.stride));
            let (blocks, params) =
                attention.arguments(launcher, sequences, frame.tokens, qkv, out, Quantised::default())?;
            // SAFETY: the frame's promise; the sequence is the call's tokens, and the table has a row for each head.
            unsafe { launcher.launch(attention.kernel, blocks, arguments!(&params, &bias)) }
        }
    });
}
