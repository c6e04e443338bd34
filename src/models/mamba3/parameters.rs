//! Every parameter's place in one flat run of values, which weights, gradients and the optimiser's moments all follow.
//!
//! The matrices come first, since only they are 16-bit in a 16-bit model. Their rows and columns are padded
//! with zeros to multiples of 8, so that products find every row aligned.

use super::Shape;
use crate::host::Precision;
use crate::ops::linear::product::padded;
use crate::ops::m3_scan::{Real, SmallWeights};
use crate::program::Value;
use crate::weights::pieces;
use std::ops::Range;

/// In the order of their values.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Part {
    Embedding,
    Input,
    Head,
    In,
    Out,
    Up,
    Down,
    DtBias,
    D,
    Norm,
    BNorm,
    CNorm,
    BBias,
    CBias,
    OutputNorm,
    MlpNorm,
    InputBias,
    FinalNorm,
}

pub struct Tensor {
    pub part: Part,
    pub layer: usize,
    /// As in an official checkpoint.
    pub name: String,
    pub shape: Vec<usize>,
    pub offset: usize,
}

impl Tensor {
    pub fn is_matrix(&self) -> bool {
        self.part <= Part::Down
    }

    /// Anything but a matrix is one row.
    pub fn rows(&self) -> usize {
        if self.is_matrix() { self.shape[0] } else { 1 }
    }

    pub fn padded_rows(&self) -> usize {
        if self.is_matrix() { padded(self.rows()) } else { 1 }
    }

    pub fn columns(&self) -> usize {
        self.shape.iter().product::<usize>() / self.rows()
    }

    pub fn stride(&self) -> usize {
        padded(self.columns())
    }

    /// Runs of rows that are small enough to hold.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        self.pieces_of(0..self.rows())
    }

    pub fn pieces_of(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        pieces(rows, self.stride(), 1)
    }
}

pub struct Parameters {
    pub tensors: Vec<Tensor>,
    /// The offset of each part in the first layer, and its distance from the next layer's.
    places: [Option<(usize, usize)>; Part::FinalNorm as usize + 1],
    /// The values of all matrices, and of everything.
    pub matrices: usize,
    pub count: usize,
}

impl Parameters {
    pub fn of(shape: &Shape) -> Self {
        let (width, heads, keys, mlp) = (shape.hidden_size, shape.heads(), shape.state_size, shape.mlp_size);
        let when = |present: bool, size: usize| if present { size } else { 0 };
        let ends = [
            (Part::Embedding, "backbone.embedding.weight", vec![shape.vocabulary_size, width]),
            (Part::Input, "backbone.input_proj.weight", vec![width, shape.input_size]),
            (Part::Head, "lm_head.weight", vec![when(!shape.tie_embeddings, shape.logits_size), width]),
        ];
        let matrices = [
            (Part::In, "mixer.in_proj.weight", vec![shape.columns().end, width]),
            (Part::Out, "mixer.out_proj.weight", vec![width, shape.inner_size]),
            (Part::Up, "mlp.fc1.weight", vec![2 * mlp, width]),
            (Part::Down, "mlp.fc2.weight", vec![width, mlp]),
        ];
        let vectors = [
            (Part::DtBias, "mixer.dt_bias", vec![heads]),
            (Part::D, "mixer.D", vec![heads]),
            (Part::Norm, "norm.weight", vec![width]),
            (Part::BNorm, "mixer.B_norm.weight", vec![keys]),
            (Part::CNorm, "mixer.C_norm.weight", vec![keys]),
            (Part::BBias, "mixer.B_bias", vec![heads, 1, keys]),
            (Part::CBias, "mixer.C_bias", vec![heads, 1, keys]),
            (Part::OutputNorm, "mixer.norm.weight", vec![when(shape.output_norm, shape.inner_size)]),
            (Part::MlpNorm, "norm2.weight", vec![when(mlp > 0, width)]),
        ];
        let last = [
            (Part::InputBias, "backbone.input_proj.bias", vec![when(shape.input_size > 0, width)]),
            (Part::FinalNorm, "backbone.norm_f.weight", vec![width]),
        ];
        let mut all = Self { tensors: Vec::new(), places: Default::default(), matrices: 0, count: 0 };
        all.add(&ends, None);
        all.add(&matrices, Some(shape.layers));
        all.matrices = all.count;
        all.add(&vectors, Some(shape.layers));
        all.add(&last, None);
        if shape.tie_embeddings {
            all.places[Part::Head as usize] = all.places[Part::Embedding as usize];
        }
        all
    }

    /// Leaves out the parts without values.
    fn add(&mut self, parts: &[(Part, &str, Vec<usize>)], layers: Option<usize>) {
        let (start, first) = (self.count, self.tensors.len());
        for layer in 0..layers.unwrap_or(1) {
            for (part, name, shape) in parts.iter().filter(|(.., shape)| !shape.contains(&0)).cloned() {
                let name = if layers.is_some() { format!("backbone.layers.{layer}.{name}") } else { name.into() };
                let tensor = Tensor { part, layer, name, shape, offset: self.count };
                self.count += tensor.padded_rows() * tensor.stride();
                self.tensors.push(tensor);
            }
        }
        for tensor in self.tensors[first..].iter().filter(|tensor| tensor.layer == 0) {
            self.places[tensor.part as usize] =
                Some((tensor.offset, layers.map_or(0, |layers| (self.count - start) / layers)));
        }
    }

    /// `None` for a part that the model lacks.
    pub fn offset(&self, part: Part, layer: usize) -> Option<usize> {
        self.places[part as usize].map(|(first, stride)| first + layer * stride)
    }

    /// The bytes of the matrices and of the vectors, which are the two parts of a loaded model's weights.
    pub fn loaded_sizes(&self, precision: Precision) -> [usize; 2] {
        [self.matrices * precision.bytes(), (self.count - self.matrices) * size_of::<f32>()]
    }

    /// The values between the layers' matrices, and between their vectors.
    pub fn strides(&self) -> [usize; 2] {
        [Part::In, Part::D].map(|part| self.places[part as usize].map_or(0, |(_, stride)| stride))
    }
}

/// A model's weights or their gradients. A part that the model lacks is [`Value::NONE`].
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub parameters: &'a Parameters,
    pub matrices: Value<Real>,
    /// Of one value of a matrix.
    pub value_bytes: usize,
    pub vectors: Value<f32>,
}

impl<'a> Weights<'a> {
    pub fn wide(parameters: &'a Parameters, values: Value<f32>) -> Self {
        Self { parameters, matrices: values.cast(), value_bytes: 4, vectors: values.skip(parameters.matrices) }
    }

    pub fn matrix(&self, part: Part, layer: usize) -> Value<Real> {
        self.parameters.offset(part, layer).map_or(Value::NONE, |at| self.matrices.skip(at * self.value_bytes))
    }

    pub fn vector(&self, part: Part, layer: usize) -> Value<f32> {
        self.parameters.offset(part, layer).map_or(Value::NONE, |at| self.vectors.skip(at - self.parameters.matrices))
    }

    pub fn mixer(&self, layer: usize) -> SmallWeights {
        let parts = [Part::DtBias, Part::D, Part::BNorm, Part::CNorm, Part::BBias, Part::CBias, Part::OutputNorm];
        SmallWeights::new(parts.map(|part| self.vector(part, layer)))
    }
}
