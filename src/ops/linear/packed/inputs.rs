//! A product's input, rounded for the kernels that take fewer bits. Each row is rounded by itself.

use crate::checkpoint::GROUP;
use crate::ops::math::ROUNDER;
use crate::ops::simd::math::{abs, reduce_each};
use crate::ops::simd::{Factors, Kernel, Vectors};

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

/// A value that is not finite gives its half a step of NaN.
pub struct RoundToBytes<'a> {
    /// Whole groups.
    pub values: &'a [f32],
    pub out: *mut ByteGroup,
    /// From one group to the next.
    pub stride: usize,
}

impl Kernel for RoundToBytes<'_> {
    const FACTORS: Factors = Factors::Floats;

    /// It takes as many halves at a time as there are lanes. Past the end, it does the last group again.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn run<V: Vectors>(self) {
        const LEAST: f32 = 1e-30;
        let (groups, values) = (self.values.len() / GROUP, self.values.as_ptr());
        for first in (0..groups).step_by(V::LANES / 2) {
            let [mut factors, mut steps, mut sums] = [[0.0; 16]; 3];
            // SAFETY: the caller's promise, for groups of the values and their places. A vector fits in each array.
            unsafe {
                let mut each = [V::splat(LEAST); 16];
                for half in 0..V::LANES {
                    let values = values.add((first + half / 2).min(groups - 1) * GROUP + half % 2 * HALF);
                    for at in (0..HALF).step_by(V::LANES) {
                        each[half] = V::max(each[half], abs::<V>(V::load(values.add(at))));
                    }
                }
                let largest = reduce_each::<V, false>(each);
                V::store(factors.as_mut_ptr(), V::div(V::splat(127.0), largest));
                each = [V::splat(0.0); 16];
                for half in 0..V::LANES {
                    let group = (first + half / 2).min(groups - 1);
                    let values = values.add(group * GROUP + half % 2 * HALF);
                    let integers = (&raw mut (*self.out.add(group * self.stride)).integers[half % 2]).cast::<i8>();
                    for at in (0..HALF).step_by(V::LANES) {
                        let shifted =
                            V::add(V::mul(V::load(values.add(at)), V::splat(factors[half])), V::splat(ROUNDER));
                        V::store_bytes(integers.add(at), V::as_words(shifted));
                        each[half] = V::add(each[half], V::add(shifted, V::splat(-ROUNDER)));
                    }
                }
                let sum = reduce_each::<V, true>(each);
                V::store(sums.as_mut_ptr(), sum);
                // The sum, unlike the largest, keeps a NaN.
                V::store(steps.as_mut_ptr(), V::mul_add(sum, V::splat(0.0), V::div(largest, V::splat(127.0))));
                for index in 0..(groups - first).min(V::LANES / 2) {
                    let (out, low, high) = (self.out.add((first + index) * self.stride), 2 * index, 2 * index + 1);
                    (*out).steps = [steps[low], steps[high]];
                    (*out).offsets = [offset(sums[low]), offset(sums[high])];
                    (*out).sum = steps[low] * sums[low] + steps[high] * sums[high];
                }
            }
        }
    }
}

#[inline(always)]
fn offset(sum: f32) -> i32 {
    (ROUNDER - 128.0 * sum).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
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
