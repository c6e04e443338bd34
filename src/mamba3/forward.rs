//! The forward pass as operations, and the buffers between them.

use super::ops::{Admit, Enter, Method, Mix, MixerWeights, Norm, Op, Projection, Roster, Swiglu, WholeStep};
use super::parameters::{Part, Weights};
use super::{Setup, Shape};
use crate::cuda::params::{Ptr, Real};
use crate::host::memory::Arena;
use crate::ops::linear::product::{Linear, Product, Role, padded};
use crate::ops::sequences::pieces::most_pieces;
use crate::ops::sequences::slots::Slots;

/// A call's sequences and their tokens or features.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub slots: Slots,
    pub ids: Ptr<i32>,
    pub features: Ptr<f32>,
}

/// The pools that a call reads and writes. Either may be null.
#[derive(Clone, Copy)]
pub struct States {
    pub from: Ptr<f32>,
    pub to: Ptr<f32>,
}

/// One mixer's weights, or their gradients.
#[derive(Clone, Copy)]
pub struct MixerParameters {
    pub in_proj: Ptr<Real>,
    pub out_proj: Ptr<Real>,
    pub small: MixerWeights,
}

impl Shape {
    /// The linear layer of a matrix. One that ends in the residual or the logits gives f32.
    pub(super) fn linear(&self, part: Part) -> Linear {
        let (outputs, inputs, wide) = match part {
            Part::Input => (self.hidden_size, self.input_size, true),
            Part::In => (self.row(), self.hidden_size, false),
            Part::Out => (self.hidden_size, self.inner_size, true),
            Part::Up => (2 * self.mlp_size, self.hidden_size, false),
            Part::Down => (self.hidden_size, self.mlp_size, true),
            Part::Head => (self.logits_size, self.hidden_size, true),
            _ => unreachable!("{part:?} is no linear layer"),
        };
        Linear { outputs, inputs, stride: outputs, wide }
    }
}

/// y = x·wᵀ, plus `added` unless that is null.
pub(super) fn product<T>(linear: Linear, rows: i32, operands: [Ptr<Real>; 2], added: Ptr<f32>, out: Ptr<T>) -> Product {
    Product { linear, role: Role::Forward, rows: rows as usize, operands, added, out: out.cast() }
}

pub(super) fn project(product: Product) -> Op {
    Op::Project(Projection { norm: None, product, swiglu: None })
}

impl Setup {
    /// A row of `width` values for each token.
    pub(super) fn rows(&self, arena: &mut Arena, width: usize) -> Ptr<Real> {
        arena.take(self.max_tokens * padded(width) * self.precision.bytes()).into()
    }

    pub(super) fn wide_rows<T>(&self, arena: &mut Arena, width: usize) -> Ptr<T> {
        arena.take(self.max_tokens * width).into()
    }
}

