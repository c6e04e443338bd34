//! The Mamba-2 scan, with the convolution before it and the gated norm after it.

mod cpu;
mod cuda;
mod layer;

pub use cuda::records_bytes;
pub use layer::{Layer, Options};

use super::conv::Conv;
use super::sequences::{Flush, Rows, State};
use super::windows::{LayerTrace, TraceRows};
use crate::cuda::Half;
use crate::program::{Argument, Builder, Frame, NewStep, Value};
use layer::Scan;

/// What a scan learns for each head.
#[derive(Clone, Copy)]
pub struct Heads {
    pub a: Value<f32>,
    /// May be absent, as may `d`.
    pub dt_bias: Value<f32>,
    pub d: Value<f32>,
    pub options: Argument<Options>,
}

/// The scan and the stages around it. They make one operation, since a device may keep what lies between them in f32.
#[derive(Clone, Copy)]
pub struct SsdScan {
    layer: Layer,
    state: State,
    /// x, B and C.
    inputs: [Rows; 3],
    conv: Option<Conv>,
    dt: Rows,
    heads: Heads,
    z: Rows,
    norm_weight: Option<Value<Half>>,
    out: Rows,
    trace: Option<LayerTrace>,
}

impl SsdScan {
    /// The scan alone, gated by z unless that is null.
    pub fn new(layer: Layer, state: State, [x, b, c, dt, z]: [Rows; 5], heads: Heads, out: Rows) -> Self {
        Self { layer, state, inputs: [x, b, c], conv: None, dt, heads, z, norm_weight: None, out, trace: None }
    }

    /// x, B and C pass through the convolution.
    pub fn after_conv(self, weight: Value<Half>, bias: Value<Half>) -> Self {
        Self { conv: Some(Conv { inputs: self.inputs, widths: self.layer.widths(), weight, bias }), ..self }
    }

    /// z gates before or after it, as the layer says.
    pub fn then_gated_norm(self, weight: Value<Half>) -> Self {
        Self { norm_weight: Some(weight), ..self }
    }

    /// A step that uses what [`Self::params`] gives.
    fn step(self, b: &mut Builder) -> NewStep<'_> {
        let Heads { a, dt_bias, d, .. } = self.heads;
        let step = b.step().reads(self.inputs).reads([self.dt, self.z]).reads([a, dt_bias, d]);
        step.updates(self.state).writes(self.out).writes(self.trace)
    }

    fn params(&self, frame: &Frame) -> Scan {
        let (slots, pools) = self.state.get(frame);
        let [x, b, c] = self.inputs.map(|rows| rows.view(frame));
        let options = frame.argument(self.heads.options);
        Scan {
            x,
            b,
            c,
            dt: self.dt.view(frame),
            z: self.z.view(frame),
            out: self.out.view(frame),
            a: frame.ptr(self.heads.a),
            dt_bias: frame.ptr(self.heads.dt_bias),
            d: frame.ptr(self.heads.d),
            dt_min: options.dt_min,
            dt_max: options.dt_max,
            dt_softplus: options.dt_softplus.into(),
            dt_is_f32: options.dt_is_f32.into(),
            a_is_log: options.a_is_log.into(),
            d_per_channel: options.d_per_channel.into(),
            trace: TraceRows::of(self.trace, frame),
            ..Scan::new(slots, &pools)
        }
    }
}

impl Builder {
    /// Runs the one token that every sequence must have.
    pub fn ssd_scan_token(&mut self, scan: SsdScan) {
        if self.is_cpu() { cpu::scan(self, scan) } else { cuda::stages(self, scan, cuda::token) }
    }

    /// Runs up to `window` tokens of each sequence in a whole model, with the bits that each would have alone. They go
    /// to the trace, and leave the states as they are.
    pub fn ssd_scan_verify(&mut self, scan: SsdScan, window: usize, trace: LayerTrace) {
        let scan = SsdScan { trace: Some(trace), ..scan };
        if self.is_cpu() {
            cpu::scan(self, scan)
        } else {
            cuda::stages(self, scan, |b, scan| cuda::window(b, scan, window))
        }
    }

    /// Runs sequences of any length. No tokens may be pending.
    pub fn ssd_scan_chunks(&mut self, scan: SsdScan) {
        if self.is_cpu() { cpu::scan(self, scan) } else { cuda::stages(self, scan, cuda::chunks) }
    }

    /// Applies pending tokens to their states. Only a layer with a write interval has any.
    pub fn ssd_scan_flush(&mut self, layer: Layer, state: State, flush: Flush) {
        if layer.formats.write_interval > 1 {
            if self.is_cpu() { cpu::flush(self, state, flush) } else { cuda::flush(self, layer, state, flush) }
        }
    }
}
