//! NEON. Stable Rust has no intrinsics for its dot product or for f16, so those two are assembly.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function is a few instructions, under the rule of `Vectors`")]

use super::{Kernel, Level, Vectors, word_of};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

pub fn levels() -> [(Level, bool); 1] {
    [(Level::Neon, is_aarch64_feature_detected!("dotprod"))]
}

#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn dot(mut sums: int32x4_t, a: uint32x4_t, b: int32x4_t) -> int32x4_t {
    asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    sums
}

pub struct Neon;

impl Vectors for Neon {
    const LANES: usize = 4;
    const KEPT: usize = 24;
    type Floats = float32x4_t;
    type Words = uint32x4_t;

    #[target_feature(enable = "dotprod")]
    unsafe fn run<K: Kernel>(kernel: K) {
        kernel.run::<Self>()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn splat_word(word: u32) -> Self::Words {
        vdupq_n_u32(word)
    }

    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Words {
        vreinterpretq_u32_u8(vld1q_u8(from))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self::Floats {
        let floats;
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) vld1_u8(from), options(pure, nomem, nostack));
        floats
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self::Floats {
        let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
        vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, values: Self::Floats) {
        vst1q_f32(to, values)
    }

    #[inline(always)]
    unsafe fn store_bytes(to: *mut i8, words: Self::Words) {
        let halves = vmovn_u32(words);
        to.cast::<u32>()
            .write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves)))))
    }

    #[inline(always)]
    unsafe fn as_floats(words: Self::Words) -> Self::Floats {
        vreinterpretq_f32_u32(words)
    }

    #[inline(always)]
    unsafe fn as_words(floats: Self::Floats) -> Self::Words {
        vreinterpretq_u32_f32(floats)
    }

    #[inline(always)]
    unsafe fn convert(words: Self::Words) -> Self::Floats {
        vcvtq_f32_s32(vreinterpretq_s32_u32(words))
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vmulq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vaddq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vdivq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vmaxq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        vminq_f32(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        vfmaq_f32(c, a, b)
    }

    #[inline(always)]
    unsafe fn and(words: Self::Words, mask: u32) -> Self::Words {
        vandq_u32(words, vdupq_n_u32(mask))
    }

    #[inline(always)]
    unsafe fn or(a: Self::Words, b: Self::Words) -> Self::Words {
        vorrq_u32(a, b)
    }

    #[inline(always)]
    unsafe fn shift(words: Self::Words, count: i32) -> Self::Words {
        vshlq_u32(words, vdupq_n_s32(count))
    }

    #[inline(always)]
    unsafe fn zip(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        [vzip1q_f32(a, b), vzip2q_f32(a, b)]
    }

    #[inline(always)]
    unsafe fn centre(bytes: Self::Words, zero: u8) -> Self::Words {
        vreinterpretq_u32_u8(vsubq_u8(vreinterpretq_u8_u32(bytes), vdupq_n_u8(zero)))
    }

    #[inline(always)]
    unsafe fn dot_bytes(weights: &[Self::Words; 4], _zero: u8, x: &[i8; 16], _offset: i32) -> Self::Words {
        let mut sums = vdupq_n_s32(0);
        for (index, &weights) in weights.iter().enumerate() {
            sums = dot(sums, weights, vdupq_n_s32(word_of(x, index)));
        }
        vreinterpretq_u32_s32(sums)
    }
}
