//! The streams' products on CUDA. They are the kernels of a lent block, compiled with STREAMS.

use super::{Form, Inner, Matrix, Rows, Stream, counts};
use crate::cuda::{Gpu, Half, KernelSpec, Ptr, TensorMap};
use crate::host::{Buffer, Result};
use crate::ops::linear::gated_residual::{JoinParams, JoinRoundedParams};
use crate::ops::linear::gemm::{Gemm, Tiling};
use crate::ops::linear::heads_and_mlp::{self, Linear1Params};
use crate::ops::linear::lent::{Affine, Format, HEAD, HeadNorms, Qkv, Scaled};
use crate::program::{Builder, Frame, Value};

device_struct! {
    struct NormaliseStreams {
        x: [Ptr<Half>; 2],
        shift_scale: [Ptr<f32>; 2],
        operand: Ptr<Half>,
        token_scales: Ptr<f32>,
        stored_strips: Ptr<i32>,
        split: i32,
    }
}

device_struct! {
    struct Linear1Streams {
        streams: [Linear1Params; 2],
        split: i32,
    }
}

device_struct! {
    struct GatedParams {
        map: TensorMap,
        weights: Ptr<Half>,
        affine: Affine,
        token_scales: Ptr<f32>,
        /// Null for the bare product.
        x: Ptr<Half>,
        gate: Ptr<f32>,
        out: Ptr<Half>,
        /// The row of the input at which x and `out` start.
        first_token: i32,
    }
}

device_struct! {
    struct GatedStreams {
        streams: [GatedParams; 2],
        split: i32,
    }
}

pub(super) fn format(gpu: &Gpu, matrix: Matrix) -> Format {
    Format::new(gpu, matrix.block, matrix.shape, matrix.form == Form::Fp8)
}

fn for_each<const STREAMS: usize, T: Copy + Default>(make: impl Fn(usize) -> Result<T>) -> Result<[T; 2]> {
    Ok([make(0)?, if STREAMS == 2 { make(1)? } else { T::default() }])
}

/// The streams' rows, one below the other, in the format of the matrix that follows. It also clears `counter`.
pub fn modulated<const STREAMS: usize>(
    b: &mut Builder,
    streams: [Stream; STREAMS],
    matrix: Matrix,
    counter: Value<i32>,
) -> Scaled {
    let (tokens, hidden) = (b.capacity.tokens, matrix.shape[1]);
    let out = Scaled { values: b.value(tokens * hidden), scales: b.value(tokens) };
    let (x, terms) = (streams.map(|stream| stream.x), streams.map(|stream| stream.modulation));
    b.step().reads(x).reads(terms).writes(out).writes(counter).launch(move |kernels, gpu| {
        let spec = format(gpu, matrix).by_row("normalise_streams", "norm/modulated.cu", hidden, 3);
        let kernel = kernels.add(spec.define("STREAMS", 2).using::<NormaliseStreams>());
        move |frame, launcher| {
            let [first, second] = counts(frame, x);
            let params = NormaliseStreams {
                x: [0, STREAMS - 1].map(|index| x[index].get(frame).into()),
                shift_scale: [0, STREAMS - 1].map(|index| frame.ptr(terms[index])),
                operand: frame.ptr(out.values),
                token_scales: frame.ptr(out.scales),
                stored_strips: frame.ptr(counter),
                split: first as i32,
            };
            // SAFETY: the frame's promise; a block takes one of the streams' tokens.
            unsafe { launcher.launch(kernel, first + second, arguments!(&params)) }
        }
    });
    out
}

