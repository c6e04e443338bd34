//! A bias, an activation and a gate as a step of their own, after a product that has none of them.

use crate::cuda::{KernelSpec, Ptr};
use crate::ops::rows::{each_row, row, row_mut};
use crate::ops::{Activation, Operand, Tensor};
use crate::program::{Builder, Frame, Value};

const THREADS: usize = 128;

/// activation(slope·x) / slope
#[derive(Clone, Copy, PartialEq)]
pub struct Curve {
    pub activation: Activation,
    pub slope: f32,
}

impl Curve {
    pub const IDENTITY: Self = Self::of(Activation::Identity);
    /// x·sigmoid(1.702·x)
    pub const QUICK_GELU: Self = Self { activation: Activation::Silu, slope: 1.702 };

    pub const fn of(activation: Activation) -> Self {
        Self { activation, slope: 1.0 }
    }
}

device_struct! {
    struct Finishing {
        x: Ptr<u8>,
        bias: Ptr<f32>,
        out: Ptr<u8>,
        rows: i32,
        slope: f32,
    }
}

impl Builder {
    /// Between dense rows, which on CUDA may differ in their type.
    pub fn copy_rows(&mut self, x: Tensor, out: Tensor) {
        self.finish_rows(x, Value::NONE, Curve::IDENTITY, out);
    }

    /// out = curve(x + bias), for dense rows that may be the same. If `x` is twice as wide, its second half multiplies
    /// that of its first.
    pub(super) fn finish_rows(&mut self, x: Tensor, bias: Value<f32>, curve: Curve, out: Tensor) {
        let (widths, narrow) = ([x.width, out.width], if x.element == Operand::F32 { out.element } else { x.element });
        let params = move |frame: &Frame| Finishing {
            x: frame.ptr(x.values),
            bias: frame.ptr(bias),
            out: frame.ptr(out.values),
            rows: x.rows(frame) as i32,
            slope: curve.slope,
        };
        let spec = KernelSpec::new("finish", "linear/finish.cu", THREADS, 0)
            .with_operand(narrow)
            .with_activation(curve.activation)
            .define("GATED", x.width > out.width)
            .define("WIDE_INPUT", x.element == Operand::F32)
            .define("WIDE_RESULT", out.element == Operand::F32)
            .define("COLUMNS", out.width)
            .using::<Finishing>();
        let blocks = move |p: &Finishing| [(p.rows as usize * out.width / 8).div_ceil(THREADS), 1];
        let step = self.step().reads(x).writes(out);
        // SAFETY: both tensors have the call's rows, and any bias is as wide as `x`.
        unsafe { step.compute_or_kernel(params, move |p| p.compute(curve.activation, widths), spec, blocks) }
    }
}

impl Finishing {
    unsafe fn compute(&self, activation: Activation, [inputs, width]: [usize; 2]) {
        // SAFETY: the rule of `ops::rows`. A row that is changed in place is borrowed once.
        each_row(self.rows, |index| unsafe {
            let out = row_mut(self.out, index, width);
            let x = (self.x.address() != self.out.address()).then(|| row(self.x, index, inputs));
            let bias = |column| self.bias.get(column).unwrap_or(0.0);
            for (column, out) in out.iter_mut().enumerate() {
                let value = x.map_or(*out, |x| x[column]) + bias(column);
                let gated = x.and_then(|x| x.get(width + column)).map_or(1.0, |gated| gated + bias(width + column));
                *out = activation.apply(self.slope * value) / self.slope * gated;
            }
        });
    }
}
