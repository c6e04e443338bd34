//! The operations in plain f32. Call them inside an engine's thread pool.
//!
//! Every unsafe function here needs its pointers to lead to host memory of the sizes that the operation states, and what
//! it writes to be its own.

mod head;
mod loss;
mod mix;
mod rows;
mod update;

use super::Shape;
use super::ops::{Op, Projection};
use crate::cuda::params::Ptr;
use crate::ops::math::inverse_rms;

const MOST_RUNS: usize = 32;

/// Row `index` of a buffer of f32, whose rows have `width` values.
unsafe fn row<'a, T>(values: Ptr<T>, index: usize, width: usize) -> &'a [f32] {
    // SAFETY: the module's rule.
    unsafe { values.cast().buffer(index * width, width).as_slice() }
}

unsafe fn row_mut<'a, T>(values: Ptr<T>, index: usize, width: usize) -> &'a mut [f32] {
    // SAFETY: the module's rule.
    unsafe { values.cast().buffer(index * width, width).as_mut_slice() }
}

unsafe fn put<T>(values: Ptr<T>, index: usize, value: T) {
    // SAFETY: the module's rule.
    let slot = unsafe { values.buffer(index, 1).as_mut_slice() };
    slot[0] = value;
}

/// target += factor·source
#[inline(always)]
fn add_scaled(target: &mut [f32], factor: f32, source: &[f32]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target += factor * source);
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((whole_a, rest_a), (whole_b, rest_b), mut lanes) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in whole_a.iter().zip(whole_b) {
        (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.into_iter().chain(rest_a.iter().zip(rest_b).map(|(a, b)| a * b)).sum()
}

/// Turns `gradient`, that of rms(x)·gain, into that of x, and adds to that of the gain.
fn rms_backward(gradient: &mut [f32], d_gain: &mut [f32], x: &[f32], gain: &[f32], epsilon: f32) {
    let factor = inverse_rms(x, epsilon);
    for (((gradient, d_gain), x), gain) in gradient.iter_mut().zip(d_gain).zip(x).zip(gain) {
        *d_gain += *gradient * x * factor;
        *gradient *= gain * factor;
    }
    let along = dot(gradient, x) * factor * factor / x.len() as f32;
    add_scaled(gradient, -along, x);
}

fn silu_slope(x: f32) -> f32 {
    let share = crate::ops::math::sigmoid(x);
    share * (1.0 + x * (1.0 - share))
}

/// Cuts `count` items into runs that depend on nothing else, so that sums over them have one order.
fn runs(count: usize) -> Vec<std::ops::Range<usize>> {
    let each = count.div_ceil(MOST_RUNS).max(1);
    (0..count).step_by(each).map(|first| first..count.min(first + each)).collect()
}

/// What an operation allocates on that many threads, as far as it grows with the input or the model.
pub fn heap_bytes(shape: &Shape, op: &Op, threads: usize) -> usize {
    match op {
        Op::MixBackward(mix, _) => mix::backward_heap_bytes(shape, mix, threads),
        Op::Sample(sampling) => sampling.heap_bytes(threads),
        _ => 0,
    }
}

/// # Safety
/// The module's rule.
pub unsafe fn run(shape: &Shape, op: &Op) {
    // SAFETY: the module's rule.
    unsafe {
        match op {
            Op::Admit(admit) => rows::admit(admit),
            Op::Enter(enter) => rows::enter(shape, enter),
            Op::Norm(norm) => rows::norm(shape, norm),
            Op::Project(Projection { norm, product, swiglu }) => {
                norm.iter().for_each(|norm| rows::norm(shape, norm));
                product.compute();
                swiglu.iter().for_each(|swiglu| rows::swiglu(shape, swiglu));
            }
            Op::Mix(mix, _) => mix::forward(shape, mix),
            Op::WholeStep(_) => unreachable!("only CUDA fuses a step"),
            Op::CopyStates(copy) => copy.compute(),
            Op::Sample(sampling) => sampling.compute(),
            Op::Clear(values) => values.as_mut_slice().fill(0.0),
            Op::Product(product) => product.compute(),
            Op::Swiglu(swiglu) => rows::swiglu(shape, swiglu),
            Op::MixBackward(mix, gradients) => mix::backward(shape, mix, gradients),
            Op::NormBackward(norm) => rows::norm_backward(shape, norm),
            Op::Fold(fold) => rows::fold(fold),
            Op::EmbeddingBackward(embedding) => rows::embedding_backward(shape, embedding),
            Op::CountTargets(loss) => loss::count_targets(shape, loss),
            Op::Loss(loss) => loss::rows(shape, loss),
            Op::MeanLoss(loss) => loss::mean(shape, loss),
            Op::Update(update) => update::update(update),
        }
    }
}
