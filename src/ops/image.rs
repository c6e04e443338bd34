//! Images with their channels last, and their ways from the host and back: the kernels of kernels/image.

use super::rows::{put, row_mut};
use super::sequences::report;
use super::{HalfType, Operand};
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::{Buffer, Fault};
use crate::program::{Argument, Builder, Call, Frame, Value};

/// The height and width of a call's smallest images. Its tokens are their pixels.
pub const IMAGE_SIZE: Argument<[usize; 2]> = Argument::new("image size");

/// Of images on CUDA. A decoder's activations overflow f16.
pub(super) const HALF: HalfType = HalfType::Bf16;
const THREADS: usize = 256;

/// `[height][width][stride]`. What follows a pixel's channels is zero.
#[derive(Clone, Copy)]
pub struct Image {
    pub(super) values: Value,
    pub channels: usize,
    pub(super) stride: usize,
    /// Its sides over those of [`IMAGE_SIZE`].
    pub(super) scale: usize,
    pub(super) element: Operand,
}

made_of!(Image: values);

impl Image {
    pub(super) fn size(&self, call: &Call) -> [usize; 2] {
        call.argument(IMAGE_SIZE).map(|side| side * self.scale)
    }

    /// In a call of so many tokens.
    pub(super) fn pixels(&self, tokens: usize) -> usize {
        tokens * self.scale * self.scale
    }

    pub(super) fn get<T>(&self, frame: &Frame) -> Buffer<T> {
        frame.get(self.values).part(0, self.pixels(frame.tokens) * self.stride * self.element.bytes()).cast()
    }
}

/// What a call may ask for, each `[height][width][3]`.
#[derive(Clone, Copy)]
pub struct Rgb {
    /// From 0 to 255.
    pub bytes: Value,
    /// From −1 to 1, and not clamped.
    pub values: Value<f32>,
    pub status: Value<u32>,
}

made_of!(Rgb: bytes, values, status);

device_struct! {
    struct PlanesParams {
        planes: Ptr<f32>,
        /// Of f32 on the CPU.
        out: Ptr<Half>,
        pixels: i64,
        channels: i32,
        stride: i32,
        divisor: f32,
        shift: f32,
    }
}

device_struct! {
    struct RgbParams {
        image: Ptr<f32>,
        bytes: Ptr<u8>,
        values: Ptr<f32>,
        status: Ptr<u32>,
        pixels: i64,
        stride: i64,
    }
}

impl Builder {
    /// As a convolution takes it.
    pub(super) fn image(&mut self, channels: usize, scale: usize) -> Image {
        match self.is_cpu() {
            true => self.image_in(Operand::F32, [channels; 2], scale),
            false => self.image_in(Operand::Half(HALF), [channels, Operand::Half(HALF).padded(channels)], scale),
        }
    }

    pub(super) fn image_in(&mut self, element: Operand, [channels, stride]: [usize; 2], scale: usize) -> Image {
        let image = Image { values: Value::NONE, channels, stride, scale, element };
        Image { values: self.value(image.pixels(self.capacity.tokens) * stride * element.bytes()), ..image }
    }

    pub fn image_like(&mut self, image: Image) -> Image {
        self.image(image.channels, image.scale)
    }

    /// planes / divisor + shift, for the host's planes of [`IMAGE_SIZE`].
    pub fn image_of_planes(&mut self, planes: Value<f32>, channels: usize, divisor: f32, shift: f32) -> Image {
        let out = self.image(channels, 1);
        let params = move |frame: &Frame| PlanesParams {
            planes: frame.ptr(planes),
            out: out.get(frame).into(),
            pixels: frame.tokens as i64,
            channels: channels as i32,
            stride: out.stride as i32,
            divisor,
            shift,
        };
        let spec = KernelSpec::new("image_enter", "image/enter.cu", THREADS, 0).with_half(HALF).using::<PlanesParams>();
        let blocks = |p: &PlanesParams| [(p.pixels as usize * p.stride as usize / 8).div_ceil(THREADS), 1];
        // SAFETY: the kernel keeps to the sizes, which are those of the call's buffers.
        unsafe { self.step().reads(planes).writes(out).compute_or_kernel(params, enter, spec, blocks) };
        out
    }

    /// Of three channels in f32. A value that is not finite is reported, and a NaN's byte is 0.
    pub fn store_rgb(&mut self, image: Image, rgb: Rgb) {
        assert!(image.channels == 3 && image.element == Operand::F32);
        let params = move |frame: &Frame| RgbParams {
            image: image.get(frame).into(),
            bytes: frame.ptr(rgb.bytes),
            values: frame.ptr(rgb.values),
            status: frame.ptr(rgb.status),
            pixels: image.pixels(frame.tokens) as i64,
            stride: image.stride as i64,
        };
        let spec = KernelSpec::new("image_rgb", "image/rgb.cu", THREADS, 0).with_status_bits().using::<RgbParams>();
        let blocks = |p: &RgbParams| [(3 * p.pixels as usize).div_ceil(THREADS), 1];
        // SAFETY: the kernel keeps to the sizes, which are those of the call's buffers.
        unsafe { self.step().reads(image).writes(rgb).compute_or_kernel(params, store_rgb, spec, blocks) };
    }
}

fn enter(p: &PlanesParams) {
    let (pixels, channels) = (p.pixels as usize, p.channels as usize);
    // SAFETY: the frame's promise; the host's planes are only read.
    let (planes, out) =
        unsafe { (p.planes.buffer(0, channels * pixels).as_slice(), row_mut(p.out, 0, channels * pixels)) };
    for (index, value) in out.iter_mut().enumerate() {
        *value = planes[index % channels * pixels + index / channels] / p.divisor + p.shift;
    }
}

fn store_rgb(p: &RgbParams) {
    // SAFETY: the frame's promise, for different values. On the CPU the image is dense.
    unsafe {
        let image = p.image.buffer(0, 3 * p.pixels as usize).as_slice();
        if !p.values.is_null() {
            row_mut(p.values, 0, image.len()).copy_from_slice(image);
        }
        for (index, value) in image.iter().enumerate().filter(|_| !p.bytes.is_null()) {
            put(p.bytes, index, (255.0 * (0.5 * value + 0.5)).round_ties_even() as u8);
        }
        if !image.iter().all(|value| value.is_finite()) {
            report(p.status, Fault::NonFinite as u32);
        }
    }
}
