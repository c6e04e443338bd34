//! An engine: a loaded model with capacities, a workspace, threads and, on CUDA, kernels.

use super::{Model, Summary, cpu, cuda};
use crate::cuda::{Gpu, Kernels, Stream};
use crate::device::Device;
use crate::error::Result;
use crate::executor::{Placement, Program};
use crate::memory::{Arena, Buffer, check_disjoint};
use crate::ops::packing::Batch;
use crate::threads::Threads;
use std::sync::Arc;

pub struct Settings {
    pub model: Arc<Model>,
    pub placement: Placement,
    pub max_tokens: usize,
    pub max_sequences: usize,
}

/// One forward pass. All buffers are on the engine's device.
#[derive(Clone, Copy)]
pub struct Forward {
    pub token_ids: Buffer<i32>,
    pub batch: Batch,
    pub token_embeddings: Option<Buffer<f32>>,
    pub pooled: Option<Buffer<f32>>,
    pub summary: Summary,
}

/// Where the text calls keep one batch's inputs and results.
pub(super) struct Staging {
    pub token_ids: Buffer<i32>,
    pub offsets: Buffer<i64>,
    pub pooled: Buffer<f32>,
    pub status: Buffer<u32>,
}

enum Scratch {
    Cpu(cpu::Workspace),
    Cuda(cuda::Workspace),
}

enum Backend {
    Cpu(cpu::Encoder),
    Cuda(cuda::Encoder, Box<Program<cuda::Plan>>),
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
        self.placement.precompile(gpu, |kernels, gpu| self.plan(kernels, gpu))
    }

    fn plan(&self, kernels: &mut Kernels, gpu: &Gpu) -> cuda::Plan {
        let half = self.model.half.expect("a model for CUDA is 16-bit");
        cuda::Plan::new(kernels, gpu, &self.model.architecture, half, self.max_tokens)
    }

    fn carve(&self, arena: &mut Arena) -> (Staging, Scratch) {
        let (architecture, tokens, sequences) = (&self.model.architecture, self.max_tokens, self.max_sequences);
        let staging = Staging {
            token_ids: arena.take(tokens),
            offsets: arena.take(sequences + 1),
            pooled: arena.take(sequences * architecture.hidden),
            status: arena.take(1),
        };
        let scratch = match self.model.half {
            None => Scratch::Cpu(cpu::Workspace::carve(arena, architecture, tokens)),
            Some(_) => Scratch::Cuda(cuda::Workspace::carve(arena, architecture, tokens, sequences)),
        };
        (staging, scratch)
    }
}

impl Engine {
    /// # Safety
    /// `workspace` must be [`Settings::workspace_size`] aligned bytes of the model's device, free for each call.
    pub unsafe fn new(settings: Settings, workspace: Buffer<u8>) -> Result<Self> {
        let (model, loaded) = (&settings.model, settings.model.loaded()?);
        check_disjoint(&[("the weight buffer", loaded.weights), ("workspace", workspace)])?;
        loaded.device.check_buffers(&[("workspace", workspace)], Stream::PER_THREAD)?;
        let threads = Threads::new(settings.placement.max_threads)?;
        let (staging, scratch) = settings.carve(&mut Arena::at(workspace));
        let (weights, architecture) = (&mut Arena::at(loaded.weights), &model.architecture);
        let backend = match (scratch, &loaded.device) {
            (Scratch::Cpu(workspace), ..) => {
                Backend::Cpu(cpu::Encoder { weights: cpu::Weights::carve(weights, architecture), workspace })
            }
            (Scratch::Cuda(workspace), Device::Cuda(context)) => {
                let program =
                    settings.placement.load(context.clone(), &threads, |kernels, gpu| settings.plan(kernels, gpu))?;
                Backend::Cuda(
                    cuda::Encoder { weights: cuda::Weights::carve(weights, architecture), workspace },
                    program.into(),
                )
            }
            (Scratch::Cuda(_), ..) => unreachable!("a 16-bit model is loaded on CUDA"),
        };
        Ok(Self { settings, threads, staging, workspace, backend })
    }

    /// Checks that the named buffers overlap neither each other nor the engine's.
    pub fn check_apart(&self, buffers: &[(&str, Buffer<u8>)]) -> Result {
        let [weights, workspace] = self.own_buffers()?;
        buffers.iter().try_for_each(|&buffer| check_disjoint(&[weights, workspace, buffer]))?;
        check_disjoint(buffers)
    }

    fn own_buffers(&self) -> Result<[(&'static str, Buffer<u8>); 2]> {
        Ok([("the weight buffer", self.settings.model.loaded()?.weights), ("the workspace", self.workspace)])
    }

    /// Checks the host's buffers against each other, the engine's and the device, then runs the pass.
    ///
    /// # Safety
    /// The buffers must be aligned, lie within the engine's capacities, and stay valid until the work is done.
    pub unsafe fn forward(&self, call: &Forward, stream: Stream) -> Result {
        let or_empty = |buffer: Option<Buffer<u8>>| buffer.unwrap_or(Buffer::new(0, 0));
        let buffers = [
            ("token_ids", call.token_ids.bytes()),
            ("offsets", call.batch.offsets.bytes()),
            ("token_embeddings", or_empty(call.token_embeddings.map(Buffer::bytes))),
            ("pooled", or_empty(call.pooled.map(Buffer::bytes))),
            ("status", or_empty(call.batch.status.map(Buffer::bytes))),
        ];
        let device = &self.settings.model.loaded()?.device;
        device.check_buffers(&self.own_buffers()?, stream)?;
        device.check_buffers(&buffers, stream)?;
        self.check_apart(&buffers)?;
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
