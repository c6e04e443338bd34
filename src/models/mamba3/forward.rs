//! The forward pass, and the values between its operations.

use super::parameters::Weights;
use super::{FEATURES, IDS, Part, Setup};
use crate::ops::Per;
use crate::ops::embed::enter::Entry;
use crate::ops::linear::product::padded;
use crate::ops::linear::projection::Weight;
use crate::ops::m3_scan::{Real, Scan, States};
use crate::ops::m3_step::FusedStep;
use crate::ops::norm::RmsNorm;
use crate::ops::sequences::{Admission, Seating};
use crate::program::{Builder, Value};

impl Setup {
    /// Of an operand of this width with a row for each token.
    pub(super) fn operand_bytes(&self, width: usize) -> usize {
        self.capacity.tokens * padded(width) * self.precision.bytes()
    }
}

/// A residual, and its norm as an operand.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub residual: Value<f32>,
    pub normed: Value<Real>,
}

#[derive(Clone, Copy)]
pub(super) struct LayerRows {
    /// Before the mixer, before the MLP, and after it.
    pub stages: [Stage; 3],
    projected: Value<Real>,
    scanned: Value<Real>,
    gated: Value<Real>,
    /// The MLP's, before and after its gate.
    pub hidden: Value<Real>,
    pub activated: Value<Real>,
}

/// What a forward pass writes. Training keeps all of it; inference updates one residual in place.
#[derive(Clone)]
pub struct Activations {
    pub(super) seating: Seating,
    pub(super) inputs: Value<Real>,
    pub(super) ids: Value<i32>,
    pub(super) layers: Vec<LayerRows>,
    pub(super) last: Stage,
}

impl Activations {
    /// `take` gives a place for so many bytes.
    pub fn new(setup: &Setup, mut take: impl FnMut(usize) -> Value) -> Self {
        let (shape, keeps, tokens) = (&setup.shape, setup.trains, setup.capacity.tokens);
        let seating = Seating::new(setup, &mut take);
        let ids = if keeps && shape.vocabulary_size > 0 { take(tokens * size_of::<i32>()).cast() } else { Value::NONE };
        // In inference, empty sequences have a last row too.
        let normed_rows = if keeps { tokens } else { tokens.max(setup.capacity.sequences) };
        let mut stage = || Stage {
            residual: take(tokens * shape.hidden_size * size_of::<f32>()).cast(),
            normed: take(normed_rows * shape.hidden_size * setup.precision.bytes()).cast(),
        };
        let each = if shape.mlp_size > 0 { 2 } else { 1 };
        let stages = Vec::from_iter((0..if keeps { each * shape.layers + 1 } else { 1 }).map(|_| stage()));
        let stage = |index| stages[if keeps { index } else { 0 }];
        let mut rows = |width| take(setup.operand_bytes(width)).cast();
        // Inference clears the rows of skipped sequences in this once, for all layers.
        let shared = (!keeps).then(|| rows(shape.inner_size));
        let layers = Vec::from_iter((0..shape.layers).map(|layer| LayerRows {
            stages: [0, 1, each].map(|index| stage(each * layer + index)),
            projected: rows(shape.row()),
            scanned: shared.unwrap_or_else(|| rows(shape.inner_size)),
            gated: shared.unwrap_or_else(|| rows(shape.inner_size)),
            hidden: rows(2 * shape.mlp_size),
            activated: rows(shape.mlp_size),
        }));
        Self { seating, inputs: rows(shape.input_size), ids, layers, last: stage(each * shape.layers) }
    }
}

/// The way of a call's batch through a model.
pub(super) struct Pass<'a> {
    pub setup: Setup,
    pub weights: Weights<'a>,
    pub gradients: Weights<'a>,
    pub activations: &'a Activations,
    /// The first layer's.
    pub states: States,
}