pub fn heads_and_gelu<const STREAMS: usize>(
    b: &mut Builder,
    streams: [Stream; STREAMS],
    matrices: [Matrix; STREAMS],
    norms: Option<[HeadNorms; STREAMS]>,
    qkv: Qkv,
    inner: Inner,
) {
    let matrices = matrices.map(|matrix| matrix.widened(b));
    let normed = modulated(b, streams, matrices[0], qkv.stored_strips);
    let norms = norms.unwrap_or([HeadNorms { gains: [Value::NONE; 2], table: Value::NONE }; STREAMS]);
    let (hidden, mlp) = (inner.block.hidden, inner.mlp());
    let step = b.step().reads_early(matrices).reads(normed).reads(norms.map(|norms| norms.gains)).reads(norms[0].table);
    let step = step.writes([qkv.rows, mlp]).writes(inner.strip_largest).writes(qkv.stored_strips);
    step.launch(move |kernels, gpu| {
        let format = inner.first_format(gpu);
        let name = format.name(if mlp.width == 0 {
            "qkv"
        } else if hidden == 0 {
            "mlp_in"
        } else {
            "qkv_mlp"
        });
        let gemm = Gemm::new(kernels, (&name, "linear/heads_and_mlp.cu"), heads_and_mlp::tiling(gpu, format), |spec| {
            format.specialise(spec).define("STREAMS", STREAMS).using::<Linear1Params>().using::<Linear1Streams>()
        });
        move |frame, launcher| {
            let of_stream = |index: usize| {
                let given = matrices[index].of(frame);
                let weights = given.quarters(hidden * inner.shape[1]).map(Buffer::cast::<Half>);
                let [query, key, value, rest] =
                    weights.map(|rows| if rows.len == 0 { Ok(TensorMap::default()) } else { gemm.weight_map(rows) });
                Ok(Linear1Params {
                    maps: [query?, key?, value?, rest?],
                    weights: weights.map(Into::into),
                    affine: (&given).into(),
                    token_scales: frame.ptr(normed.scales),
                    gains: norms[index].gains.map(|gain| frame.ptr(gain.cast())),
                    table: frame.ptr(norms[index].table),
                    qkv: [0, 1, 2].map(|part| frame.ptr(qkv.rows.values.cast().skip(part * hidden))),
                    mlp: frame.ptr(mlp.values).cast(),
                    rounded_mlp: frame.ptr(if inner.is_rounded() { mlp.values } else { Value::NONE }),
                    strip_largest: frame.ptr(inner.strip_largest),
                    stored_strips: qkv.is_watched.get().map(|()| frame.get(qkv.stored_strips)).into(),
                    head_stride: HEAD as i64,
                    token_stride: qkv.rows.stride as i64,
                    mlp_stride: mlp.stride as i64,
                    length: frame.tokens as i32,
                    activate: 1,
                    ..Linear1Params::default()
                })
            };
            let rows = counts(frame, streams.map(|stream| stream.x));
            let params = Linear1Streams { streams: for_each::<STREAMS, _>(of_stream)?, split: rows[0] as i32 };
            // SAFETY: the frame's promise; the strides are those of the values that the step writes.
            unsafe { gemm.launch_streams(launcher, frame.get(normed.values), None, rows, &params) }
        }
    });
}

pub fn gated_add<const STREAMS: usize>(
    b: &mut Builder,
    inner: Inner,
    matrices: [Matrix; STREAMS],
    streams: [Stream; STREAMS],
) {
    let scales = if inner.is_rounded() { finish_rounding(b, inner) } else { Value::NONE };
    let residuals = streams.map(|stream| Some((stream.x, stream.modulation.skip(2 * stream.x.tensor.width))));
    let input = (inner.rows.values, scales, move |frame: &Frame| frame.get(inner.rows.values.cast()));
    multiply(b, input, matrices, residuals, streams.map(|stream| stream.out));
}

pub fn affine(b: &mut Builder, x: Rows, matrix: Matrix, out: Rows) {
    multiply(b, (x.tensor.values, Value::NONE, move |frame: &Frame| x.get(frame)), [matrix], [None], [out]);
}

