//! Mamba-3 SISO: inference, training, and the mixer alone.
//!
//! `forward` and `backward` state the model once, as a list of the operations in `ops`. A `Runner` has them carried out
//! by `cpu` or by `cuda`.

mod backward;
mod checkpoint;
mod cpu;
mod cuda;
mod engine;
mod forward;
mod initial;
mod mixer;
mod model;
mod official;
mod ops;
mod optimiser;
mod parameters;
mod runner;
mod saved_state;
mod shape;
mod trainer;
mod trainer_file;

pub use backward::{MatrixGradients, Objective, StateGradients};
pub use engine::{Engine, EngineSettings, Outputs};
pub use forward::{Inputs, MixerParameters, States};
pub use initial::Initial;
pub use mixer::{Mixer, MixerCall, MixerGradients, MixerSettings};
pub use model::{Model, choose_precision};
pub use ops::{LossKind, Method, MixerWeights};
pub use optimiser::{Chosen, NoDecay, Optimiser};
pub use runner::Setup;
pub use saved_state::Origin;
pub use shape::{Activation, Shape};
pub use trainer::{Memory, Trainer, TrainerSettings};
