//! Causal attention in plain f32.

use super::CausalAttention;
use crate::cuda::Ptr;
use crate::host::parallel;
use crate::ops::Tensor;
use crate::ops::attention::tile::{Head, MOST_QUERIES, scratch_floats};
use crate::ops::contexts::{Admitted, Contexts, POOL, SlotLayout};
use crate::ops::math::{inverse_rms, rotate, sigmoid, vectorised};
use crate::ops::rows::{row, row_mut};
use crate::ops::simd::Isa;
use crate::program::{Builder, Frame, Value};
use std::ops::Range;

/// One layer in one call. Its methods follow the rule of `ops::rows`.
struct Layer<'a> {
    attention: CausalAttention,
    layout: SlotLayout,
    contexts: Contexts,
    /// Empty where there are none.
    frequencies: &'a [f32],
    gains: [&'a [f32]; 2],
}

/// Without `out`, it only appends.
pub fn attend(b: &mut Builder, admitted: Admitted, qkv: Tensor, attention: CausalAttention, out: Option<Tensor>) {
    let step = b.step().scratch(scratch_floats(attention.head_size));
    step.reads(admitted).reads(qkv).writes(POOL).writes(out).compute(move |frame: &Frame| {
        let CausalAttention { heads, kv_heads, head_size, rope, norms, gated, .. } = attention;
        let query_size = if gated { 2 * head_size } else { head_size };
        // SAFETY: the frame's promise. A task writes its own position of the cache, or its own head of the result, and
        // none reads the cache until all have written it.
        unsafe {
            let weights = |values: Option<Value<f32>>| frame.get(values.unwrap_or(Value::NONE)).as_slice();
            let layer = Layer {
                attention,
                layout: admitted.layout,
                contexts: admitted.get(frame),
                frequencies: weights(rope.map(|rope| rope.frequencies)),
                gains: [weights(norms.map(|norms| norms.q)), weights(norms.map(|norms| norms.k))],
            };
            let rows = qkv.slice::<f32>(frame);
            parallel::each(frame.tokens * kv_heads, 64, |task| {
                let (index, head) = (task / kv_heads, task % kv_heads);
                let key = &rows[index * qkv.stride + heads * query_size + head * head_size..];
                layer.append(index, head, &key[..head_size], &key[kv_heads * head_size..][..head_size]);
            });
            let Some(results) = out.map(|out| frame.ptr(out.values)) else { return };
            // A task has some of a KV head's queries, token after token: those of a typical sequence, if that leaves a
            // task for each thread.
            let (group, threads) = (heads / kv_heads, parallel::threads());
            let queries = frame.tokens * group;
            let each = queries.div_ceil(frame.sequences.max(threads.div_ceil(kv_heads))).clamp(1, MOST_QUERIES);
            let tiles = queries.div_ceil(each);
            parallel::each_with_scratch(kv_heads * tiles, |task, scratch| {
                let (head, mut first) = (task / tiles, task % tiles * each);
                let (end, owner) = (queries.min(first + each), |query: usize| layer.contexts.owners.get(query / group));
                while first < end {
                    let next = (first..end).find(|&query| owner(query) != owner(first)).unwrap_or(end);
                    layer.attend(head, first..next, (rows, qkv.stride), results, scratch);
                    first = next;
                }
            });
        }
    });
}

impl Layer<'_> {
    /// A row's position, and its sequence's keys and values for one head. `None` for a row of no sequence.
    unsafe fn locate(&self, index: usize, head: usize) -> Option<(usize, [Ptr<u8>; 2])> {
        // SAFETY: the rule of `ops::rows`.
        let extent = unsafe { self.contexts.extents()[usize::try_from(self.contexts.owners.get(index)?).ok()?] };
        let cache = self.contexts.slot(extent.slot).offset(self.layout.cache(self.attention.layer));
        let track = |track: usize| cache.offset(track * self.layout.track_bytes());
        Some((
            extent.past as usize + index - extent.start as usize,
            [track(head), track(self.attention.kv_heads + head)],
        ))
    }

    fn normalise_and_rotate(&self, head: &mut [f32], gain: &[f32], position: usize) {
        vectorised(
            #[inline(always)]
            || {
                if let Some(norms) = self.attention.norms {
                    let factor = inverse_rms(head, norms.epsilon);
                    head.iter_mut().zip(gain).for_each(|(value, gain)| *value = *value * factor * gain);
                }
                rotate(head, head.len(), position, self.frequencies, 1.0);
            },
        )
    }

    unsafe fn append(&self, index: usize, head: usize, key: &[f32], value: &[f32]) {
        // SAFETY: the rule of `ops::rows`. An admitted position lies within the context.
        unsafe {
            let Some((position, tracks)) = self.locate(index, head) else { return };
            let [keys, values] = tracks.map(|track| row_mut(track, position, key.len()));
            keys.copy_from_slice(key);
            values.copy_from_slice(value);
            self.normalise_and_rotate(keys, self.gains[1], position);
        }
    }

    /// For some of a KV head's queries, which are all of one sequence or of none. Those of none get zeros.
    unsafe fn attend(
        &self,
        head: usize,
        queries: Range<usize>,
        (qkv, stride): (&[f32], usize),
        out: Ptr<u8>,
        scratch: &mut [f32],
    ) {
        let CausalAttention { heads, kv_heads, head_size: size, scale, gated, .. } = self.attention;
        let (group, query_size) = (heads / kv_heads, if gated { 2 * size } else { size });
        let token = |index: usize| (queries.start + index) / group;
        let own_head = |index: usize| head * group + (queries.start + index) % group;
        let given = |index| qkv[token(index) * stride + own_head(index) * query_size..][..query_size].split_at(size);
        // SAFETY: the rule of `ops::rows`.
        let out = |index| unsafe { row_mut(out, token(index) * heads + own_head(index), size) };
        // SAFETY: the same.
        let Some((first, tracks)) = (unsafe { self.locate(token(0), head) }) else {
            return (0..queries.len()).for_each(|index| out(index).fill(0.0));
        };
        let position = |index| first + token(index) - token(0);
        // SAFETY: the same. The tracks are filled up to the last position.
        let [keys, values] = tracks.map(|track| unsafe { row(track, 0, (position(queries.len() - 1) + 1) * size) });
        Head { keys, values, stride: size, size, scale }.attend(
            Isa::best(),
            queries.len(),
            scratch,
            |index, query| {
                query.copy_from_slice(given(index).0);
                self.normalise_and_rotate(query, self.gains[0], position(index));
                0..position(index) + 1
            },
            |index, result| {
                result.iter_mut().zip(given(index).1).for_each(|(value, &gate)| *value *= sigmoid(gate));
                out(index).copy_from_slice(result);
            },
        );
    }
}
