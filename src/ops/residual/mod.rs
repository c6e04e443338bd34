//! The residual stream of an encoder: `embed` starts it, products read it and add to it, and `final_norm` ends it.

pub(super) mod classes;
pub(super) mod cuda;

use super::operand::Operand;
use super::sequences::packing::Packed;
use super::tensor::Tensor;

/// What all the layers on one stream have in common.
#[derive(Clone, Copy)]
pub struct Stack {
    pub hidden: usize,
    pub head_size: usize,
    /// The type of the products' operands. On the CPU it is f32.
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
    Cpu(Tensor),
    Cuda(cuda::Chain),
}
