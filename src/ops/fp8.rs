//! Rounding to e4m3 on the host.

use super::Operand;
use super::math::{ROUNDER, largest_magnitude, vectorised};

/// To the nearest, ties to even.
#[inline(always)]
pub fn round_to_fp8(value: f32) -> u8 {
    let bits = value.abs().to_bits();
    let magnitude = match value.abs() < 1.0 / 64.0 {
        true => (value.abs() * 512.0 + ROUNDER).to_bits(),
        false => ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3),
    };
    (magnitude | value.to_bits() >> 24 & 128) as u8
}

/// The scale that takes a row's largest weight to e4m3's.
pub fn fp8_scale(row: &[f32]) -> f32 {
    largest_magnitude(row).max(1e-30) / Operand::Fp8.largest()
}

pub fn to_nearest_fp8(bytes: &mut [u8], row: &[f32], scale: f32) {
    vectorised(
        #[inline(always)]
        || {
            for (byte, weight) in bytes.iter_mut().zip(row) {
                *byte = round_to_fp8(weight / scale);
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use super::round_to_fp8;
    use crate::ops::widen_fp8;

    #[test]
    fn fp8_widens_to_the_formats_values() {
        let bytes = [0x00, 0x01, 0x07, 0x08, 0x38, 0x3c, 0x7e, 0xb8];
        assert_eq!(bytes.map(widen_fp8), [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 1.5, 448.0, -1.0]);
        assert!(widen_fp8(0x7f).is_nan() && widen_fp8(0xff).is_nan());
    }

    #[test]
    fn fp8_rounds_to_the_nearest_and_ties_to_even() {
        for byte in (0..126).chain(128..254) {
            let (low, high) = (widen_fp8(byte), widen_fp8(byte + 1));
            let at = |share: f32| round_to_fp8(low + share * (high - low));
            assert_eq!([0.49, 0.5, 0.51, 1.0].map(at), [byte, byte + byte % 2, byte + 1, byte + 1]);
            assert_eq!(round_to_fp8(low), byte);
        }
    }
}
