//! kernels/linear/gated_residual.cu: the second product of a block over the host's weights. Unless its input is ready
//! in 16 bits, a kernel before it completes that, since a token's scale depends on all of its row.

use super::gemm::{Gemm, Tiling};
use super::heads_and_mlp;
use super::lent::{Affine, Joined, LentMatrix, Scaled, SideBySide};
use crate::cuda::{Half, Ptr};
use crate::ops::Tensor;
use crate::ops::attention::Destination;
use crate::program::{Builder, Call, Value};

device_struct! {
    pub(super) struct JoinParams {
        pub attended: Ptr<Half>,
        pub mlp: Ptr<Half>,
        pub operand: Ptr<Half>,
        pub token_scales: Ptr<f32>,
        pub attended_stride: i64,
        pub mlp_stride: i64,
        pub activate: i32,
    }
}

device_struct! {
    pub(super) struct JoinRoundedParams {
        pub attended: Ptr<Half>,
        pub strip_largest: Ptr<f32>,
        pub operand: Ptr<u8>,
        pub token_scales: Ptr<f32>,
    }
}

device_struct! {
    struct Linear2Params {
        affine: Affine,
        token_scales: Ptr<f32>,
        x: Ptr<Half>,
        gate: Ptr<Half>,
        out: Ptr<Half>,
        length: i32,
        x_is_f16: i32,
    }
}

pub(super) fn gated_add(b: &mut Builder, joined: Joined, matrix: LentMatrix, ending: [Tensor; 3]) {
    let (values, scales) = (b.capacity.tokens * matrix.shape[1], b.value(b.capacity.tokens));
    match joined {
        Joined::FromHost { attended, mlp } => {
            let operand = Scaled { values: b.value(values), scales };
            join(b, [attended, mlp], matrix, true, operand);
            multiply(b, operand, matrix, ending, true);
        }
        Joined::Own(joined) => {
            let in_place = Scaled { values: joined.rows.values.cast(), scales };
            let is_rounded = move |call: &Call| joined.is_rounded(call);
            let needs_copy = move |call: &Call| matrix.is_fp8(call) && !is_rounded(call);
            b.when(is_rounded, |b| join_rounded(b, joined, scales));
            b.when(move |call| !needs_copy(call), |b| multiply(b, in_place, matrix, ending, false));
            b.when(needs_copy, |b| {
                let operand = Scaled { values: b.value::<u8>(values).cast(), scales };
                join(b, [joined.attended_places()[0], joined.mlp()], matrix, false, operand);
                multiply(b, operand, matrix, ending, false);
            });
        }
    }
}

/// Puts both parts into the matrix's format. The host's MLP values still need their GELU.
fn join(b: &mut Builder, [attended, mlp]: [Tensor; 2], matrix: LentMatrix, from_host: bool, out: Scaled) {
    b.step().reads([attended, mlp]).writes(out).launch(move |kernels, gpu| {
        let plan = matrix.by_format(gpu, |format| {
            let spec = format.by_row("join", "linear/join.cu", matrix.shape[1], 5).using::<JoinParams>();
            (from_host || format.fp8).then(|| kernels.add(spec))
        });
        move |frame, launcher| {
            let params = JoinParams {
                attended: frame.ptr(attended.values.cast()),
                mlp: frame.ptr(mlp.values.cast()),
                operand: frame.ptr(out.values),
                token_scales: frame.ptr(out.scales),
                attended_stride: attended.stride as i64,
                mlp_stride: mlp.stride as i64,
                activate: from_host.into(),
            };
            let kernel = plan.of(frame).expect("our own 16-bit rows need no joining");
            // SAFETY: the frame's promise; a block takes one of the call's tokens.
            unsafe { launcher.launch(kernel, frame.tokens, arguments!(&params)) }
        }
    });
}

/// Rounds attention's columns, and scales again the MLP's strips whose factor is not their token's.
fn join_rounded(b: &mut Builder, joined: SideBySide, scales: Value<f32>) {
    let SideBySide { rows, matrices: [first, _], apart, strip_largest } = joined;
    b.step().reads(apart).reads(strip_largest).writes(rows).writes(scales).launch(move |kernels, gpu| {
        let format = first.format(gpu, true);
        let spec = format.by_row("join_rounded", "linear/join_rounded.cu", apart.width, 3);
        let strip = heads_and_mlp::tiling(gpu, format).strip_width();
        let kernel = kernels.add(spec.define("MLP_STRIP", strip).using::<JoinRoundedParams>());
        move |frame, launcher| {
            let params = JoinRoundedParams {
                attended: frame.ptr(apart.values.cast()),
                strip_largest: frame.ptr(strip_largest),
                operand: frame.ptr(rows.values),
                token_scales: frame.ptr(scales),
            };
            // SAFETY: the frame's promise; a block takes one of the call's tokens.
            unsafe { launcher.launch(kernel, frame.tokens, arguments!(&params)) }
        }
    });
}

fn multiply(b: &mut Builder, input: Scaled, matrix: LentMatrix, [x, gate, out]: [Tensor; 3], x_is_f16: bool) {
    b.step().reads_early(matrix).reads(input).reads([x, gate]).writes(out).launch(move |kernels, gpu| {
        let plan = matrix.by_format(gpu, |format| {
            let gemm = |tiling| {
                Gemm::new(kernels, (&format.name("linear2"), "linear/gated_residual.cu"), tiling, |spec| {
                    format.specialise(spec).using::<Linear2Params>()
                })
            };
            Vec::from_iter(Tiling::for_long_k(gpu, format.shape(64)).into_iter().map(gemm))
        });
        move |frame, launcher| {
            let (given, tokens, multiprocessors) = (matrix.of(frame), frame.tokens, launcher.multiprocessors());
            let gemm =
                plan.of(frame).iter().min_by_key(|gemm| gemm.cost(tokens, multiprocessors)).expect("there is a tiling");
            let params = Linear2Params {
                affine: given.into(),
                token_scales: frame.ptr(input.scales),
                x: frame.ptr(x.values.cast()),
                gate: frame.ptr(gate.values.cast()),
                out: frame.ptr(out.values.cast()),
                length: (tokens / frame.sequences) as i32,
                x_is_f16: x_is_f16.into(),
            };
            // SAFETY: the frame's promise. Each value of x is read by the thread that writes it in `out`.
            unsafe { gemm.launch(launcher, frame.get(input.values), given.rows.cast(), tokens, &params) }
        }
    });
}
