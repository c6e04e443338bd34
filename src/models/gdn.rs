//! A Gated DeltaNet layer between its projections, over the host's weights. So one engine serves a whole model.

use crate::host::Result;
use crate::ops::delta_rule::{CommitParams, ConvolveParams, DeltaRule, Layer, Window};
use crate::ops::sequences::{Flush, Rows, SlotCopy, State};
use crate::program::{Argument, Builder, Call, Capacity, Description, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    /// Verify, or decode.
    Window,
    /// The first half of that.
    Convolve,
    /// The second half.
    Step,
    Commit {
        flush: bool,
    },
    Prefill,
    /// The middle of that.
    Rule {
        normalise: bool,
    },
    Flush,
    Copy,
    Reset,
}

pub const VERB: Argument<Verb> = Argument::new("verb");
pub const WINDOW: Argument<Window> = Argument::new("window");
pub const CONVOLVE: Argument<ConvolveParams> = Argument::new("convolve");
pub const COMMIT: Argument<CommitParams> = Argument::new("commit");
pub const COPY: Argument<SlotCopy> = Argument::new("copy");
pub const CONV_WEIGHT: Value<u16> = Value::of_host("conv_weight");
pub const A_LOG: Value<f32> = Value::of_host("a_log");
pub const DT_BIAS: Value<f32> = Value::of_host("dt_bias");
pub const NORM_WEIGHT: Value<u16> = Value::of_host("norm_weight");

pub struct Gdn {
    pub layer: Layer,
}

impl Description for Gdn {
    fn capacity(&self) -> Capacity {
        self.layer.formats.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (layer, state) = (self.layer, State::OF_HOST);
        let is = |verb| move |call: &Call| *call.argument(VERB) == verb;
        let [q, k, v, z, decay, beta, out] = Rows::of_host();
        let rule = DeltaRule::new(layer, state, [q, k, v], [decay, beta], out);
        let whole = rule.after_conv(CONV_WEIGHT).with_gate_weights(A_LOG, DT_BIAS).then_gated_norm(z, NORM_WEIGHT);

        b.when(is(Verb::Window), |b| {
            b.start_early();
            b.delta_rule_window(whole, WINDOW);
        });
        b.when(is(Verb::Commit { flush: false }), |b| {
            b.start_early();
            b.delta_rule_commit(layer, COMMIT);
        });
        b.when(is(Verb::Commit { flush: true }), |b| {
            b.start_early();
            b.delta_rule_commit(layer, COMMIT);
            b.delta_rule_flush(layer, state, Flush::Asked);
        });
        b.when(is(Verb::Prefill), |b| {
            b.delta_rule_flush(layer, state, Flush::Sources);
            b.delta_rule_chunks(whole);
        });
        b.when(is(Verb::Flush), |b| b.delta_rule_flush(layer, state, Flush::Asked));
        b.when(is(Verb::Copy), |b| {
            b.delta_rule_flush(layer, state, Flush::Sources);
            b.copy_slots(COPY);
        });
        b.when(is(Verb::Reset), |b| b.copy_slots(COPY));

        // Parts, for hosts that run the rest themselves.
        b.when(is(Verb::Convolve), |b| b.delta_rule_convolve(layer, CONVOLVE));
        b.when(is(Verb::Step), |b| b.delta_rule_window(rule.then_gated_norm(z, NORM_WEIGHT), WINDOW));
        b.when(is(Verb::Rule { normalise: false }), |b| b.delta_rule_chunks(rule));
        b.when(is(Verb::Rule { normalise: true }), |b| b.delta_rule_chunks(rule.after_l2_norm()));
        Ok(())
    }
}
