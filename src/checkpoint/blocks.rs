//! GGUF's quantised types. Blocks run along a row, and every type unpacks into the same groups of 32 weights.

use half::f16;

/// The weights in a [`Group`].
pub const GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    Q8_0,
    Q4_0,
    Q5_0,
    Q4K,
    Q5K,
    Q6K,
}

/// Weight i is d·scales[i / 16]·(integers[i] − zero) − dmin·min, with the type's [`Blocks::zero`].
///
/// The eight groups of a K type's block share d and dmin. Only Q6_K's two scales differ, and only Q4_K and Q5_K have a
/// min. In the other types both scales are 1.
#[derive(Clone, Copy, Default)]
pub struct Group {
    pub integers: [u8; GROUP],
    pub d: f16,
    pub dmin: f16,
    pub scales: [i8; 2],
    pub min: u8,
}

impl Blocks {
    /// The weights in a block.
    pub fn values(self) -> usize {
        if matches!(self, Self::Q8_0 | Self::Q4_0 | Self::Q5_0) { GROUP } else { 8 * GROUP }
    }

    /// Of a block in a file.
    pub fn bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q5_0 => 22,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// Of an integer.
    pub fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4K => 4,
            Self::Q5_0 | Self::Q5K => 5,
            Self::Q6K => 6,
            Self::Q8_0 => 8,
        }
    }

    pub fn has_min(self) -> bool {
        matches!(self, Self::Q4K | Self::Q5K)
    }

    /// The integer that stands for zero, before any min.
    pub fn zero(self) -> u8 {
        if self.has_min() { 0 } else { 1 << (self.bits() - 1) }
    }

    /// One group out of whole blocks as a file has them.
    pub fn group(self, blocks: &[u8], index: usize) -> Group {
        let each = self.values() / GROUP;
        let (block, j) = (&blocks[index / each * self.bytes()..][..self.bytes()], index % each);
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]);
        let run = |at: usize| -> &[u8; GROUP] { block[at..].first_chunk().expect("it lies in the block") };
        let plain = |integers| Group { integers, d: half(0), scales: [1; 2], ..Group::default() };
        let nibbles = |at: usize| std::array::from_fn(|i| block[at + i % 16] >> (i / 16 * 4) & 15);
        let joined = |low: [u8; GROUP], high: [u8; GROUP]| std::array::from_fn(|i| low[i] | high[i] << 4);
        let with_min = |integers| {
            let s = &block[4..16];
            let (scale, min) = match j < 4 {
                true => (s[j] & 63, s[j + 4] & 63),
                false => (s[j + 4] & 15 | s[j - 4] >> 6 << 4, s[j + 4] >> 4 | s[j] >> 6 << 4),
            };
            Group { integers, d: half(0), dmin: half(2), scales: [scale as i8; 2], min }
        };
        let low_bits = |at: usize| run(at + j / 2 * GROUP).map(|byte| byte >> (j % 2 * 4) & 15);
        match self {
            Self::Q8_0 => plain(run(2).map(|byte| byte ^ 128)),
            Self::Q4_0 => plain(nibbles(2)),
            Self::Q5_0 => plain(joined(nibbles(6), std::array::from_fn(|i| block[2 + i / 8] >> (i % 8) & 1))),
            Self::Q4K => with_min(low_bits(16)),
            Self::Q5K => with_min(joined(low_bits(48), run(16).map(|byte| byte >> j & 1))),
            Self::Q6K => {
                let low = run(j / 4 * 64 + j % 2 * GROUP).map(|byte| byte >> (j % 4 / 2 * 4) & 15);
                let high = run(128 + j / 4 * GROUP).map(|byte| byte >> (j % 4 * 2) & 3);
                let scales = [block[192 + 2 * j] as i8, block[193 + 2 * j] as i8];
                Group { integers: joined(low, high), d: half(208), scales, ..Group::default() }
            }
        }
    }
}

impl Group {
    /// As Q8_0. Weights that are too large for it give an infinite d.
    pub fn of_eight_bits(weights: &[f32; GROUP]) -> Self {
        let d = f16::from_f32(weights.iter().fold(0.0, |largest, weight| weight.abs().max(largest)) / 127.0);
        let factor = if d == f16::ZERO { 0.0 } else { d.to_f32().recip() };
        let integers = weights.map(|weight| (weight * factor).round_ties_even() as i8 as u8 ^ 128);
        Self { integers, d, scales: [1; 2], ..Self::default() }
    }

    pub fn is_finite(&self) -> bool {
        self.d.is_finite() && self.dmin.is_finite()
    }

    pub fn widen(&self, blocks: Blocks) -> [f32; GROUP] {
        let scales = self.scales.map(|scale| self.d.to_f32() * f32::from(scale));
        let (zero, min) = (f32::from(blocks.zero()), self.dmin.to_f32() * f32::from(self.min));
        std::array::from_fn(|i| scales[i / 16] * (f32::from(self.integers[i]) - zero) - min)
    }
}
