//! kernels/linear/dense.cu: a product in f32 on rows that are padded to a multiple of 64 values.

use super::gemm::{Gemm, Rows, Shape, Tiling};
use super::loaded::{Matrix, Piece};
use crate::cuda::Ptr;
use crate::ops::{Activation, Operand, Tensor};
use crate::program::{Builder, Value};
use crate::weights::Affine;

device_struct! {
    struct DenseParams {
        out: Ptr<f32>,
        bias: Ptr<f32>,
        shortcut: Ptr<f32>,
    }
}

pub fn dense(
    b: &mut Builder,
    x: Tensor,
    tensor: Affine,
    (activation, shortcut): (Activation, Option<Tensor>),
    out: Tensor,
) {
    let matrix = Matrix::new(b, [out.stride, tensor.inputs], Operand::F32, tensor.has_bias);
    b.load(move |loader| {
        matrix.load(loader, &tensor, &[], |run| Ok(Piece::in_order(tensor.read_rows(run.clone())?, run.len())))
    });
    let shortcut = shortcut.map_or(Value::NONE, |shortcut| shortcut.values.cast());
    b.step().reads(x).reads(shortcut).writes(out).launch(move |kernels, gpu| {
        let shape = Shape { n: out.stride, k: Operand::F32.elements(x.stride), least_width: 32, host_weights: false };
        let [few, many] = [Rows::Tiny, Rows::Small].map(|rows| {
            let tiling = Tiling::for_operand(gpu, rows, shape, Operand::F32);
            Gemm::new(kernels, ("mbert_dense", "linear/dense.cu"), tiling, |spec| {
                spec.with_operand(Operand::F32).with_activation(activation).using::<DenseParams>()
            })
        });
        move |frame, launcher| {
            let rows = x.rows(frame);
            let gemm = if Rows::of(rows) == Rows::Tiny { &few } else { &many };
            let params = DenseParams {
                out: frame.ptr(out.values.cast()),
                bias: matrix.bias.into(),
                shortcut: frame.ptr(shortcut),
            };
            // SAFETY: the frame's promise; the result and the shortcut have rows of the padded width.
            unsafe { gemm.launch(launcher, frame.get(x.values.cast()), matrix.values, rows, &params) }
        }
    });
}
