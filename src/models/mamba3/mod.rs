//! Mamba-3 SISO. `forward` and `backward` state the model once, and `inference`, `training` and `mixer` make its three
//! engines from that.

mod backward;
mod forward;
pub mod inference;
mod initial;
pub mod mixer;
mod parameters;
mod shape;
pub mod training;

pub use crate::ops::m3_scan::{Activation, Setup, Shape};
pub use forward::Activations;
pub use initial::Initial;
pub use parameters::{Parameters, Part, Tensor};

use crate::ops::m3_scan::States;
use crate::program::Value;

/// A call gives the one that its model takes.
pub const IDS: Value<i32> = Value::of_host("token ids");
pub const FEATURES: Value<f32> = Value::of_host("features");

/// The final norm's result and the head's, if a call wants them.
pub const HIDDEN: Value<f32> = Value::of_host("hidden");
pub const LOGITS: Value<f32> = Value::of_host("logits");

/// The pools of a trainer's or a mixer's call, and their gradients. A call may leave out any.
pub const STATES: States = States { from: Value::of_host("initial states"), to: Value::of_host("final states") };
pub const STATE_GRADIENTS: States =
    States { from: Value::of_host("initial states' gradients"), to: Value::of_host("final states' gradients") };
