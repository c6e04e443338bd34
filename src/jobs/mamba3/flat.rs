//! From a tensor's dense values to its place among a model's flat parameters.

use crate::host::{Arena, Buffer, Precision, Result, try_zeroed};
use crate::models::mamba3::{Parameters, Tensor};
use crate::ops::HalfType;

/// All parameters in the memory of a device.
#[derive(Clone, Copy)]
pub struct Flat<'a> {
    pub parameters: &'a Parameters,
    pub matrices: Buffer<u8>,
    /// The type of the matrices, unless that is f32.
    pub half: Option<HalfType>,
    pub vectors: Buffer<u8>,
}

impl<'a> Flat<'a> {
    /// As inference has them.
    pub fn new(parameters: &'a Parameters, precision: Precision, arena: &mut Arena) -> Self {
        let [matrices, vectors] = parameters.loaded_sizes(precision).map(|bytes| arena.take(bytes));
        Self { parameters, matrices, half: HalfType::of(precision), vectors }
    }

    pub fn wide(parameters: &'a Parameters, values: Buffer<f32>) -> Self {
        let vectors = values.part(parameters.matrices, parameters.count - parameters.matrices);
        Self { parameters, matrices: values.bytes(), half: None, vectors: vectors.bytes() }
    }

    /// Pads and rounds a tensor's dense rows from `first` on, and gives `write` their place and their bytes.
    pub fn write(
        &self,
        (tensor, first): (&Tensor, usize),
        dense: &[f32],
        write: impl Fn(Buffer<u8>, &[u8]) -> Result,
    ) -> Result {
        let (columns, stride) = (tensor.columns(), tensor.stride());
        let rows = dense.len() / columns;
        let padded_rows = if first + rows == tensor.rows() { tensor.padded_rows() - first } else { rows };
        let mut values = try_zeroed::<f32>(stride * padded_rows)?;
        values
            .chunks_mut(stride)
            .zip(dense.chunks(columns))
            .for_each(|(row, dense)| row[..columns].copy_from_slice(dense));
        let start = tensor.offset + first * stride;
        let write = |all: Buffer<u8>, skipped, bytes: &[u8]| write(all.part(skipped, bytes.len()), bytes);
        match self.half {
            _ if !tensor.is_matrix() => {
                write(self.vectors, 4 * (start - self.parameters.matrices), bytemuck::cast_slice(&values))
            }
            None => write(self.matrices, 4 * start, bytemuck::cast_slice(&values)),
            Some(half) => {
                check_range(tensor, dense, half)?;
                write(self.matrices, 2 * start, bytemuck::cast_slice(&half.round(&values)?))
            }
        }
    }
}

pub fn check_range(tensor: &Tensor, values: &[f32], half: HalfType) -> Result {
    let fits = !tensor.is_matrix() || values.iter().fold(true, |fits, value| fits & (value.abs() <= half.largest()));
    ensure!(fits, Unsupported, "{} has values beyond the range of {half:?}; choose a wider precision", tensor.name);
    Ok(())
}
