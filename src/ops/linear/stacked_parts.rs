//! A decoder's matrices in a GPU's memory: parts of one format each, and how they are loaded.

use super::MOST_PARTS;
use super::records::{self, Format, OCTET};
use crate::checkpoint::GROUP;
use crate::cuda::Half;
use crate::host::{Buffer, Result, try_joined, try_zeroed};
use crate::ops::HalfType;
use crate::program::Builder;
use crate::weights::{Affine, pieces};
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Part {
    pub values: Buffer<u8>,
    pub format: Format,
    /// Its first row in the whole matrix.
    pub first: usize,
    pub outputs: usize,
}

#[derive(Clone, Copy)]
pub struct Weights {
    parts: [Part; MOST_PARTS],
    count: usize,
    /// Whether an MLP's gates and values alternate by [`gated_source`], which takes one format for both.
    pub is_interleaved: bool,
}

impl Weights {
    pub fn parts(&self) -> &[Part] {
        &self.parts[..self.count]
    }

    pub fn is_quantised(&self) -> bool {
        self.parts().iter().any(|part| part.format.0.is_some())
    }
}

/// Whether a row is a value and not a gate, and of which result. Each value follows its gate, so a lane of a product's
/// strip has both, and makes two adjacent results of every 16 rows.
fn gated_source(row: usize) -> (bool, usize) {
    (row % 2 == 1, row / 16 * 8 + row % 8 / 2 * 2 + row / 8 % 2)
}

pub fn store(b: &mut Builder, sources: Vec<Affine>, half: HalfType, is_gated: bool) -> Weights {
    let (mut parts, mut first) = (Vec::new(), 0);
    let is_interleaved = is_gated && sources.iter().all(|source| source.blocks == sources[0].blocks);
    for sources in sources.chunk_by(|a, b| a.blocks == b.blocks).map(<[Affine]>::to_vec) {
        let (format, inputs) = (Format(sources[0].blocks), sources[0].inputs);
        let outputs = sources.iter().map(|source| source.outputs).sum();
        let values: Buffer<u8> = b.weight(format.bytes(outputs, inputs));
        parts.push(Part { values, format, first, outputs });
        first += outputs;
        let rows = Rows { sources, outputs, is_interleaved };
        b.load_pieces(pieces(0..outputs, inputs, 2 * OCTET), move |loader, piece| {
            let target = values.part(format.bytes(piece.start, inputs), format.bytes(piece.len(), inputs));
            rows.with_bytes(piece, half, |bytes| loader.write(target, bytes))
        });
    }
    let count = parts.len();
    assert!(count <= MOST_PARTS, "a matrix has few parts");
    Weights { parts: std::array::from_fn(|index| parts[index.min(count - 1)]), count, is_interleaved }
}

/// Those of a part, in its order.
struct Rows {
    sources: Vec<Affine>,
    outputs: usize,
    is_interleaved: bool,
}

impl Rows {
    /// `piece` starts at a multiple of 16.
    fn with_bytes(&self, piece: &Range<usize>, half: HalfType, write: impl FnOnce(&[u8]) -> Result) -> Result {
        let Affine { inputs, blocks, .. } = self.sources[0];
        let Some(blocks) = blocks else {
            let rows: Vec<Half> = self.read(piece, inputs, |source, rows| half.read(source, rows))?;
            return write(bytemuck::cast_slice(&rows));
        };
        write(&records::pack(blocks, half, &self.read(piece, inputs / GROUP, Affine::read_groups)?, inputs)?)
    }

    /// A row is `width` items.
    fn read<T: Copy + Default>(
        &self,
        piece: &Range<usize>,
        width: usize,
        read: impl Fn(&Affine, &Range<usize>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        if !self.is_interleaved {
            return self.read_stacked(piece, read);
        }
        let of_half = |skipped| self.read_stacked(&(piece.start / 2 + skipped..piece.end / 2 + skipped), &read);
        let (halves, mut rows) = ([of_half(0)?, of_half(self.outputs / 2)?], try_zeroed(piece.len() * width)?);
        for (row, items) in rows.chunks_mut(width).enumerate() {
            let (is_value, result) = gated_source(row);
            items.copy_from_slice(&halves[usize::from(is_value)][result * width..][..width]);
        }
        Ok(rows)
    }

    /// Rows of the sources, one below the other.
    fn read_stacked<T: Copy>(
        &self,
        rows: &Range<usize>,
        read: impl Fn(&Affine, &Range<usize>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let (mut items, mut first) = (Vec::new(), 0);
        for source in &self.sources {
            let own = |row: usize| row.saturating_sub(first).min(source.outputs);
            let own = own(rows.start)..own(rows.end);
            first += source.outputs;
            if !own.is_empty() {
                let more = read(source, &own)?;
                items = if items.is_empty() { more } else { try_joined(&items, &more)? };
            }
        }
        Ok(items)
    }
}
