//! A product's input, rounded for the kernels that take fewer bits. Each row is rounded by itself.

use crate::checkpoint::GROUP;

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
    pub fn set(&mut self, values: &[f32; GROUP]) {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        const LEAST: f32 = 1e-30;
        self.sum = 0.0;
        for (half, values) in values.as_chunks::<HALF>().0.iter().enumerate() {
            let largest = values.iter().fold(LEAST.to_bits(), |largest, value| largest.max(value.abs().to_bits()));
            let (step, factor) = (f32::from_bits(largest) / 127.0, 127.0 / f32::from_bits(largest));
            let mut sum = 0;
            for (integer, value) in self.integers[half].iter_mut().zip(values) {
                *integer = (value * factor + ROUNDER).to_bits() as i8;
                sum += i32::from(*integer);
            }
            (self.steps[half], self.offsets[half]) = (step, -128 * sum);
            self.sum += step * sum as f32;
        }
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
