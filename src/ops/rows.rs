//! Rows of f32 behind a kernel's parameters, for the operations whose CPU form takes the same struct.
//!
//! Every unsafe function here, and each that is built on them, needs its pointers to lead to host memory of the sizes
//! that its operation states, and what it writes to be its own.

use super::math::sigmoid;
use crate::cuda::Ptr;
use crate::host::parallel;

pub(super) const MOST_RUNS: usize = 32;
/// Fewer rows are not worth another thread.
const LEAST_ROWS: usize = 16;

/// Row `index` of a buffer of f32, whose rows have `width` values.
pub unsafe fn row<'a, T>(values: Ptr<T>, index: usize, width: usize) -> &'a [f32] {
    // SAFETY: the module's rule.
    unsafe { values.cast().buffer(index * width, width).as_slice() }
}

pub unsafe fn row_mut<'a, T>(values: Ptr<T>, index: usize, width: usize) -> &'a mut [f32] {
    // SAFETY: the module's rule.
    unsafe { values.cast().buffer(index * width, width).as_mut_slice() }
}

pub unsafe fn put<T>(values: Ptr<T>, index: usize, value: T) {
    // SAFETY: the module's rule.
    let slot = unsafe { values.buffer(index, 1).as_mut_slice() };
    slot[0] = value;
}

/// target += factor·source
#[inline(always)]
pub fn add_scaled(target: &mut [f32], factor: f32, source: &[f32]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target += factor * source);
}

pub fn silu_slope(x: f32) -> f32 {
    let share = sigmoid(x);
    share * (1.0 + x * (1.0 - share))
}

/// Cuts `count` items into runs that depend on nothing else, so that sums over them have one order.
pub fn runs(count: usize) -> Vec<std::ops::Range<usize>> {
    let each = count.div_ceil(MOST_RUNS).max(1);
    (0..count).step_by(each).map(|first| first..count.min(first + each)).collect()
}

pub fn each_row(rows: i32, work: impl Fn(usize) + Sync) {
    parallel::each(rows as usize, LEAST_ROWS, work);
}
