//! On the CPU, some queries' attention to one head's keys, by an online softmax over blocks of them.
//!
//! Blocks start at fixed positions, and every sum runs in the order of its keys or channels. So a query's result has the
//! same bits whatever the other queries, and no key after its last one touches it.

use crate::ops::linear::packed::floats::{F32, FloatProduct, TILE_ROWS};
use crate::ops::linear::packed::layout::{LINE, PANEL};
use crate::ops::simd::math::{exp2, largest, sub};
use crate::ops::simd::{Factors, Isa, Kernel, Vectors, prefetch, transposed};
use std::ops::Range;
use std::slice::from_raw_parts_mut;

pub const MOST_QUERIES: usize = 96;
pub const LARGEST_HEAD: usize = 256;
/// The keys whose scores are held at once.
const BLOCK: usize = 128;

/// One head's keys and values, each of `size` channels.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    /// From one position to the next.
    pub stride: usize,
    pub size: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

/// What a query has seen so far.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Softmax {
    /// Lane i has the weights of the keys that are i modulo the lanes.
    totals: [f32; PANEL],
    /// The largest score, in every lane.
    peak: [f32; PANEL],
    keys: [usize; 2],
}

/// What [`Head::attend`] needs for heads of this size: the queries, their sums, a tile's scores, and the blocks.
pub fn scratch_floats(size: usize) -> usize {
    let width = size.next_multiple_of(PANEL);
    (2 * MOST_QUERIES + if size < width { 3 } else { 1 } * BLOCK) * width + TILE_ROWS * (BLOCK + width)
}

impl Head<'_> {
    /// `query` fills in the query at an index, and returns the keys that it sees. `result` gets its result.
    pub fn attend(
        &self,
        isa: Isa,
        count: usize,
        scratch: &mut [f32],
        query: impl FnMut(usize, &mut [f32]) -> Range<usize>,
        result: impl FnMut(usize, &mut [f32]),
    ) {
        self.attend_adjusted(isa, count, scratch, query, |_, _, _| (), result)
    }

    /// `adjust` gets a query's index and a position, and may change its scores for the keys from there on. They have
    /// been multiplied by the scale and by log2(e).
    pub fn attend_adjusted(
        &self,
        isa: Isa,
        count: usize,
        scratch: &mut [f32],
        mut query: impl FnMut(usize, &mut [f32]) -> Range<usize>,
        adjust: impl Fn(usize, usize, &mut [f32]),
        mut result: impl FnMut(usize, &mut [f32]),
    ) {
        assert!(count <= MOST_QUERIES && self.size <= LARGEST_HEAD && scratch.len() >= scratch_floats(self.size));
        let (size, width) = (self.size, self.size.next_multiple_of(PANEL));
        let mut states = [Softmax { totals: [0.0; PANEL], peak: [f32::MIN; PANEL], keys: [0; 2] }; MOST_QUERIES];
        let (states, (rows, rest)) = (&mut states[..count], scratch.split_at_mut(2 * count * width));
        rows.fill(0.0);
        let ((queries, sums), scores) = (rows.split_at_mut(count * width), rest.as_mut_ptr());
        for (index, (state, row)) in states.iter_mut().zip(queries.chunks_mut(width)).enumerate() {
            let keys = query(index, &mut row[..size]);
            row.iter_mut().for_each(|value| *value *= self.scale * std::f32::consts::LOG2_E);
            state.keys = [keys.start, keys.end];
        }
        let seen = union(states, 0..usize::MAX);
        for first in (seen.start - seen.start % BLOCK..seen.end).step_by(BLOCK) {
            let needed = union(states, first..first + BLOCK);
            // SAFETY: the rest of the room is for the blocks.
            let block = unsafe { self.block(isa, first, needed, scores.add(TILE_ROWS * (BLOCK + width))) };
            let rows = queries.chunks(TILE_ROWS * width).zip(sums.chunks_mut(TILE_ROWS * width));
            for (tile, (states, (queries, sums))) in states.chunks_mut(TILE_ROWS).zip(rows).enumerate() {
                let adjust = |row, key, scores: &mut [f32]| adjust(tile * TILE_ROWS + row, key, scores);
                // SAFETY: the block has every key of its range that these queries see.
                unsafe { block.attend(states, queries, scores, sums, adjust) };
            }
        }
        for (index, (state, sums)) in states.iter().zip(sums.chunks_mut(width)).enumerate() {
            let factor = state.totals.iter().sum::<f32>().recip();
            sums.iter_mut().for_each(|sum| *sum *= factor);
            result(index, &mut sums[..size]);
        }
    }

    /// The block from position `first`, of which the keys at `needed` from there are filled in.
    ///
    /// # Safety
    /// `room` must hold a block of padded rows, or three if they need padding, for as long as the result lives.
    unsafe fn block(&self, isa: Isa, first: usize, needed: Range<usize>, room: *mut f32) -> Block {
        let (size, width) = (self.size, self.size.next_multiple_of(PANEL));
        let span = first * self.stride..(first + needed.end.max(1) - 1) * self.stride + size;
        let (mut rows, mut stride) = ([self.keys, self.values].map(|all| all[span.clone()].as_ptr()), self.stride);
        // SAFETY: the caller's promise, and the rows were checked just now.
        unsafe {
            // The kernels read whole panels.
            if size < width {
                for (index, rows) in rows.iter_mut().enumerate() {
                    let padded = room.add((1 + index) * BLOCK * width);
                    padded.write_bytes(0, needed.end * width);
                    (0..needed.end).for_each(|key| padded.add(key * width).copy_from(rows.add(key * stride), size));
                    *rows = padded;
                }
                stride = width;
            }
            isa.run(Transpose { rows: rows[0], values: rows[1], stride, needed, width, panels: room });
        }
        Block { isa, first, keys: room, values: rows[1], stride, size, width }
    }
}

