//! `flux_blocks_`: either kind of block over the host's weights, with finished modulations.

use crate::abi::buffers::buffer;
use crate::abi::convert::{self, Named, flag};
use crate::abi::inlay::library::inlay_runtime;
use crate::abi::ssb::engine::{Input, WEIGHT_FORMATS, linear};
use crate::cuda::Stream;
use crate::host::{Buffer, Precision, Result, Uses, in_range};
use crate::models::flux::FLUX1;
use crate::models::flux::blocks::{
    Blocks, DOUBLE, DOUBLE_TERMS, LentBlocks, LentStream, MODULATION, POSITIONS, SINGLE, SINGLE_TERMS, TERMS, VEC,
};
use crate::ops::Operand;
use crate::ops::linear::lent::{Block, HEAD, HostMatrices, HostMatrix};
use crate::ops::linear::streams::{LENGTHS, Lengths};
use crate::program::{Call, Engine, Settings};
use smallvec::{SmallVec, smallvec};
use std::ffi::c_void;

pub(super) const MOST_TOKENS: usize = 1 << 20;
const LARGEST_BATCH: usize = 1 << 16;

handle! {
    /// Runs double-stream and single-stream blocks. It holds no weights, so one serves a whole model. One call at a
    /// time.
    flux_blocks(blocks) = Engine<LentBlocks>
}

c_struct! {
    struct flux_blocks_config filled by flux_blocks_config_init(config) {
        /// An `inlay_device_kind`. No default.
        device: i32,
        /// The GPU whose primary context is used when there is no other. Default: 0.
        device_index: i32,
        /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
        context: *mut c_void,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens in one item of a batch, text and image; up to 1,048,576. Default: 4,608.
        max_tokens: i64 = 4608,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
        /// An `inlay_precision`, BF16 (the default), F16, or on the CPU F32: the type of weights that are not FP8, of
        /// biases and of norm scales.
        precision: i32,
        /// 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
        widen_fp8: i32,
        /// Up to 64. The hidden size is 128 times this. Default: 24.
        heads: i32 = (FLUX1.hidden / HEAD) as i32,
        /// A multiple of 128, up to 32,768. Default: 12,288.
        mlp_size: i32 = FLUX1.mlp as i32,
        /// 1 computes attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
        attention_8bit: i64,
    }
}

/// A linear layer that the host lends for one call. In one call, all are in FP8 or none is.
#[repr(C)]
pub struct flux_linear {
    /// `[outputs][inputs]`, as PyTorch stores it.
    pub weight: *const c_void,
    /// NULL, or for a layer that makes q, k and v, the rows of k and of v apart. `weight` then has only those of q.
    pub key_weight: *const c_void,
    pub value_weight: *const c_void,
    /// With those two, the rest of a single-stream block's `linear1`.
    pub mlp_weight: *const c_void,
    /// Read only in FP8: one, or `[outputs]`.
    pub scale: *const f32,
    /// `[outputs]`
    pub bias: *const c_void,
    /// An `ssb_weight_format`.
    pub format: i64,
}

/// The text's or the image's part of a double-stream block.
#[repr(C)]
pub struct flux_stream {
    /// At least 1.
    pub length: i64,
    /// `[batch][length][hidden]`: bf16 on CUDA, and f32 on the CPU.
    pub x: *const c_void,
    /// Receives the same. It may be `x`, and must overlap nothing else.
    pub out: *mut c_void,
    /// `[batch][6][hidden]`: shift, scale and gate for attention, and then for the MLP.
    pub modulation: *const f32,
    /// `[128]`, as is `key_norm`.
    pub query_norm: *const c_void,
    pub key_norm: *const c_void,
    /// `[3 * hidden][hidden]`
    pub qkv: flux_linear,
    /// `[hidden][hidden]`
    pub projection: flux_linear,
    /// `[mlp_size][hidden]`
    pub mlp_in: flux_linear,
    /// `[hidden][mlp_size]`
    pub mlp_out: flux_linear,
}

