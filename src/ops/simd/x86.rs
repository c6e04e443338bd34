//! AVX2 and AVX-512.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function is a few instructions, under the rule of `Vectors`")]

use super::{Factors, Kernel, Level, Vectors, word_of};
use std::arch::x86_64::*;
use std::mem::transmute;

pub fn levels() -> [(Level, bool); 4] {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    let avx512 = avx2 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    let vnni = avx512 && is_x86_feature_detected!("avx512vnni");
    let bf16 = vnni && is_x86_feature_detected!("avx512bf16");
    [(Level::Avx2, avx2), (Level::Avx512, avx512), (Level::Avx512Vnni, vnni), (Level::Avx512Bf16, bf16)]
}

/// # Safety
/// As for [`Kernel::run`], on a CPU of that level, which is at least AVX2.
#[inline(always)]
pub unsafe fn run<K: Kernel>(level: Level, kernel: K) {
    let least = match K::FACTORS {
        Factors::Floats => Level::Avx512,
        Factors::Bytes => Level::Avx512Vnni,
        Factors::Pairs => Level::Avx512Bf16,
    };
    if level >= least { Avx512::run(kernel) } else { Avx2::run(kernel) }
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn with_avx512(kernel: impl Kernel) {
    kernel.run::<Avx512>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn with_vnni(kernel: impl Kernel) {
    kernel.run::<Avx512>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
unsafe fn with_bf16(kernel: impl Kernel) {
    kernel.run::<Avx512>()
}

struct Avx2;

impl Vectors for Avx2 {
    const LANES: usize = 8;
    const KEPT: usize = 12;
    type Floats = __m256;
    type Words = __m256i;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn run<K: Kernel>(kernel: K) {
        kernel.run::<Self>()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn splat_word(word: u32) -> Self::Words {
        _mm256_set1_epi32(word as i32)
    }

    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Words {
        _mm256_loadu_si256(from.cast())
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self::Floats {
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self::Floats {
        _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, values: Self::Floats) {
        _mm256_storeu_ps(to, values)
    }

    #[inline(always)]
    unsafe fn store_bytes(to: *mut i8, words: Self::Words) {
        let bytes = Self::and(words, 255);
        let halves = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
        to.cast::<i64>().write_unaligned(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)))
    }

    #[inline(always)]
    unsafe fn as_floats(words: Self::Words) -> Self::Floats {
        _mm256_castsi256_ps(words)
    }

    #[inline(always)]
    unsafe fn as_words(floats: Self::Floats) -> Self::Words {
        _mm256_castps_si256(floats)
    }

    #[inline(always)]
    unsafe fn convert(words: Self::Words) -> Self::Floats {
        _mm256_cvtepi32_ps(words)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_div_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_max_ps(a, b)
    }

    #[inline(always)]
    unsafe fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm256_min_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        _mm256_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    unsafe fn and(words: Self::Words, mask: u32) -> Self::Words {
        _mm256_and_si256(words, Self::splat_word(mask))
    }

    #[inline(always)]
    unsafe fn or(a: Self::Words, b: Self::Words) -> Self::Words {
        _mm256_or_si256(a, b)
    }

    #[inline(always)]
    unsafe fn shift(words: Self::Words, count: i32) -> Self::Words {
        let by = _mm_cvtsi32_si128(count.abs());
        if count < 0 { _mm256_srl_epi32(words, by) } else { _mm256_sll_epi32(words, by) }
    }

    #[inline(always)]
    unsafe fn zip(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
    }

    #[inline(always)]
    unsafe fn centre(bytes: Self::Words, zero: u8) -> Self::Words {
        _mm256_sub_epi8(bytes, _mm256_set1_epi8(zero as i8))
    }

    #[inline(always)]
    unsafe fn dot_bytes(weights: &[Self::Words; 4], zero: u8, x: &[i8; 16], _offset: i32) -> Self::Words {
        let (mut pairs, ones) = ([_mm256_setzero_si256(); 4], _mm256_set1_epi16(1));
        for (index, &weights) in weights.iter().enumerate() {
            let x = _mm256_set1_epi32(word_of(x, index));
            // The first factor has no sign, so a weight's goes to x.
            pairs[index] = match zero {
                0 => _mm256_maddubs_epi16(weights, x),
                _ => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)),
            };
        }
        let [a, b, c, d] = pairs;
        if zero < 128 {
            // Weights of up to six bits are within ±32, so eight products fit in 16 bits.
            return _mm256_madd_epi16(_mm256_add_epi16(_mm256_add_epi16(a, b), _mm256_add_epi16(c, d)), ones);
        }
        let first = _mm256_add_epi32(_mm256_madd_epi16(a, ones), _mm256_madd_epi16(b, ones));
        _mm256_add_epi32(first, _mm256_add_epi32(_mm256_madd_epi16(c, ones), _mm256_madd_epi16(d, ones)))
    }
}

/// VNNI's first factor has no sign, so weights are 128 too large, which the offset takes back.
struct Avx512;

impl Vectors for Avx512 {
    const LANES: usize = 16;
    const KEPT: usize = 24;
    type Floats = __m512;
    type Words = __m512i;

    #[inline(always)]
    unsafe fn run<K: Kernel>(kernel: K) {
        match K::FACTORS {
            Factors::Floats => with_avx512(kernel),
            Factors::Bytes => with_vnni(kernel),
            Factors::Pairs => with_bf16(kernel),
        }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self::Floats {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn splat_word(word: u32) -> Self::Words {
        _mm512_set1_epi32(word as i32)
    }

    #[inline(always)]
    unsafe fn load_words(from: *const u8) -> Self::Words {
        _mm512_loadu_si512(from.cast())
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self::Floats {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self::Floats {
        _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, values: Self::Floats) {
        _mm512_storeu_ps(to, values)
    }

    #[inline(always)]
    unsafe fn store_bytes(to: *mut i8, words: Self::Words) {
        _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(words))
    }

    #[inline(always)]
    unsafe fn as_floats(words: Self::Words) -> Self::Floats {
        _mm512_castsi512_ps(words)
    }

    #[inline(always)]
    unsafe fn as_words(floats: Self::Floats) -> Self::Words {
        _mm512_castps_si512(floats)
    }

    #[inline(always)]
    unsafe fn convert(words: Self::Words) -> Self::Floats {
        _mm512_cvtepi32_ps(words)
    }

    #[inline(always)]
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_div_ps(a, b)
    }

    #[inline(always)]
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_max_ps(a, b)
    }

    #[inline(always)]
    unsafe fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats {
        _mm512_min_ps(a, b)
    }

    #[inline(always)]
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        _mm512_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    unsafe fn and(words: Self::Words, mask: u32) -> Self::Words {
        _mm512_and_si512(words, Self::splat_word(mask))
    }

    #[inline(always)]
    unsafe fn or(a: Self::Words, b: Self::Words) -> Self::Words {
        _mm512_or_si512(a, b)
    }

    #[inline(always)]
    unsafe fn shift(words: Self::Words, count: i32) -> Self::Words {
        let by = _mm_cvtsi32_si128(count.abs());
        if count < 0 { _mm512_srl_epi32(words, by) } else { _mm512_sll_epi32(words, by) }
    }

    #[inline(always)]
    unsafe fn zip(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
    }

    #[inline(always)]
    unsafe fn centre(bytes: Self::Words, zero: u8) -> Self::Words {
        _mm512_add_epi8(bytes, _mm512_set1_epi8((128 - zero) as i8))
    }

    #[inline(always)]
    unsafe fn dot_bytes(weights: &[Self::Words; 4], _zero: u8, x: &[i8; 16], offset: i32) -> Self::Words {
        let mut sums = _mm512_set1_epi32(offset);
        for (index, &weights) in weights.iter().enumerate() {
            sums = _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(word_of(x, index)));
        }
        sums
    }

    #[inline(always)]
    unsafe fn dot_pairs(a: Self::Floats, b: Self::Floats, sums: Self::Floats) -> Self::Floats {
        _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
    }
}
