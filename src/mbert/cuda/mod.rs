//! The encoder on CUDA: five kernels a layer, and a few at either end. The shortest calls take four, and long ones seven
//! in FP8 and nine in INT8.

mod bounds;
mod head;
mod layer;
mod matrix;
mod plan;
mod short_attention;
mod weights;

pub use plan::Plan;
pub use weights::Weights;

use super::architecture::Architecture;
use super::{Forward, Model};
use crate::cuda::Launcher;
use crate::cuda::params::{Half, Ptr};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::ops::operand::Operand;
use crate::ops::sequences::packing::WorkList;
use plan::{EmbedParams, OutputParams, ResidualStream, SLICE, TOKENS_PER_BLOCK, most_mixed_tokens};
use short_attention::ShortAttention;

pub fn check_supported(architecture: &Architecture) -> Result {
    ensure!(
        architecture.hidden.is_multiple_of(64),
        Unsupported,
        "hidden_size is {}, but CUDA needs a multiple of 64; use the CPU device",
        architecture.hidden
    );
    Ok(())
}

/// kernels/residual/stream.cuh describes the first four. What a precision has no use for is empty.
pub struct Workspace {
    narrow: Buffer<Half>,
    remainder: Buffer<u8>,
    moments: Buffer<f32>,
    /// Where it has 8 bits, it then takes attention's result, and keeps its padding.
    normed: Buffer<u8>,
    positions: Buffer<i32>,
    /// q, k and v; then the MLP's gated values; after the last layer, the partial results of pooling.
    wide: Buffer<Half>,
    attended: Buffer<Half>,
    /// The gated values in 8 bits.
    gated: Buffer<u8>,
    /// In 8 bits, each token's largest input to each of a layer's products.
    largest: [Buffer<f32>; 4],
    list: WorkList,
    head_rows: [Buffer<f32>; 2],
}

impl Workspace {
    pub fn carve(arena: &mut Arena, model: &Model, operand: Operand, tokens: usize, sequences: usize) -> Self {
        let (hidden, intermediate) = (model.architecture.hidden, operand.padded(model.architecture.intermediate));
        let stored = |width| tokens * operand.stored().elements(width);
        let (plain, quantised) = if operand.is_quantised() { (0, tokens) } else { (tokens, 0) };
        let mixed = quantised.min(most_mixed_tokens(operand));
        let partials = Operand::F32.elements((tokens / SLICE + sequences) * hidden);
        Self {
            narrow: arena.take(stored(hidden)),
            remainder: arena.take(if operand.bytes() == 2 { tokens.next_multiple_of(16) * hidden } else { 0 }),
            moments: arena.take((plain + 2 * mixed) * hidden / 32),
            normed: arena.take((quantised * operand.padded(hidden)).max(mixed * hidden * size_of::<Half>())),
            positions: arena.take(tokens),
            wide: arena.take(partials.max(stored(intermediate.max(3 * hidden)))),
            attended: arena.take(stored(hidden)),
            gated: arena.take(quantised * intermediate),
            largest: [(); 4].map(|()| arena.take(quantised)),
            list: WorkList::carve(arena, tokens, sequences),
            head_rows: model.carve_head_rows(arena, tokens, sequences),
        }
    }

    /// For the norm before a layer's product of that number.
    fn stream(&self, product: usize) -> ResidualStream {
        ResidualStream {
            narrow: self.narrow.into(),
            remainder: self.remainder.into(),
            normed: self.normed.into(),
            normed_largest: self.largest[product].into(),
            largest: self.largest[(product + 1) % 4].into(),
        }
    }
}

pub struct Encoder {
    pub weights: Weights,
    pub workspace: Workspace,
}

/// What all stages of one call share.
struct Pass<'a> {
    weights: &'a Weights,
    workspace: &'a Workspace,
    architecture: &'a Architecture,
    plan: &'a Plan,
    call: &'a Forward<'a>,
    class: &'a plan::Class,
    short_attention: Option<&'a ShortAttention>,
    tiled: &'a plan::Tiled,
    list: WorkList,
}

