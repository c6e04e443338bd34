//! The backward pass as operations, and the buffers between them.

use super::Setup;
use super::forward::{LayerBuffers, MixerParameters, Pass, Stage, product};
use super::ops::{
    EmbeddingBackward, Fold, Loss, LossKind, Mix, MixGradients, Norm, NormBackward, Op, Progress, Swiglu,
};
use super::parameters::{Part, Weights};
use crate::cuda::params::{Ptr, Real};
use crate::host::memory::Arena;
use crate::host::precision::Precision;
use crate::ops::linear::product::{Linear, Product, Role, padded};

/// The most logits, and the most rows of them, that exist at once.
const MOST_LOGITS: usize = 1 << 26;
const MOST_LOGIT_ROWS: usize = 2048;

/// What a backward pass starts from.
#[derive(Clone, Copy)]
pub struct Objective {
    pub kind: LossKind,
    pub targets: Ptr<i32>,
    pub values: Ptr<f32>,
    pub ignore_index: i32,
    pub scale: f32,
    /// Null, or receives the loss.
    pub loss: Ptr<f32>,
}

/// Those of the initial states, which backward writes, and of the final ones, which it reads. Either may be null.
#[derive(Clone, Copy)]
pub struct StateGradients {
    pub initial: Ptr<f32>,
    pub last: Ptr<f32>,
}

/// What becomes of the gradients of matrices.
#[derive(Clone, Copy)]
pub enum MatrixGradients {
    /// In f32.
    Added,
    Written(Precision),
}

/// The gradients of a linear layer's weights and of its input, each unless its place is null.
fn linear_backward(
    linear: Linear,
    rows: i32,
    [x, w, d_y]: [Ptr<Real>; 3],
    [d_x, d_w]: [Ptr<Real>; 2],
    matrices: MatrixGradients,
) -> impl Iterator<Item = Op> {
    let multiply =
        |role, operands, added, out| Op::Product(Product { role, ..product(linear, rows, operands, added, out) });
    let of_weights = match matrices {
        MatrixGradients::Added => multiply(Role::WeightGradient, [d_y, x], d_w.cast(), d_w),
        // A product of no rows would be skipped, but its result is zeros.
        MatrixGradients::Written(precision) if rows == 0 => {
            Op::Clear(d_w.cast().buffer(0, linear.outputs * linear.inputs * precision.bytes() / size_of::<f32>()))
        }
        MatrixGradients::Written(_) => multiply(Role::RoundedWeightGradient, [d_y, x], Ptr::default(), d_w),
    };
    let of_input = multiply(Role::InputGradient, [d_y, w], Ptr::default(), d_x);
    [(d_w, of_weights), (d_x, of_input)].into_iter().filter(|(out, _)| !out.is_null()).map(|(_, op)| op)
}

/// The gradients of a mixer's inner results.
#[derive(Clone, Copy)]
pub struct MixerScratch {
    projected: Ptr<Real>,
    gated: Ptr<Real>,
}

impl MixerScratch {
    /// An MLP takes its turn in the same buffers.
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        let shape = &setup.shape;
        Self {
            projected: setup.rows(arena, shape.row().max(2 * shape.mlp_size)),
            gated: setup.rows(arena, shape.inner_size.max(shape.mlp_size)),
        }
    }

    /// From the gradient of a mixer's output to that of its `input`, which may be null.
    pub fn backward(
        &self,
        setup: &Setup,
        (mix, states): (Mix, StateGradients),
        [weights, gradients]: [MixerParameters; 2],
        [input, d_output, d_input]: [Ptr<Real>; 3],
        matrices: MatrixGradients,
    ) -> impl Iterator<Item = Op> {
        let (Self { projected, gated }, rows) = (*self, mix.roster.tokens);
        let inner = MixGradients { weights: gradients.small, projected, gated, from: states.initial, to: states.last };
        linear_backward(
            setup.linear(Part::Out),
            rows,
            [mix.gated, weights.out_proj, d_output],
            [gated, gradients.out_proj],
            matrices,
        )
        .chain([Op::MixBackward(mix, inner)])
        .chain(linear_backward(
            setup.linear(Part::In),
            rows,
            [input, weights.in_proj, projected],
            [d_input, gradients.in_proj],
            matrices,
        ))
    }
}

