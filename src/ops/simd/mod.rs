//! The CPU's vector instructions, chosen at run time. A [`Kernel`] is written once, and compiled for each set of them.
//!
//! Whatever takes [`Vectors`] must be inlined into its kernel's `run`, since only that is compiled for the set. So it
//! is `#[inline(always)]`, and has loops where other code would have closures.

pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Level);

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Level {
    Plain,
    /// With FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    /// With the dot product of Armv8.2.
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// What a kernel multiplies.
#[derive(Clone, Copy)]
pub enum Factors {
    Floats,
    /// By [`Vectors::dot_bytes`].
    Bytes,
    /// By [`Vectors::dot_pairs`].
    Pairs,
}

pub trait Kernel {
    const FACTORS: Factors;

    /// # Safety
    /// The CPU must have `V`'s instructions, and the kernel's pointers must be what its type states.
    unsafe fn run<V: Vectors>(self);
}

impl Isa {
    /// From the plain one to the best.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        #[cfg(target_arch = "aarch64")]
        use neon::levels;
        #[cfg(target_arch = "x86_64")]
        use x86::levels;
        std::iter::once(Level::Plain)
            .chain(levels().into_iter().filter_map(|(level, has)| has.then_some(level)))
            .map(Self)
    }

    pub fn best() -> Self {
        Self::all().next_back().expect("every CPU has the plain one")
    }

    /// Whether it multiplies [`Factors::Pairs`].
    pub fn has_pairs(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.0 == Level::Avx512Bf16;
        #[cfg(target_arch = "aarch64")]
        false
    }

    /// # Safety
    /// The kernel's pointers must be what its type states.
    #[inline(always)]
    pub unsafe fn run<K: Kernel>(self, kernel: K) {
        // SAFETY: the caller's promise, and `all` found the level on this CPU.
        unsafe {
            match self.0 {
                Level::Plain => plain::Plain::run(kernel),
                #[cfg(target_arch = "x86_64")]
                level => x86::run(level, kernel),
                #[cfg(target_arch = "aarch64")]
                Level::Neon => neon::Neon::run(kernel),
            }
        }
    }
}

/// Registers with lanes of 32 bits. No result in a lane depends on another lane, except in `zip`.
///
/// # Safety
/// Every function needs the CPU to have the instructions. A pointer must lead to a value for each lane, at any alignment.
pub trait Vectors {
    /// 4, 8 or 16.
    const LANES: usize;
    /// How many vectors a kernel can keep in registers, beside a few that it works with.
    const KEPT: usize;
    type Floats: Copy;
    type Words: Copy;

    /// Runs a kernel in a function that is compiled for these instructions.
    unsafe fn run<K: Kernel>(kernel: K);

    unsafe fn splat(value: f32) -> Self::Floats;
    unsafe fn splat_word(word: u32) -> Self::Words;
    unsafe fn load_words(from: *const u8) -> Self::Words;
    unsafe fn load_f16(from: *const u8) -> Self::Floats;
    unsafe fn load_i8(from: *const u8) -> Self::Floats;
    unsafe fn store(to: *mut f32, values: Self::Floats);
    /// The low byte of each word.
    unsafe fn store_bytes(to: *mut i8, words: Self::Words);
    /// The same bits.
    unsafe fn as_floats(words: Self::Words) -> Self::Floats;
    unsafe fn as_words(floats: Self::Floats) -> Self::Words;
    /// From i32.
    unsafe fn convert(words: Self::Words) -> Self::Floats;
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn div(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A NaN in `b` stays, and one in `a` may not.
    unsafe fn max(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The same.
    unsafe fn min(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// a·b + c
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    unsafe fn and(words: Self::Words, mask: u32) -> Self::Words;
    unsafe fn or(a: Self::Words, b: Self::Words) -> Self::Words;
    /// To the left, or to the right by a negative count.
    unsafe fn shift(words: Self::Words, count: i32) -> Self::Words;
    /// a₀ b₀ a₁ b₁ and so on.
    unsafe fn zip(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2];

    /// Unsigned bytes as `dot_bytes` takes them. Each stands for its excess over `zero`, which must fit in an i8.
    unsafe fn centre(bytes: Self::Words, zero: u8) -> Self::Words;
    /// In each lane, the sum over four words of weights, each times the next four of `x`. `x` is within ±127, and
    /// `offset` is −128 times its sum.
    unsafe fn dot_bytes(weights: &[Self::Words; 4], zero: u8, x: &[i8; 16], offset: i32) -> Self::Words;

    /// `sums` plus the products of both bf16 halves of each word.
    unsafe fn dot_pairs(_a: Self::Floats, _b: Self::Floats, _sums: Self::Floats) -> Self::Floats {
        unreachable!("only a set that has pairs is given any")
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe { Self::as_floats(Self::load_words(from.cast())) }
    }
}

/// Runs one kernel from another without inlining it. In one large function, the compiler spills registers.
///
/// # Safety
/// As for [`Kernel::run`].
#[inline(always)]
pub unsafe fn run_apart<V: Vectors, K: Kernel>(kernel: K) {
    // SAFETY: the caller's promise.
    unsafe { std::hint::black_box(V::run::<K> as unsafe fn(K))(kernel) }
}

/// Only as many vectors as there are lanes count.
///
/// # Safety
/// As for [`Vectors`].
#[inline(always)]
pub unsafe fn transposed<V: Vectors>(mut square: [V::Floats; 16]) -> [V::Floats; 16] {
    // Each round rotates the bits of an element's row and column by one.
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for pair in 0..V::LANES / 2 {
            // SAFETY: the caller's promise.
            [square[2 * pair], square[2 * pair + 1]] = unsafe { V::zip(before[pair], before[pair + V::LANES / 2]) };
        }
    }
    square
}

/// Asks for a line to be in the second-level cache. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: every CPU of the architecture has the instruction, which never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Gives `work` room for so many floats, at most 3·2¹³, which starts at a cache line and is not cleared.
#[inline(always)]
pub fn on_stack(floats: usize, mut work: impl FnMut(*mut f32)) {
    #[repr(align(64))]
    struct Aligned<T>(T);
    #[inline(never)]
    fn with<const FLOATS: usize>(floats: usize, work: &mut dyn FnMut(*mut f32)) {
        assert!(floats <= FLOATS);
        work(MaybeUninit::<Aligned<[f32; FLOATS]>>::uninit().as_mut_ptr().cast())
    }
    // A function touches every page of its frame, so a small need gets a small one.
    let sized = match floats {
        0..=1024 => with::<1024>,
        1025..=12_288 => with::<12_288>,
        _ => with::<24_576>,
    };
    sized(floats, &mut work)
}

/// Four bytes of `x`, from `4 * index`.
#[inline(always)]
fn word_of(x: &[i8; 16], index: usize) -> i32 {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&x[4 * index..][..4]))
}
