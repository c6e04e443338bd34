//! A trainer's weights and optimiser state, from and to models and files.

use super::checkpoint::{Checkpoint, PREFIXES, Saved, SavedProgress};
use super::flat::{Flat, check_range};
use super::model::digest_of;
use super::trainer::Phase;
use super::{Model, Trainer};
use crate::checkpoint::sealed;
use crate::cuda::Stream;
use crate::host::{Arena, Error, Result, Room, try_zeroed};
use crate::models::mamba3::Tensor;
use crate::ops::HalfType;
use crate::ops::adamw::{LOSS_SCALES, Progress};

/// Takes a tensor's dense rows from some number on, of the weights (0) or of a moment (1 or 2).
type Take<'a> = &'a mut dyn FnMut(usize, &Tensor, usize, &[f32]) -> Result;

/// More than the pieces that are held at once, so that memory does not run out with half of the weights replaced.
const PIECES_BYTES: usize = 32 << 20;

impl Trainer {
    /// Replaces all that lasts by what `read` gives. That runs twice, so that nothing changes unless all is well.
    fn replace(&self, read: impl Fn(Take) -> Result, saved: Option<SavedProgress>, stream: Stream) -> Result {
        self.device.check_can_wait(stream)?;
        let (device, half) = (&self.device, HalfType::of(self.setup().precision));
        read(&mut |which, tensor, _, values| {
            half.filter(|_| which == 0).map_or(Ok(()), |half| check_range(tensor, values, half))
        })?;

        let _room = Room::reserve("filling the trainer", PIECES_BYTES)?;
        self.clear_gradients(stream)?;
        *self.phase() = Phase::default();
        let wide = self.kept.flat.map(|flat| Flat::wide(&self.model.parameters, flat));
        // SAFETY: the host keeps the buffer for as long as the trainer, and the places lie in it.
        let write = |place, bytes: &[u8]| unsafe { device.write(place, bytes, stream) };
        read(&mut |which, tensor, first, values| {
            if let Some(matrices) = self.kept.copy.filter(|_| which == 0 && tensor.is_matrix()) {
                Flat { matrices, half, ..wide[0] }.write((tensor, first), values, write)?;
            }
            wide[which].write((tensor, first), values, write)
        })?;
        let chosen = *self.chosen();
        let scale = saved.and_then(|saved| saved.loss_scale).unwrap_or(chosen.initial_loss_scale);
        let progress = Progress {
            steps: saved.map_or(0, |saved| saved.steps),
            skipped: saved.map_or(0, |saved| saved.skipped_steps),
            loss_scale: if self.scales_loss() { scale.clamp(LOSS_SCALES[0], LOSS_SCALES[1]) } else { 1.0 },
            clean_steps: saved.map_or(0, |saved| saved.clean_steps),
            bad_row: -1,
            ..Progress::default()
        };
        // SAFETY: the same.
        unsafe { device.write(self.kept.progress, &[progress], stream) }?;
        let settings = saved.and_then(|saved| saved.settings);
        self.tune(settings.map_or(chosen.optimiser, |saved| chosen.optimiser.over(chosen.given, saved)), stream)
    }

    /// Starts from the model's weights.
    pub fn initialise(&self, stream: Stream) -> Result {
        let read = |take: Take| {
            self.model.parameters.tensors.iter().try_for_each(|tensor| {
                self.model.read(tensor, 0..tensor.rows(), |first, values| {
                    let zeros = try_zeroed(values.len())?;
                    [values, &zeros, &zeros]
                        .into_iter()
                        .enumerate()
                        .try_for_each(|(which, values)| take(which, tensor, first, values))
                })
            })
        };
        self.replace(read, None, stream)
    }

    pub fn resume(&self, path: &str, stream: Stream) -> Result {
        let path = &self.files.at(path);
        let checkpoint = Checkpoint::open(path)?;
        self.model.shape.check_same(&checkpoint.shape, &path.display().to_string())?;
        let progress = checkpoint.progress().ok_or_else(|| {
            error!(
                BadFile,
                "{} has no optimiser state to resume; open it as a model and call m3_trainer_initialize",
                path.display()
            )
        })?;
        let read = |take: Take| {
            self.stored(PREFIXES.len()).try_for_each(|(which, tensor)| {
                let mut negative = false;
                checkpoint.read(PREFIXES[which], (tensor, 0..tensor.rows()), |first, values| {
                    negative |= which == 2 && values.iter().any(|&value| value < 0.0);
                    take(which, tensor, first, values)
                })?;
                // An update takes the root of the second moment.
                ensure!(
                    !negative,
                    BadFile,
                    "{}{} in {} has a negative value; resume from another file",
                    PREFIXES[which],
                    tensor.name,
                    path.display()
                );
                Ok(())
            })
        };
        self.replace(read, Some(progress.check(path)?), stream)
    }

