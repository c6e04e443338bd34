//! A decoder's products on the CPU. Weights keep the type that they have in the file, unless the products are in bf16.

use super::packed::Finish;
use super::packed::layout::Format;
use super::packing;
use super::stacked::{Ending, Stacked};
use crate::host::Precision;
use crate::ops::norm::Rms;
use crate::ops::{Activation, Tensor};
use crate::program::{Builder, Value};
use crate::weights::Affine;

pub use super::packed::Packed as Weights;

pub fn store(b: &mut Builder, parts: Vec<Affine>, inputs: Precision, is_gated: bool) -> Weights {
    packing::pack(b, &parts, is_gated, inputs, |part| match (inputs, part.precision()) {
        (Precision::Bf16, _) | (_, Precision::Bf16) => Format::Bf16,
        (_, Precision::F16) => Format::F16,
        _ => Format::F32,
    })
}

pub fn multiply(
    b: &mut Builder,
    (stacked, matrix): (Stacked, Weights),
    x: Tensor,
    norm: Option<Rms>,
    ending: Ending,
    out: Tensor,
) {
    let finish = match ending {
        Ending::Add => Finish::Add,
        Ending::Store if stacked.is_gated => Finish::Gate(Activation::Silu),
        Ending::Store => Finish::Store,
    };
    let x = stacked.operand(b, x, norm);
    packing::multiply(b, x, (matrix, Value::NONE), finish, out);
}
