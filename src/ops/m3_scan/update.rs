//! On the CPU, a token's change to one head's S, and its y.

#![expect(unsafe_op_in_unsafe_fn, reason = "it is all one kernel, under the rule of `Kernel::run`")]

use crate::ops::simd::math::reduce_each;
use crate::ops::simd::{Factors, Kernel, Vectors, prefetch};

#[derive(Clone, Copy)]
pub struct Update {
    pub s: *mut f32,
    /// The k of the token before, and this one's k and q.
    pub keys: [*const f32; 3],
    /// The x of the token before, and this one's.
    pub values: [*const f32; 2],
    /// α, α·w, γ and D.
    pub factors: [f32; 4],
    pub y: *mut f32,
    /// The rows of S, which are a multiple of 8, and the keys in each.
    pub size: usize,
    pub width: usize,
    /// The bytes from S to what is prefetched.
    pub ahead: usize,
}

/// The kernel, for a width that is known when it is compiled, or with 0 for any.
pub struct OfWidth<'a, const WIDTH: usize>(pub &'a Update);

impl<const WIDTH: usize> Kernel for OfWidth<'_, WIDTH> {
    const FACTORS: Factors = Factors::Floats;

    #[inline(always)]
    unsafe fn run<V: Vectors>(self) {
        let (update, size) = (Update { width: if WIDTH > 0 { WIDTH } else { self.0.width }, ..*self.0 }, self.0.size);
        for vector in 0..size / V::LANES {
            update.rows::<V>(vector * V::LANES, V::LANES);
        }
        if !size.is_multiple_of(V::LANES) {
            update.rows::<V>(size - V::LANES / 2, V::LANES / 2);
        }
    }
}

impl Update {
    /// At most as many as there are lanes.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices also give addresses")]
    unsafe fn rows<V: Vectors>(self, first: usize, count: usize) {
        let Self { keys: [k, key, query], factors: [decay, earlier, own, d], width, ahead, .. } = self;
        let (s, v, x) = (self.s.add(first * width), self.values[0].add(first), self.values[1].add(first));
        let (y, whole, mut sums) = (self.y.add(first), width - width % V::LANES, [V::splat(0.0); 16]);
        for at in (0..whole).step_by(V::LANES) {
            let (k, key) = (V::mul(V::load(k.add(at)), V::splat(earlier)), V::mul(V::load(key.add(at)), V::splat(own)));
            let query = V::load(query.add(at));
            for row in 0..count {
                let s = s.add(row * width + at);
                prefetch(s.cast::<u8>().wrapping_add(ahead));
                let carried = V::mul_add(k, V::splat(*v.add(row)), V::mul(V::load(s), V::splat(decay)));
                let state = V::mul_add(key, V::splat(*x.add(row)), carried);
                V::store(s, state);
                sums[row] = V::mul_add(state, query, sums[row]);
            }
        }
        let sums = reduce_each::<V, true>(sums);
        if count == V::LANES {
            V::store(y, V::mul_add(V::load(x), V::splat(d), sums));
        } else {
            let mut all = [0.0; 16];
            V::store(all.as_mut_ptr(), sums);
            for row in 0..count {
                *y.add(row) = all[row] + d * *x.add(row);
            }
        }
        for row in 0..if whole < width { count } else { 0 } {
            let (mut sum, v, x) = (0.0, earlier * *v.add(row), own * *x.add(row));
            for at in whole..width {
                let s = &mut *s.add(row * width + at);
                *s = decay * *s + v * *k.add(at) + x * *key.add(at);
                sum += *s * *query.add(at);
            }
            *y.add(row) += sum;
        }
    }
}