impl Roster {
    /// Of no sequences yet.
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        Self {
            seats: arena.take(setup.max_sequences).into(),
            owners: setup.wide_rows(arena, 1),
            piece_owners: arena.take(most_pieces(setup.max_tokens, setup.max_sequences)).into(),
            status: Ptr::default(),
            sequences: 0,
            tokens: 0,
            longest: 0,
        }
    }

    pub fn of(self, slots: &Slots) -> Self {
        Self { status: slots.status, sequences: slots.sequences, tokens: slots.tokens, longest: slots.length, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct MixerBuffers {
    pub projected: Ptr<Real>,
    pub scanned: Ptr<Real>,
    pub gated: Ptr<Real>,
}

impl MixerBuffers {
    /// With `keep`, they hold all that backward needs.
    pub fn carve(arena: &mut Arena, setup: &Setup, keep: bool) -> Self {
        let (projected, gated) = (setup.rows(arena, setup.shape.row()), setup.rows(arena, setup.shape.inner_size));
        Self { projected, gated, scanned: if keep { setup.rows(arena, setup.shape.inner_size) } else { gated } }
    }

    pub fn mix(&self, roster: Roster, weights: MixerWeights, states: States, slot: usize) -> Mix {
        let (Self { projected, scanned, gated }, States { from, to }) = (*self, states);
        Mix { roster, weights, projected, scanned, gated, from, to, slot_stride: slot as i64 }
    }
}

/// A residual, and its norm as an operand.
#[derive(Clone, Copy)]
pub struct Stage {
    pub residual: Ptr<f32>,
    pub normed: Ptr<Real>,
}

#[derive(Clone, Copy)]
pub struct LayerBuffers {
    pub mixer: MixerBuffers,
    /// The MLP's, before and after its gate.
    pub hidden: Ptr<Real>,
    pub activated: Ptr<Real>,
}

/// What a model's forward pass writes. Inference uses the same buffers for every layer.
pub struct Activations {
    pub roster: Roster,
    pub inputs: Ptr<Real>,
    pub ids: Ptr<i32>,
    /// Before each mixer and MLP, and at the end.
    pub stages: Vec<Stage>,
    pub layers: Vec<LayerBuffers>,
}

impl Activations {
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        fn repeat<T: Copy>(count: usize, distinct: bool, mut make: impl FnMut() -> T) -> Vec<T> {
            if distinct { (0..count).map(|_| make()).collect() } else { vec![make(); count] }
        }
        let (shape, keep) = (&setup.shape, setup.trains);
        Self {
            roster: Roster::carve(arena, setup),
            inputs: setup.rows(arena, shape.input_size),
            ids: if keep && shape.vocabulary_size > 0 { setup.wide_rows(arena, 1) } else { Ptr::default() },
            stages: repeat(shape.layers * if shape.mlp_size > 0 { 2 } else { 1 } + 1, keep, || Stage {
                residual: setup.wide_rows(arena, shape.hidden_size),
                normed: setup.rows(arena, shape.hidden_size),
            }),
            layers: repeat(shape.layers, keep, || LayerBuffers {
                mixer: MixerBuffers::carve(arena, setup, keep),
                hidden: setup.rows(arena, 2 * shape.mlp_size),
                activated: setup.rows(arena, shape.mlp_size),
            }),
        }
    }
}

/// One call's way through a model.
pub struct Pass<'a> {
    pub setup: &'a Setup,
    pub weights: Weights<'a>,
    pub activations: &'a Activations,
    pub inputs: Inputs,
    pub states: States,
}