c_struct! {
    /// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until
    /// the work is done. The two lengths together are at most `max_tokens`.
    struct flux_double_args filled by flux_double_args_init(args) {
        /// Up to 65,536. The items run one after another. Default: 1.
        batch: i64 = 1,
        /// `[tokens][64][2]`, or with `positions_per_item` `[batch][tokens][64][2]`: the cosine and sine by which each
        /// adjacent pair of a head's channels rotates. The text's tokens come first.
        positions: *const f32,
        /// 1 or 0. Default: 0.
        positions_per_item: i64,
        text: flux_stream,
        image: flux_stream,
    }
}

c_struct! {
    /// Fields are as those of `flux_double_args` and `flux_stream`.
    struct flux_single_args filled by flux_single_args_init(args) {
        batch: i64 = 1,
        length: i64,
        x: *const c_void,
        out: *mut c_void,
        /// `[batch][3][hidden]`: shift, scale and gate.
        modulation: *const f32,
        positions: *const f32,
        positions_per_item: i64,
        query_norm: *const c_void,
        key_norm: *const c_void,
        /// `[3 * hidden + mlp_size][hidden]`: the rows of q, k, v and the MLP.
        linear1: flux_linear,
        /// `[hidden][hidden + mlp_size]`
        linear2: flux_linear,
    }
}

c_struct! {
    /// Pointers are as those of `flux_double_args`.
    struct flux_blocks_modulate_args filled by flux_blocks_modulate_args_init(args) {
        /// Up to 65,536. Default: 1.
        batch: i64 = 1,
        /// bf16 `[batch][hidden]`, on either device: the time and guidance embedding, before SiLU.
        vec: *const c_void,
        /// Receives `[batch][6][hidden]`, as `flux_stream.modulation` takes it.
        out: *mut f32,
        /// `[6 * hidden][hidden]`
        matrix: flux_linear,
    }
}

fn settings(config: &flux_blocks_config) -> Result<Settings<LentBlocks>> {
    let (mut placement, widen_fp8) = (placement!(config), flag(named!(config.widen_fp8))?);
    placement.limits.portable |= widen_fp8;
    let precision = convert::precision(named!(config.precision), &[])?;
    ensure!(
        placement.is_cpu() || precision != Precision::F32,
        Unsupported,
        "config.precision is F32, which only the CPU has; choose BF16 or F16"
    );
    let hidden = in_range("config.heads", config.heads, 1, 64)? * HEAD;
    let mlp = convert::multiple(named!(config.mlp_size), 128, 32768)?;
    let blocks = Blocks::new([hidden, mlp], precision, widen_fp8, flag(named!(config.attention_8bit))?);
    let tokens = in_range("config.max_tokens", config.max_tokens, 2, MOST_TOKENS)?;
    Ok(Settings { description: LentBlocks { blocks, tokens }, placement })
}

struct NamedLinear {
    weight: Input,
    later: [Input; 3],
    scale: Named<*const f32>,
    bias: Input,
    format: Named<i64>,
}

struct NamedStream {
    x: Input,
    out: Named<*mut c_void>,
    modulation: Named<*const f32>,
    gains: [Input; 2],
    linears: SmallVec<[NamedLinear; 4]>,
}

/// A stream's fields and those of its linear layers, each with its name.
macro_rules! named_stream {
    ($stream:tt: $($linear:ident),+) => {
        NamedStream {
            x: named_stream!(@field $stream x),
            out: named_stream!(@field $stream out),
            modulation: named_stream!(@field $stream modulation),
            gains: [named_stream!(@field $stream query_norm), named_stream!(@field $stream key_norm)],
            linears: smallvec![$(NamedLinear {
                weight: named_stream!(@field $stream $linear weight),
                later: [
                    named_stream!(@field $stream $linear key_weight),
                    named_stream!(@field $stream $linear value_weight),
                    named_stream!(@field $stream $linear mlp_weight),
                ],
                scale: named_stream!(@field $stream $linear scale),
                bias: named_stream!(@field $stream $linear bias),
                format: named_stream!(@field $stream $linear format),
            }),+],
        }
    };
    (@field ($args:ident $(. $part:ident)*) $($field:ident)+) => {
        (concat!("args" $(, ".", stringify!($part))* $(, ".", stringify!($field))+), $args$(.$part)*$(.$field)+)
    };
}

