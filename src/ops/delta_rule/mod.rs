//! Gated DeltaNet: the gated delta rule, with the convolution before it and the gated norm after it.

mod cpu;
mod cuda;
mod layer;

pub(crate) use layer::LONGEST_WINDOW;
pub use layer::{CommitParams, ConvolveParams, Layer, Snapshots, Window};

use super::conv::Conv;
use super::sequences::{Flush, Rows, State};
use super::windows::{LayerTrace, TraceRows};
use crate::cuda::Half;
use crate::program::{Argument, Builder, Frame, NewStep, Value};
use cpu::Form;
use cuda::{Convolver, Stepper};
use layer::{Gates, StepParams};

/// The rule and the stages around it. They make one operation, since a device may keep what lies between them in f32.
#[derive(Clone, Copy)]
pub struct DeltaRule {
    layer: Layer,
    state: State,
    qkv: [Rows; 3],
    conv: Option<Conv>,
    /// Whether each head of q and k is given unit length.
    normalise: bool,
    gates: [Rows; 2],
    /// A_log and the bias of the time step.
    gate_weights: [Value<f32>; 2],
    /// z and the weight.
    norm: Option<(Rows, Value<Half>)>,
    out: Rows,
    trace: Option<LayerTrace>,
}

impl DeltaRule {
    /// The rule alone. In chunks, q, k and v are 16-bit, and the gates are the decay's logarithm and β, in f32. In a
    /// window all are f32, and the decay is given itself.
    pub fn new(layer: Layer, state: State, qkv: [Rows; 3], gates: [Rows; 2], out: Rows) -> Self {
        Self {
            layer,
            state,
            qkv,
            conv: None,
            normalise: false,
            gates,
            gate_weights: [Value::NONE; 2],
            norm: None,
            out,
            trace: None,
        }
    }

    /// For chunks, which otherwise take q and k as they are.
    pub fn after_l2_norm(self) -> Self {
        Self { normalise: true, ..self }
    }

    /// q, k and v are 16-bit projections, which pass through the convolution and the L2 norm.
    pub fn after_conv(self, weight: Value<Half>) -> Self {
        let conv = Conv { inputs: self.qkv, widths: self.layer.widths(), weight, bias: Value::NONE };
        Self { conv: Some(conv), ..self.after_l2_norm() }
    }

    /// The gates are the 16-bit projections a and b.
    pub fn with_gate_weights(self, a_log: Value<f32>, dt_bias: Value<f32>) -> Self {
        Self { gate_weights: [a_log, dt_bias], ..self }
    }

    pub fn then_gated_norm(self, z: Rows, weight: Value<Half>) -> Self {
        Self { norm: Some((z, weight)), ..self }
    }

    /// A step that uses all of it.
    fn step(self, b: &mut Builder) -> NewStep<'_> {
        let (z, norm_weight) = self.norm.unzip();
        let step = b.step().reads(self.qkv).reads(self.conv).reads(self.gates).reads(self.gate_weights);
        step.reads(z).reads(norm_weight).updates(self.state).writes(self.out).writes(self.trace)
    }

    /// Without a `window` or a trace, all tokens are kept.
    fn params(&self, frame: &Frame, window: Option<Argument<Window>>) -> StepParams {
        let (slots, pools) = self.state.get(frame);
        let [a, b] = self.gates.map(|rows| rows.view(frame));
        let [a_log, dt_bias] = self.gate_weights.map(|weight| frame.ptr(weight));
        let (z, norm_weight) = self.norm.map(|(z, weight)| (z.view(frame), frame.ptr(weight))).unwrap_or_default();
        let Window { advance, stamp, snapshots } = window.map_or_else(Window::kept, |window| *frame.argument(window));
        let Layer { beta_scale, limit_alpha, epsilon, .. } = self.layer;
        let conv = self.conv.map(|conv| conv.get(frame, pools.conv));
        StepParams {
            conv: conv.unwrap_or_default(),
            qkv: conv.map_or_else(|| self.qkv.map(|rows| rows.view(frame)), |conv| conv.inputs),
            gates: Gates { a, b, a_log, dt_bias, beta_scale, limit_alpha: limit_alpha.into() },
            z,
            out: self.out.view(frame),
            norm_weight,
            epsilon,
            advance: (advance && self.trace.is_none()).into(),
            trace: TraceRows::of(self.trace, frame),
            stamp,
            snapshots,
            ..StepParams::new(slots, &pools)
        }
    }
}

