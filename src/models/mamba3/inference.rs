//! Inference with a loaded model.

use super::forward::{Activations, Pass};
use super::parameters::Weights;
use super::{HIDDEN, LOGITS, Parameters, Setup};
use crate::host::Result;
use crate::ops::Per;
use crate::ops::m3_scan::States;
use crate::ops::sample::Sampling;
use crate::ops::sequences::{BATCH, SlotCopy};
use crate::program::{Argument, Builder, Capacity, Description, Value};
use std::sync::Arc;

/// A call with a batch also gives the slots of its states, and what its outputs have a row for.
pub const POOL: Value<f32> = Value::of_host("states");
pub const OUTPUT_ROWS: Argument<Per> = Argument::new("output rows");

/// Any other call gives one of these.
pub const SLOT_COPY: Argument<SlotCopy> = Argument::new("slot copy");
pub const SAMPLING: Argument<Sampling> = Argument::new("sampling");

pub struct Inference {
    pub setup: Setup,
    pub parameters: Arc<Parameters>,
}

impl Description for Inference {
    fn capacity(&self) -> Capacity {
        self.setup.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        b.when(|call| call.optional(BATCH).is_some(), |b| self.forward(b));
        b.when(|call| call.optional(SLOT_COPY).is_some(), |b| b.copy_slots(SLOT_COPY));
        if self.setup.shape.logits_size > 0 {
            b.when(|call| call.optional(SAMPLING).is_some(), |b| b.sample(SAMPLING, self.setup.shape.logits_size));
        }
        Ok(())
    }
}

impl Inference {
    fn forward(&self, b: &mut Builder) {
        let (setup, parameters) = (self.setup, &*self.parameters);
        let [matrices, vectors]: [Value; 2] =
            parameters.loaded_sizes(setup.precision).map(|bytes| b.weight(bytes).into());
        let (matrices, vectors) = (matrices.cast(), vectors.cast());
        let pass = Pass {
            setup,
            weights: Weights { parameters, matrices, value_bytes: setup.precision.bytes(), vectors },
            gradients: Weights::wide(parameters, Value::NONE),
            activations: &Activations::new(&setup, |bytes| b.value(bytes)),
            states: States { from: POOL, to: POOL },
        };
        b.m3_step(pass.fused_step(HIDDEN), |b| {
            pass.layers(b);
            for_output_rows(b, |b, per| b.rms_norm(pass.final_norm(), per, pass.activations.last.normed, HIDDEN));
        });
        if setup.shape.logits_size > 0 {
            b.when(|call| call.has(LOGITS), |b| for_output_rows(b, |b, per| pass.head(b, per, LOGITS)));
        }
    }
}

fn for_output_rows(b: &mut Builder, describe: impl Fn(&mut Builder, Per)) {
    for per in [Per::Token, Per::Sequence] {
        b.when(move |call| *call.argument(OUTPUT_ROWS) == per, |b| describe(b, per));
    }
}