impl Setup {
    /// How many rows of outputs the loss takes at a time.
    pub(super) fn loss_rows(&self) -> usize {
        MOST_LOGITS
            .checked_div(self.shape.logits_size)
            .map_or(usize::MAX, |rows| rows.min(MOST_LOGIT_ROWS))
            .min(self.max_tokens)
    }

    /// The head, with the padded rows that the loss reads.
    pub(super) fn loss_head(&self) -> Linear {
        let outputs = padded(self.shape.logits_size);
        Linear { outputs, stride: outputs, ..self.shape.linear(Part::Head) }
    }
}

pub struct Scratch {
    mixer: MixerScratch,
    /// The residual's gradient, the same as an operand, and the gradient of its norm.
    residual: Ptr<f32>,
    operand: Ptr<Real>,
    normed: Ptr<Real>,
    /// For the rows that the loss takes at a time.
    outputs: Ptr<f32>,
    d_logits: Ptr<Real>,
    losses: Ptr<f32>,
}

impl Scratch {
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        let (shape, rows) = (&setup.shape, setup.loss_rows());
        Self {
            mixer: MixerScratch::carve(arena, setup),
            residual: setup.wide_rows(arena, shape.hidden_size),
            operand: setup.rows(arena, shape.hidden_size),
            normed: setup.rows(arena, shape.hidden_size),
            outputs: arena.take(rows * padded(shape.outputs())).into(),
            d_logits: arena.take(rows * padded(shape.logits_size) * setup.precision.bytes()).into(),
            losses: setup.wide_rows(arena, 1),
        }
    }
}

pub struct Backward<'a> {
    pub pass: Pass<'a>,
    pub scratch: &'a Scratch,
    pub progress: Ptr<Progress>,
    pub gradients: Weights<'a>,
    pub objective: Objective,
    pub states: StateGradients,
    /// Null, or receives the features' gradient.
    pub features: Ptr<f32>,
}

