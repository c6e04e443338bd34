//! From a prompt to pixels: the four models, what passes between them, and the order of their calls.

mod generate;
mod part;

pub use generate::{Pixels, Request};
pub use part::Stage;

use super::{Model, TextModel, vae};
use crate::cuda::Gpu;
use crate::device::{Device, Target};
use crate::host::{Arena, Buffer, Result, check_disjoint};
use crate::models::flux::transformer::Transformer;
use crate::models::flux::vae::Decoder;
use crate::models::flux::{self, Scheduler};
use crate::models::text_encoders::{Encoder, TextEncoder};
use crate::weights::Residence;
use part::{Needs, Part};
use std::sync::Arc;

/// A checked config.
pub struct Plan {
    pub clip: Arc<TextModel>,
    pub t5: Arc<TextModel>,
    pub transformer: Arc<Model>,
    pub vae: Arc<vae::Model>,
    pub scheduler: Scheduler,
    pub stage: Stage,
    /// An image's width times its height.
    pub max_pixels: usize,
    pub max_text_tokens: usize,
    pub max_steps: usize,
    pub attention_8bit: bool,
}

/// What lasts from one part's turn to another's.
struct Carried {
    ids: Buffer<i32>,
    pooled: Buffer<f32>,
    text: Buffer<f32>,
    modulations: Buffer<f32>,
    latent: Buffer<f32>,
    pixels: Buffer<u8>,
    status: Buffer<u32>,
}

pub struct Pipeline {
    pub plan: Plan,
    device: Device,
    workspace: Buffer<u8>,
    carried: Carried,
    clip: Part<Encoder>,
    t5: Part<Encoder>,
    /// If the parts take turns, the modulations have one of their own. That saves 27% of the transformer's room.
    modulations: Option<Part<Transformer>>,
    transformer: Part<Transformer>,
    vae: Part<Decoder>,
}

impl Plan {
    /// Refuses models that do not fit together.
    pub fn checked(self) -> Result<Self> {
        let (flux::Model { sizes, has_blocks, has_modulations, .. }, vae) =
            (&self.transformer.model, &self.vae.decoder.checkpoint);
        for (name, model, kind, width) in [
            ("config.clip", &self.clip, TextEncoder::Clip, sizes.pooled),
            ("config.t5", &self.t5, TextEncoder::T5, sizes.text),
        ] {
            let (own, hidden) = (model.kind().name(), model.sizes().hidden);
            ensure!(model.kind() == kind, InvalidArgument, "{name} is a model of {own}; pass one of {}", kind.name());
            ensure!(
                hidden == width,
                InvalidArgument,
                "{name} is {hidden} wide, but config.transformer takes {width}; use the parts of one pipeline"
            );
            model.tokenizer(name)?;
        }
        ensure!(
            *has_blocks && *has_modulations,
            InvalidArgument,
            "config.transformer has only some of its parts; open it with all"
        );
        ensure!(
            sizes.input == sizes.output,
            Unsupported,
            "config.transformer needs an image beside the prompt, as Fill, Canny and Depth do; run it with flux_engine_sample"
        );
        ensure!(
            4 * vae.latent_channels == sizes.output && vae.scale() <= 8,
            InvalidArgument,
            "config.vae has {} channels and enlarges {} times, but config.transformer needs {} and at most 8; use the \
             parts of one pipeline",
            vae.latent_channels,
            vae.scale(),
            sizes.output / 4
        );
        let tokens = self.latent_pixels() / 4;
        ensure!(
            tokens <= 1 << 18,
            InvalidArgument,
            "config.max_pixels makes {tokens} tokens with this VAE; the limit is {}",
            1 << 18
        );
        for (name, model) in self.residences() {
            let is_alike = matches!(model.target, Target::Cpu) == self.stage.placement.is_cpu();
            ensure!(
                is_alike,
                InvalidArgument,
                "{name} is for another device than config.transformer; open all for one"
            );
        }
        Ok(self)
    }

    pub fn workspace_size(&self) -> Result<usize> {
        Ok(Arena::measure(|arena| self.carve(arena)) + self.needs()?.bytes)
    }

    pub fn precompile(&self, gpu: Gpu) -> Result {
        self.encoders().into_iter().try_for_each(|encoder| self.stage.precompile(encoder, gpu))?;
        self.stage.precompile(self.transformer_with(true, true), gpu)?;
        self.stage.precompile(self.decoder(), gpu)
    }

