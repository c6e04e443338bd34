//! Attention in plain f32.

use super::tile::{Head, MOST_QUERIES, scratch_floats};
use super::{Heads, Rope};
use crate::host::{Buffer, parallel};
use crate::ops::math::{rotate, vectorised};
use crate::ops::sequences::{Packed, Sequence};
use crate::ops::simd::Isa;
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Builder, Frame};
use std::ops::Range;

/// For one task, so that a short query stays on one thread.
const ROTATED_ROWS: usize = 32;
/// A sequence of which a thread's share of the tokens holds so many is one task, and so stays in that thread's cache.
const SHORT_IN_A_SHARE: usize = 4;
/// Unless it has more tokens than this, and would keep a cancel waiting.
const LONGEST_SHORT: usize = 512;

/// For sequences of one length.
pub fn attend_uniform(b: &mut Builder, qkv: Tensor, heads: Heads, out: Tensor) {
    b.step().reads(qkv).writes(out).scratch(scratch_floats(heads.size)).compute(move |frame| {
        let length = frame.tokens / frame.sequences;
        for sequence in 0..frame.sequences {
            let rows = Rows::of(frame, [qkv, out], heads, sequence * length..(sequence + 1) * length);
            // SAFETY: the frame's promise, for two different values.
            parallel::each_with_scratch(rows.tiles(), |tile, scratch| unsafe { rows.attend(tile, scratch) });
        }
    });
}

/// For the good sequences of a packed batch. Other tokens get zeros.
pub fn rotate_and_attend(b: &mut Builder, qkv: Tensor, packed: Packed, heads: Heads, rope: Rope) -> Tensor {
    let out = b.tensor(Per::Token, heads.count * heads.size, Operand::F32);
    b.step().reads(packed).writes([qkv, out]).scratch(scratch_floats(heads.size)).compute(move |frame| {
        // SAFETY: the frame's promise, for three different values. Good sequences share no token, and each one's rows
        // are all rotated before any attends.
        unsafe {
            out.each_row(frame, |_, row| row.fill(0.0));
            let sequences = packed.sequences(frame).as_slice();
            let short = LONGEST_SHORT.min(frame.tokens / (SHORT_IN_A_SHARE * parallel::threads()));
            let rows_within = |sequence: &Sequence, lengths: Range<usize>| {
                let is_taken = sequence.is_good() && lengths.contains(&sequence.tokens().len());
                is_taken.then(|| Rows::of(frame, [qkv, out], heads, sequence.tokens()))
            };
            parallel::each_with_scratch(sequences.len(), |index, scratch| {
                let Some(rows) = rows_within(&sequences[index], 1..short + 1) else { return };
                (0..rows.length).for_each(|position| rows.rotate(position, &rope));
                (0..rows.tiles()).for_each(|tile| rows.attend(tile, scratch));
            });
            for rows in sequences.iter().filter_map(|sequence| rows_within(sequence, short + 1..usize::MAX)) {
                parallel::each(rows.length, ROTATED_ROWS, |position| rows.rotate(position, &rope));
                parallel::each_with_scratch(rows.tiles(), |tile, scratch| rows.attend(tile, scratch));
            }
        }
    });
    out
}

/// One sequence's.
struct Rows {
    /// A row is all heads of q, then of k, then of v.
    qkv: Buffer<f32>,
    out: Buffer<f32>,
    out_stride: usize,
    length: usize,
    heads: Heads,
}

impl Rows {
    fn of(frame: &Frame, [qkv, out]: [Tensor; 2], heads: Heads, tokens: Range<usize>) -> Self {
        let own = |rows: Tensor| frame.get(rows.values.cast().skip(tokens.start * rows.stride));
        let (length, out_stride) = (tokens.len(), out.stride);
        Self { qkv: own(qkv).part(0, length * qkv.stride), out: own(out), out_stride, length, heads }
    }

    /// A tile is some queries of one head.
    fn tiles(&self) -> usize {
        self.heads.count * self.length.div_ceil(MOST_QUERIES)
    }

    /// # Safety
    /// Nothing else may touch the position's row.
    unsafe fn rotate(&self, position: usize, rope: &Rope) {
        let (size, width) = (self.heads.size, self.heads.count * self.heads.size);
        // SAFETY: the caller's promise.
        let row = unsafe { self.qkv.part(3 * width * position, 2 * width).as_mut_slice() };
        vectorised(
            #[inline(always)]
            || rotate(row, size, position, &rope.frequencies[..size / 2], rope.gain),
        )
    }

    /// out = softmax(q·kᵀ / sqrt(size))·v
    ///
    /// # Safety
    /// Nothing may write q, k and v, or touch the tile's results.
    unsafe fn attend(&self, tile: usize, scratch: &mut [f32]) {
        let Self { length, out, out_stride, heads: Heads { count, size, window }, .. } = *self;
        let (width, tiles, reach) = (count * size, length.div_ceil(MOST_QUERIES), window.unwrap_or(length));
        // SAFETY: the caller's promise.
        let (qkv, channel, first) = (unsafe { self.qkv.as_slice() }, tile / tiles * size, tile % tiles * MOST_QUERIES);
        let (keys, values) = (&qkv[width + channel..], &qkv[2 * width + channel..]);
        Head { keys, values, stride: 3 * width, size, scale: (size as f32).sqrt().recip() }.attend(
            Isa::best(),
            MOST_QUERIES.min(length - first),
            scratch,
            |index, query| {
                let token = first + index;
                query.copy_from_slice(&qkv[3 * width * token + channel..][..size]);
                token.saturating_sub(reach)..length.min(token + reach + 1)
            },
            |index, result| {
                // SAFETY: the caller's promise.
                unsafe { out.part((first + index) * out_stride + channel, size).as_mut_slice() }.copy_from_slice(result)
            },
        );
    }
}