/// Only the first of a stream's layers `may_be_apart`.
fn matrix(
    uses: &mut Uses,
    given: &NamedLinear,
    shape: [usize; 2],
    plain: Operand,
    may_be_apart: bool,
) -> Result<HostMatrix> {
    let &NamedLinear { weight, later, scale, bias, format } = given;
    let format = WEIGHT_FORMATS[in_range(format.0, format.1, 0, WEIGHT_FORMATS.len() - 1)?];
    let apart = later.iter().find(|(_, rows)| !rows.is_null());
    if let Some((name, _)) = apart {
        ensure!(may_be_apart, InvalidArgument, "{name} is given, but that layer makes no k or v; pass NULL");
    }
    linear(uses, shape, (format, plain.bytes()), (weight, scale, Some(bias)), apart.and(Some(later)))
}

/// A stream's buffers, for the whole batch.
struct Checked {
    names: LentStream,
    x: Buffer<u8>,
    out: Buffer<u8>,
    modulation: Buffer<f32>,
    gains: [Buffer<u8>; 2],
    matrices: HostMatrices,
}

/// Runs a block, whose streams have so many tokens, matrices of these `shapes` and so many `terms` of modulation.
unsafe fn run(
    engine: &Engine<LentBlocks>,
    (batch, positions, per_item): (i64, *const f32, i64),
    streams: &[(LentStream, NamedStream, usize)],
    (shapes, terms): (&[[usize; 2]], usize),
    stream: Stream,
) -> Result {
    let (Blocks { block: Block { hidden, .. }, plain, .. }, mut uses) = (engine.description.blocks, engine.uses());
    let batch = in_range("args.batch", batch, 1, LARGEST_BATCH)?;
    let tokens: usize = streams.iter().map(|&(.., length)| length).sum();
    let tables = if flag(("args.positions_per_item", per_item))? { batch } else { 1 };
    let table = uses.input::<f32>(("args.positions", positions), tables * tokens * HEAD, 16)?;
    let (value_bytes, first_format) = (if engine.threads().is_some() { 4 } else { 2 }, streams[0].1.linears[0].format);
    let mut checked = SmallVec::<[Checked; 2]>::new();
    for (names, given, length) in streams {
        let (bytes, mut matrices) = (batch * length * hidden * value_bytes, HostMatrices::new());
        for (index, (linear, &shape)) in given.linears.iter().zip(shapes).enumerate() {
            matrices.push(matrix(&mut uses, linear, shape, plain, index == 0)?);
            let ((name, format), (first_name, first)) = (linear.format, first_format);
            ensure!(
                (format == 0) == (first == 0),
                InvalidArgument,
                "{name} is {format}, but {first_name} is {first}; give all of a block's weights in FP8, or none"
            );
        }
        let [query, key] = given.gains.map(|gain| uses.input(gain, HEAD * plain.bytes(), 16));
        checked.push(Checked {
            names: *names,
            x: uses.input(given.x, bytes, 16)?,
            out: uses.overwrite(given.out.0, buffer(given.out, bytes, 16)?, &[given.x.0]),
            modulation: uses.input(given.modulation, batch * terms * hidden, 16)?,
            gains: [query?, key?],
            matrices,
        });
    }
    let lengths = Lengths { text: streams[0].2, generated: tokens - streams[0].2 };
    for item in 0..batch {
        let own = |all: Buffer<u8>| all.part(item * (all.len / batch), all.len / batch);
        let table = if tables == 1 { table.bytes() } else { own(table.bytes()) };
        let mut call = Call::new(tokens, 1).with(LENGTHS, &lengths).with_buffer(POSITIONS, table);
        for Checked { names, x, out, modulation, gains, matrices } in &checked {
            call = call
                .with_buffer(names.x, own(*x))
                .with_buffer(names.out, own(*out))
                .with_buffer(names.modulation.cast(), own(modulation.bytes()))
                .with_buffer(names.gains[0], gains[0])
                .with_buffer(names.gains[1], gains[1])
                .with(names.matrices, matrices);
        }
        // SAFETY: the caller's promise; counts and alignments were checked.
        unsafe { engine.run(&call, &uses, stream) }?;
    }
    Ok(())
}

