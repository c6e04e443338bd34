//! The operations that a model is made of. Each device has its own way to carry them out, from the same structs.
//!
//! Buffers have a row for each of a call's tokens unless their comment says otherwise, and may be null where it says so.

use crate::cuda::params::{Ptr, Real};
use crate::host::memory::Buffer;
use crate::ops::linear::product::Product;
use crate::ops::sample::Sampling;
use crate::ops::sequences::copy_slots::SlotCopy;
use crate::ops::sequences::slots::Slots;

/// The bounds of a dynamic loss scale.
pub(super) const LOSS_SCALES: [f32; 2] = [1.0 / 65536.0, 1_099_511_627_776.0];

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Seat {
        pub start: i32,
        pub length: i32,
        /// -1 for a sequence that starts from zeros.
        pub source: i32,
        /// For one that is skipped, -1 less the bits of its faults.
        pub destination: i32,
    }
}

device_struct! {
    /// A call's checked sequences (kernels/sequences/roster.cuh).
    #[derive(Clone, Copy)]
    pub struct Roster {
        pub seats: Ptr<Seat>,
        /// The sequence that each row, and each piece, may belong to.
        pub owners: Ptr<i32>,
        pub piece_owners: Ptr<i32>,
        pub status: Ptr<u32>,
        pub sequences: i32,
        pub tokens: i32,
        /// No sequence has more tokens.
        pub longest: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Admit {
        pub slots: Slots,
        pub roster: Roster,
        /// Null for a model without a vocabulary.
        pub ids: Ptr<i32>,
        pub vocabulary: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Enter {
        pub admit: Admit,
        pub features: Ptr<f32>,
        pub table: Ptr<Real>,
        pub bias: Ptr<f32>,
        /// Null for the mixer alone.
        pub residual: Ptr<f32>,
        /// The operand of the features' projection.
        pub inputs: Ptr<Real>,
        /// Null, or receives the ids, with -1 outside the sequences.
        pub kept_ids: Ptr<i32>,
        /// Null, or a mixer's result, whose rows outside the sequences are cleared.
        pub gated: Ptr<Real>,
        /// Whether this also does the admitting, which needs sequences of one token.
        pub admits: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Norm {
        pub roster: Roster,
        pub residual: Ptr<f32>,
        pub gain: Ptr<f32>,
        /// Either may be null.
        pub out: Ptr<Real>,
        pub wide_out: Ptr<f32>,
        pub rows: i32,
        /// Whether the rows are each sequence's last.
        pub last_only: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Swiglu {
        pub hidden: Ptr<Real>,
        pub out: Ptr<Real>,
        /// Unless this is null, it receives the gradient of `hidden`, and `out` holds that of the result.
        pub d_hidden: Ptr<Real>,
        pub rows: i32,
    }
}

/// A product with the norm before it and the gate after it, which a device may fuse.
#[derive(Clone, Copy)]
pub struct Projection {
    pub norm: Option<Norm>,
    pub product: Product,
    pub swiglu: Option<Swiglu>,
}

device_struct! {
    /// A mixer's small parameters, or their gradients.
    #[derive(Clone, Copy, Default)]
    pub struct MixerWeights {
        pub dt_bias: Ptr<f32>,
        pub d: Ptr<f32>,
        pub b_norm: Ptr<f32>,
        pub c_norm: Ptr<f32>,
        pub b_bias: Ptr<f32>,
        pub c_bias: Ptr<f32>,
        pub norm: Ptr<f32>,
    }
}

device_struct! {
    /// All of a mixer between its projections.
    #[derive(Clone, Copy)]
    pub struct Mix {
        pub roster: Roster,
        pub weights: MixerWeights,
        pub projected: Ptr<Real>,
        /// y before the norm and the gate, unless this is `gated`.
        pub scanned: Ptr<Real>,
        pub gated: Ptr<Real>,
        /// The layer's state in the first slot of each pool. Null reads as zeros, and takes no writes.
        pub from: Ptr<f32>,
        pub to: Ptr<f32>,
        pub slot_stride: i64,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Every sequence has one token.
    Step,
    Sequential,
    Chunked,
}

device_struct! {
    /// The gradients of what a `Mix` has by the same names. States go by sequence, not by slot.
    #[derive(Clone, Copy, Default)]
    pub struct MixGradients {
        /// These are added to.
        pub weights: MixerWeights,
        pub projected: Ptr<Real>,
        /// Given, and then used as scratch.
        pub gated: Ptr<Real>,
        pub from: Ptr<f32>,
        /// Given.
        pub to: Ptr<f32>,
    }
}

device_struct! {
    /// Every layer of a step at once. The pointers are the first layer's.
    #[derive(Clone, Copy)]
    pub struct WholeStep {
        pub enter: Enter,
        pub mix: Mix,
        pub last: Norm,
        pub input: Ptr<Real>,
        pub in_proj: Ptr<Real>,
        pub out_proj: Ptr<Real>,
        pub up: Ptr<Real>,
        pub down: Ptr<Real>,
        pub norm: Ptr<f32>,
        pub mlp_norm: Ptr<f32>,
        pub matrix_stride: i64,
        pub vector_stride: i64,
        pub state_stride: i64,
        pub layers: i32,
        /// For each block.
        pub tokens: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct NormBackward {
        pub residual: Ptr<f32>,
        pub gain: Ptr<f32>,
        pub d_out: Ptr<Real>,
        /// The gradient that the residual has from later on, or null. It may be `d_residual`.
        pub earlier: Ptr<f32>,
        pub d_residual: Ptr<f32>,
        /// Receives the same, for products.
        pub operand: Ptr<Real>,
        /// Added to.
        pub d_gain: Ptr<f32>,
        /// The device's to set.
        pub partials: Ptr<f32>,
        pub rows: i32,
    }
}

device_struct! {
    /// Adds every row of a matrix to a vector.
    #[derive(Clone, Copy, Default)]
    pub struct Fold {
        pub source: Ptr<f32>,
        pub target: Ptr<f32>,
        pub rows: i32,
        pub columns: i32,
        pub stride: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct EmbeddingBackward {
        pub ids: Ptr<i32>,
        pub d_residual: Ptr<f32>,
        /// Added to.
        pub gradient: Ptr<f32>,
        pub tokens: i32,
    }
}

device_struct! {
    /// What a trainer knows on the device.
    #[derive(Clone, Copy, Default)]
    pub struct Progress {
        pub steps: i64,
        pub skipped: i64,
        pub loss_scale: f32,
        /// Since the loss scale last changed.
        pub clean_steps: i32,
        /// Of the last backward: its loss, the rows that counted, and its faults.
        pub loss: f32,
        pub counted: i32,
        pub batch_faults: u32,
        /// The faults that no report has told of yet, and a row with a bad target among them, or -1.
        pub faults: u32,
        pub bad_row: i32,
        pub bad_target: i32,
        /// Of the last update: its norm, whether it took a step, and that step's factors.
        pub gradient_norm: f32,
        pub applied: i32,
        pub gradient_factor: f32,
        pub kept: f32,
        pub stride: f32,
        pub correction: f32,
    }
}

/// Where the gradient of a model's outputs comes from.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossKind {
    /// From the host.
    GivenGradient = 1,
    /// The mean over the tokens that have a target.
    CrossEntropy = 2,
    /// The mean over all tokens and outputs.
    SquaredError = 3,
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Loss {
        pub roster: Roster,
        pub progress: Ptr<Progress>,
        pub targets: Ptr<i32>,
        /// The given gradient or the wanted outputs, dense.
        pub values: Ptr<f32>,
        /// Padded rows from `first` on.
        pub outputs: Ptr<f32>,
        pub gradient: Ptr<Real>,
        pub losses: Ptr<f32>,
        /// Null, or receives the mean.
        pub loss: Ptr<f32>,
        /// The first of the parameters' gradients, which a faulty batch makes NaN.
        pub gradients: Ptr<f32>,
        pub first: i32,
        pub rows: i32,
        pub kind: i32,
        pub ignore_index: i32,
        pub scale: f32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Tuning {
        pub beta1: f64,
        pub beta2: f64,
        /// How many values at the start of each layer's vectors do not decay. If that is all, no other vector does either.
        pub undecayed: i32,
        pub rate: f32,
        pub epsilon: f32,
        pub weight_decay: f32,
        pub max_norm: f32,
        /// Zero for a loss scale that never changes.
        pub growth_interval: i32,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    pub struct Update {
        pub progress: Ptr<Progress>,
        pub tuning: Ptr<Tuning>,
        pub master: Ptr<f32>,
        pub gradients: Ptr<f32>,
        pub first: Ptr<f32>,
        pub second: Ptr<f32>,
        /// Null, or the matrices in 16 bits.
        pub copy: Ptr<Real>,
        /// Null for that of `tuning`.
        pub rate: Ptr<f32>,
        pub status: Ptr<u32>,
        /// The device's to set.
        pub squares: Ptr<f64>,
        /// The values of everything, of the matrices, of all layers' vectors, and of one layer's.
        pub count: i64,
        pub matrices: i64,
        pub layer_vectors: i64,
        pub vector_stride: i64,
    }
}

#[expect(clippy::large_enum_variant, reason = "a call has a few hundred at most")]
pub enum Op {
    Admit(Admit),
    Enter(Enter),
    Norm(Norm),
    Project(Projection),
    Mix(Mix, Method),
    WholeStep(WholeStep),
    CopyStates(SlotCopy),
    Sample(Sampling),
    Clear(Buffer<f32>),
    Product(Product),
    Swiglu(Swiglu),
    MixBackward(Mix, MixGradients),
    NormBackward(NormBackward),
    Fold(Fold),
    EmbeddingBackward(EmbeddingBackward),
    /// Counts the rows that have a target, and finds the batch's faults.
    CountTargets(Loss),
    /// The losses and the gradient of some rows.
    Loss(Loss),
    MeanLoss(Loss),
    Update(Update),
}