    /// # Safety
    /// `workspace` must give at least as many aligned bytes of the device as it is asked for, free for each call.
    pub unsafe fn start(self, workspace: impl FnOnce(usize) -> Result<Buffer<u8>>) -> Result<Pipeline> {
        let (needs, workspace) = (self.needs()?, workspace(self.workspace_size()?)?);
        let device = self.device(workspace)?;
        device.check_lasting(&[("workspace", workspace)])?;
        let (arena, stage) = (&mut Arena::at(workspace), &self.stage);
        let (carried, memory) = (self.carve(arena), arena.take(needs.bytes));
        let threads = stage.placement.is_cpu().then(|| stage.placement.threads()?.with_scratch(needs.scratch_floats));
        let (threads, [clip, t5]) = (threads.transpose()?.map(Arc::new), self.encoders());
        let place = (&device, &threads);
        // SAFETY: the caller's promise. The memory serves the part that needs most, and they run one after the other.
        unsafe {
            let start = |transformer| stage.start((transformer, &self.transformer.residence), place, memory);
            Ok(Pipeline {
                clip: stage.start((clip, &self.clip.residence), place, memory)?,
                t5: stage.start((t5, &self.t5.residence), place, memory)?,
                modulations: stage.in_turn.then(|| start(self.transformer_with(false, true))).transpose()?,
                transformer: start(self.transformer_with(true, !stage.in_turn))?,
                vae: stage.start((self.decoder(), &self.vae.residence), place, memory)?,
                plan: self,
                device,
                workspace,
                carried,
            })
        }
    }

    fn residences(&self) -> [(&'static str, &Residence); 4] {
        [
            ("config.transformer", &self.transformer.residence),
            ("config.clip", &self.clip.residence),
            ("config.t5", &self.t5.residence),
            ("config.vae", &self.vae.residence),
        ]
    }

    /// The transformer's, on which any weights of the host's must all be.
    fn device(&self, workspace: Buffer<u8>) -> Result<Device> {
        if self.stage.in_turn {
            return Device::open(self.stage.placement.target);
        }
        let mut first: Option<&Device> = None;
        for (name, model) in self.residences() {
            let (device, weights) = model.loaded().map_err(|_| {
                error!(
                    InvalidArgument,
                    "{name} has no weights yet; call {}, or set config.load_in_turn", model.loading.call
                )
            })?;
            let is_alike = first.get_or_insert(device).is_same_as(device);
            ensure!(is_alike, InvalidArgument, "{name} is in another context than config.transformer; load all in one");
            check_disjoint(&[(name, *weights), ("workspace", workspace)])?;
        }
        Ok(first.expect("there are models").clone())
    }

    fn latent_pixels(&self) -> usize {
        self.max_pixels / self.vae.decoder.checkpoint.scale().pow(2)
    }

    fn encoders(&self) -> [Encoder; 2] {
        [(&self.clip, self.clip.usual_length()), (&self.t5, self.max_text_tokens)]
            .map(|(model, max_tokens)| Encoder { max_tokens, ..model.encoder.clone() })
    }

    fn transformer_with(&self, has_blocks: bool, has_modulations: bool) -> Transformer {
        Transformer {
            model: flux::Model { has_blocks, has_modulations, ..self.transformer.model.clone() },
            text_tokens: self.max_text_tokens,
            image_tokens: self.latent_pixels() / 4,
            widen_fp8: false,
            attention_8bit: self.attention_8bit,
        }
    }

    fn decoder(&self) -> Decoder {
        Decoder { checkpoint: self.vae.decoder.checkpoint.clone(), latent_pixels: self.latent_pixels() }
    }

    /// The most that any part has.
    fn needs(&self) -> Result<Needs> {
        let (stage, [clip, t5]) = (&self.stage, self.encoders());
        let all = [
            stage.needs(&clip)?,
            stage.needs(&t5)?,
            stage.needs(&self.transformer_with(false, true))?,
            stage.needs(&self.transformer_with(true, !stage.in_turn))?,
            stage.needs(&self.decoder())?,
        ];
        Ok(all.into_iter().fold(Needs::default(), |most, own| Needs {
            bytes: most.bytes.max(own.bytes),
            scratch_floats: most.scratch_floats.max(own.scratch_floats),
        }))
    }

    fn carve(&self, arena: &mut Arena) -> Carried {
        let sizes = self.transformer.model.sizes;
        Carried {
            ids: arena.take(self.max_text_tokens.max(self.clip.usual_length())),
            pooled: arena.take(sizes.pooled),
            text: arena.take(self.max_text_tokens * sizes.text),
            modulations: arena.take(self.max_steps * sizes.modulations()),
            latent: arena.take(self.latent_pixels() * sizes.output / 4),
            pixels: arena.take(3 * self.max_pixels),
            status: arena.take(1),
        }
    }
}
