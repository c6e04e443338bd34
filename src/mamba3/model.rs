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
use std::path::Path;
use std::sync::OnceLock;
use xxhash_rust::xxh3::Xxh3Default;

pub(super) enum Source {
    File(Box<Checkpoint>),
    Seed(Initial),
}

pub struct Model {
    pub shape: Shape,
    pub parameters: Parameters,
    pub precision: Precision,
    pub target: Target,
    source: Source,
    loaded: OnceLock<Loaded>,
}

struct Loaded {
    device: Device,
    buffer: Buffer<u8>,
    digest: u128,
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
    pub fn open(path: &Path, activation: Option<Activation>, target: Target, precision: Precision) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let shape = Shape { a_activation: activation.unwrap_or(checkpoint.shape.a_activation), ..checkpoint.shape };
        Ok(Self::new(shape, Source::File(checkpoint.into()), target, precision))
    }

    pub fn seeded(shape: Shape, initial: Initial, target: Target, precision: Precision) -> Self {
        Self::new(shape, Source::Seed(initial), target, precision)
    }

    fn new(shape: Shape, source: Source, target: Target, precision: Precision) -> Self {
        Self { shape, parameters: Parameters::of(&shape), precision, target, source, loaded: OnceLock::new() }
    }

    /// Gives the dense values of every tensor's pieces to `take`, with the number of their first row.
    pub(super) fn read(&self, mut take: impl FnMut(&Tensor, usize, &[f32]) -> Result) -> Result {
        self.parameters.tensors.iter().try_for_each(|tensor| match &self.source {
            Source::File(checkpoint) => checkpoint.read("", tensor, |first, values| take(tensor, first, values)),
            Source::Seed(initial) => tensor.pieces().try_for_each(|rows| {
                let part = rows.start * tensor.columns()..rows.end * tensor.columns();
                take(tensor, rows.start, &initial.values(tensor, self.shape.layers, part)?)
            }),
        })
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
        ensure!(
            self.loaded.get().is_none(),
            InvalidArgument,
            "model is already loaded; open another for a second copy"
        );
        let device = Device::open(self.target)?;
        device.check_copy("weights", buffer, stream)?;
        let weights = self.carve(&mut Arena::at(buffer));
        let destination = Destination { device: &device, stream, weights, half: half_type(self.precision) };
        let mut digest = Xxh3Default::new();
        self.read(|tensor, first, values| {
            digest.update(bytemuck::cast_slice(values));
            // SAFETY: the caller's promise; the pieces come from the layout that gave the size.
            unsafe { destination.write(tensor, first, values) }
        })?;
        self.loaded.get_or_init(|| Loaded { device, buffer, digest: digest.digest128() });
        Ok(())
    }

    fn require_loaded(&self) -> Result<&Loaded> {
        self.loaded.get().ok_or_else(|| error!(InvalidArgument, "the model has no weights yet; call m3_model_load"))
    }

    /// The device, the host's buffer, and the weights in it.
    pub(super) fn loaded(&self) -> Result<(&Device, Buffer<u8>, Weights<'_>)> {
        let Loaded { device, buffer, .. } = self.require_loaded()?;
        Ok((device, *buffer, self.carve(&mut Arena::at(*buffer))))
    }

    /// Names the weights by their values in f32, whatever the file, device and precision. Saved states hold it, so the
    /// order of `Parameters::tensors` is part of their format.
    pub(super) fn digest(&self) -> Result<u128> {
        Ok(self.require_loaded()?.digest)
    }
}
