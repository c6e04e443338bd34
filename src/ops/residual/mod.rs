//! The residual stream of an encoder: `embed` starts it, products read it and add to it, and `final_norm` ends it.

mod classes;
mod cuda;

pub(super) use classes::{ByClass, ByTile, Class, Inputs, most_mixed_tokens};
pub(super) use cuda::{
    Chain, FirstInput, GATED_DIVISOR, NARROW_DIVISOR, ResidualStream, Stream, Successor, TOKENS_PER_BLOCK,
};

use super::sequences::Packed;
use super::{Operand, Tensor};

/// What all the layers on one stream have in common.
#[derive(Clone, Copy)]
pub struct Stack {
    pub hidden: usize,
    pub head_size: usize,
    /// The type of the products' operands.
    pub operand: Operand,
    pub norm_bias: bool,
    /// Whether any norm or product has a bias.
    pub biases: bool,
}

pub struct Residual {
    pub(super) packed: Packed,
    pub(super) storage: Storage,
}

#[expect(clippy::large_enum_variant, reason = "a recording has one")]
pub(super) enum Storage {
    /// The stream, in f32, and the type of the products' operands.
    Cpu(Tensor, Operand),
    Cuda(cuda::Chain),
}
