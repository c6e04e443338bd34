//! The hottest functions of `ops::math` in vectors, where they have fused multiplications. They follow the rule of
//! [`Vectors`].

#![expect(unsafe_op_in_unsafe_fn, reason = "each function is a few instructions, under the rule of `Vectors`")]

use super::Vectors;
use crate::ops::math::{EXP2_TAYLOR, GELU_LOG2_TAIL, ROUNDER};

#[inline(always)]
unsafe fn polynomial<V: Vectors>(highest_first: [f32; 7], x: V::Floats) -> V::Floats {
    let mut sum = V::splat(highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = V::mul_add(sum, x, V::splat(coefficient));
    }
    sum
}

#[inline(always)]
pub unsafe fn sub<V: Vectors>(a: V::Floats, b: V::Floats) -> V::Floats {
    V::mul_add(b, V::splat(-1.0), a)
}

#[inline(always)]
pub unsafe fn abs<V: Vectors>(x: V::Floats) -> V::Floats {
    V::as_floats(V::and(V::as_words(x), u32::MAX >> 1))
}

/// For x up to 127. From −127 down it is zero.
#[inline(always)]
pub unsafe fn exp2<V: Vectors>(x: V::Floats) -> V::Floats {
    let bounded = V::max(V::splat(-127.0), x);
    let shifted = V::add(bounded, V::splat(ROUNDER + 127.0));
    let fraction = sub::<V>(bounded, V::add(shifted, V::splat(-ROUNDER - 127.0)));
    V::mul(V::as_floats(V::shift(V::as_words(shifted), 23)), polynomial::<V>(EXP2_TAYLOR, fraction))
}

#[inline(always)]
pub unsafe fn gelu<V: Vectors>(x: V::Floats) -> V::Floats {
    let size = abs::<V>(x);
    let tail = exp2::<V>(polynomial::<V>(GELU_LOG2_TAIL, V::min(V::splat(6.0), size)));
    sub::<V>(V::max(V::splat(0.0), x), V::mul(size, tail))
}

#[inline(always)]
pub unsafe fn silu<V: Vectors>(x: V::Floats) -> V::Floats {
    let power = V::min(V::splat(126.0), V::mul(x, V::splat(-std::f32::consts::LOG2_E)));
    V::div(x, V::add(V::splat(1.0), exp2::<V>(power)))
}

/// The largest lane, in every lane.
#[inline(always)]
pub unsafe fn largest<V: Vectors>(mut x: V::Floats) -> V::Floats {
    for _ in 0..V::LANES.ilog2() {
        let [low, high] = V::zip(x, x);
        x = V::max(low, high);
    }
    x
}

/// Lane i is the sum of vector i's lanes, or the largest of them. Only as many vectors as there are lanes count.
#[inline(always)]
pub unsafe fn reduce_each<V: Vectors, const SUMS: bool>(mut vectors: [V::Floats; 16]) -> V::Floats {
    for count in [8, 4, 2, 1] {
        for index in 0..if count < V::LANES { count } else { 0 } {
            let [low, high] = V::zip(vectors[index], vectors[index + count]);
            vectors[index] = if SUMS { V::add(low, high) } else { V::max(low, high) };
        }
    }
    vectors[0]
}
