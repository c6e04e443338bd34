//! The encoder on CUDA: five kernels a layer, and two at either end.

mod plan;
mod weights;

pub use plan::Plan;
pub use weights::Weights;

use super::Forward;
use super::architecture::Architecture;
use crate::cuda::Launcher;
use crate::cuda::params::Half;
use crate::error::Result;
use crate::memory::{Arena, Buffer};
use crate::ops::attention::Sequences;
use crate::ops::packing::WorkList;
use plan::{EmbedParams, LinearParams, OutputParams, SLICE, TOKENS_PER_BLOCK};

pub fn check_supported(architecture: &Architecture) -> Result {
    ensure!(
        architecture.hidden.is_multiple_of(64),
        Unsupported,
        "hidden_size is {}, but CUDA needs a multiple of 64; use the CPU device",
        architecture.hidden
    );
    Ok(())
}

/// The MLP's width as the products need it. The weights of the added channels are zero.
fn padded_intermediate(architecture: &Architecture) -> usize {
    architecture.intermediate.next_multiple_of(64)
}

/// kernels/mbert/residual.cuh describes the first three.
pub struct Workspace {
    residual: Buffer<f32>,
    narrow: Buffer<Half>,
    squares: Buffer<f32>,
    positions: Buffer<i32>,
    /// q, k and v; then the MLP's gated values; after the last layer, the partial results of pooling.
    wide: Buffer<Half>,
    attended: Buffer<Half>,
    list: WorkList,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, architecture: &Architecture, tokens: usize, sequences: usize) -> Self {
        let hidden = architecture.hidden;
        let partials = (tokens / SLICE + sequences) * hidden * size_of::<f32>() / size_of::<Half>();
        Self {
            residual: arena.take(tokens.next_multiple_of(16) * hidden),
            narrow: arena.take(tokens * hidden),
            squares: arena.take(tokens * hidden / 32),
            positions: arena.take(tokens),
            wide: arena.take(partials.max(tokens * padded_intermediate(architecture).max(3 * hidden))),
            attended: arena.take(tokens * hidden),
            list: WorkList::carve(arena, tokens, sequences),
        }
    }
}

pub struct Encoder {
    pub weights: Weights,
    pub workspace: Workspace,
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
        let (Self { weights, workspace: w }, tokens) = (self, call.batch.tokens);
        let (products, tiled) = plan.choose(tokens, call.batch.sequences());
        // SAFETY: the caller's promise. Each kernel gets the struct that the plan declared to it, and the workspace
        // was carved for these capacities. The work list is three kernels old when attention first reads it.
        unsafe {
            let list = tiled.packer.launch(launcher, &call.batch, w.list)?;
            let output = OutputParams {
                residual: w.residual.into(),
                gain: weights.final_norm.into(),
                tiles: list.tiles.into(),
                sequences: list.sequences.into(),
                partials: w.wide.cast::<f32>().into(),
                token_embeddings: call.token_embeddings.into(),
                pooled: call.pooled.into(),
                status: call.batch.status.into(),
                pooling: call.summary.pooling as i32,
                normalise: call.summary.normalise.into(),
                epsilon: architecture.epsilon,
            };
            if tokens > 0 {
                let embed = EmbedParams {
                    token_ids: call.token_ids.into(),
                    table: weights.table.into(),
                    gain: weights.embedding_norm.into(),
                    tiles: list.tiles.into(),
                    sequences: list.sequences.into(),
                    residual: w.residual.into(),
                    narrow: w.narrow.into(),
                    positions: w.positions.into(),
                    status: call.batch.status.into(),
                    vocabulary: architecture.vocabulary as u32,
                    epsilon: architecture.epsilon,
                };
                launcher.launch(tiled.embed, list.tiles.len * tiled.tile / TOKENS_PER_BLOCK, arguments!(&embed))?;
                for (index, (layer, weights)) in architecture.layers.iter().zip(&weights.layers).enumerate() {
                    let into = |out: Buffer<Half>, normalise: bool| LinearParams {
                        out: out.into(),
                        residual: w.residual.into(),
                        squares: w.squares.into(),
                        positions: w.positions.into(),
                        normalise: normalise.into(),
                        epsilon: architecture.epsilon,
                        frequencies: layer.frequencies,
                    };
                    products.qkv.launch(launcher, w.narrow, weights.qkv, tokens, &into(w.wide, index > 0))?;
                    tiled.attention[index].launch(
                        launcher,
                        Sequences::Listed(&list),
                        tokens,
                        w.wide,
                        w.attended,
                        architecture.hidden,
                    )?;
                    products.attention_out.launch(
                        launcher,
                        w.attended,
                        weights.attention_out,
                        tokens,
                        &into(w.narrow, false),
                    )?;
                    products.mlp_in.launch(launcher, w.narrow, weights.mlp_in, tokens, &into(w.wide, true))?;
                    products.mlp_out.launch(launcher, w.wide, weights.mlp_out, tokens, &into(w.narrow, false))?;
                }
                launcher.launch(tiled.final_norm, list.tiles.len * tiled.tile / SLICE, arguments!(&output))?;
            }
            if call.pooled.is_some() {
                launcher.launch(plan.pool, list.sequences.len, arguments!(&output))?;
            }
        }
        Ok(())
    }
}