unsafe fn double(engine: &Engine<LentBlocks>, args: &flux_double_args, stream: Stream) -> Result {
    let LentBlocks { blocks, tokens } = engine.description;
    let text = in_range("args.text.length, which config.max_tokens bounds,", args.text.length, 1, tokens - 1)?;
    let name = "args.image.length, which config.max_tokens less the text's length bounds,";
    let image = in_range(name, args.image.length, 1, tokens - text)?;
    let streams = [
        (DOUBLE[0], named_stream!((args.text): qkv, projection, mlp_in, mlp_out), text),
        (DOUBLE[1], named_stream!((args.image): qkv, projection, mlp_in, mlp_out), image),
    ];
    let common = (args.batch, args.positions, args.positions_per_item);
    // SAFETY: the caller's promise.
    unsafe { run(engine, common, &streams, (&blocks.double_shapes(), DOUBLE_TERMS), stream) }
}

unsafe fn single(engine: &Engine<LentBlocks>, args: &flux_single_args, stream: Stream) -> Result {
    let LentBlocks { blocks, tokens } = engine.description;
    let length = in_range("args.length, which config.max_tokens bounds,", args.length, 1, tokens)?;
    let streams = [(SINGLE, named_stream!((args): linear1, linear2), length)];
    let common = (args.batch, args.positions, args.positions_per_item);
    // SAFETY: the caller's promise.
    unsafe { run(engine, common, &streams, (&blocks.single_shapes(), SINGLE_TERMS), stream) }
}

unsafe fn modulate(engine: &Engine<LentBlocks>, args: &flux_blocks_modulate_args, stream: Stream) -> Result {
    let (Blocks { block: Block { hidden, .. }, plain, .. }, mut uses) = (engine.description.blocks, engine.uses());
    ensure!(plain != Operand::F32, Unsupported, "config.precision is F32, but this call needs BF16 or F16");
    let (batch, outputs) = (in_range("args.batch", args.batch, 1, LARGEST_BATCH)?, DOUBLE_TERMS * hidden);
    let given = NamedLinear {
        weight: named!(args.matrix.weight),
        later: [named!(args.matrix.key_weight), named!(args.matrix.value_weight), named!(args.matrix.mlp_weight)],
        scale: named!(args.matrix.scale),
        bias: named!(args.matrix.bias),
        format: named!(args.matrix.format),
    };
    let matrix = matrix(&mut uses, &given, [outputs, hidden], plain, false)?;
    let vec = uses.input::<u8>(named!(args.vec), batch * hidden * plain.bytes(), 16)?;
    let out = uses.output::<f32>(named!(args.out), batch * outputs, 16)?.bytes();
    for item in 0..batch {
        let own = |all: Buffer<u8>| all.part(item * (all.len / batch), all.len / batch);
        let call = Call::new(1, 1).with_buffer(VEC, own(vec)).with_buffer(TERMS, own(out)).with(MODULATION, &matrix);
        // SAFETY: the caller's promise; counts and alignments were checked.
        unsafe { engine.run(&call, &uses, stream) }?;
    }
    Ok(())
}

engine_exports! {
    flux_blocks(blocks) from flux_blocks_config {
        workspace_size: flux_blocks_workspace_size,
        precompile: flux_blocks_precompile,
        create: flux_blocks_create,
        destroy: flux_blocks_destroy,
    }
}

compute_exports! {
    flux_blocks(blocks) with flux_double_args {
        /// Runs one double-stream block. On CUDA it only enqueues, so it can be captured in a graph.
        flux_blocks_double: double,
    }
    with flux_single_args {
        /// The same for a single-stream block.
        flux_blocks_single: single,
    }
    with flux_blocks_modulate_args {
        /// Makes the modulation of one stream of a double-stream block, SiLU(vec)·Wᵀ + b, for a host that cannot
        /// multiply by a matrix in FP8. It only enqueues too.
        flux_blocks_modulate: modulate,
    }
}
