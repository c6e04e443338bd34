//! The kernels of kernels/conv2d. They take all sizes as parameters, so a few serve a whole model.

use super::{Filter, Window};
use crate::cuda::{Gpu, Half, Kernel, KernelSpec, Kernels, Launcher, Ptr, TensorMap};
use crate::host::{Buffer, Result};
use crate::ops::Operand;
use crate::ops::image::{HALF, Image};
use crate::program::Builder;

const TILE_PIXELS: usize = 128;
/// On Hopper's path.
const CLUSTER: usize = 2;

device_struct! {
    struct ConvParams {
        image_map: TensorMap,
        weight_map: TensorMap,
        image: Ptr<Half>,
        weights: Ptr<Half>,
        bias: Ptr<f32>,
        residual: Ptr<Half>,
        out: Ptr<u8>,
        height: i32,
        width: i32,
        inputs: i32,
        columns: i32,
        weight_rows: i32,
    }
}

/// With [`Window::Point`], any two matrices: out = image·weightsᵀ, whose columns take the rows in lane order.
#[derive(Clone, Copy)]
pub struct Operands {
    /// `[height][width][inputs]`
    pub image: Buffer<Half>,
    pub width: usize,
    /// A multiple of 64.
    pub inputs: usize,
    /// Whole rows. Any that the columns lack count as zeros.
    pub weights: Buffer<Half>,
    /// `[columns]`, or null.
    pub bias: Ptr<f32>,
    pub adds: bool,
    pub out: Buffer<u8>,
    /// A multiple of 8.
    pub columns: usize,
}

pub struct Product {
    kernel: Kernel,
    window: Window,
    /// Its height and width. With one tap, the pixels count as one row.
    patch: [usize; 2],
    tile_columns: usize,
    is_hopper: bool,
}

impl Product {
    /// `is_narrow` suits up to 64 columns.
    pub(in crate::ops) fn new(kernels: &mut Kernels, gpu: &Gpu, window: Window, out: Operand, is_narrow: bool) -> Self {
        let (taps, tile_columns, is_hopper) = (window.taps(), if is_narrow { 64 } else { 128 }, gpu.has_hopper_path());
        let patch = if window == Window::Point { [1, TILE_PIXELS] } else { [8, 16] };
        let name = format!("conv2d_{taps}x{taps}_{tile_columns}{}", if out == Operand::F32 { "_f32" } else { "" });
        let spec = if is_hopper {
            let (patch_slots, weight_slots) = if window == Window::Point { (7, 7) } else { (4, 9) };
            let rows = patch_slots * (patch[0] + taps - 1) * patch[1] + weight_slots * tile_columns;
            // The barriers and the alignment take 1 KiB each.
            KernelSpec::new(name, "conv2d/conv_sm90.cu", 384, rows * 64 * size_of::<Half>() + 2048)
                .clustered(CLUSTER)
                .define("PATCH_SLOTS", patch_slots)
                .define("WEIGHT_SLOTS", weight_slots)
        } else {
            let stages = 3;
            KernelSpec::new(
                name,
                "conv2d/conv_sm80.cu",
                128,
                stages * (TILE_PIXELS + tile_columns) * 32 * size_of::<Half>(),
            )
            .define("STAGES", stages)
        };
        let spec = spec
            .with_half(HALF)
            .define("TAPS", taps)
            .define("PATCH_WIDTH", patch[1])
            .define("TILE_N", tile_columns)
            .define("OUT_F32", out == Operand::F32)
            .using::<ConvParams>();
        Self { kernel: kernels.add(spec), window, patch, tile_columns, is_hopper }
    }

    /// # Safety
    /// The operands must be device memory that stays valid until the work is done. `out` must hold all the results, and
    /// overlap no other.
    pub unsafe fn launch(&self, launcher: &mut Launcher, operands: Operands) -> Result {
        let Operands { image, inputs, weights, bias, adds, out, columns, .. } = operands;
        let (taps, pixels) = (self.window.taps(), image.len / inputs);
        let (width, depth) = (if self.window == Window::Point { pixels } else { operands.width }, taps * taps * inputs);
        let (height, weight_rows) = (pixels / width, weights.len / depth);
        let mut params = ConvParams {
            image: image.into(),
            weights: weights.into(),
            bias,
            residual: adds.then(|| out.cast()).into(),
            out: out.into(),
            height: height as i32,
            width: width as i32,
            inputs: inputs as i32,
            columns: columns as i32,
            weight_rows: weight_rows as i32,
            ..ConvParams::default()
        };
        let patches = height.div_ceil(self.patch[0]) * width.div_ceil(self.patch[1]);
        let tiles_of_patch = self.window.phases() * columns.div_ceil(self.tile_columns);
        let mut blocks = patches * tiles_of_patch;
        if self.is_hopper {
            params.image_map =
                TensorMap::image(image, [height, width, inputs], [self.patch[0] + taps - 1, self.patch[1]])?;
            params.weight_map =
                TensorMap::padded(weights, [weight_rows, depth], depth, [self.tile_columns / CLUSTER, 64])?;
            let clusters = patches.div_ceil(CLUSTER) * tiles_of_patch;
            blocks = CLUSTER * clusters.min(launcher.multiprocessors().div_ceil(CLUSTER));
        }
        // SAFETY: the caller's promise, and the sizes are those of the buffers.
        unsafe { launcher.launch(self.kernel, blocks, arguments!(&params)) }
    }
}

pub(super) fn convolve(b: &mut Builder, x: Image, filter: Filter, adds: bool, out: Image) {
    b.step().reads(x).writes(out).launch(move |kernels, gpu| {
        let product = Product::new(kernels, gpu, filter.window, out.element, out.stride < 64);
        move |frame, launcher| {
            let operands = Operands {
                image: x.get(frame),
                width: x.size(frame)[1],
                inputs: x.stride,
                weights: filter.matrices.cast(),
                bias: frame.ptr(filter.bias),
                adds,
                out: out.get(frame),
                columns: out.stride,
            };
            // SAFETY: the frame's promise, for two different images. The filter was made for them.
            unsafe { product.launch(launcher, operands) }
        }
    });
}
