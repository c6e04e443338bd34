//! kernels/linear/heads_and_mlp.cu: the first product of a block over the host's weights, and the norm before it.

use super::gemm::{Gemm, Rows, Tiling};
use super::lent::{Affine, CountInCall, Format, HEAD, HeadNorms, LentMatrix, Qkv, Scaled, SideBySide};
use crate::cuda::{Gpu, Half, Ptr, TensorMap};
use crate::host::Buffer;
use crate::ops::{Tensor, norm};
use crate::program::{Builder, Frame, Value};

device_struct! {
    pub(super) struct Linear1Params {
        /// The weights of q, k, v and the MLP, for TMA and as they lie.
        pub maps: [TensorMap; 4],
        pub weights: [Ptr<Half>; 4],
        pub affine: Affine,
        pub token_scales: Ptr<f32>,
        pub gains: [Ptr<Half>; 2],
        pub table: Ptr<u8>,
        pub qkv: [Ptr<Half>; 3],
        pub mlp: Ptr<Half>,
        /// Null, or what takes the place of `mlp`: its columns of the second product's FP8 operand, and the largest
        /// magnitude in each strip of each token.
        pub rounded_mlp: Ptr<u8>,
        pub strip_largest: Ptr<f32>,
        /// Null, or the count of the strips of q, k and v that are in memory.
        pub stored_strips: Ptr<i32>,
        /// Of q, k and v, as are the next two.
        pub item_stride: i64,
        pub head_stride: i64,
        pub token_stride: i64,
        pub mlp_stride: i64,
        pub length: i32,
        pub table_for_each_item: i32,
        /// Whether to apply GELU.
        pub activate: i32,
    }
}

pub(super) fn tiling(gpu: &Gpu, format: Format) -> Tiling {
    Tiling::choose(gpu, Rows::Large, format.shape(128))
}

/// How many of the product's strips hold q, k and v.
pub(super) fn strips(gpu: &Gpu, matrix: LentMatrix) -> CountInCall {
    let across = matrix.by_format(gpu, |format| 3 * matrix.block.hidden / tiling(gpu, format).strip_width());
    Box::new(move |call| call.tokens.div_ceil(16) * across.of(call))
}

/// In the layouts that our attention and the second product take.
pub(super) fn for_attention(b: &mut Builder, input: [Tensor; 2], norms: HeadNorms, qkv: &Qkv, joined: SideBySide) {
    let (Qkv { rows, stored_strips, is_watched, .. }, [matrix, _]) = (qkv.clone(), joined.matrices);
    let hidden = matrix.block.hidden;
    let written = [rows.values, joined.rows.values, joined.strip_largest.cast(), stored_strips.cast()];
    record(b, input, (matrix, norms), (written, stored_strips), move |frame, length| Linear1Params {
        qkv: [0, 1, 2].map(|part| frame.ptr(rows.values.cast().skip(part * hidden))),
        mlp: frame.ptr(joined.mlp().values.cast()),
        rounded_mlp: frame.ptr(if joined.is_rounded(frame) { joined.rows.values.skip(hidden) } else { Value::NONE }),
        strip_largest: frame.ptr(joined.strip_largest),
        stored_strips: is_watched.get().map(|()| frame.get(stored_strips)).into(),
        item_stride: (length * rows.stride) as i64,
        head_stride: HEAD as i64,
        token_stride: rows.stride as i64,
        mlp_stride: joined.rows.stride as i64,
        activate: 1,
        ..Linear1Params::default()
    });
}

/// By head, and with the MLP's values before GELU.
pub(super) fn for_host(
    b: &mut Builder,
    input: [Tensor; 2],
    matrix: LentMatrix,
    norms: HeadNorms,
    qkv: [Value; 3],
    mlp: Value,
) {
    let counter = b.value(1);
    record(b, input, (matrix, norms), ([qkv[0], qkv[1], qkv[2], mlp], counter), move |frame, length| Linear1Params {
        qkv: qkv.map(|part| frame.ptr(part.cast())),
        mlp: frame.ptr(mlp.cast()),
        item_stride: (length * matrix.block.hidden) as i64,
        head_stride: (length * HEAD) as i64,
        token_stride: HEAD as i64,
        mlp_stride: matrix.block.mlp as i64,
        ..Linear1Params::default()
    });
}

/// `destinations` gets the sequences' length, and says where the results go among the values that are `written`.
fn record(
    b: &mut Builder,
    input: [Tensor; 2],
    (matrix, norms): (LentMatrix, HeadNorms),
    (written, counter): ([Value; 4], Value<i32>),
    destinations: impl Fn(&Frame, usize) -> Linear1Params + Send + Sync + 'static,
) {
    let tokens = b.capacity.tokens;
    let normed = Scaled { values: b.value(tokens * matrix.block.hidden), scales: b.value(tokens) };
    norm::cuda::modulated(b, input, matrix, normed, counter);
    let step = b.step().reads_early(matrix).reads(normed).reads(norms.gains).reads(norms.table).writes(written);
    step.launch(move |kernels, gpu| {
        let plan = matrix.by_format(gpu, |format| {
            Gemm::new(kernels, (&format.name("linear1"), "linear/heads_and_mlp.cu"), tiling(gpu, format), |spec| {
                format.specialise(spec).using::<Linear1Params>()
            })
        });
        move |frame, launcher| {
            let (gemm, given, length) = (plan.of(frame), matrix.of(frame), frame.tokens / frame.sequences);
            let (weights, table) = (matrix.quarters(given).map(Buffer::cast), frame.get(norms.table));
            let [query, key, value, mlp] = weights.map(|rows| gemm.weight_map(rows));
            let params = Linear1Params {
                maps: [query?, key?, value?, mlp?],
                weights: weights.map(Into::into),
                affine: given.into(),
                token_scales: frame.ptr(normed.scales),
                gains: norms.gains.map(|gain| frame.ptr(gain.cast())),
                table: table.into(),
                length: length as i32,
                table_for_each_item: (table.len > length * HEAD * size_of::<f32>()).into(),
                ..destinations(frame, length)
            };
            // SAFETY: the frame's promise; the strides are those of the values that the step writes.
            unsafe { gemm.launch_with(launcher, frame.get(normed.values), None, frame.tokens, &params) }
        }
    });
}
