//! A linear layer on weights as the host stores them, with an RMS norm before it and a gate or a residual after it, and
//! that layer's gradients.

use super::few_rows::{FEW_ROWS, FewRowProduct};
use super::plain::{Plain, Sums};
use super::product::{Linear, Product, Role};
use crate::cuda::Real;
use crate::ops::Per;
use crate::ops::m3_scan::Setup;
use crate::ops::norm::RmsNorm;
use crate::program::{Builder, Frame, Value};

#[derive(Clone, Copy)]
pub struct Weight {
    pub setup: Setup,
    /// For profilers.
    pub name: &'static str,
    pub linear: Linear,
    pub values: Value<Real>,
    pub gradient: Value<Real>,
}

#[must_use = "a projection is recorded by the method that names its result"]
pub struct Projection<'a> {
    b: &'a mut Builder,
    x: Value<Real>,
    weight: Weight,
    per: Per,
    norm: Option<RmsNorm>,
}

impl Projection<'_> {
    pub fn per(self, per: Per) -> Self {
        Self { per, ..self }
    }

    /// The operand is this norm's result. Only a setup that does not step is sure to store it.
    pub fn after_norm(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// `T` is f32 for a wide layer.
    pub fn store<T>(self, out: Value<T>) {
        self.record(Value::NONE, out.cast(), None);
    }

    /// `sum` may be `residual`, and must be in a setup that steps.
    pub fn add_to(self, residual: Value<f32>, sum: Value<f32>) {
        self.record(residual, sum.cast(), None);
    }

    /// `hidden` is the product before its gate, and is stored as the norm's result is.
    pub fn swiglu(self, hidden: Value<Real>, activated: Value<Real>) {
        self.record(Value::NONE, hidden, Some(activated));
    }

    fn record(self, added: Value<f32>, out: Value<Real>, activated: Option<Value<Real>>) {
        let Self { b, x, weight, per, norm } = self;
        let unfused = |b: &mut Builder| {
            if let Some(norm) = norm {
                b.rms_norm(norm, per, x, Value::NONE);
            }
            b.product(&weight, Role::Forward, per, [x, weight.values], added, out);
            if let Some(activated) = activated {
                b.swiglu(weight.setup, out, activated, Value::NONE);
            }
        };
        let (gated, adds) = (activated.is_some(), !added.is_none());
        let fused = FewRowProduct { weight, per, x, norm, gated, adds, out: activated.unwrap_or(out) };
        if b.is_cpu() || !weight.setup.steps || !fused.fits() {
            return unfused(b);
        }
        b.when(move |call| (1..=FEW_ROWS).contains(&per.rows(call)), |b| fused.record(b));
        if per.most_rows(b.capacity) > FEW_ROWS {
            b.when(move |call| per.rows(call) > FEW_ROWS, unfused);
        }
    }
}

impl Builder {
    /// x·weightᵀ, for each token.
    pub fn project(&mut self, x: Value<Real>, weight: Weight) -> Projection<'_> {
        Projection { b: self, x, weight, per: Per::Token, norm: None }
    }

    /// From `d_y`, the gradient of a projection's result, to that of its weight and, if the call has a place for it, of
    /// its input `x`. The roles say which kind of each. An f32 gradient of the weight is added to.
    pub fn project_backward(&mut self, [x, d_x, d_y]: [Value<Real>; 3], weight: Weight, roles: [Role; 2]) {
        let ([of_weight, of_input], d_w) = (roles, weight.gradient);
        let added = if of_weight == Role::WeightGradient { d_w.cast() } else { Value::NONE };
        if of_weight == Role::RoundedWeightGradient {
            // A product of no rows is skipped, but its result is zeros.
            self.when(|call| call.tokens == 0, |b| b.clear_gradients(d_w.cast()));
        }
        self.product(&weight, of_weight, Per::Token, [d_y, x], added, d_w);
        self.product(&weight, of_input, Per::Token, [d_y, weight.values], Value::NONE, d_x);
    }

    /// On CUDA, only a setup that trains needs cuBLASLt.
    fn product(
        &mut self,
        &Weight { setup, linear, .. }: &Weight,
        role: Role,
        per: Per,
        operands: [Value<Real>; 2],
        added: Value<f32>,
        out: Value<Real>,
    ) {
        let product = move |frame: &Frame| {
            let (operands, out) = (operands.map(|operand| frame.ptr(operand)), frame.ptr(out));
            let rows = if out.is_null() { 0 } else { per.rows(frame) };
            Product { linear, role, rows, operands, added: frame.ptr(added), out }
        };
        let most_rows = per.most_rows(self.capacity);
        if !setup.trains && !self.is_cpu() {
            let [x, weight] = operands;
            return self.step().reads_early(weight).reads(x).reads(added).writes(out).launch(move |kernels, gpu| {
                let plain = Plain::new(kernels, gpu, (linear, false), setup.precision, most_rows, Sums::Quickest);
                // SAFETY: the values have the linear layer's sizes for the call's rows, and no step writes the weight.
                move |frame, launcher| unsafe { plain.launch(launcher, &product(frame)) }
            });
        }
        let (products, scratch) = self.products(setup.precision, &[(linear, role, most_rows)]);
        self.step().reads(operands).reads(added).writes(out).writes(scratch).calls_library().compute_or_launch(
            move |frame| (product(frame), frame.get(scratch)),
            // SAFETY: the values have the linear layer's sizes for the call's rows.
            |(product, _)| unsafe { product.compute() },
            // SAFETY: the same.
            move |_, _| move |(product, scratch), launcher| unsafe { products.launch(launcher, product, *scratch) },
        );
    }
}