impl Backward<'_> {
    fn loss(&self) -> Loss {
        let (Objective { kind, targets, values, ignore_index, scale, loss }, roster) =
            (self.objective, self.pass.roster());
        Loss {
            roster,
            progress: self.progress,
            targets,
            values,
            outputs: self.scratch.outputs,
            gradient: self.scratch.normed,
            losses: self.scratch.losses,
            loss,
            gradients: self.gradients.matrices.cast(),
            first: 0,
            rows: roster.tokens,
            kind: kind as i32,
            ignore_index,
            scale,
        }
    }

    /// From the objective to the gradient of the final norm's result.
    fn outputs(&self, ops: &mut Vec<Op>) {
        let (Self { pass, scratch, .. }, loss, stage) = (self, self.loss(), self.pass.last_stage());
        let (setup, needs_outputs) = (pass.setup, self.objective.kind != LossKind::GivenGradient);
        ops.push(Op::CountTargets(loss));
        if setup.shape.logits_size == 0 {
            let again = Norm { out: Ptr::default(), wide_out: scratch.outputs, ..pass.norm(stage, Part::FinalNorm, 0) };
            ops.extend(needs_outputs.then_some(Op::Norm(again)));
            return ops.push(Op::Loss(loss));
        }
        let (head, weights) = (setup.loss_head(), pass.weights.matrix(Part::Head, 0));
        for first in (0..loss.rows).step_by(setup.loss_rows()) {
            let rows = (loss.rows - first).min(setup.loss_rows() as i32);
            let [x, d_x] = [stage.normed, scratch.normed]
                .map(|rows| rows.offset(first as usize * head.inputs * setup.precision.bytes()));
            ops.extend(
                needs_outputs.then(|| Op::Product(product(head, rows, [x, weights], Ptr::default(), scratch.outputs))),
            );
            ops.push(Op::Loss(Loss { first, rows, gradient: scratch.d_logits, ..loss }));
            ops.extend(linear_backward(
                head,
                rows,
                [x, weights, scratch.d_logits],
                [d_x, self.gradients.matrix(Part::Head, 0)],
                MatrixGradients::Added,
            ));
        }
    }

    fn norm(&self, stage: Stage, gain: Part, layer: usize) -> NormBackward {
        NormBackward {
            residual: stage.residual,
            gain: self.pass.weights.vector(gain, layer),
            d_out: self.scratch.normed,
            earlier: self.scratch.residual,
            d_residual: self.scratch.residual,
            operand: self.scratch.operand,
            d_gain: self.gradients.vector(gain, layer),
            partials: Ptr::default(),
            rows: self.pass.inputs.slots.tokens,
        }
    }

    fn linear(&self, part: Part, layer: usize, [x, d_y, d_x]: [Ptr<Real>; 3]) -> impl Iterator<Item = Op> {
        let (linear, rows) = (self.pass.setup.linear(part), self.pass.inputs.slots.tokens);
        linear_backward(
            linear,
            rows,
            [x, self.pass.weights.matrix(part, layer), d_y],
            [d_x, self.gradients.matrix(part, layer)],
            MatrixGradients::Added,
        )
    }

    fn layer(&self, layer: usize, ops: &mut Vec<Op>) {
        let (Self { pass, scratch, .. }, [first, second, _]) = (self, self.pass.stages(layer));
        let (shape, rows) = (&pass.setup.shape, pass.inputs.slots.tokens);
        if shape.mlp_size > 0 {
            let (LayerBuffers { hidden, activated, .. }, MixerScratch { projected: d_hidden, gated: d_activated }) =
                (pass.activations.layers[layer], scratch.mixer);
            ops.extend(self.linear(Part::Down, layer, [activated, scratch.operand, d_activated]));
            ops.push(Op::Swiglu(Swiglu { hidden, out: d_activated, d_hidden, rows }));
            ops.extend(self.linear(Part::Up, layer, [second.normed, d_hidden, scratch.normed]));
            ops.push(Op::NormBackward(self.norm(second, Part::MlpNorm, layer)));
        }
        let parameters = [pass.weights, self.gradients].map(|all| MixerParameters {
            in_proj: all.matrix(Part::In, layer),
            out_proj: all.matrix(Part::Out, layer),
            small: all.mixer(layer),
        });
        let [initial, last] =
            [self.states.initial, self.states.last].map(|states| states.offset(layer * shape.layer_state()));
        let mix = (pass.mix(layer), StateGradients { initial, last });
        ops.extend(scratch.mixer.backward(
            pass.setup,
            mix,
            parameters,
            [first.normed, scratch.operand, scratch.normed],
            MatrixGradients::Added,
        ));
        // Without a projection, the features are the first residual.
        let ends = layer == 0 && shape.input_size == 0 && !self.features.is_null();
        let d_residual = if ends { self.features } else { scratch.residual };
        ops.push(Op::NormBackward(NormBackward { d_residual, ..self.norm(first, Part::Norm, layer) }));
    }

    /// Adds to the gradients.
    pub fn ops(&self) -> Vec<Op> {
        let (Self { pass, scratch, gradients, .. }, mut ops) = (self, Vec::new());
        let (shape, rows) = (&pass.setup.shape, pass.inputs.slots.tokens);
        self.outputs(&mut ops);
        ops.push(Op::NormBackward(NormBackward {
            earlier: Ptr::default(),
            ..self.norm(pass.last_stage(), Part::FinalNorm, 0)
        }));
        (0..shape.layers).rev().for_each(|layer| self.layer(layer, &mut ops));
        if shape.vocabulary_size > 0 {
            let (ids, gradient) = (pass.activations.ids, gradients.matrix(Part::Embedding, 0).cast());
            ops.push(Op::EmbeddingBackward(EmbeddingBackward {
                ids,
                d_residual: scratch.residual,
                gradient,
                tokens: rows,
            }));
        }
        if shape.input_size > 0 {
            let (target, width) = (gradients.vector(Part::InputBias, 0), shape.hidden_size as i32);
            ops.push(Op::Fold(Fold { source: scratch.residual, target, rows, columns: width, stride: width }));
            ops.extend(self.linear(Part::Input, 0, [pass.activations.inputs, scratch.operand, Ptr::default()]));
            let operands = [scratch.operand, pass.weights.matrix(Part::Input, 0)];
            let of_features = product(shape.linear(Part::Input), rows, operands, Ptr::default(), self.features);
            ops.extend(
                (!self.features.is_null())
                    .then_some(Op::Product(Product { role: Role::FeatureGradient, ..of_features })),
            );
        }
        ops.push(Op::MeanLoss(self.loss()));
        ops
    }
}
