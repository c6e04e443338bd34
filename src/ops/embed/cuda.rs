//! The work list of the batch, and then kernels/embed/normed.cu.

use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::{Buffer, Result};
use crate::ops::Operand;
use crate::ops::norm::{LayerNorm, NormWeights};
use crate::ops::residual::{Chain, FirstInput, ResidualStream, Stack, Stream, Successor, TOKENS_PER_BLOCK};
use crate::ops::sequences::{Packed, Sequence, Tile};
use crate::program::{Builder, Value};
use crate::weights::Affine;

device_struct! {
    struct EmbedParams {
        token_ids: Ptr<i32>,
        table: Ptr<u8>,
        gain: Ptr<f32>,
        bias: Ptr<f32>,
        tiles: Ptr<Tile>,
        sequences: Ptr<Sequence>,
        stream: ResidualStream,
        first_input: Ptr<Half>,
        positions: Ptr<i32>,
        status: Ptr<u32>,
        vocabulary: u32,
        epsilon: f32,
    }
}

pub fn embed(
    b: &mut Builder,
    ids: Value<i32>,
    packed: Packed,
    table: Affine,
    norm: LayerNorm,
    stack: Stack,
) -> Result<Chain> {
    let (stream, vocabulary) = (Stream::new(b, stack)?, table.outputs as u32);
    let (table, weights) = (load_table(b, table, stack.operand), NormWeights::load(b, &norm));
    let first_input = stream.stored(b, stack.hidden);
    packed.check_on_cuda(b, stream);
    b.step().reads(packed).writes(packed.skips()).writes(stream).writes(first_input).launch(move |kernels, gpu| {
        let plan = stream.by_tile(gpu, |class, tiles| {
            let spec = stream.specialise(KernelSpec::new("mbert_embed", "embed/normed.cu", 32 * TOKENS_PER_BLOCK, 0));
            kernels.add(
                spec.define("MIXED", u8::from(class.is_mixed())).define("TILE", tiles.tokens).using::<EmbedParams>(),
            )
        });
        move |frame, launcher| {
            let (tile, &kernel) = plan.of(frame);
            let list = packed.list(frame, tile);
            let params = EmbedParams {
                token_ids: frame.ptr(ids),
                table: table.into(),
                gain: weights.gain.into(),
                bias: weights.bias.into(),
                tiles: list.tiles.into(),
                sequences: list.sequences.into(),
                stream: stream.params(frame),
                first_input: frame.ptr(first_input),
                positions: frame.ptr(stream.positions),
                status: frame.ptr(packed.batch.status),
                vocabulary,
                epsilon: weights.epsilon,
            };
            // SAFETY: the frame's promise. The kernel bounds the ids, and the list keeps it within the call's tokens.
            unsafe { launcher.launch(kernel, list.tiles.len * tile / TOKENS_PER_BLOCK, arguments!(&params)) }
        }
    });
    let first = Some(FirstInput { values: first_input, norm: norm.tensor });
    Ok(Chain { stream, first, awaited: Successor::default() })
}

fn load_table(b: &mut Builder, tensor: Affine, operand: Operand) -> Buffer<u8> {
    // No product reads the table, so TF32 leaves it as it is.
    let stored = if operand == Operand::Tf32 { Operand::F32 } else { operand.stored() };
    let table = b.weight(tensor.outputs * tensor.inputs * stored.bytes());
    b.load_pieces(tensor.pieces(), move |loader, rows| {
        let values = tensor.values_of(rows);
        let target = table.part(values.start * stored.bytes(), values.len() * stored.bytes());
        if let Operand::Half(half) = stored
            && let Some(bits) = tensor.read_if_stored_as(half.precision(), rows)?
        {
            return loader.write(target.cast(), &bits);
        }
        loader.write(target, &stored.round_checked(&tensor.name, &tensor.read_rows(rows.clone())?.weight)?)
    });
    table
}