    /// Every tensor of the first `kinds` of weights and moments.
    fn stored(&self, kinds: usize) -> impl Iterator<Item = (usize, &Tensor)> {
        (0..kinds).flat_map(|which| self.model.parameters.tensors.iter().map(move |tensor| (which, tensor)))
    }

    pub fn save(&self, path: &str, with_optimiser: bool, stream: Stream) -> Result {
        let Progress { steps, skipped: skipped_steps, loss_scale, clean_steps, .. } = self.progress(stream)?;
        let (loss_scale, settings) = (self.scales_loss().then_some(loss_scale), Some(self.optimiser()?));
        let progress = SavedProgress { steps, skipped_steps, loss_scale, clean_steps, settings };
        let label = Saved { shape: self.model.shape, optimizer: with_optimiser.then_some(progress) };
        let _room = sealed::reserve_header(PREFIXES.len() * self.model.parameters.tensors.len())?;
        let stored: Vec<_> = self.stored(if with_optimiser { PREFIXES.len() } else { 1 }).collect();
        let contents: Vec<_> = stored
            .iter()
            .map(|&(which, tensor)| (format!("{}{}", PREFIXES[which], tensor.name), tensor.shape.clone()))
            .collect();
        self.files.at(path).replace(|file| {
            sealed::write((path, file), &label, &contents, |index, sink| {
                let (which, tensor) = stored[index];
                self.read(which, tensor, stream, |_, dense| {
                    // Such a file would not open, and must not take the place of one that does.
                    ensure!(
                        is_finite(dense),
                        NonFinite,
                        "{} holds an infinity or a NaN, so nothing was saved; resume from an earlier file",
                        contents[index].0
                    );
                    sink(dense)
                })
            })
        })
    }

    /// Replaces a loaded model's weights, as if it had been loaded from a file that was saved now. `stream` is the
    /// trainer's, and `model_stream` the model's.
    pub fn copy_weights(&self, model: &Model, stream: Stream, model_stream: Stream) -> Result {
        self.optimiser().and_then(|_| self.device.check_can_wait(stream))?;
        let is_other = |cause: Error| error!(InvalidArgument, "{cause}; pass a model of the trainer's shape");
        model.shape.check_same(&self.model.shape, "the trainer").map_err(is_other)?;
        let (device, buffer) = model.residence.loaded()?;
        device.check_copy("the model's weights", *buffer, model_stream)?;
        let (flat, tensors) =
            (Flat::new(&model.parameters, model.precision, &mut Arena::at(*buffer)), &model.parameters.tensors);
        // A first pass, so that nothing changes unless all is well.
        for tensor in tensors {
            self.read(0, tensor, stream, |_, dense| {
                ensure!(
                    is_finite(dense),
                    NonFinite,
                    "{} holds an infinity or a NaN, so nothing was copied; resume from a file",
                    tensor.name
                );
                flat.half.map_or(Ok(()), |half| check_range(tensor, dense, half))
            })?;
        }
        let (_room, mut digest) = (Room::reserve("copying the weights", PIECES_BYTES)?, 0u128);
        // SAFETY: the host keeps the buffer for as long as the model is used, and the places lie in it.
        let write = |place, bytes: &[u8]| unsafe { device.write(place, bytes, model_stream) };
        for (number, tensor) in tensors.iter().enumerate() {
            self.read(0, tensor, stream, |first, dense| {
                digest = digest.wrapping_add(digest_of(number, tensor, first, dense));
                flat.write((tensor, first), dense, write)
            })?;
        }
        *model.digest() = digest;
        Ok(())
    }

    /// Gives each piece of a tensor's dense values to `take`, with the number of its first row. `which` is as in
    /// [`Take`]. The trainer must have weights.
    fn read(
        &self,
        which: usize,
        tensor: &Tensor,
        stream: Stream,
        mut take: impl FnMut(usize, &[f32]) -> Result,
    ) -> Result {
        tensor.pieces().try_for_each(|rows| {
            let mut values = try_zeroed(rows.len() * tensor.stride())?;
            let source = self.kept.flat[which].part(tensor.offset + rows.start * tensor.stride(), values.len());
            // SAFETY: the host keeps the buffer for as long as the trainer, and it has been filled.
            unsafe { self.device.read(source, &mut values, stream) }?;
            for row in 1..rows.len() {
                let start = row * tensor.stride();
                values.copy_within(start..start + tensor.columns(), row * tensor.columns());
            }
            take(rows.start, &values[..rows.len() * tensor.columns()])
        })
    }
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}
