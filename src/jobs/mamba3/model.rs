//! A model's shape and the source of its values, and its weights once they are in the host's buffer.

use super::checkpoint::Checkpoint;
use super::flat::Flat;
use crate::cuda::Stream;
use crate::host::{Arena, Buffer, Precision, Result};
use crate::models::mamba3::{Initial, Parameters, Shape, Tensor};
use crate::weights::{Loader, Residence};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub enum Source {
    File(Box<Checkpoint>),
    Seed(Shape, Initial),
}

pub struct Model {
    pub shape: Shape,
    pub parameters: Arc<Parameters>,
    pub precision: Precision,
    pub weights_size: usize,
    pub residence: Arc<Residence>,
    /// Loading gives it. It names the weights by their values in f32, whatever the file, device and precision.
    digest: Mutex<u128>,
    source: Source,
}

impl Model {
    pub fn new(source: Source, residence: Arc<Residence>, precision: Precision) -> Self {
        let shape = match &source {
            Source::File(checkpoint) => checkpoint.shape,
            Source::Seed(shape, _) => *shape,
        };
        let parameters = Arc::new(Parameters::of(&shape));
        let weights_size = Arena::measure(|arena| Flat::new(&parameters, precision, arena));
        Self { shape, parameters, precision, weights_size, residence, digest: Mutex::new(0), source }
    }

    pub(super) fn digest(&self) -> MutexGuard<'_, u128> {
        self.digest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the dense values of each piece of `rows` to `take`, with the number of its first row.
    pub(super) fn read(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        mut take: impl FnMut(usize, &[f32]) -> Result,
    ) -> Result {
        match &self.source {
            Source::File(checkpoint) => checkpoint.read("", (tensor, rows), take),
            Source::Seed(_, initial) => tensor.pieces_of(rows).try_for_each(|piece| {
                let part = piece.start * tensor.columns()..piece.end * tensor.columns();
                take(piece.start, &initial.values(tensor, self.shape.layers, part)?)
            }),
        }
    }

    /// The runs of rows that can be read apart, each with its tensor's number.
    fn runs(&self) -> Vec<(usize, Range<usize>)> {
        let tensors = self.parameters.tensors.iter().enumerate();
        match &self.source {
            Source::File(checkpoint) if checkpoint.reads_whole_tensors() => {
                tensors.map(|(number, tensor)| (number, 0..tensor.rows())).collect()
            }
            _ => tensors.flat_map(|(number, tensor)| tensor.pieces().map(move |rows| (number, rows))).collect(),
        }
    }

    /// # Safety
    /// `buffer` must be `weights_size` aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, buffer: Buffer<u8>, stream: Stream) -> Result {
        let flat = Flat::new(&self.parameters, self.precision, &mut Arena::at(buffer));
        let fill = |loader: &Loader| {
            let digests = loader.each(&self.runs(), |(number, rows)| {
                let (tensor, mut digest) = (&self.parameters.tensors[*number], 0u128);
                self.read(tensor, rows.clone(), |first, values| {
                    digest = digest.wrapping_add(digest_of(*number, tensor, first, values));
                    flat.write((tensor, first), values, |place, bytes| loader.write(place, bytes))
                })?;
                Ok(digest)
            })?;
            *self.digest() = digests.into_iter().fold(0, u128::wrapping_add);
            Ok(())
        };
        // SAFETY: the caller's promise, and each job has rows of its own.
        unsafe { self.residence.load(buffer, 0, stream, fill) }
    }
}

/// The share of some dense rows in the weights' digest, which is a sum so that their order of loading does not count.
/// Saved states hold it, so the order of `Parameters::tensors` is part of their format.
pub(super) fn digest_of(number: usize, tensor: &Tensor, first: usize, dense: &[f32]) -> u128 {
    let rows = dense.chunks(tensor.columns()).zip(first..);
    rows.map(|(values, row)| xxh3_128_with_seed(bytemuck::cast_slice(values), (number as u64) << 32 | row as u64))
        .fold(0, u128::wrapping_add)
}
