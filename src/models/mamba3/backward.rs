//! The backward pass: the forward one's operations in reverse.

use super::forward::{Pass, Stage};
use super::{Part, STATE_GRADIENTS};
use crate::ops::Per;
use crate::ops::adamw::Progress;
use crate::ops::linear::product::Role::{self, FeatureGradient, InputGradient, WeightGradient};
use crate::ops::linear::projection::Weight;
use crate::ops::loss::{LossKind, Losses, OBJECTIVE};
use crate::ops::m3_scan::{Real, Scan, ScanGradients, SmallWeights, States};
use crate::ops::norm::NormGradients;
use crate::program::{Builder, Call, Value};

/// A mixer with both its projections, after its forward pass.
pub(super) struct MixerBackward {
    pub input: Value<Real>,
    pub in_proj: Weight,
    pub scan: Scan,
    pub out_proj: Weight,
    pub small_gradients: SmallWeights,
    pub state_gradients: States,
}

impl MixerBackward {
    pub fn describe(&self, b: &mut Builder, d_output: Value<Real>, d_input: Value<Real>, of_weights: Role) {
        let setup = &self.scan.roster.setup;
        let d_gated = b.value(setup.operand_bytes(setup.shape.inner_size));
        b.project_backward([self.scan.gated, d_gated, d_output], self.out_proj, [of_weights, InputGradient]);
        let d_projected = b.value(setup.operand_bytes(setup.shape.row()));
        let (weights, States { from, to }) = (self.small_gradients, self.state_gradients);
        b.m3_scan_backward(self.scan, ScanGradients { weights, projected: d_projected, gated: d_gated, from, to });
        b.project_backward([self.input, d_input, d_projected], self.in_proj, [of_weights, InputGradient]);
    }
}

pub(super) struct Backward<'a> {
    pass: &'a Pass<'a>,
    /// The residual's gradient, the same as an operand, and the gradient of its norm.
    d_residual: Value<f32>,
    operand: Value<Real>,
    d_normed: Value<Real>,
}

impl<'a> Backward<'a> {
    pub fn new(b: &mut Builder, pass: &'a Pass<'a>) -> Self {
        let (setup, width) = (&pass.setup, pass.setup.shape.hidden_size);
        let [operand, d_normed] = [(); 2].map(|()| b.value(setup.operand_bytes(width)));
        Self { pass, d_residual: b.value(setup.capacity.tokens * width), operand, d_normed }
    }

    /// Adds to the gradients, from the call's objective. `d_features` receives those of the features if it is there.
    pub fn describe(&self, b: &mut Builder, progress: Value<Progress>, d_features: Value<f32>) {
        let (pass, shape, activations) = (self.pass, &self.pass.setup.shape, self.pass.activations);
        let losses = b.count_targets(activations.seating, progress);
        self.loss(b, losses);
        let final_norm = self.norm(activations.last, Part::FinalNorm, 0);
        b.rms_norm_backward(pass.setup, NormGradients { earlier: Value::NONE, ..final_norm });
        for (layer, rows) in activations.layers.iter().enumerate().rev() {
            if shape.mlp_size > 0 {
                self.mlp(b, layer);
                b.rms_norm_backward(pass.setup, self.norm(rows.stages[1], Part::MlpNorm, layer));
            }
            self.mixer(b, layer);
            if layer > 0 || shape.vocabulary_size > 0 || shape.input_size > 0 {
                b.rms_norm_backward(pass.setup, self.norm(rows.stages[0], Part::Norm, layer));
            }
        }
        if shape.vocabulary_size > 0 {
            let gradient = pass.gradients.matrix(Part::Embedding, 0).cast();
            b.embedding_backward(pass.setup, activations.ids, self.d_residual, gradient);
        } else if shape.input_size > 0 {
            b.bias_gradient(shape.hidden_size, self.d_residual, pass.gradients.vector(Part::InputBias, 0));
            let rows = [activations.inputs, d_features.cast(), self.operand];
            b.project_backward(rows, pass.weight(Part::Input, 0), [WeightGradient, FeatureGradient]);
        } else {
            // The features are the first residual.
            let norm = self.norm(activations.layers[0].stages[0], Part::Norm, 0);
            for (wanted, d_residual) in [(true, d_features), (false, self.d_residual)] {
                let gradients = NormGradients { d_residual, ..norm };
                b.when(move |call| call.has(d_features) == wanted, |b| b.rms_norm_backward(pass.setup, gradients));
            }
        }
        b.mean_loss(losses, pass.gradients.matrices.cast());
    }

    /// From the objective to the gradient of the final norm's result.
    fn loss(&self, b: &mut Builder, losses: Losses) {
        let (pass, setup) = (self.pass, &self.pass.setup);
        if setup.shape.logits_size > 0 {
            return b.head_loss(losses, pass.activations.last.normed, pass.weight(Part::Head, 0), self.d_normed);
        }
        let outputs = b.value(setup.capacity.tokens * setup.shape.hidden_size);
        let needs_outputs = |call: &Call| call.argument(OBJECTIVE).kind != LossKind::GivenGradient as i32;
        b.when(needs_outputs, |b| b.rms_norm(pass.final_norm(), Per::Token, Value::NONE, outputs));
        b.loss(losses, outputs, self.d_normed);
    }

    fn mlp(&self, b: &mut Builder, layer: usize) {
        let (pass, setup, rows) = (self.pass, self.pass.setup, self.pass.activations.layers[layer]);
        let (up, down) = (pass.weight(Part::Up, layer), pass.weight(Part::Down, layer));
        let d_activated = b.value(setup.operand_bytes(setup.shape.mlp_size));
        b.project_backward([rows.activated, d_activated, self.operand], down, [WeightGradient, InputGradient]);
        let d_hidden = b.value(setup.operand_bytes(2 * setup.shape.mlp_size));
        b.swiglu(setup, rows.hidden, d_activated, d_hidden);
        b.project_backward([rows.stages[1].normed, self.d_normed, d_hidden], up, [WeightGradient, InputGradient]);
    }

    fn mixer(&self, b: &mut Builder, layer: usize) {
        let pass = self.pass;
        let mixer = MixerBackward {
            input: pass.activations.layers[layer].stages[0].normed,
            in_proj: pass.weight(Part::In, layer),
            scan: pass.scan(layer),
            out_proj: pass.weight(Part::Out, layer),
            small_gradients: pass.gradients.mixer(layer),
            state_gradients: pass.of_layer(STATE_GRADIENTS, layer),
        };
        mixer.describe(b, self.operand, self.d_normed, WeightGradient);
    }

    fn norm(&self, Stage { residual, .. }: Stage, gain: Part, layer: usize) -> NormGradients {
        let Self { pass, d_residual, operand, d_normed: d_out } = *self;
        let [gain, d_gain] = [pass.weights, pass.gradients].map(|weights| weights.vector(gain, layer));
        let (earlier, partials) = (d_residual, Value::NONE);
        NormGradients { residual, gain, d_out, earlier, d_residual, operand, d_gain, partials, rows: Per::Token }
    }
}