/// Rounds attention's columns, and gives the MLP's strips their token's factor. Returns the tokens' scales.
fn finish_rounding(b: &mut Builder, inner: Inner) -> Value<f32> {
    const THREADS_FOR_STRIPS: usize = 128;
    let (Inner { block, rows, attended, strip_largest, .. }, scales) = (inner, b.value(b.capacity.tokens));
    b.step().reads(attended).reads(strip_largest).writes(rows).writes(scales).launch(move |kernels, gpu| {
        let (format, file) = (inner.first_format(gpu), "linear/join_rounded.cu");
        let with_strips =
            |spec: KernelSpec| spec.define("MLP_STRIP", inner.strip_width(gpu)).using::<JoinRoundedParams>();
        let kernel = kernels.add(match (block.hidden, block.mlp) {
            (hidden, 0) => format.by_row("round_attended", "linear/join.cu", hidden, 3).using::<JoinParams>(),
            (0, _) => with_strips(format.spec("scale_strips", file, THREADS_FOR_STRIPS, THREADS_FOR_STRIPS / 8)),
            (hidden, _) => with_strips(format.by_row("join_rounded", file, hidden, 3)),
        });
        move |frame, launcher| {
            let (from, operand) = (frame.ptr(attended.values.cast()), frame.ptr(rows.values));
            let (token_scales, strip_largest) = (frame.ptr(scales), frame.ptr(strip_largest));
            let alone = JoinParams {
                attended: from,
                operand: operand.cast(),
                token_scales,
                attended_stride: attended.stride as i64,
                ..JoinParams::default()
            };
            let joined = JoinRoundedParams { attended: from, strip_largest, operand, token_scales };
            // SAFETY: the frame's promise; a block takes one of the call's tokens, and each kernel gets its own struct.
            unsafe {
                match block.mlp {
                    0 => launcher.launch(kernel, frame.tokens, arguments!(&alone)),
                    _ => launcher.launch(kernel, frame.tokens, arguments!(&joined)),
                }
            }
        }
    });
    scales
}

/// `rows` finds the streams' rows in `input`. A residual is x and its gates.
fn multiply<const STREAMS: usize>(
    b: &mut Builder,
    (input, scales, rows): (Value, Value<f32>, impl Fn(&Frame) -> Buffer<Half> + Send + Sync + 'static),
    matrices: [Matrix; STREAMS],
    residuals: [Option<(Rows, Value<f32>)>; STREAMS],
    out: [Rows; STREAMS],
) {
    let matrices = matrices.map(|matrix| matrix.widened(b));
    let (x, gates) = (residuals.map(|pair| pair.map(|pair| pair.0)), residuals.map(|pair| pair.map(|pair| pair.1)));
    let step = b.step().reads_early(matrices).reads(input).reads(scales).reads(x).reads(gates).writes(out);
    step.launch(move |kernels, gpu| {
        let format = format(gpu, matrices[0]);
        let name = format.name(&format!("add_{}", matrices[0].shape[1]));
        let candidates = if STREAMS == 2 { Tiling::for_two_streams } else { Tiling::for_long_k };
        let mut tilings = candidates(gpu, format.shape(64));
        // A bare product is too small a part of a step for a choice to pay.
        if x[0].is_none() {
            tilings.truncate(1);
        }
        let gemms = Vec::from_iter(tilings.into_iter().map(|tiling| {
            Gemm::new(kernels, (&name, "linear/gated_residual.cu"), tiling, |spec| {
                format.specialise(spec).define("STREAMS", STREAMS).using::<GatedParams>().using::<GatedStreams>()
            })
        }));
        move |frame, launcher| {
            let (counts, multiprocessors) = (counts(frame, out), launcher.multiprocessors());
            let cost = |gemm: &&Gemm| gemm.cost(gemm.tiling.covered(counts), multiprocessors);
            let gemm = gemms.iter().min_by_key(cost).expect("there is a tiling");
            let of_stream = |index: usize| {
                let given = matrices[index].of(frame);
                Ok(GatedParams {
                    map: gemm.weight_map(given.rows.cast())?,
                    weights: given.rows.cast().into(),
                    affine: (&given).into(),
                    token_scales: frame.ptr(scales),
                    x: x[index].map(|x| x.get(frame)).into(),
                    gate: gates[index].map(|gates| frame.get(gates)).into(),
                    out: out[index].get(frame).into(),
                    first_token: (index * counts[0]) as i32,
                })
            };
            let params = GatedStreams { streams: for_each::<STREAMS, _>(of_stream)?, split: counts[0] as i32 };
            // SAFETY: the frame's promise. Each value of x is read by the thread that writes it in `out`.
            unsafe { gemm.launch_streams(launcher, rows(frame), None, counts, &params) }
        }
    });
}
