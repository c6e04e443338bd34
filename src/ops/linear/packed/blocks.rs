//! The kernels for quantised weights. A lane adds its groups one after the other, so no tiling changes its sum.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all kernels, under the rule of `Kernel::run`")]

use super::inputs::ByteGroup;
use super::layout::{BlockPanel, LINE, ONES, PANEL, SUPER_GROUPS, high_bits};
use crate::checkpoint::{Blocks, GROUP};
use crate::ops::simd::{Factors, Kernel, Vectors, prefetch};
use std::ops::Range;

/// Consecutive panels.
#[derive(Clone, Copy)]
pub struct BlockPanels {
    pub blocks: Blocks,
    pub start: *const u8,
    pub count: usize,
    pub inputs: usize,
}

/// Calls a method with the type's bits, and whether it is a K type.
macro_rules! for_type {
    ($kernel:ident . $method:ident :: <$vectors:ty>) => {
        match $kernel.weights.blocks {
            Blocks::Q8_0 => $kernel.$method::<$vectors, 8, false>(),
            Blocks::Q4_0 => $kernel.$method::<$vectors, 4, false>(),
            Blocks::Q5_0 => $kernel.$method::<$vectors, 5, false>(),
            Blocks::Q4K => $kernel.$method::<$vectors, 4, true>(),
            Blocks::Q5K => $kernel.$method::<$vectors, 5, true>(),
            Blocks::Q6K => $kernel.$method::<$vectors, 6, true>(),
        }
    };
}

/// One group of a vector of outputs.
struct Unpacked<V: Vectors, const BITS: usize, const K: bool> {
    /// For each half of the group.
    words: [[V::Words; 4]; 2],
    scales: [V::Floats; 2],
    /// −dmin·min
    floor: V::Floats,
}

impl<V: Vectors, const BITS: usize, const K: bool> Unpacked<V, BITS, K> {
    const HAS_MIN: bool = K && BITS < 6;
    const HAS_TWO_SCALES: bool = K && BITS == 6;
    const ZERO: u8 = if Self::HAS_MIN { 0 } else { 1 << (BITS - 1) };

    /// It also prefetches the group's share of the panel that is `ahead` panels on.
    #[inline(always)]
    unsafe fn load(start: *const u8, places: BlockPanel, column: usize, group: usize, ahead: usize) -> Self {
        let (panel, lane) = (start.add(column / PANEL * places.bytes), column % PANEL);
        if V::LANES == PANEL || lane == 0 {
            let share = BITS * LINE + LINE / 2 + if K { LINE / SUPER_GROUPS } else { 0 };
            for line in 0..BITS + 1 {
                prefetch(panel.wrapping_add(ahead * places.bytes + group * share + line * LINE));
            }
        }
        let lines = panel.add(places.integers + group * BITS * LINE + 4 * lane);
        let mut words = [V::splat_word(0); 8];
        for (index, word) in words.iter_mut().enumerate() {
            if BITS == 8 {
                *word = V::load_words(lines.add(index * LINE));
                continue;
            }
            *word = V::and(V::shift(V::load_words(lines.add(index / 2 * LINE)), index as i32 % 2 * -4), 15 * ONES);
            if BITS > 4 {
                let (line, place) = high_bits(BITS, index);
                let high = V::shift(V::load_words(lines.add(line * LINE)), 4 - place as i32);
                *word = V::or(*word, V::and(high, ((1 << BITS) - 16) * ONES));
            }
        }
        let words = [[words[0], words[1], words[2], words[3]], [words[4], words[5], words[6], words[7]]];
        let (header, mut floor) = (panel.add(group * LINE / 2), V::splat(0.0));
        if !K {
            return Self { words, scales: [V::load_f16(header.add(2 * lane)); 2], floor };
        }
        let factors = panel.add(places.factors + group / SUPER_GROUPS * LINE + 2 * lane);
        let (d, second) = (V::load_f16(factors), V::load_i8(header.add(PANEL + lane)));
        let mut scales = [V::mul(d, V::load_i8(header.add(lane))); 2];
        match Self::HAS_MIN {
            true => floor = V::mul(V::mul(V::load_f16(factors.add(LINE / 2)), V::splat(-1.0)), second),
            false => scales[1] = V::mul(d, second),
        }
        Self { words, scales, floor }
    }

    #[inline(always)]
    unsafe fn centred(mut self) -> Self {
        for word in self.words.as_flattened_mut() {
            *word = V::centre(*word, Self::ZERO);
        }
        self
    }

