//! Arrays in place of vectors, for any CPU.

use super::{Kernel, Vectors};
use half::f16;
use std::array::from_fn;

pub struct Plain;

impl Vectors for Plain {
    const LANES: usize = 4;
    const KEPT: usize = 12;
    type Floats = [f32; 4];
    type Words = [u32; 4];

    #[inline(never)]
    unsafe fn run<K: Kernel>(kernel: K) {
        // SAFETY: the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        [value; 4]
    }

    #[inline(always)]
    unsafe fn splat_word(word: u32) -> Self::Words {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Words {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[u32; 4]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[f16; 4]>().read_unaligned() }.map(f16::to_f32)
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[i8; 4]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, values: Self::Floats) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[f32; 4]>().write_unaligned(values) }
    }

    #[inline(always)]
    unsafe fn store_bytes(to: *mut i8, words: Self::Words) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[i8; 4]>().write(words.map(|word| word as i8)) }
    }

    #[inline(always)]
    unsafe fn as_floats(words: Self::Words) -> Self::Floats {
        words.map(f32::from_bits)
    }

    #[inline(always)]
    unsafe fn as_words(floats: Self::Floats) -> Self::Words {
        floats.map(f32::to_bits)
    }

    #[inline(always)]
    unsafe fn convert(words: Self::Words) -> Self::Floats {
        words.map(|word| word as i32 as f32)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] / b[lane])
    }

    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    unsafe fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline(always)]
    unsafe fn and(words: Self::Words, mask: u32) -> Self::Words {
        words.map(|word| word & mask)
    }

    #[inline(always)]
    unsafe fn or(a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline(always)]
    unsafe fn shift(words: Self::Words, count: i32) -> Self::Words {
        words.map(|word| if count < 0 { word >> -count } else { word << count })
    }

    #[inline(always)]
    unsafe fn zip(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }

    #[inline(always)]
    unsafe fn centre(bytes: Self::Words, zero: u8) -> Self::Words {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(bytes).map(|byte| byte.wrapping_sub(zero)))
    }

    #[inline(always)]
    unsafe fn dot_bytes(weights: &[Self::Words; 4], _zero: u8, x: &[i8; 16], _offset: i32) -> Self::Words {
        let mut sums = [0; 16];
        for (&weights, x) in weights.iter().zip(x.as_chunks::<4>().0) {
            let weights: [i8; 16] = bytemuck::cast(weights);
            (0..16).for_each(|at| sums[at] += i32::from(i16::from(weights[at]) * i16::from(x[at % 4])));
        }
        from_fn(|lane| sums[4 * lane..][..4].iter().sum::<i32>() as u32)
    }
}
