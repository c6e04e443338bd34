//! An engine: a loaded model with capacities, a workspace, threads and, on CUDA, kernels.

use super::{Head, Model, Summary, Task, cpu, cuda};
use crate::cuda::{Gpu, Kernels, Stream};
use crate::device::Device;
use crate::device::executor::Program;
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer, Uses, check_disjoint};
use crate::host::threads::Threads;
use crate::ops::sequences::packing::Batch;
use crate::program::Placement;
use std::sync::Arc;

pub struct Settings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub max_tokens: usize,
    pub max_sequences: usize,
}

/// One forward pass. All buffers are on the engine's device.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    pub token_ids: Buffer<i32>,
    pub batch: Batch,
    pub token_embeddings: Option<Buffer<f32>>,
    /// Pooled vectors and logits, as far as they are wanted.
    pub outputs: [Option<Output<'a>>; 2],
}

/// Where a head's results go.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub task: Task,
    pub head: &'a Head,
    pub summary: Summary,
    pub values: Buffer<f32>,
}

/// Where the text calls keep one batch's inputs and results.
pub(super) struct Staging {
    pub token_ids: Buffer<i32>,
    pub offsets: Buffer<i64>,
    pub results: Buffer<f32>,
    pub status: Buffer<u32>,
}

enum Scratch {
    Cpu(cpu::Workspace),
    Cuda(cuda::Workspace),
}

enum Backend {
    Cpu(Box<cpu::Encoder>),
    Cuda(Box<cuda::Encoder>, Box<Program<cuda::Plan>>),
}

pub struct Engine {
    pub settings: Settings,
    pub(super) threads: Threads,
    pub(super) staging: Staging,
    workspace: Buffer<u8>,
    backend: Backend,
}

impl Settings {
    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| self.carve(arena))
    }

    /// Compiles into the cache every kernel that `Engine::new` would need on such a GPU.
    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.model.operand.map_or(Ok(()), |operand| operand.check_runs_on(&gpu))?;
        self.placement.precompile(gpu, |kernels, gpu| self.plan(kernels, gpu))
    }

    fn plan(&self, kernels: &mut Kernels, gpu: &Gpu) -> cuda::Plan {
        let operand = self.model.operand.expect("a model for CUDA has an operand type");
        cuda::Plan::new(kernels, gpu, &self.model, operand, self.max_tokens)
    }

    fn carve(&self, arena: &mut Arena) -> (Staging, Scratch) {
        let (model, tokens, sequences) = (&*self.model, self.max_tokens, self.max_sequences);
        let results = model.heads().map(|head| head.rows(tokens, sequences) * head.width());
        let staging = Staging {
            token_ids: arena.take(tokens),
            offsets: arena.take(sequences + 1),
            results: arena.take(results.max().unwrap_or(0)),
            status: arena.take(1),
        };
        let scratch = match model.operand {
            None => Scratch::Cpu(cpu::Workspace::carve(arena, model, tokens, sequences)),
            Some(operand) => Scratch::Cuda(cuda::Workspace::carve(arena, model, operand, tokens, sequences)),
        };
        (staging, scratch)
    }
}

impl Engine {
    /// # Safety
    /// `workspace` must be [`Settings::workspace_size`] aligned bytes of the model's device, free for each call.
    pub unsafe fn new(settings: Settings, workspace: Buffer<u8>) -> Result<Self> {
        let (model, loaded) = (&settings.model, settings.model.loaded()?);
        check_disjoint(&[("the weight buffer", loaded.buffer), ("workspace", workspace)])?;
        loaded.device.check_lasting(&[("workspace", workspace)])?;
        let threads = settings.placement.threads()?;
        let (staging, scratch) = settings.carve(&mut Arena::at(workspace));
        let weights = &mut Arena::at(loaded.buffer);
        let backend = match (scratch, &loaded.device, model.operand) {
            (Scratch::Cpu(workspace), ..) => {
                Backend::Cpu(Box::new(cpu::Encoder { weights: cpu::Weights::carve(weights, model), workspace }))
            }
            (Scratch::Cuda(workspace), Device::Cuda(context), Some(operand)) => {
                let program =
                    settings.placement.load(context.clone(), &threads, |kernels, gpu| settings.plan(kernels, gpu))?;
                Backend::Cuda(
                    Box::new(cuda::Encoder { weights: cuda::Weights::carve(weights, model, operand), workspace }),
                    program.into(),
                )
            }
            (Scratch::Cuda(_), ..) => unreachable!("a model with an operand type is loaded on CUDA"),
        };
        Ok(Self { settings, threads, staging, workspace, backend })
    }

    /// The engine's own buffers, to which a call adds the host's.
    pub fn uses(&self) -> Result<Uses> {
        let mut uses = Uses::with_workspace(self.workspace);
        uses.read("the weight buffer", self.settings.model.loaded()?.buffer);
        Ok(uses)
    }

    /// Checks the call's buffers against each other and the device, then runs the pass.
    ///
    /// # Safety
    /// The buffers must be aligned, lie within the engine's capacities, and stay valid until the work is done. `uses`
    /// must list them all.
    pub unsafe fn forward(&self, uses: &Uses, call: &Forward, stream: Stream) -> Result {
        self.settings.model.loaded()?.device.check_buffers(&uses.all(), stream)?;
        uses.check_apart()?;
        // SAFETY: the caller's promise, and the checks above.
        unsafe { self.run(call, stream) }
    }

    /// # Safety
    /// As for [`Self::forward`], and the buffers must not overlap each other, the weights or the scratch.
    pub(super) unsafe fn run(&self, call: &Forward, stream: Stream) -> Result {
        let model = &self.settings.model;
        match &self.backend {
            Backend::Cpu(encoder) => {
                // SAFETY: the caller's promise.
                self.threads.pool()?.install(|| unsafe { encoder.forward(&model.architecture, call) })
            }
            Backend::Cuda(encoder, program) => {
                // SAFETY: the caller's promise.
                unsafe { encoder.forward(&program.plan, &mut program.launcher(stream)?, &model.architecture, call) }
            }
        }
    }
}