impl Pass<'_> {
    /// Everything up to the last residual.
    pub fn layers(&self, b: &mut Builder) {
        let (shape, Activations { inputs, ids, layers, .. }) = (&self.setup.shape, self.activations);
        let residual = layers[0].stages[0].residual;
        b.enter(Entry { residual, inputs: *inputs, kept_ids: *ids, gated: layers[0].gated, ..self.entry() });
        if shape.input_size > 0 {
            b.project(*inputs, self.weight(Part::Input, 0)).add_to(residual, residual);
        }
        for (layer, rows) in layers.iter().enumerate() {
            let [first, second, last] = rows.stages;
            let (w, norm) = (|part| self.weight(part, layer), |stage, gain| self.norm(stage, gain, layer));
            b.project(first.normed, w(Part::In)).after_norm(norm(first, Part::Norm)).store(rows.projected);
            b.m3_scan(self.scan(layer));
            b.project(rows.gated, w(Part::Out)).add_to(first.residual, second.residual);
            if shape.mlp_size > 0 {
                let up = b.project(second.normed, w(Part::Up)).after_norm(norm(second, Part::MlpNorm));
                up.swiglu(rows.hidden, rows.activated);
                b.project(rows.activated, w(Part::Down)).add_to(second.residual, last.residual);
            }
        }
        // As a further layer would, so that the workspace is the same for any depth.
        b.keep(layers[0].gated);
    }

    pub fn final_norm(&self) -> RmsNorm {
        self.norm(self.activations.last, Part::FinalNorm, 0)
    }

    pub fn head(&self, b: &mut Builder, per: Per, logits: Value<f32>) {
        b.project(self.activations.last.normed, self.weight(Part::Head, 0)).per(per).store(logits);
    }

    /// [`Self::layers`] and the final norm, for one token of each sequence.
    pub fn fused_step(&self, hidden: Value<f32>) -> FusedStep {
        let (weights, shape, out) = (&self.weights, &self.setup.shape, self.activations.last.normed);
        let [matrix_stride, vector_stride] = weights.parameters.strides().map(|stride| stride as i64);
        // What lies between the operations stays within the step.
        FusedStep {
            enter: self.entry(),
            mix: Scan::new(self.activations.seating, weights.mixer(0), [Value::NONE; 3], self.states),
            last: RmsNorm { residual: Value::NONE, out, wide_out: hidden, ..self.final_norm() },
            input: weights.matrix(Part::Input, 0),
            in_proj: weights.matrix(Part::In, 0),
            out_proj: weights.matrix(Part::Out, 0),
            up: weights.matrix(Part::Up, 0),
            down: weights.matrix(Part::Down, 0),
            norm: weights.vector(Part::Norm, 0),
            mlp_norm: weights.vector(Part::MlpNorm, 0),
            matrix_stride,
            vector_stride,
            state_stride: shape.layer_state() as i64,
            layers: shape.layers as i32,
            tokens: 0,
        }
    }

    fn entry(&self) -> Entry {
        let (table, bias) = (self.weights.matrix(Part::Embedding, 0), self.weights.vector(Part::InputBias, 0));
        Entry::new(Admission(self.activations.seating, IDS), FEATURES, table, bias)
    }

    pub fn weight(&self, part: Part, layer: usize) -> Weight {
        let (name, linear) = self.setup.shape.linear(part);
        let (values, gradient) = (self.weights.matrix(part, layer), self.gradients.matrix(part, layer));
        Weight { setup: self.setup, name, linear, values, gradient }
    }

    pub fn norm(&self, stage: Stage, gain: Part, layer: usize) -> RmsNorm {
        RmsNorm::new(self.activations.seating, stage.residual, self.weights.vector(gain, layer))
    }

    pub fn scan(&self, layer: usize) -> Scan {
        let LayerRows { projected, scanned, gated, .. } = self.activations.layers[layer];
        let (weights, states) = (self.weights.mixer(layer), self.of_layer(self.states, layer));
        Scan::new(self.activations.seating, weights, [projected, gated, scanned], states)
    }

    pub fn of_layer(&self, States { from, to }: States, layer: usize) -> States {
        let earlier = layer * self.setup.shape.layer_state();
        States { from: from.skip(earlier), to: to.skip(earlier) }
    }
}
