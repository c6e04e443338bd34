//! A model's shape and its limits, and what follows from it. kernels/m3_scan/layer.cuh states the same layouts.

use crate::host::error::Result;
use crate::ops::linear::product::padded;
use serde::{Deserialize, Serialize};

/// The function that makes the size of A from its raw value. No official checkpoint says which it has.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// 1 + v from zero up, and 1 / (1 - v) below: the authors' since June 2026, and mamba-rs's.
    HeavyTail = 1,
    /// As in mamba-ssm 2.3.2 and flash-linear-attention.
    Softplus = 2,
}

/// The fields are those of `m3_shape`, and their names are part of the stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub hidden_size: usize,
    pub layers: usize,
    pub inner_size: usize,
    pub head_size: usize,
    pub state_size: usize,
    pub groups: usize,
    pub rope_fraction: f32,
    pub a_activation: Activation,
    pub a_floor: f32,
    pub output_norm: bool,
    pub mlp_size: usize,
    pub vocabulary_size: usize,
    pub input_size: usize,
    pub logits_size: usize,
    pub tie_embeddings: bool,
    pub norm_epsilon: f32,
    pub mixer_epsilon: f32,
}

/// Where the parts of a row of the input projection start. z is first.
pub struct Columns {
    pub x: usize,
    /// B of every group, and then C.
    pub keys: [usize; 2],
    pub dt: usize,
    pub a: usize,
    pub trap: usize,
    pub theta: usize,
    pub end: usize,
}

impl Shape {
    /// The message of a refusal starts with `origin`.
    pub fn checked(self, origin: &str) -> Result<Self> {
        let sizes = [
            ("hidden_size (d_model)", self.hidden_size, 8, 8192, 8),
            ("layers", self.layers, 1, 1024, 1),
            ("head_size (headdim)", self.head_size, 8, 128, 8),
            ("state_size (d_state)", self.state_size, 8, 256, 2),
            ("groups", self.groups, 1, 256, 1),
            ("inner_size", self.inner_size, 8, 32768, self.head_size.saturating_mul(self.groups)),
            ("mlp_size", self.mlp_size, 0, 65536, 8),
            ("vocabulary_size", self.vocabulary_size, 0, 1 << 20, 1),
            ("input_size", self.input_size, 0, 65536, 1),
            ("logits_size", self.logits_size, 0, 1 << 20, 1),
        ];
        for (name, value, least, most, step) in sizes {
            ensure!(
                (least..=most).contains(&value),
                Unsupported,
                "{origin}{name} is {value}; it must be from {least} to {most}"
            );
            ensure!(
                value.is_multiple_of(step),
                Unsupported,
                "{origin}{name} is {value}; it must be a multiple of {step}"
            );
        }
        let small = [
            ("a_floor", self.a_floor, 0.0),
            ("norm_epsilon", self.norm_epsilon, 1e-30),
            ("mixer_epsilon", self.mixer_epsilon, 1e-30),
        ];
        for (name, value, least) in small {
            ensure!(
                (least..=1.0).contains(&value),
                Unsupported,
                "{origin}{name} is {value:e}; it must be from {least:e} to 1"
            );
        }
        let fraction = self.rope_fraction;
        ensure!(
            [0.5, 1.0].contains(&fraction),
            Unsupported,
            "{origin}rope_fraction is {fraction}; it must be 0.5 or 1"
        );
        ensure!(
            self.vocabulary_size == 0 || self.input_size == 0,
            InvalidArgument,
            "{origin}vocabulary_size and input_size are both set; a model takes either tokens or features"
        );
        ensure!(
            !self.tie_embeddings || (self.vocabulary_size > 0 && self.logits_size == self.vocabulary_size),
            InvalidArgument,
            "{origin}tie_embeddings is set, but logits_size is {} and vocabulary_size {}; make them equal, and not 0",
            self.logits_size,
            self.vocabulary_size
        );
        Ok(self)
    }

    /// Refuses what `source` stored for another shape, naming the first difference.
    pub fn check_same(&self, stored: &Self, source: &str) -> Result {
        let (own, stored) = (serde_json::json!(self), serde_json::json!(stored));
        let fields = own.as_object().into_iter().flatten();
        fields.filter(|(name, value)| stored[name] != **value).take(1).try_for_each(|(name, value)| {
            Err(error!(
                BadFile,
                "{source} is of another model shape: its {name} is {}, and this model's is {value}", stored[name]
            ))
        })
    }

    pub fn heads(&self) -> usize {
        self.inner_size / self.head_size
    }

    /// How many pairs of keys rotate.
    pub fn angles(&self) -> usize {
        (self.state_size as f32 * self.rope_fraction) as usize / 2
    }

    pub fn columns(&self) -> Columns {
        let (b, keys, heads) = (2 * self.inner_size, self.groups * self.state_size, self.heads());
        let (dt, theta) = (b + 2 * keys, b + 2 * keys + 3 * heads);
        Columns {
            x: self.inner_size,
            keys: [b, b + keys],
            dt,
            a: dt + heads,
            trap: dt + 2 * heads,
            theta,
            end: theta + self.angles(),
        }
    }

    /// The values between the rows of the input projection's result.
    pub fn row(&self) -> usize {
        padded(self.columns().end)
    }

    /// The values of one head in each piece of a layer's state: S, v, k and the angles. A piece has all heads together.
    pub fn state_pieces(&self) -> [usize; 4] {
        [self.head_size * self.state_size, self.head_size, self.state_size, self.angles()]
    }

    /// The values between the layers of a slot.
    pub fn layer_state(&self) -> usize {
        (self.heads() * self.state_pieces().iter().sum::<usize>()).next_multiple_of(4)
    }

    pub fn slot(&self) -> usize {
        self.layers * self.layer_state()
    }

    /// The width of a token's features, where the model takes any.
    pub fn features(&self) -> usize {
        if self.input_size > 0 { self.input_size } else { self.hidden_size }
    }

    /// The width of the model's last result.
    pub fn outputs(&self) -> usize {
        if self.logits_size > 0 { self.logits_size } else { self.hidden_size }
    }
}