impl Pass<'_> {
    pub fn roster(&self) -> Roster {
        self.activations.roster.of(&self.inputs.slots)
    }

    /// The stages before a layer's mixer, before its MLP, and after it.
    pub fn stages(&self, layer: usize) -> [Stage; 3] {
        let each = if self.setup.shape.mlp_size > 0 { 2 } else { 1 };
        [0, 1, each].map(|index| self.activations.stages[each * layer + index])
    }

    pub fn last_stage(&self) -> Stage {
        self.stages(self.setup.shape.layers - 1)[2]
    }

    pub fn mix(&self, layer: usize) -> Mix {
        let (shape, at) = (&self.setup.shape, layer * self.setup.shape.layer_state());
        let states = States { from: self.states.from.offset(at), to: self.states.to.offset(at) };
        self.activations.layers[layer].mixer.mix(self.roster(), self.weights.mixer(layer), states, shape.slot())
    }

    pub fn norm(&self, stage: Stage, gain: Part, layer: usize) -> Norm {
        let (roster, gain) = (self.roster(), self.weights.vector(gain, layer));
        Norm {
            roster,
            residual: stage.residual,
            gain,
            out: stage.normed,
            wide_out: Ptr::default(),
            rows: roster.tokens,
            last_only: 0,
        }
    }

    fn enter(&self, method: Method) -> Enter {
        let (Inputs { slots, ids, features }, buffers) = (self.inputs, self.activations);
        Enter {
            admit: Admit { slots, roster: self.roster(), ids, vocabulary: self.setup.shape.vocabulary_size as i32 },
            features,
            table: self.weights.matrix(Part::Embedding, 0),
            bias: self.weights.vector(Part::InputBias, 0),
            residual: buffers.stages[0].residual,
            inputs: buffers.inputs,
            kept_ids: buffers.ids,
            gated: buffers.layers[0].mixer.gated,
            admits: (method == Method::Step).into(),
        }
    }

    /// Everything up to the last residual.
    fn layers(&self, method: Method) -> Vec<Op> {
        let (shape, enter, none) = (&self.setup.shape, self.enter(method), Ptr::default());
        let rows = self.inputs.slots.tokens;
        let multiply = |part, layer, x, added, out: Ptr<Real>| {
            product(shape.linear(part), rows, [x, self.weights.matrix(part, layer)], added, out)
        };
        let mut ops = Vec::from_iter((method != Method::Step).then_some(Op::Admit(enter.admit)));
        ops.push(Op::Enter(enter));
        if shape.input_size > 0 {
            ops.push(project(multiply(Part::Input, 0, enter.inputs, enter.residual, enter.residual.cast())));
        }
        for (layer, &LayerBuffers { mixer, hidden, activated }) in self.activations.layers.iter().enumerate() {
            let [first, second, last] = self.stages(layer);
            let (norm, product) =
                (self.norm(first, Part::Norm, layer), multiply(Part::In, layer, first.normed, none, mixer.projected));
            ops.push(Op::Project(Projection { norm: Some(norm), product, swiglu: None }));
            ops.push(Op::Mix(self.mix(layer), method));
            ops.push(project(multiply(Part::Out, layer, mixer.gated, first.residual, second.residual.cast())));
            if shape.mlp_size > 0 {
                ops.push(Op::Project(Projection {
                    norm: Some(self.norm(second, Part::MlpNorm, layer)),
                    product: multiply(Part::Up, layer, second.normed, none, hidden),
                    swiglu: Some(Swiglu { hidden, out: activated, d_hidden: Ptr::default(), rows }),
                }));
                ops.push(project(multiply(Part::Down, layer, activated, second.residual, last.residual.cast())));
            }
        }
        ops
    }

    fn whole_step(&self, last: Norm) -> WholeStep {
        let [input, in_proj, out_proj, up, down] =
            [Part::Input, Part::In, Part::Out, Part::Up, Part::Down].map(|part| self.weights.matrix(part, 0));
        let [matrix_stride, vector_stride] = self.weights.parameters.strides().map(|stride| stride as i64);
        WholeStep {
            enter: self.enter(Method::Step),
            mix: self.mix(0),
            last,
            input,
            in_proj,
            out_proj,
            up,
            down,
            norm: self.weights.vector(Part::Norm, 0),
            mlp_norm: self.weights.vector(Part::MlpNorm, 0),
            matrix_stride,
            vector_stride,
            state_stride: self.setup.shape.layer_state() as i64,
            layers: self.setup.shape.layers as i32,
            tokens: 0,
        }
    }

    /// Either output may be null.
    pub fn forward(&self, method: Method, hidden: Ptr<f32>, logits: Ptr<f32>, last_only: bool) -> Vec<Op> {
        let (slots, stage) = (self.inputs.slots, self.last_stage());
        let rows = if last_only { slots.sequences } else { slots.tokens };
        let last = Norm { wide_out: hidden, rows, last_only: last_only.into(), ..self.norm(stage, Part::FinalNorm, 0) };
        let mut ops = match method == Method::Step && self.setup.fuses_step(slots.sequences as usize) {
            true => vec![Op::WholeStep(self.whole_step(last))],
            false => self.layers(method).into_iter().chain([Op::Norm(last)]).collect(),
        };
        if !logits.is_null() {
            let operands = [stage.normed, self.weights.matrix(Part::Head, 0)];
            ops.push(project(product(self.setup.shape.linear(Part::Head), rows, operands, Ptr::default(), logits)));
        }
        ops
    }
}