/// The keys within `block` that any of the queries sees, counted from its start.
fn union(states: &[Softmax], block: Range<usize>) -> Range<usize> {
    let each = states.iter().map(|state| state.within(&block)).filter(|keys| !keys.is_empty());
    each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

#[derive(Clone, Copy)]
struct Block {
    isa: Isa,
    first: usize,
    /// Panels of `width` lines, whose outputs are the keys.
    keys: *const f32,
    values: *const f32,
    stride: usize,
    size: usize,
    width: usize,
}

impl Block {
    /// # Safety
    /// The block must hold the keys that the queries see in it. There are at most `TILE_ROWS` of those, and `scores` has
    /// room for a block and a padded result for each.
    unsafe fn attend(
        &self,
        states: &mut [Softmax],
        queries: &[f32],
        scores: *mut f32,
        sums: &mut [f32],
        adjust: impl Fn(usize, usize, &mut [f32]),
    ) {
        let (Self { isa, width, stride, .. }, block) = (*self, self.first..self.first + BLOCK);
        let seen = union(states, block.clone());
        if seen.is_empty() {
            return;
        }
        let panels = seen.start / PANEL..seen.end.div_ceil(PANEL);
        // SAFETY: the caller's promise. The scores of the panels that hold `seen` are written, and no others are read.
        unsafe {
            let scoring = FloatProduct {
                x: queries.as_ptr(),
                x_stride: width,
                rows: states.len(),
                steps: self.size,
                weights: self.keys.add(panels.start * width * PANEL).cast(),
                panels: panels.len(),
                panel_stride: width * LINE,
                line_stride: LINE,
                ahead: 0,
                sums: scores.add(panels.start * PANEL),
                sums_stride: BLOCK,
                adds: false,
            };
            isa.run(scoring.of::<F32>());
            for row in 0..states.len() {
                adjust(
                    row,
                    self.first + seen.start,
                    from_raw_parts_mut(scores.add(row * BLOCK + seen.start), seen.len()),
                );
            }
            let columns = panels.start * PANEL..panels.end * PANEL;
            isa.run(Weigh { states, block: block.clone(), scores, columns, sums, width });
            // In one long sum, the many small weights would be rounded away beside a large one.
            let block_sums = from_raw_parts_mut(scores.add(TILE_ROWS * BLOCK), sums.len());
            block_sums.as_mut_ptr().write_bytes(0, sums.len());
            let mut add = |rows: Range<usize>, keys: Range<usize>| {
                let mixing = FloatProduct {
                    x: scores.add(rows.start * BLOCK + keys.start),
                    x_stride: BLOCK,
                    rows: rows.len(),
                    steps: keys.len(),
                    weights: self.values.add(keys.start * stride).cast(),
                    panels: width / PANEL,
                    panel_stride: LINE,
                    line_stride: stride * size_of::<f32>(),
                    ahead: 0,
                    sums: block_sums[rows.start * width..].as_mut_ptr(),
                    sums_stride: width,
                    adds: true,
                };
                isa.run(mixing.of::<F32>());
            };
            // A weight of zero would not hide a later value that is not finite.
            let shared = states.iter().fold(seen.end, |end, state| end.min(state.within(&block).end)).max(seen.start);
            add(0..states.len(), seen.start..shared);
            for (row, state) in states.iter().enumerate().filter(|(_, state)| state.within(&block).end > shared) {
                add(row..row + 1, shared..state.within(&block).end);
            }
            sums.iter_mut().zip(block_sums).for_each(|(sum, of_block)| *sum += *of_block);
        }
    }
}

impl Softmax {
    fn within(&self, block: &Range<usize>) -> Range<usize> {
        let [start, end] = self.keys.map(|key| key.max(block.start).min(block.end) - block.start);
        start..end
    }
}

/// Turns the scores that each query sees into weights and its others into zeros, and rescales its earlier sums.
struct Weigh<'a> {
    states: &'a mut [Softmax],
    block: Range<usize>,
    /// `[queries][BLOCK]`, of which `columns` are filled in.
    scores: *mut f32,
    columns: Range<usize>,
    sums: &'a mut [f32],
    width: usize,
}

