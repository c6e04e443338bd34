//! A projection of a few tokens on CUDA, which streams its weights and has the norm and the gate in the same kernel.

use super::product::padded;
use super::projection::Weight;
use crate::cuda::{Ptr, Real};
use crate::ops::Per;
use crate::ops::m3_scan::Setup;
use crate::ops::norm::RmsNorm;
use crate::program::{Builder, Value};

/// The tokens that one tensor-core product takes beside its weights.
pub(in crate::ops) const FEW_ROWS: usize = 8;
/// Within what every GPU gives a block.
pub(in crate::ops) const MOST_SHARED_BYTES: usize = 80 << 10;

/// Of eight tokens' rows in shared memory (`token_stride` in kernels/linear/weight_strip.cuh).
pub fn token_bytes(setup: &Setup, width: usize) -> usize {
    let value_bytes = setup.precision.bytes();
    FEW_ROWS * (width.next_multiple_of(64) + if value_bytes == 2 { 32 } else { 4 }) * value_bytes
}

device_struct! {
    struct FewRows {
        weights: Ptr<Real>,
        /// The operand, or the residual and the gain of the norm that makes it.
        x: Ptr<Real>,
        residual: Ptr<f32>,
        gain: Ptr<f32>,
        out: Ptr<Real>,
        tokens: i32,
        /// Whether an f32 result is added to `out`.
        adds: i32,
    }
}

#[derive(Clone, Copy)]
pub(super) struct FewRowProduct {
    pub weight: Weight,
    pub per: Per,
    /// Not used if there is a norm.
    pub x: Value<Real>,
    pub norm: Option<RmsNorm>,
    pub gated: bool,
    pub adds: bool,
    pub out: Value<Real>,
}

impl FewRowProduct {
    /// Each warp holds all its weights of a strip at once, where sixteen warps can.
    fn warps(&self) -> usize {
        (padded(self.weight.linear.inputs) * self.weight.setup.precision.bytes()).div_ceil(512).min(16)
    }

    fn shared_bytes(&self) -> usize {
        let Weight { setup, linear, .. } = &self.weight;
        self.warps() * (1024 + 32) + self.norm.map_or(0, |_| token_bytes(setup, padded(linear.inputs)))
    }

    pub fn fits(&self) -> bool {
        self.shared_bytes() <= MOST_SHARED_BYTES
    }

    /// For calls with 1 to [`FEW_ROWS`] rows.
    pub fn record(self, b: &mut Builder) {
        let Self { weight: Weight { setup, name, linear, values, .. }, per, x, norm, gated, adds, out } = self;
        let (x, residual, gain) = norm.map_or((x, Value::NONE, Value::NONE), |n| (Value::NONE, n.residual, n.gain));
        b.step().reads_early(values).reads_early(gain).reads(x).reads(residual).writes(out).launch(
            move |kernels, _| {
                let (warps, shared_bytes) = (self.warps(), self.shared_bytes());
                // How many blocks a multiprocessor holds.
                let resident = (16 / warps).min((96 << 10) / shared_bytes).max(1);
                let spec = setup
                    .spec(&format!("few_rows_{name}"), "linear/few_rows.cu", 32 * warps, shared_bytes)
                    .define("OUT_COLUMNS", linear.outputs)
                    .define("IN_COLUMNS", padded(linear.inputs))
                    .define("OUT_STRIDE", if gated { linear.outputs / 2 } else { linear.stride })
                    .define("WIDE", linear.wide)
                    .define("NORMED", u8::from(norm.is_some()))
                    .define("GATED", gated)
                    .define("RESIDENT", resident);
                let kernel = kernels.add(spec.using::<FewRows>());
                move |frame, launcher| {
                    let params = FewRows {
                        weights: frame.ptr(values),
                        x: frame.ptr(x),
                        residual: frame.ptr(residual),
                        gain: frame.ptr(gain),
                        out: frame.ptr(out),
                        tokens: per.rows(frame) as i32,
                        adds: adds.into(),
                    };
                    let blocks = linear.outputs.div_ceil(16).min(launcher.multiprocessors() * resident);
                    // SAFETY: the values have the linear layer's sizes, and the rows are few enough for the kernel.
                    unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
                }
            },
        );
    }
}
