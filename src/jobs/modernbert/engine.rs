//! An engine with what its text calls need: threads to tokenise, and a part of the workspace for their batches.

use super::Model;
use crate::cuda::{Gpu, Stream};
use crate::host::{Arena, Buffer, Result, Threads, Uses};
use crate::models::modernbert::{ModernBert, OFFSETS, OUTPUTS, STATUS, TOKEN_EMBEDDINGS, TOKEN_IDS};
use crate::ops::pool::Summary;
use crate::program::{self, Call, Capacity, Placement};
use std::sync::Arc;

pub struct Settings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub capacity: Capacity,
}

/// One forward pass. All buffers are on the engine's device.
#[derive(Clone, Copy)]
pub struct Forward {
    pub token_ids: Buffer<i32>,
    /// One more than there are sequences.
    pub offsets: Buffer<i64>,
    pub status: Option<Buffer<u32>>,
    pub token_embeddings: Option<Buffer<f32>>,
    /// For each task, as far as its results are wanted.
    pub outputs: [Option<(Buffer<f32>, Summary)>; 2],
}

/// Where the text calls keep one batch's inputs and results. It follows the program's part of the workspace.
pub(super) struct Staging {
    pub token_ids: Buffer<i32>,
    pub offsets: Buffer<i64>,
    pub results: Buffer<f32>,
    pub status: Buffer<u32>,
}

pub struct Engine {
    program: program::Engine<ModernBert>,
    pub(super) threads: Arc<Threads>,
    pub(super) staging: Staging,
    pub settings: Settings,
}

impl Settings {
    pub fn workspace_size(&self) -> Result<usize> {
        let program = self.program().workspace_size()?;
        Ok(Arena::measure(|arena| self.staging(arena, program)))
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.model.operand.check_runs_on(&gpu)?;
        self.program().precompile(gpu)
    }

    fn program(&self) -> program::Settings<ModernBert> {
        program::Settings { description: self.model.description(self.capacity), placement: self.placement.clone() }
    }

    fn staging(&self, arena: &mut Arena, program_bytes: usize) -> Staging {
        let Capacity { tokens, sequences } = self.capacity;
        let results = self.model.heads.iter().flatten().map(|head| head.rows(tokens, sequences) * head.width);
        arena.take::<u8>(program_bytes);
        Staging {
            token_ids: arena.take(tokens),
            offsets: arena.take(sequences + 1),
            results: arena.take(results.max().unwrap_or(0)),
            status: arena.take(1),
        }
    }

    /// # Safety
    /// `workspace` must be [`Self::workspace_size`] aligned bytes of the model's device, free for each call.
    pub unsafe fn start(self, workspace: Buffer<u8>) -> Result<Engine> {
        let staging = self.staging(&mut Arena::at(workspace), self.program().workspace_size()?);
        // SAFETY: the caller's promise. The model's weights are this description's.
        let program = unsafe { self.program().start(workspace) }?;
        let threads = program.threads().cloned().map_or_else(|| self.placement.threads().map(Arc::new), Ok)?;
        Ok(Engine { program, threads, staging, settings: self })
    }
}

impl Engine {
    /// The engine's own buffers, to which a call adds the host's.
    pub fn uses(&self) -> Uses {
        self.program.uses()
    }

    /// # Safety
    /// As for [`program::Engine::run`]. Buffers may also be those of [`Staging`].
    pub unsafe fn forward(&self, uses: &Uses, forward: &Forward, stream: Stream) -> Result {
        let mut call = Call::new(forward.token_ids.len, forward.offsets.len - 1)
            .with_buffer(TOKEN_IDS, forward.token_ids)
            .with_buffer(OFFSETS, forward.offsets)
            .with_buffer(STATUS, forward.status)
            .with_buffer(TOKEN_EMBEDDINGS, forward.token_embeddings);
        for (output, wanted) in OUTPUTS.iter().zip(&forward.outputs) {
            if let Some((values, summary)) = wanted {
                call = call.with_buffer(output.values, *values).with(output.summary, summary);
            }
        }
        // SAFETY: the caller's promise; the program has no use for the staging part of the workspace.
        unsafe { self.program.run(&call, uses, stream) }
    }
}
