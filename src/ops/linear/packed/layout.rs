//! Where a packed matrix has its weights.
//!
//! It is made of panels, each with all the weights of 16 outputs. A panel is made of lines of 64 bytes, which have a
//! word for each output: one f32, two bf16, or four integers. So a vector's lanes are outputs, at any vector width.

use crate::checkpoint::{Blocks, GROUP, Group};
use half::{bf16, f16};
use std::array::from_fn;

/// The outputs in a panel.
pub const PANEL: usize = 16;
/// In bytes.
pub const LINE: usize = 64;
/// The groups that share d and dmin in a K type.
pub const SUPER_GROUPS: usize = 8;
/// A one in each byte.
pub const ONES: u32 = 0x0101_0101;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F32,
    /// A line has 16 weights of one input, and then 16 of the next.
    F16,
    Bf16,
    /// See [`BlockPanel`].
    Blocks(Blocks),
}

/// The byte offsets in a panel of quantised weights.
///
/// It starts with half a line for each group. That has the outputs' d, or in a K type their first scales and then their
/// mins or second scales. A K type then has a line for each block, with the d and then the dmin.
///
/// A group's integers are eight words of four bytes, and take a line for each of their bits. With 8 bits, those are the
/// words. Otherwise word w has its low four bits in nibble w % 2 of line w / 2, and the others in the lines after
/// those, at [`high_bits`].
#[derive(Clone, Copy)]
pub struct BlockPanel {
    pub factors: usize,
    pub integers: usize,
    pub bytes: usize,
}

impl BlockPanel {
    pub fn new(blocks: Blocks, inputs: usize) -> Self {
        let groups = inputs / GROUP;
        let factors = groups.div_ceil(2) * LINE;
        let integers = factors + if blocks.values() > GROUP { groups / SUPER_GROUPS * LINE } else { 0 };
        Self { factors, integers, bytes: integers + groups * blocks.bits() * LINE }
    }
}

/// The line of a word's fifth and sixth bits, and their place in each byte.
#[inline(always)]
pub fn high_bits(bits: usize, word: usize) -> (usize, usize) {
    let place = word * (bits - 4);
    (4 + place / 8, place % 8)
}

impl Format {
    pub fn panel_bytes(self, inputs: usize) -> usize {
        match self {
            Self::F32 => inputs * LINE,
            Self::F16 | Self::Bf16 => inputs.div_ceil(2) * LINE,
            Self::Blocks(blocks) => BlockPanel::new(blocks, inputs).bytes,
        }
    }

    /// The byte at which a plain weight lies.
    #[inline(always)]
    fn place(self, lane: usize, input: usize) -> usize {
        match self {
            Self::F16 => input * LINE / 2 + 2 * lane,
            Self::Bf16 => input / 2 * LINE + 4 * lane + input % 2 * 2,
            _ => input * LINE + 4 * lane,
        }
    }

    /// Puts one output's plain weights, as the bytes of this format, into a panel.
    pub fn pack<const SIZE: usize>(self, panel: &mut [u8], lane: usize, row: &[[u8; SIZE]]) {
        for (input, bytes) in row.iter().enumerate() {
            panel[self.place(lane, input)..][..SIZE].copy_from_slice(bytes);
        }
    }

    /// One output's weights.
    pub fn widen(self, panel: &[u8], lane: usize, row: &mut [f32]) {
        let (inputs, weights) = (row.len(), row.iter_mut().enumerate());
        let at = |input| self.place(lane, input);
        match self {
            Self::F32 => weights.for_each(|(input, weight)| *weight = f32::from_le_bytes(read(panel, at(input)))),
            Self::F16 => {
                weights.for_each(|(input, weight)| *weight = f16::from_le_bytes(read(panel, at(input))).into())
            }
            Self::Bf16 => {
                weights.for_each(|(input, weight)| *weight = bf16::from_le_bytes(read(panel, at(input))).into())
            }
            Self::Blocks(blocks) => {
                let places = BlockPanel::new(blocks, inputs);
                for (index, weights) in row.as_chunks_mut().0.iter_mut().enumerate() {
                    *weights = unpack_group(blocks, places, panel, lane, index).widen(blocks);
                }
            }
        }
    }
}

fn read<const SIZE: usize>(panel: &[u8], at: usize) -> [u8; SIZE] {
    *panel[at..].first_chunk().expect("it lies in the panel")
}

/// Puts one output's groups into a panel.
pub fn pack_groups(blocks: Blocks, panel: &mut [u8], lane: usize, row: &[Group]) {
    let (places, bits) = (BlockPanel::new(blocks, row.len() * GROUP), blocks.bits());
    let mut write = |at: usize, bytes: &[u8]| panel[at..][..bytes.len()].copy_from_slice(bytes);
    for (index, group) in row.iter().enumerate() {
        let (header, factors) = (index * LINE / 2, places.factors + index / SUPER_GROUPS * LINE);
        if blocks.values() == GROUP {
            write(header + 2 * lane, &group.d.to_le_bytes());
        } else {
            write(header + lane, &[group.scales[0] as u8]);
            write(header + PANEL + lane, &[if blocks.has_min() { group.min } else { group.scales[1] as u8 }]);
            write(factors + 2 * lane, &group.d.to_le_bytes());
            write(factors + LINE / 2 + 2 * lane, &group.dmin.to_le_bytes());
        }
        let words: [u32; 8] = bytemuck::cast(group.integers);
        let mut lines = if bits == 8 { words } else { [0; 8] };
        for (word, integers) in words.into_iter().enumerate().filter(|_| bits < 8) {
            let (line, place) = high_bits(bits, word);
            lines[word / 2] |= (integers & (15 * ONES)) << (word % 2 * 4);
            lines[line] |= (integers >> 4 & (15 * ONES)) << place;
        }
        for (line, word) in lines[..bits].iter().enumerate() {
            write(places.integers + (index * bits + line) * LINE + 4 * lane, &word.to_le_bytes());
        }
    }
}

fn unpack_group(blocks: Blocks, places: BlockPanel, panel: &[u8], lane: usize, index: usize) -> Group {
    let (bits, header, factors) = (blocks.bits(), index * LINE / 2, places.factors + index / SUPER_GROUPS * LINE);
    let line = |line: usize| u32::from_le_bytes(read(panel, places.integers + (index * bits + line) * LINE + 4 * lane));
    let words: [u32; 8] = from_fn(|word| {
        let (low, (high, place)) = (line(word / 2) >> (word % 2 * 4) & (15 * ONES), high_bits(bits, word));
        match bits {
            4 => low,
            8 => line(word),
            _ => low | (line(high) >> place & (((1 << (bits - 4)) - 1) * ONES)) << 4,
        }
    });
    let (integers, half) = (bytemuck::cast(words), |at: usize| f16::from_le_bytes(read(panel, at + 2 * lane)));
    if blocks.values() == GROUP {
        return Group { integers, d: half(header), scales: [1; 2], ..Group::default() };
    }
    let (first, second) = (panel[header + lane] as i8, panel[header + PANEL + lane]);
    let (scales, min) = if blocks.has_min() { ([first; 2], second) } else { ([first, second as i8], 0) };
    Group { integers, d: half(factors), dmin: half(factors + LINE / 2), scales, min }
}