impl Kernel for Weigh<'_> {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        let Self { states, block, scores, columns, sums, width } = self;
        let (scores, vectors) = (scores.wrapping_add(columns.start), columns.len() / V::LANES);
        let mut kept = [[0.0; PANEL]; TILE_ROWS];
        // SAFETY: the caller's promise, for whole vectors within the columns, the sums and the states.
        unsafe {
            // Each stage is a loop of its own, so that the queries' long chains of instructions overlap.
            for (row, state) in states.iter().enumerate() {
                let seen = state.within(&(block.start + columns.start..block.start + columns.end));
                let scores = from_raw_parts_mut(scores.add(row * BLOCK), columns.len());
                scores[..seen.start].fill(f32::NEG_INFINITY);
                scores[seen.end..].fill(f32::NEG_INFINITY);
            }
            for (row, (state, kept)) in states.iter_mut().zip(&mut kept).enumerate() {
                let before = V::load(state.peak.as_ptr());
                let mut peak = before;
                for vector in 0..vectors {
                    peak = V::max(peak, V::load(scores.add(row * BLOCK + vector * V::LANES)));
                }
                peak = largest::<V>(peak);
                V::store(state.peak.as_mut_ptr(), peak);
                V::store(kept.as_mut_ptr(), sub::<V>(before, peak));
            }
            for (row, (state, kept)) in states.iter_mut().zip(&kept).enumerate() {
                let (peak, kept) = (V::load(state.peak.as_ptr()), exp2::<V>(V::load(kept.as_ptr())));
                let mut totals = V::splat(0.0);
                for vector in 0..vectors {
                    let at = scores.add(row * BLOCK + vector * V::LANES);
                    let weights = exp2::<V>(sub::<V>(V::load(at), peak));
                    V::store(at, weights);
                    totals = V::add(totals, weights);
                }
                let earlier = V::mul(V::load(state.totals.as_ptr()), kept);
                V::store(state.totals.as_mut_ptr(), V::add(earlier, totals));
                for sums in sums[row * width..][..width].chunks_exact_mut(V::LANES) {
                    V::store(sums.as_mut_ptr(), V::mul(V::load(sums.as_ptr()), kept));
                }
            }
        }
    }
}

/// Writes the panels that hold the `needed` rows. Their lanes past the last of those repeat it.
struct Transpose {
    /// `[needed.end][width]`
    rows: *const f32,
    /// Of the same shape. They are needed next, so they are prefetched.
    values: *const f32,
    stride: usize,
    needed: Range<usize>,
    width: usize,
    panels: *mut f32,
}

