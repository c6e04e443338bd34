//! kernels/linear/vectors.cu: a stream's kind of matrix times a few vectors in f32, one for each of a call's sequences.

use super::{Matrix, cpu, cuda};
use crate::cuda::Ptr;
use crate::ops::Tensor;
use crate::ops::linear::lent::Affine;
use crate::ops::math::dot;
use crate::program::Builder;

const WARPS: usize = 2;
/// The outputs that a warp takes.
const ROWS: usize = 4;

device_struct! {
    struct VectorsParams {
        affine: Affine,
        weights: Ptr<u8>,
        x: Ptr<f32>,
        out: Ptr<f32>,
        x_stride: i64,
        out_stride: i64,
        vectors: i32,
        inputs: i32,
        adds: i32,
    }
}

impl Builder {
    /// out = x·weightsᵀ + bias, or with `adds` out += that. With a stride of zero, x is one row for all.
    pub fn project_vectors(&mut self, x: Tensor, matrix: Matrix, adds: bool, out: Tensor) {
        if self.is_cpu() { on_cpu(self, x, matrix, adds, out) } else { on_cuda(self, x, matrix, adds, out) }
    }
}

fn on_cpu(b: &mut Builder, x: Tensor, matrix: Matrix, adds: bool, out: Tensor) {
    let room = cpu::panel(b, matrix);
    b.step().reads(x).reads(matrix).writes(room).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for three different values.
        unsafe {
            let vectors = x.slice::<f32>(frame);
            cpu::each_panel(frame, (matrix, room), 0..out.width, |first, panel, bias| {
                out.each_row(frame, |index, row| {
                    let vector = &vectors[index * x.stride..][..x.width];
                    for ((value, weights), bias) in row[first..].iter_mut().zip(panel.chunks(x.width)).zip(bias) {
                        *value = dot(vector, weights) + bias + if adds { *value } else { 0.0 };
                    }
                });
            });
        }
    });
}

fn on_cuda(b: &mut Builder, x: Tensor, matrix: Matrix, adds: bool, out: Tensor) {
    let matrix = matrix.widened(b);
    b.step().reads(x).reads(matrix).writes(out).launch(move |kernels, gpu| {
        let spec = cuda::format(gpu, matrix).spec("vectors", "linear/vectors.cu", 32 * WARPS, 0);
        let kernel = kernels.add(spec.define("ROWS", ROWS).using::<VectorsParams>());
        move |frame, launcher| {
            let given = matrix.of(frame);
            let params = VectorsParams {
                affine: (&given).into(),
                weights: given.rows.into(),
                x: frame.ptr(x.values.cast()),
                out: frame.ptr(out.values.cast()),
                x_stride: x.stride as i64,
                out_stride: out.stride as i64,
                vectors: frame.sequences as i32,
                inputs: x.width as i32,
                adds: adds.into(),
            };
            // SAFETY: the frame's promise; the outputs are a multiple of 128, so every block has its share.
            unsafe { launcher.launch(kernel, out.width / (WARPS * ROWS), arguments!(&params)) }
        }
    });
}
