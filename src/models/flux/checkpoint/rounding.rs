//! Rounding rows of weights to 8 bits.
//!
//! A LoRA's update is often less than half a step of a weight that was stored in 8 bits, so the nearest value would be
//! the old one. Such weights are rounded stochastically instead, which keeps the update on average. The random number
//! is a hash of the weight's place, so every load gives the same bytes.

use crate::checkpoint::{Blocks, GROUP};
use crate::ops::math::vectorised;
use crate::ops::{fp8_scale, round_to_fp8};
use half::f16;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const LARGEST_FP8: f32 = 448.0;
/// Below this, e4m3's steps are all of one size.
const LEAST_NORMAL_FP8: f32 = 1.0 / 64.0;

/// The random numbers of one row's weights.
#[derive(Clone, Copy)]
pub struct Dice(u32);

impl Dice {
    pub fn new(matrix: &str, row: usize) -> Self {
        Self(xxh3_64_with_seed(matrix.as_bytes(), row as u64) as u32)
    }

    /// From 0 to just below 1.
    #[inline(always)]
    fn at(self, column: usize) -> f32 {
        let mix = |bits: u32| (bits ^ bits >> 15).wrapping_mul(0x9e37_79b1);
        (mix(mix(mix(self.0.wrapping_add(column as u32)))) >> 16) as f32 / 65536.0
    }
}

/// The least that fits the row, among a stored scale's multiples by powers of two. The stored weights stay exact under it.
pub fn fp8_scale_like(stored: f32, row: &[f32]) -> f32 {
    let least = fp8_scale(row);
    // A weight that was e4m3's largest may come back one bit above it.
    let scale = stored.abs() * ((least / stored.abs()).log2() - 1e-5).ceil().exp2();
    if scale.is_normal() { scale } else { least }
}

/// The scale under which a wider row was in FP8 before, if it is one that we would choose again, or a power of two.
pub fn former_fp8_scale(row: &[f32]) -> Option<f32> {
    // e4m3 drops 20 bits of an f32. Other weights are a quarter of a step from its values on average.
    let steps_off = |value: f32| ((value.to_bits() << 12) as i32).unsigned_abs() as f32 / 2f32.powi(32);
    let fits = |scale: &f32| {
        let sample = &row[..row.len().min(256)];
        sample.iter().map(|weight| steps_off(weight / scale)).sum::<f32>() < 0.1 * sample.len() as f32
    };
    [1.0, fp8_scale(row)].into_iter().find(fits)
}

pub fn to_fp8_stochastically(bytes: &mut [u8], row: &[f32], scale: f32, dice: Dice) {
    vectorised(
        #[inline(always)]
        || {
            for (column, (byte, weight)) in bytes.iter_mut().zip(row).enumerate() {
                let size = (weight / scale).abs();
                let step = f32::from_bits(size.max(LEAST_NORMAL_FP8).to_bits() & 0x7f80_0000) / 8.0;
                let rounded = (size / step + dice.at(column)).floor() * step;
                *byte = round_to_fp8(rounded.min(LARGEST_FP8).copysign(*weight));
            }
        },
    )
}

/// Writes blocks as a file has them. No weight may be beyond 127 times f16's largest.
pub fn to_q8_0_stochastically(bytes: &mut [u8], row: &[f32], dice: Dice) {
    // Adding this to a small whole number leaves it in the low bits.
    const SHIFTER: f32 = 12_582_912.0;
    vectorised(
        #[inline(always)]
        || {
            let blocks = bytes.chunks_exact_mut(Blocks::Q8_0.bytes()).zip(row.as_chunks::<GROUP>().0);
            for (index, (block, weights)) in blocks.enumerate() {
                let least =
                    f32::from_bits(weights.iter().fold(0, |most, weight| weight.abs().to_bits().max(most))) / 127.0;
                // Upwards, so that no weight is cut off.
                let nearest = f16::from_f32(least);
                let d = f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < least));
                let factor = if d == f16::ZERO { 0.0 } else { d.to_f32().recip() };
                block[..2].copy_from_slice(&d.to_le_bytes());
                for (at, (byte, weight)) in block[2..].iter_mut().zip(weights).enumerate() {
                    let integer = (weight * factor + dice.at(index * GROUP + at)).floor().clamp(-127.0, 127.0);
                    *byte = (integer + SHIFTER).to_bits() as u8;
                }
            }
        },
    )
}
