//! 2-D convolutions of 1 × 1 or 3 × 3 pixels, with zero padding and a bias. Each is a product that reads the image in
//! place, once for every tap.

mod cpu;
pub(super) mod cuda;
mod weights;

pub(super) use weights::Filter;

use super::Operand;
use super::image::Image;
use crate::program::Builder;
use crate::weights::Affine;

/// The pixels that one result reads, as a square of so many taps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Window {
    Point = 1,
    /// 3 × 3 pixels of the image at twice its size, which are 2 × 2 of its own.
    Doubled = 2,
    Square = 3,
}

impl Window {
    fn taps(self) -> usize {
        self as usize
    }

    /// The result's sides over the input's.
    fn scale(self) -> usize {
        if self == Self::Doubled { 2 } else { 1 }
    }

    /// The results for each of the input's pixels, row by row. Each has weights of its own.
    fn phases(self) -> usize {
        self.scale() * self.scale()
    }

    fn of(x: Image, weights: &Affine) -> Self {
        if weights.inputs == x.channels { Self::Point } else { Self::Square }
    }
}

/// Weights are `[outputs][channels]`, or `[outputs][channels][3][3]`.
impl Builder {
    pub fn conv2d(&mut self, x: Image, weights: Affine) -> Image {
        let out = self.image(weights.outputs, x.scale);
        self.convolve(x, Window::of(x, &weights), weights, false, out)
    }

    /// The same with a result in f32, for the host.
    pub fn conv2d_to_f32(&mut self, x: Image, weights: Affine) -> Image {
        let stride = weights.outputs.next_multiple_of(if self.is_cpu() { 1 } else { 8 });
        let out = self.image_in(Operand::F32, [weights.outputs, stride], x.scale);
        self.convolve(x, Window::of(x, &weights), weights, false, out)
    }

    /// Adds the result to another image, which it returns.
    pub fn add_conv2d(&mut self, x: Image, weights: Affine, sums: Image) -> Image {
        self.convolve(x, Window::of(x, &weights), weights, true, sums)
    }

    /// 3 × 3, after doubling each pixel both ways.
    pub fn upsample_and_conv2d(&mut self, x: Image, weights: Affine) -> Image {
        let out = self.image(weights.outputs, 2 * x.scale);
        self.convolve(x, Window::Doubled, weights, false, out)
    }

    fn convolve(&mut self, x: Image, window: Window, weights: Affine, adds: bool, out: Image) -> Image {
        assert!(out.channels == weights.outputs && out.scale == x.scale * window.scale() && out.values != x.values);
        let filter = Filter::load(self, weights, window, [x, out]);
        match self.is_cpu() {
            true => cpu::convolve(self, x, filter, adds, out),
            false => cuda::convolve(self, x, filter, adds, out),
        }
        out
    }
}