    /// `sum` plus the group's product. The weights must be centred.
    #[inline(always)]
    unsafe fn add_product(&self, x: &ByteGroup, mut sum: V::Floats) -> V::Floats {
        let first = V::convert(V::dot_bytes(&self.words[0], Self::ZERO, &x.integers[0], x.offsets[0]));
        let second = V::convert(V::dot_bytes(&self.words[1], Self::ZERO, &x.integers[1], x.offsets[1]));
        let (first, step) = (V::mul(first, V::splat(x.steps[0])), V::splat(x.steps[1]));
        if Self::HAS_MIN {
            sum = V::mul_add(self.floor, V::splat(x.sum), sum);
        }
        match Self::HAS_TWO_SCALES {
            true => V::mul_add(V::mul(second, step), self.scales[1], V::mul_add(first, self.scales[0], sum)),
            false => V::mul_add(V::mul_add(second, step, first), self.scales[0], sum),
        }
    }
}

/// sums = x·weights, with x in 8 bits. A group's weights stay in registers for all the rows.
pub struct ByteProduct {
    /// `[groups][rows]`
    pub x: *const ByteGroup,
    pub rows: usize,
    pub weights: BlockPanels,
    /// `[rows][panels · PANEL]`
    pub sums: *mut f32,
    pub sums_stride: usize,
}

impl Kernel for ByteProduct {
    const FACTORS: Factors = Factors::Bytes;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        for_type!(self.multiply::<V>)
    }
}

impl ByteProduct {
    #[inline(always)]
    unsafe fn multiply<V: Vectors, const BITS: usize, const K: bool>(&self) {
        let (mut column, columns) = (0, self.weights.count * PANEL);
        while column < columns {
            column += match V::KEPT >= 16 && columns - column >= 2 * V::LANES {
                true => self.columns::<V, BITS, K, true>(column),
                false => self.columns::<V, BITS, K, false>(column),
            };
        }
    }

    /// Does one vector of columns or two, and returns how many columns those are.
    #[inline(always)]
    unsafe fn columns<V: Vectors, const BITS: usize, const K: bool, const TWO: bool>(&self, column: usize) -> usize {
        let Self { mut x, rows, weights: BlockPanels { blocks, start, inputs, .. }, sums, sums_stride } = *self;
        let (places, across, sums) = (BlockPanel::new(blocks, inputs), 1 + usize::from(TWO), sums.add(column));
        for row in 0..rows {
            for vector in 0..across {
                V::store(sums.add(row * sums_stride + vector * V::LANES), V::splat(0.0));
            }
        }
        let (last, ahead) = (column + (across - 1) * V::LANES, (across * V::LANES).div_ceil(PANEL));
        for group in 0..inputs / GROUP {
            let first = Unpacked::<V, BITS, K>::load(start, places, column, group, ahead).centred();
            let second = match TWO {
                true => Some(Unpacked::<V, BITS, K>::load(start, places, last, group, ahead).centred()),
                false => None,
            };
            for row in 0..rows {
                let (values, sums) = (&*x, sums.add(row * sums_stride));
                let sum = first.add_product(values, V::load(sums));
                if let Some(second) = &second {
                    V::store(sums.add(V::LANES), second.add_product(values, V::load(sums.add(V::LANES))));
                }
                V::store(sums, sum);
                x = x.add(1);
            }
        }
        across * V::LANES
    }
}

/// Writes some groups of every panel as panels of f32, which follow each other.
pub struct Widen {
    pub weights: BlockPanels,
    pub groups: Range<usize>,
    pub out: *mut f32,
}

impl Kernel for Widen {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        for_type!(self.widen::<V>)
    }
}

impl Widen {
    #[inline(always)]
    unsafe fn widen<V: Vectors, const BITS: usize, const K: bool>(&self) {
        let BlockPanels { blocks, start, count, inputs } = self.weights;
        let (places, zero) = (BlockPanel::new(blocks, inputs), V::splat(-f32::from(Unpacked::<V, BITS, K>::ZERO)));
        for column in (0..count * PANEL).step_by(V::LANES) {
            let mut out = self.out.add(column / PANEL * self.groups.len() * GROUP * PANEL + column % PANEL);
            for group in self.groups.clone() {
                let Unpacked::<V, BITS, K> { words, scales, floor } =
                    Unpacked::load(start, places, column, group, count);
                for (words, scale) in words.into_iter().zip(scales) {
                    let floor = V::mul_add(scale, zero, floor);
                    for word in words {
                        for byte in 0..4 {
                            V::store(out, V::mul_add(V::convert(V::and(V::shift(word, -8 * byte), 255)), scale, floor));
                            out = out.add(PANEL);
                        }
                    }
                }
            }
        }
    }
}
