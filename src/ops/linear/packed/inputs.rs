//! A product's input, rounded for the kernels that take fewer bits. Each row is rounded by itself.

use crate::checkpoint::GROUP;
use crate::ops::math::ROUNDER;

const HALF: usize = GROUP / 2;

/// The inputs of one group of weights, in 8 bits. Each half has a step of its own, so an outlier coarsens only 15 others.
#[repr(C)]
pub struct ByteGroup {
    pub integers: [[i8; HALF]; 2],
    pub steps: [f32; 2],
    /// −128 times the sum of each half's integers.
    pub offsets: [i32; 2],
    /// Of the rounded values.
    pub sum: f32,
}

impl ByteGroup {
    /// A value that is not finite gives such a step.
    #[inline(always)]
    pub fn new(values: &[f32; GROUP]) -> Self {
        const LEAST: f32 = 1e-30;
        let mut group = Self { integers: [[0; HALF]; 2], steps: [0.0; 2], offsets: [0; 2], sum: 0.0 };
        for (half, values) in values.as_chunks::<HALF>().0.iter().enumerate() {
            let largest = values.iter().fold(LEAST.to_bits(), |largest, value| largest.max(value.abs().to_bits()));
            let (step, factor) = (f32::from_bits(largest) / 127.0, 127.0 / f32::from_bits(largest));
            let mut rounded = [0; HALF];
            for (rounded, value) in rounded.iter_mut().zip(values) {
                *rounded = (value * factor + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            }
            // Otherwise the compiler makes scalars of all three loops.
            let rounded = std::hint::black_box(&rounded);
            for (integer, &rounded) in group.integers[half].iter_mut().zip(rounded) {
                *integer = rounded as i8;
            }
            let sum = rounded.iter().fold(0, |sum: i32, &rounded| sum.wrapping_add(rounded));
            (group.steps[half], group.offsets[half]) = (step, sum.wrapping_mul(-128));
            group.sum += step * sum as f32;
        }
        group
    }
}

/// To the nearest bf16, ties to even. `out` has an even length, and ends in a zero if `values` has not.
#[inline(always)]
pub fn round_to_pairs(out: &mut [u16], values: &[f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        let bits = value.to_bits();
        *out = if value.is_nan() { 0x7fc0 } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 };
    }
    if let Some(last) = out.get_mut(values.len()) {
        *last = 0;
    }
}
