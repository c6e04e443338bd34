//! Descriptions of 16-bit matrices for Hopper's TMA.

use super::Half;
use crate::host::{Buffer, Result};
use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

const HALVES: DataType = DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16;

/// A `CUtensorMap`. The default is a placeholder for kernels that use none.
#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// A matrix of `[rows, columns]` with `stride` between the rows, read in boxes of `tile`. What lies outside reads
    /// as zero.
    pub fn padded(values: Buffer<Half>, [rows, columns]: [usize; 2], stride: usize, tile: [usize; 2]) -> Result<Self> {
        Self::encode(HALVES, values.address, &[columns, rows], &[stride], &[tile[1], tile[0]])
    }

    /// The same for f32. All sizes still count 16-bit elements, but a kernel's coordinates count values.
    pub fn floats(values: Buffer<Half>, size: [usize; 2], stride: usize, tile: [usize; 2]) -> Result<Self> {
        let kind = DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
        Self::encode(kind, values.address, &[size[1] / 2, size[0]], &[stride], &[tile[1] / 2, tile[0]])
    }

    /// The same for f32 that arrives rounded to TF32.
    pub fn rounding(values: Buffer<Half>, size: [usize; 2], stride: usize, tile: [usize; 2]) -> Result<Self> {
        let kind = DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
        Self::encode(kind, values.address, &[size[1] / 2, size[0]], &[stride], &[tile[1] / 2, tile[0]])
    }

    /// A dense one in boxes of 32 rows by 64 columns, whose rows arrive in the lane order of src/ops/linear/gemm.rs:
    /// the three fields of a row's number are three axes, taken in another order.
    pub fn lane_order(values: Buffer<Half>, [rows, columns]: [usize; 2]) -> Result<Self> {
        let strides = [1, 8, 2, 32].map(|rows| rows * columns);
        Self::encode(HALVES, values.address, &[columns, 2, 4, 4, rows / 32], &strides, &[64, 2, 4, 4, 1])
    }

    /// A matrix of which a box can take any number of rows, the others reading as zero. That keeps a sequence's
    /// neighbours, which may hold NaN, out of its last tile.
    ///
    /// The rows get two axes with the same stride: an inner one as long as the box, and an outer one, from an origin
    /// one box before the matrix. At inner `box_rows − n` and outer `row + n`, a box starts at `row` and leaves the
    /// inner axis after `n` rows. Nothing before the matrix is ever addressed.
    pub fn ragged(values: Buffer<Half>, [rows, columns]: [usize; 2], stride: usize, tile: [usize; 2]) -> Result<Self> {
        let origin = values.address - tile[0] * stride * size_of::<Half>();
        Self::encode(HALVES, origin, &[columns, tile[0], rows + 1], &[stride; 2], &[tile[1], tile[0], 1])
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
        Self::encode(HALVES, origin, &[columns, tile[0], rows + 1, sequences], &strides, &[tile[1], tile[0], 1, 1])
    }

    /// A dense image with its channels last, read in boxes of 64 channels of a `patch`'s pixels. What lies outside
    /// reads as zero. A fourth axis has the one image.
    pub fn image(values: Buffer<Half>, [height, width, channels]: [usize; 3], patch: [usize; 2]) -> Result<Self> {
        let strides = [1, width, height * width].map(|pixels| pixels * channels);
        Self::encode(HALVES, values.address, &[channels, width, height, 1], &strides, &[64, patch[1], patch[0], 1])
    }

    /// `strides` count 16-bit elements, whatever the type.
    fn encode(kind: DataType, address: usize, sizes: &[usize], strides: &[usize], tile: &[usize]) -> Result<Self> {
        let swizzle = match tile[0] * if kind == HALVES { 2 } else { 4 } {
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            bytes => unreachable!("no swizzle for rows of {bytes} bytes"),
        };
        let padded = |values: &[usize]| -> [usize; 5] { std::array::from_fn(|axis| *values.get(axis).unwrap_or(&1)) };
        // SAFETY: the driver is loaded wherever there is a device buffer. It only reads the arrays, which are at
        // least as long as the rank, and fills in the map.
        let map = unsafe {
            driver_get!(cuTensorMapEncodeTiled(
                kind,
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
