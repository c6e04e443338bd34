//! A Mamba-2 layer between its projections, over the host's weights. So one engine serves a whole model.

use crate::host::Result;
use crate::ops::sequences::{Flush, Rows, SlotCopy, State};
use crate::ops::ssd_scan::{Heads, Layer, SsdScan};
use crate::program::{Argument, Builder, Call, Capacity, Description, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Decode,
    Prefill,
    Flush,
    Copy,
    Reset,
}

pub const VERB: Argument<Verb> = Argument::new("verb");
pub const COPY: Argument<SlotCopy> = Argument::new("copy");
pub const CONV_WEIGHT: Value<u16> = Value::of_host("conv_weight");
pub const CONV_BIAS: Value<u16> = Value::of_host("conv_bias");
pub const NORM_WEIGHT: Value<u16> = Value::of_host("norm_weight");
pub const HEADS: Heads = Heads {
    a: Value::of_host("a"),
    dt_bias: Value::of_host("dt_bias"),
    d: Value::of_host("d"),
    options: Argument::new("options"),
};

pub struct Ssd {
    pub layer: Layer,
}

impl Description for Ssd {
    fn capacity(&self) -> Capacity {
        self.layer.formats.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (layer, state) = (self.layer, State::OF_HOST);
        let is = |verb| move |call: &Call| *call.argument(VERB) == verb;
        let [x, keys, queries, dt, z, out] = Rows::of_host();
        let scan = SsdScan::new(layer, state, [x, keys, queries, dt, z], HEADS, out);

        b.when(is(Verb::Decode), |b| {
            b.start_early();
            with_given_stages(b, scan, Builder::ssd_scan_token);
        });
        b.when(is(Verb::Prefill), |b| {
            b.start_early();
            b.ssd_scan_flush(layer, state, Flush::Sources);
            with_given_stages(b, scan, Builder::ssd_scan_chunks);
        });
        b.when(is(Verb::Flush), |b| b.ssd_scan_flush(layer, state, Flush::Asked));
        b.when(is(Verb::Copy), |b| {
            b.ssd_scan_flush(layer, state, Flush::Sources);
            b.copy_slots(COPY);
        });
        b.when(is(Verb::Reset), |b| b.copy_slots(COPY));
        Ok(())
    }
}

/// A call has the convolution and the norm if it gives their weights.
fn with_given_stages(b: &mut Builder, scan: SsdScan, run: fn(&mut Builder, SsdScan)) {
    let gives = |conv, norm| move |call: &Call| call.has(CONV_WEIGHT) == conv && call.has(NORM_WEIGHT) == norm;
    let convolved = scan.after_conv(CONV_WEIGHT, CONV_BIAS);
    b.when(gives(true, true), |b| run(b, convolved.then_gated_norm(NORM_WEIGHT)));
    b.when(gives(true, false), |b| run(b, convolved));
    b.when(gives(false, true), |b| run(b, scan.then_gated_norm(NORM_WEIGHT)));
    b.when(gives(false, false), |b| run(b, scan));
}
