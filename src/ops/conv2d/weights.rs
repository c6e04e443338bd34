//! A convolution's weights as a matrix for each phase, whose rows are `[taps][taps][the input's stride]`.

use super::Window;
use crate::host::{Buffer, try_zeroed};
use crate::ops::image::Image;
use crate::ops::linear::gemm::lane_order;
use crate::ops::linear::packed::layout::PANEL;
use crate::program::{Builder, Value};
use crate::weights::{Affine, pieces};

/// Lane order and panels both keep within so many rows.
const GROUP: usize = 32;

#[derive(Clone, Copy)]
pub struct Filter {
    pub(super) window: Window,
    /// In the input's type: in panels on the CPU, and in lane order on CUDA.
    pub matrices: Buffer<u8>,
    /// Of each matrix and of the bias. Those past the outputs are zero.
    pub(super) rows: usize,
    pub bias: Value<f32>,
}

impl Filter {
    pub(in crate::ops) fn load(b: &mut Builder, tensor: Affine, window: Window, [x, out]: [Image; 2]) -> Self {
        let side = if window == Window::Point { 1 } else { 3 };
        assert!(tensor.inputs == x.channels * side * side);
        let (rows, depth) = (out.stride.next_multiple_of(GROUP), window.taps() * window.taps() * x.stride);
        let (row_bytes, is_cpu, source) = (depth * x.element.bytes(), b.is_cpu(), tensor.clone());
        let matrices = b.weight(window.phases() * rows * row_bytes);
        let place = move |row: usize, column: usize| match is_cpu {
            true => (row / PANEL * depth + column) * PANEL + row % PANEL,
            false => lane_order(row) * depth + column,
        };
        b.load_pieces(pieces(0..rows, depth, GROUP), move |loader, piece| {
            let stored = source.read_rows(piece.clone())?.weight;
            (0..window.phases()).try_for_each(|phase| {
                let mut matrix = try_zeroed::<f32>(piece.len() * depth)?;
                for at in 0..side * side {
                    let first = (tap(window, phase / 2, at / side) * window.taps() + tap(window, phase % 2, at % side))
                        * x.stride;
                    for (row, weights) in stored.chunks(source.inputs).enumerate() {
                        (0..x.channels).for_each(|channel| {
                            matrix[place(row, first + channel)] += weights[channel * side * side + at];
                        });
                    }
                }
                let bytes = x.element.round_checked(&source.name, &matrix)?;
                loader.write(matrices.part((phase * rows + piece.start) * row_bytes, bytes.len()), &bytes)
            })
        });
        let bias = b.floats(rows, move || {
            let mut bias = tensor.read_bias(0..tensor.outputs)?;
            bias.resize(rows, 0.0);
            Ok(bias)
        });
        Self { window, matrices, rows, bias }
    }
}

/// Along one axis, the tap that a checkpoint's weight joins. In a doubled image two neighbours are the same pixel, so
/// their weights add up: the last two for an even result, and the first two for an odd one.
fn tap(window: Window, parity: usize, stored: usize) -> usize {
    if window == Window::Doubled { (stored + 1 - parity) / 2 } else { stored }
}
