//! One engine of a pipeline. Its weights are either the host's, or loaded anew whenever its turn comes.

use crate::cuda::{Gpu, Stream};
use crate::device::Device;
use crate::host::{Buffer, Cancel, Result, Threads};
use crate::jobs::flux::load;
use crate::program::{Description, Engine, Placement, Program, Settings};
use crate::weights::{Loading, Residence};
use std::sync::Arc;

/// What it takes of the pipeline's memory.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// For its workspace, and any weights that take turns.
    pub bytes: usize,
    /// For each of the CPU's threads.
    pub scratch_floats: usize,
}

/// What a pipeline's parts have in common.
pub struct Stage {
    /// Without weights.
    pub placement: Placement,
    pub in_turn: bool,
}

pub struct Part<D> {
    engine: Engine<D>,
    /// Where its weights go in each turn, and the model that gives the files.
    turn: Option<(Buffer<u8>, Arc<Residence>)>,
}

impl Stage {
    pub fn needs(&self, description: &impl Description) -> Result<Needs> {
        let program = Program::record(description, self.placement.target, None)?;
        let weights = if self.in_turn { program.weights_size } else { 0 };
        Ok(Needs { bytes: weights + program.workspace_size(), scratch_floats: program.scratch_floats() })
    }

    pub fn precompile(&self, description: impl Description, gpu: Gpu) -> Result {
        Settings { description, placement: self.placement.clone() }.precompile(gpu)
    }

    /// # Safety
    /// `memory` must be the bytes that it [needs](Self::needs), of the device, and free whenever the part is at work.
    /// `model` must be that of the description.
    pub unsafe fn start<D: Description>(
        &self,
        (description, model): (D, &Arc<Residence>),
        (device, threads): (&Device, &Option<Arc<Threads>>),
        memory: Buffer<u8>,
    ) -> Result<Part<D>> {
        let size = if self.in_turn { Program::record(&description, device.target(), None)?.weights_size } else { 0 };
        let turn = self.in_turn.then(|| (memory.part(0, size), model.clone()));
        let weights = turn.as_ref().map_or(model.clone(), |&(weights, _)| model.promised(device, weights).into());
        let placement = Placement { target: device.target(), weights: Some(weights), ..self.placement.clone() };
        // SAFETY: the caller's promise. Only `take_turn` gives the engine out, and it first loads any promised weights.
        let engine = unsafe {
            Settings { description, placement }.start_on(threads.clone(), |needed| Ok(memory.part(size, needed)))
        }?;
        Ok(Part { engine, turn })
    }
}

impl<D: Description> Part<D> {
    pub fn description(&self) -> &D {
        &self.engine.description
    }

    /// The engine, ready to run.
    ///
    /// # Safety
    /// It must not run after another part has taken its turn.
    pub unsafe fn take_turn(&self, device: &Device, cancel: Cancel, stream: Stream) -> Result<&Engine<D>> {
        cancel.check()?;
        if let Some((weights, model)) = &self.turn {
            let loading = Loading { progress: None, cancel, ..model.loading };
            let residence = Residence::new(device.target(), model.runtime.clone(), loading);
            // SAFETY: the memory is free, as the load first waits for the stream, and it was sized for this part.
            unsafe { load(&self.engine.description, &residence, *weights, stream) }?;
        }
        Ok(&self.engine)
    }
}
