//! The formats of a decoder's weights and of FLUX's quantised ones on CUDA, as kernels/linear/records.cuh reads them.
//!
//! Quantised weights have a record for each octet of rows and each run of four groups. It holds:
//! - The scales. With a min, they are two bytes for each row and group, and then each row's d and dmin. Otherwise they
//!   are in the activations' type: four for each row, or in Q6_K for each half of a row's groups.
//! - The fifth and sixth bits, in a word or two for each lane.
//! - For each group that exists, the low four bits or all eight, in a word or two for each lane.

use crate::checkpoint::{Blocks, GROUP, Group};
use crate::cuda::Half;
use crate::host::{Result, try_zeroed};
use crate::ops::HalfType;
use std::fmt;

/// The rows of a record, and of the weights in one tensor-core product.
pub const OCTET: usize = 8;
const GROUPS: usize = 4;
/// The columns of a record.
pub const RUN: usize = GROUPS * GROUP;
const LANES: usize = 32;

/// Plain rows of 16 bits, or records.
#[derive(Clone, Copy, PartialEq)]
pub struct Format(pub Option<Blocks>);

/// As kernels name it.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(blocks) => write!(f, "{blocks:?}"),
            None => f.write_str("HALVES"),
        }
    }
}

impl Format {
    /// The columns that a warp takes at a time.
    pub fn run(self) -> usize {
        if self.0.is_some() { RUN } else { GROUP }
    }

    /// Where a row starts. In records it must be the first of an octet, or the end of the last.
    pub fn bytes(self, rows: usize, inputs: usize) -> usize {
        let Some(blocks) = self.0 else { return rows * inputs * size_of::<Half>() };
        let groups = inputs / GROUP;
        rows.div_ceil(OCTET) * (groups.div_ceil(GROUPS) * header_bytes(blocks) + groups * group_bytes(blocks))
    }
}

fn scale_bytes(blocks: Blocks) -> usize {
    match blocks {
        Blocks::Q4K | Blocks::Q5K => 96,
        Blocks::Q6K => 128,
        _ => 64,
    }
}

fn header_bytes(blocks: Blocks) -> usize {
    scale_bytes(blocks) + blocks.bits() % 4 * LANES * size_of::<u32>()
}

fn group_bytes(blocks: Blocks) -> usize {
    blocks.bits() / 4 * LANES * size_of::<u32>()
}

/// The records of whole rows of `inputs` weights, of which the first starts an octet.
pub fn pack(blocks: Blocks, half: HalfType, groups: &[Group], inputs: usize) -> Result<Vec<u8>> {
    let (format, rows) = (Format(Some(blocks)), groups.chunks(inputs / GROUP));
    let (mut bytes, octet_bytes) = (try_zeroed(format.bytes(rows.len(), inputs))?, format.bytes(OCTET, inputs));
    for (row, groups) in rows.enumerate() {
        pack_row(blocks, half, groups, row % OCTET, &mut bytes[row / OCTET * octet_bytes..][..octet_bytes]);
    }
    Ok(bytes)
}

/// Writes one row into its octet's records, which start as zeros.
fn pack_row(blocks: Blocks, half: HalfType, groups: &[Group], row: usize, records: &mut [u8]) {
    let record_bytes = header_bytes(blocks) + GROUPS * group_bytes(blocks);
    for (run, record) in groups.chunks(GROUPS).zip(records.chunks_mut(record_bytes)) {
        let (header, values) = record.split_at_mut(header_bytes(blocks));
        let (scales, high) = header.split_at_mut(scale_bytes(blocks));
        pack_scales(blocks, half, run, row, scales.as_chunks_mut().0);
        for (index, (group, values)) in run.iter().zip(values.chunks_mut(group_bytes(blocks))).enumerate() {
            pack_integers(blocks, (index, group), row, [values, &mut *high].map(|bytes| bytes.as_chunks_mut().0));
        }
    }
}

fn pack_scales(blocks: Blocks, half: HalfType, run: &[Group], row: usize, pairs: &mut [[u8; 2]]) {
    if blocks.has_min() {
        run.iter().zip(&mut pairs[GROUPS * row..]).for_each(|(group, pair)| *pair = [group.scales[0] as u8, group.min]);
        pairs[LANES + 2 * row..][..2].copy_from_slice(&[run[0].d.to_le_bytes(), run[0].dmin.to_le_bytes()]);
        return;
    }
    let halves = if blocks == Blocks::Q6K { 2 } else { 1 };
    for second in 0..halves {
        let (mut scales, mut bits) = ([0.0; GROUPS], [0; GROUPS]);
        for (scale, group) in scales.iter_mut().zip(run) {
            *scale = group.d.to_f32() * f32::from(group.scales[second]);
        }
        half.narrow(&mut bits, &scales);
        pairs[GROUPS * (halves * row + second)..][..GROUPS].copy_from_slice(&bits.map(Half::to_le_bytes));
    }
}

fn pack_integers(blocks: Blocks, (index, group): (usize, &Group), row: usize, [values, high]: [&mut [[u8; 4]]; 2]) {
    let (fours, high_bits) = (group.integers.as_chunks().0, blocks.bits() % 4);
    for quarter in 0..4 {
        let (lane, words) = (4 * row + quarter, [0, 1].map(|second| u32::from_le_bytes(fours[2 * quarter + second])));
        if blocks.bits() == 8 {
            values[2 * lane..][..2].copy_from_slice(&words.map(|word| (word ^ 0x8080_8080).to_le_bytes()));
            continue;
        }
        values[lane] = (words[0] & 0x0f0f_0f0f | (words[1] & 0x0f0f_0f0f) << 4).to_le_bytes();
        for (second, word) in words.into_iter().enumerate().filter(|_| high_bits > 0) {
            let place = (2 * index + second) * high_bits;
            let target = &mut high[high_bits * lane + place / 8];
            *target = (u32::from_le_bytes(*target) | (word >> 4 & 0x0303_0303) << (place % 8)).to_le_bytes();
        }
    }
}
