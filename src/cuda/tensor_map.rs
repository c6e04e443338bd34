//! Descriptions of 16-bit matrices for Hopper's TMA.

use super::params::Half;
use crate::host::error::Result;
use crate::host::memory::Buffer;
use cudarc::driver::sys::{self, CUtensorMapSwizzle as Swizzle};

/// A `CUtensorMap`. The default is a placeholder for kernels that use none.
#[repr(C, align(64))]
#[derive(Default)]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// A dense matrix of `[rows, columns]`, read in boxes of `tile`. What lies outside it reads as zero.
    pub fn matrix(values: Buffer<Half>, [rows, columns]: [usize; 2], tile: [usize; 2]) -> Result<Self> {
        Self::encode(values.address, &[columns, rows], &[columns], &[tile[1], tile[0]])
    }

    /// The same in boxes of 32 rows by 64 columns, whose rows arrive in the lane order of src/ops/gemm.rs: the three
    /// fields of a row's number are three axes, taken in another order.
    pub fn lane_order(values: Buffer<Half>, [rows, columns]: [usize; 2]) -> Result<Self> {
        let strides = [1, 8, 2, 32].map(|rows| rows * columns);
        Self::encode(values.address, &[columns, 2, 4, 4, rows / 32], &strides, &[64, 2, 4, 4, 1])
    }

    /// A matrix of which a box can take any number of rows, the others reading as zero. That keeps a sequence's
    /// neighbours, which may hold NaN, out of its last tile.
    ///
    /// The rows get two axes with the same stride: an inner one as long as the box, and an outer one, from an origin
    /// one box before the matrix. At inner `box_rows − n` and outer `row + n`, a box starts at `row` and leaves the
    /// inner axis after `n` rows. Nothing before the matrix is ever addressed.
    pub fn ragged(values: Buffer<Half>, [rows, columns]: [usize; 2], stride: usize, tile: [usize; 2]) -> Result<Self> {
        let origin = values.address - tile[0] * stride * size_of::<Half>();
        Self::encode(origin, &[columns, tile[0], rows + 1], &[stride; 2], &[tile[1], tile[0], 1])
    }

    /// The same with a last axis for sequences. `strides` are those between rows and between sequences.
    pub fn ragged_sequences(
        address: usize,
        [sequences, rows, columns]: [usize; 3],
        [row_stride, sequence_stride]: [usize; 2],
        tile: [usize; 2],
    ) -> Result<Self> {
        let origin = address.wrapping_sub(tile[0] * row_stride * size_of::<Half>());
        let strides = [row_stride, row_stride, sequence_stride];
        Self::encode(origin, &[columns, tile[0], rows + 1, sequences], &strides, &[tile[1], tile[0], 1, 1])
    }

    fn encode(address: usize, sizes: &[usize], strides: &[usize], tile: &[usize]) -> Result<Self> {
        let swizzle = match tile[0] {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            width => unreachable!("no swizzle for rows of {width}"),
        };
        let padded = |values: &[usize]| -> [usize; 5] { std::array::from_fn(|axis| *values.get(axis).unwrap_or(&1)) };
        // SAFETY: the driver is loaded wherever there is a device buffer. It only reads the arrays, which are at
        // least as long as the rank, and fills in the map.
        let map = unsafe {
            driver_get!(cuTensorMapEncodeTiled(
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                sizes.len() as u32,
                address as _,
                padded(sizes).map(|size| size as u64).as_ptr(),
                padded(strides).map(|stride| (stride * size_of::<Half>()) as u64).as_ptr(),
                padded(tile).map(|size| size as u32).as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(Self(map.opaque))
    }
}