impl Encoder {
    /// # Safety
    /// All buffers must be disjoint device memory, within the capacities, that stays valid until the work is done.
    pub unsafe fn forward(
        &self,
        plan: &Plan,
        launcher: &mut Launcher,
        architecture: &Architecture,
        call: &Forward,
    ) -> Result {
        let Self { weights, workspace } = self;
        let (class, tiled) = plan.choose(call.batch.tokens, call.batch.sequences());
        let short_attention = class.products.short_attention.as_ref().filter(|_| launcher.allows_large_clusters());
        // SAFETY: the caller's promise. The work list is at least two kernels old when attention first reads it.
        unsafe {
            let list = tiled.packer.launch(launcher, &call.batch, workspace.list)?;
            let pass = Pass { weights, workspace, architecture, plan, call, class, short_attention, tiled, list };
            if call.batch.tokens > 0 {
                pass.embed(launcher)?;
                (0..architecture.layers.len()).try_for_each(|index| pass.layer(launcher, index))?;
            }
            pass.finish(launcher)
        }
    }
}

/// # Safety
/// For each stage, as for [`Encoder::forward`].
impl Pass<'_> {
    unsafe fn embed(&self, launcher: &mut Launcher) -> Result {
        let Self { weights, workspace, architecture, call, tiled, list, .. } = *self;
        let params = EmbedParams {
            token_ids: call.token_ids.into(),
            table: weights.table.into(),
            gain: weights.embedding_norm.gain.into(),
            bias: weights.embedding_norm.bias.into(),
            tiles: list.tiles.into(),
            sequences: list.sequences.into(),
            stream: workspace.stream(0),
            first_input: self.first_input().into(),
            positions: workspace.positions.into(),
            status: call.batch.status.into(),
            vocabulary: architecture.vocabulary as u32,
            epsilon: architecture.epsilon,
        };
        // SAFETY: the caller's promise; the kernel gets the struct that the plan declared to it.
        unsafe { launcher.launch(tiled.embed, list.tiles.len * tiled.tile / TOKENS_PER_BLOCK, arguments!(&params)) }
    }

    /// The last norm runs once for each way of pooling. The first run also writes the host's token embeddings.
    unsafe fn finish(&self, launcher: &mut Launcher) -> Result {
        let Self { weights, workspace: w, architecture, plan, call, tiled, list, .. } = *self;
        let (hidden, slices) = (architecture.hidden, list.tiles.len * tiled.tile / SLICE);
        let base = OutputParams {
            stream: w.stream(0),
            gain: weights.final_norm.gain.into(),
            bias: weights.final_norm.bias.into(),
            tiles: list.tiles.into(),
            sequences: list.sequences.into(),
            partials: w.wide.cast::<f32>().into(),
            token_embeddings: Ptr::default(),
            pooled: Ptr::default(),
            status: call.batch.status.into(),
            pooled_stride: 0,
            pooling: 0,
            skip: 0,
            epsilon: architecture.epsilon,
        };
        let (mut for_host, input) = (call.token_embeddings, w.head_rows[0]);
        // SAFETY: the caller's promise; each kernel gets the struct that the plan declared to it.
        unsafe {
            let only_tokens = |launcher: &mut Launcher, out: Buffer<f32>| {
                let params = OutputParams { token_embeddings: out.into(), ..base };
                launcher.launch(tiled.final_norm, slices, arguments!(&params))
            };
            for output in call.outputs.iter().flatten() {
                if output.head.is_per_token() {
                    only_tokens(launcher, input)?;
                }
                for (index, pooling) in output.head.poolings_for(output.summary).enumerate() {
                    let params = OutputParams {
                        token_embeddings: for_host.take().into(),
                        pooled: input.part(index * hidden, hidden).into(),
                        pooled_stride: output.head.widths[0] as i32,
                        pooling: pooling as i32,
                        skip: output.summary.skip as i32,
                        ..base
                    };
                    launcher.launch(tiled.final_norm, slices, arguments!(&params))?;
                    launcher.launch(plan.pool, list.sequences.len, arguments!(&params))?;
                }
                let steps = &weights.heads[output.task as usize];
                plan.heads.launch(launcher, output, steps, (&call.batch, &list, tiled.tile), w.head_rows)?;
            }
            for_host.map_or(Ok(()), |out| only_tokens(launcher, out))
        }
    }
}
