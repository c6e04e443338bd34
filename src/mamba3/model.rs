//! A model's shape and the source of its values, and its weights once they are in the host's buffer.

use super::checkpoint::Checkpoint;
use super::parameters::{Parameters, Tensor, Weights};
use super::{Activation, Initial, Shape};
use crate::cuda::Stream;
use crate::cuda::params::{Half, Real};
use crate::device::{Device, Target};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, try_zeroed};
use crate::host::precision::Precision;
use crate::ops::HalfType;
use crate::weights::{Loaded, Loader, Residence};
use std::ops::Range;
use std::path::Path;
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub(super) enum Source {
    File(Box<Checkpoint>),
    Seed(Initial),
}

pub struct Model {
    pub shape: Shape,
    pub parameters: Parameters,
    pub precision: Precision,
    /// Loading gives the weights' digest.
    pub residence: Residence<u128>,
    source: Source,
}

/// The precision that a config's choice means on its device.
pub fn choose_precision(target: Target, precision: Precision) -> Result<Precision> {
    match (target, precision) {
        (Target::Cpu, Precision::Default | Precision::F32) => Ok(Precision::F32),
        (Target::Cpu, _) => Err(error!(Unsupported, "config.precision is {precision:?}, but the CPU runs only F32")),
        (Target::Cuda(_), Precision::Default) => Ok(Precision::Bf16),
        (Target::Cuda(_), _) => Ok(precision),
    }
}

/// `None` for the forms of f32.
pub(super) fn half_type(precision: Precision) -> Option<HalfType> {
    [HalfType::F16, HalfType::Bf16].into_iter().find(|half| half.precision() == precision)
}

/// Where a flat run of parameters goes, in some precision.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub device: &'a Device,
    pub stream: Stream,
    pub weights: Weights<'a>,
    pub half: Option<HalfType>,
}

impl Destination<'_> {
    /// Pads and writes a tensor's dense rows from `first` on.
    ///
    /// # Safety
    /// The weights must be memory of the device that the call may write.
    pub unsafe fn write(&self, tensor: &Tensor, first: usize, dense: &[f32]) -> Result {
        let (columns, stride) = (tensor.columns(), tensor.stride());
        let rows = dense.len() / columns;
        let padded_rows = if first + rows == tensor.rows() { tensor.padded_rows() - first } else { rows };
        let mut values = try_zeroed::<f32>(stride * padded_rows)?;
        values
            .chunks_mut(stride)
            .zip(dense.chunks(columns))
            .for_each(|(row, dense)| row[..columns].copy_from_slice(dense));
        let start = match tensor.is_matrix() {
            true => self.weights.matrix(tensor.part, tensor.layer),
            false => self.weights.vector(tensor.part, tensor.layer).cast(),
        };
        let Some(half) = self.half.filter(|_| tensor.is_matrix()) else {
            // SAFETY: the caller's promise; the rows lie within the tensor.
            return unsafe {
                self.device.write(start.cast().buffer(first * stride, values.len()), &values, self.stream)
            };
        };
        check_range(tensor, dense, half)?;
        // SAFETY: the same.
        unsafe {
            self.device.write(
                start.cast::<Half>().buffer(first * stride, values.len()),
                &half.round(&values)?,
                self.stream,
            )
        }
    }
}

pub(super) fn check_range(tensor: &Tensor, values: &[f32], half: HalfType) -> Result {
    let fits = !tensor.is_matrix() || values.iter().fold(true, |fits, value| fits & (value.abs() <= half.largest()));
    ensure!(fits, Unsupported, "{} has values beyond the range of {half:?}; choose a wider precision", tensor.name);
    Ok(())
}

impl Model {
    /// Reads and checks everything but the weights' values. Needs no GPU.
    pub fn open(
        path: &Path,
        activation: Option<Activation>,
        residence: Residence<u128>,
        precision: Precision,
    ) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let shape = Shape { a_activation: activation.unwrap_or(checkpoint.shape.a_activation), ..checkpoint.shape };
        Ok(Self::new(shape, Source::File(checkpoint.into()), residence, precision))
    }

    pub fn seeded(shape: Shape, initial: Initial, residence: Residence<u128>, precision: Precision) -> Self {
        Self::new(shape, Source::Seed(initial), residence, precision)
    }

    fn new(shape: Shape, source: Source, residence: Residence<u128>, precision: Precision) -> Self {
        Self { shape, parameters: Parameters::of(&shape), precision, residence, source }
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
            Source::Seed(initial) => tensor.pieces_of(rows).try_for_each(|piece| {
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

    fn carve(&self, arena: &mut Arena) -> Weights<'_> {
        let (parameters, value_bytes) = (&self.parameters, self.precision.bytes());
        let matrices = arena.take::<Real>(parameters.matrices * value_bytes).into();
        Weights {
            parameters,
            matrices,
            value_bytes,
            vectors: arena.take(parameters.count - parameters.matrices).into(),
        }
    }

    pub fn weights_size(&self) -> usize {
        Arena::measure(|arena| self.carve(arena))
    }

    /// # Safety
    /// `buffer` must be [`Self::weights_size`] aligned bytes of the model's device, which this model may keep.
    pub unsafe fn load(&self, buffer: Buffer<u8>, stream: Stream) -> Result {
        let (weights, half) = (self.carve(&mut Arena::at(buffer)), half_type(self.precision));
        let fill = |loader: &Loader| {
            let destination = Destination { device: loader.device, stream, weights, half };
            let digests = loader.each(&self.runs(), |(number, rows)| {
                let (tensor, mut digest) = (&self.parameters.tensors[*number], 0u128);
                self.read(tensor, rows.clone(), |first, values| {
                    digest = digest.wrapping_add(digest_of(*number, tensor, first, values));
                    // SAFETY: the caller's promise; each job has rows of its own, in the layout that gave the size.
                    unsafe { destination.write(tensor, first, values) }
                })?;
                Ok(digest)
            })?;
            Ok(digests.into_iter().fold(0, u128::wrapping_add))
        };
        // SAFETY: the caller's promise.
        unsafe { self.residence.load(buffer, stream, fill) }
    }

    fn require_loaded(&self) -> Result<&Loaded<u128>> {
        self.residence
            .loaded()
            .ok_or_else(|| error!(InvalidArgument, "the model has no weights yet; call m3_model_load"))
    }

    /// The device, the host's buffer, and the weights in it.
    pub(super) fn loaded(&self) -> Result<(&Device, Buffer<u8>, Weights<'_>)> {
        let Loaded { device, buffer, .. } = self.require_loaded()?;
        Ok((device, *buffer, self.carve(&mut Arena::at(*buffer))))
    }

    /// Names the weights by their values in f32, whatever the file, device and precision.
    pub(super) fn digest(&self) -> Result<u128> {
        Ok(self.require_loaded()?.learnt)
    }
}

/// The share of some dense rows in the weights' digest, which is a sum so that their order of loading does not count.
/// Saved states hold it, so the order of `Parameters::tensors` is part of their format.
fn digest_of(number: usize, tensor: &Tensor, first: usize, dense: &[f32]) -> u128 {
    let rows = dense.chunks(tensor.columns()).zip(first..);
    rows.map(|(values, row)| xxh3_128_with_seed(bytemuck::cast_slice(values), (number as u64) << 32 | row as u64))
        .fold(0, u128::wrapping_add)
}