impl Kernel for Transpose {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn run<V: Vectors>(self) {
        let Self { rows, values, stride, needed, width, panels } = self;
        for first in (needed.start - needed.start % PANEL..needed.end.next_multiple_of(PANEL)).step_by(V::LANES) {
            for row in first..first + V::LANES {
                for channel in (0..width).step_by(PANEL) {
                    prefetch(rows.wrapping_add((row + 2 * PANEL) * stride + channel).cast());
                    prefetch(values.wrapping_add(row * stride + channel).cast());
                }
            }
            for channel in (0..width).step_by(V::LANES) {
                // SAFETY: the caller's promise, for a square within the rows and the panels.
                unsafe {
                    let mut square = [V::splat(0.0); PANEL];
                    for lane in 0..V::LANES {
                        let at = (first + lane).min(needed.end - 1) * stride + channel;
                        square[lane] = V::load(rows.add(at));
                    }
                    let square = transposed::<V>(square);
                    for line in 0..V::LANES {
                        V::store(
                            panels.add((first / PANEL * width + channel + line) * PANEL + first % PANEL),
                            square[line],
                        );
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::seeded::Seeded;

    fn attend(head: Head, isa: Isa, queries: &[(Vec<f32>, Range<usize>)]) -> Vec<Vec<f32>> {
        let mut results = Vec::new();
        let query = |index: usize, row: &mut [f32]| {
            row.copy_from_slice(&queries[index].0);
            queries[index].1.clone()
        };
        let scratch = &mut vec![f32::NAN; scratch_floats(head.size)];
        head.attend(isa, queries.len(), scratch, query, |_, result| results.push(result.to_vec()));
        results
    }

    fn expected(head: Head, (query, keys): &(Vec<f32>, Range<usize>)) -> Vec<f64> {
        let weight = |key: usize| {
            let terms = query.iter().zip(&head.keys[key * head.stride..]).map(|(&a, &b)| f64::from(a) * f64::from(b));
            (terms.sum::<f64>() * f64::from(head.scale)).exp()
        };
        let weights = Vec::from_iter(keys.clone().map(|key| (key, weight(key))));
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        let term =
            |channel, &(key, weight): &(usize, f64)| weight * f64::from(head.values[key * head.stride + channel]);
        (0..head.size).map(|channel| weights.iter().map(|pair| term(channel, pair)).sum::<f64>() / total).collect()
    }

    #[test]
    fn many_small_weights_count_beside_a_large_one() {
        let (mut keys, values) = (vec![0.0; 8192], vec![1.0; 8192]);
        keys[0] = 17.0;
        let head = Head { keys: &keys, values: &values, stride: 1, size: 1, scale: 1.0 };
        for isa in Isa::all() {
            assert!((attend(head, isa, &[(vec![1.0], 0..8192)])[0][0] - 1.0).abs() < 5e-5, "{isa:?}");
        }
    }

    #[test]
    fn a_query_gets_its_softmax_with_the_same_bits_alone_and_among_others() {
        let random = &mut Seeded(1);
        for size in [2, 16, 24, 32, 64, 80, 128, 250, 256].repeat(2) {
            let (count, past, stride) = (1 + random.below(MOST_QUERIES), random.below(200), size + random.below(3));
            let (reach, length) = ([usize::MAX, random.below(100)][random.below(2)], past + count);
            let [keys, mut values] = [(); 2].map(|_| random.floats((length - 1) * stride + size));
            // Only the last query sees it.
            values[(length - 1) * stride] = f32::NAN;
            let head = Head { keys: &keys, values: &values, stride, size, scale: 6.0 / (size as f32).sqrt() };
            let queries =
                Vec::from_iter((past..length).map(|at| (random.floats(size), at.saturating_sub(reach)..at + 1)));
            for isa in Isa::all() {
                let together = attend(head, isa, &queries);
                assert!(together[count - 1][0].is_nan());
                for (query, result) in queries.chunks(1).zip(together).take(count - 1) {
                    assert_eq!(attend(head, isa, query)[0], result, "{size}, {isa:?}");
                    let errors = result.iter().zip(expected(head, &query[0])).map(|(&a, b)| (f64::from(a) - b).abs());
                    assert!(errors.fold(0.0, f64::max) < 5e-6, "{size}, {isa:?}");
                }
            }
        }
    }
}