impl Builder {
    /// Runs a few tokens of each sequence, with the bits that each would have alone. It needs the gated norm.
    pub fn delta_rule_window(&mut self, rule: DeltaRule, window: Argument<Window>) {
        self.window(rule, Some(window));
    }

    /// The same for one token, which is kept.
    pub fn delta_rule_token(&mut self, rule: DeltaRule) {
        self.window(rule, None);
    }

    /// The same for up to `window` tokens in a whole model, which go to the trace and leave the states as they are.
    pub fn delta_rule_verify(&mut self, rule: DeltaRule, window: usize, trace: LayerTrace) {
        self.window(DeltaRule { layer: Layer { window, ..rule.layer }, trace: Some(trace), ..rule }, None);
    }

    fn window(&mut self, rule: DeltaRule, window: Option<Argument<Window>>) {
        assert!(rule.norm.is_some());
        if self.is_cpu() { cpu::rule(self, rule, Form::Window, window) } else { cuda::window(self, rule, window) }
    }

    /// Runs sequences of any length, and keeps them. No tokens may be pending, and the layer may not clamp its norm.
    pub fn delta_rule_chunks(&mut self, rule: DeltaRule) {
        let form = if rule.conv.is_some() { Form::Prefill } else { Form::Rule { normalise: rule.normalise } };
        if self.is_cpu() { cpu::rule(self, rule, form, None) } else { cuda::chunks(self, rule) }
    }

    /// Only the convolution and the L2 norm of a window.
    pub fn delta_rule_convolve(&mut self, layer: Layer, params: Argument<ConvolveParams>) {
        self.step().reads_early(params).writes(params).compute_or_launch(
            move |frame| *frame.argument(params),
            // SAFETY: the argument holds only buffers of the call.
            move |params| unsafe { cpu::convolve(&layer, params) },
            move |kernels, _| {
                let (convolver, heads) = (Convolver::new(kernels, &layer, true), 2 * layer.key_heads + layer.heads);
                // SAFETY: the same.
                move |params, launcher| unsafe { convolver.launch(launcher, params, heads) }
            },
        );
    }

    /// Makes the states those after each window's accepted tokens. A replay leaves them pending.
    pub fn delta_rule_commit(&mut self, layer: Layer, params: Argument<CommitParams>) {
        self.step().writes(params).compute_or_launch(
            move |frame| *frame.argument(params),
            // SAFETY: the argument holds only buffers of the call.
            move |params| unsafe { cpu::commit_windows(&layer, params) },
            move |kernels, _| {
                let kernel = kernels.add(cuda::commit_spec(&layer));
                move |params, launcher| {
                    // A replay moves so little that all its blocks should run at once.
                    let threads = if params.replay != 0 { 32 } else { cuda::COMMIT_THREADS };
                    let blocks = [params.slots.sequences as usize * layer.heads, 1];
                    // SAFETY: the same.
                    unsafe { launcher.launch_with(kernel, blocks, threads, arguments!(params)) }
                }
            },
        );
    }

    /// Applies pending tokens to their states.
    pub fn delta_rule_flush(&mut self, layer: Layer, state: State, flush: Flush) {
        self.step().updates(state).scratch(layer.key * layer.value).compute_or_launch(
            move |frame| {
                let (slots, pools) = state.get(frame);
                (!pools.records.is_null())
                    .then(|| StepParams { flush: 1, ..StepParams::new(flush.slots(slots), &pools) })
            },
            // SAFETY: a flush touches only the call's pools.
            move |params| params.iter().for_each(|params| unsafe { cpu::step_heads(&layer, params, Form::Window) }),
            move |kernels, gpu| {
                let stepper = Stepper::new(kernels, gpu, &layer, state, false);
                move |params, launcher| {
                    // SAFETY: the same.
                    params.map_or(Ok(()), |params| unsafe { stepper.launch(launcher, &params, false) }.map(drop))
                }
            },
        );
    }
}
