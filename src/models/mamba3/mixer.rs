//! The mixer alone, on the host's own weights. It keeps nothing between calls, so one serves every layer of a model.

use super::backward::MixerBackward;
use super::{Part, STATE_GRADIENTS, STATES, Setup};
use crate::host::Result;
use crate::ops::linear::product::{Linear, Role};
use crate::ops::linear::projection::Weight;
use crate::ops::m3_scan::{Real, Scan, SmallWeights};
use crate::ops::sequences::{Admission, Seating};
use crate::program::{Argument, Builder, Capacity, Description, Value};

macro_rules! weights {
    ($struct:literal) => {
        weights!($struct, "in_proj", "out_proj", "dt_bias", "d", "b_norm", "c_norm", "b_bias", "c_bias", "norm")
    };
    ($struct:literal, $($field:literal),*) => {
        [$(concat!($struct, ".", $field)),*]
    };
}

/// The names under which a call gives the two matrices and then the small weights, and their gradients.
pub const WEIGHTS: [&str; 9] = weights!("args.weights");
pub const WEIGHT_GRADIENTS: [&str; 9] = weights!("args.weight_gradients");

pub const INPUT: Value<Real> = Value::of_host("input");
pub const OUTPUT: Value<Real> = Value::of_host("output");
/// Where a call may keep what backward needs, of [`Mixer::kept_sizes`].
pub const KEPT: [Value<Real>; 3] = [Value::of_host("projected"), Value::of_host("gated"), Value::of_host("scanned")];

/// Makes a call a backward one, with this kind of gradient for the matrices.
pub const BACKWARD: Argument<Role> = Argument::new("backward");
pub const OUTPUT_GRADIENT: Value<Real> = Value::of_host("output's gradient");
pub const INPUT_GRADIENT: Value<Real> = Value::of_host("input's gradient");

pub struct Mixer {
    pub setup: Setup,
}

impl Description for Mixer {
    fn capacity(&self) -> Capacity {
        self.setup.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (setup, shape) = (self.setup, &self.setup.shape);
        let [in_proj, out_proj, weights @ ..] = WEIGHTS.map(Value::of_host);
        let [d_in_proj, d_out_proj, small_gradients @ ..] = WEIGHT_GRADIENTS.map(Value::of_host);
        let in_proj = self.weight(Part::In, in_proj.cast(), d_in_proj.cast());
        let out_proj = self.weight(Part::Out, out_proj.cast(), d_out_proj.cast());
        let seating = Seating::new(&setup, |bytes| b.value(bytes));
        let scan = |rows| Scan::new(seating, SmallWeights::new(weights), rows, STATES);
        let forward = |b: &mut Builder, scan: Scan| {
            b.clear_skipped_rows(seating, scan.gated);
            b.project(INPUT, in_proj).store(scan.projected);
            b.m3_scan(scan);
            b.project(scan.gated, out_proj).store(OUTPUT);
        };

        b.admit(Admission(seating, Value::NONE));
        let [projected, gated] = [shape.row(), shape.inner_size].map(|width| b.value(setup.operand_bytes(width)));
        b.when(|call| !call.has(KEPT[0]), |b| forward(b, scan([projected, gated, gated])));
        if setup.trains {
            let scan = scan(KEPT);
            b.when(|call| call.has(KEPT[0]) && call.optional(BACKWARD).is_none(), |b| forward(b, scan));
            let (small_gradients, state_gradients) = (SmallWeights::new(small_gradients), STATE_GRADIENTS);
            let mixer = MixerBackward { input: INPUT, in_proj, scan, out_proj, small_gradients, state_gradients };
            for kind in [Role::WeightGradient, Role::RoundedWeightGradient] {
                b.when(
                    move |call| call.optional(BACKWARD) == Some(&kind),
                    |b| mixer.describe(b, OUTPUT_GRADIENT, INPUT_GRADIENT, kind),
                );
            }
        }
        Ok(())
    }
}

impl Mixer {
    /// The bytes of each of [`KEPT`] in a call of so many tokens.
    pub fn kept_sizes(&self, tokens: usize) -> [usize; 3] {
        let Setup { shape, precision, .. } = &self.setup;
        [shape.row(), shape.inner_size, shape.inner_size].map(|width| tokens.max(1) * width * precision.bytes())
    }

    /// The host's weights have no padding, and there is no residual to end in.
    fn weight(&self, part: Part, values: Value<Real>, gradient: Value<Real>) -> Weight {
        let (name, linear) = self.setup.shape.linear(part);
        let outputs = if part == Part::In { self.setup.shape.columns().end } else { linear.outputs };
        Weight { setup: self.setup, name, linear: Linear { outputs, wide: false, ..linear }, values, gradient }
    }
}
