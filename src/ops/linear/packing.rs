//! A checkpoint's matrices on the CPU: loading them into panels, and the step that multiplies by them.

use super::MOST_PARTS;
use super::packed::layout::{Format, PANEL, pack_groups};
use super::packed::{Finish, Packed, Part, Product, room_bytes};
use crate::checkpoint::GROUP;
use crate::host::{Precision, Result};
use crate::ops::simd::Isa;
use crate::ops::{HalfType, Tensor};
use crate::program::{Builder, Value};
use crate::weights::{Affine, pieces};
use std::ops::Range;

/// Quantised weights stay so, and `plain` gives the format of the others. If the matrix `is_gated`, it is one tensor or
/// two of one size.
pub fn pack(
    b: &mut Builder,
    tensors: &[Affine],
    is_gated: bool,
    rounding: Precision,
    plain: impl Fn(&Affine) -> Format,
) -> Packed {
    let runs: Vec<_> = match tensors {
        [both] if is_gated => vec![(both, 0..both.outputs / 2), (both, both.outputs / 2..both.outputs)],
        _ => tensors.iter().map(|tensor| (tensor, 0..tensor.outputs)).collect(),
    };
    assert!(if is_gated { runs.len() == 2 && runs[0].1.len() == runs[1].1.len() } else { runs.len() <= MOST_PARTS });
    let mut matrix = Packed { parts: [None; MOST_PARTS], inputs: tensors[0].inputs, rounding };
    for (part, (tensor, outputs)) in matrix.parts.iter_mut().zip(runs) {
        let format = tensor.blocks.map_or_else(|| plain(tensor), Format::Blocks);
        let (tensor, bytes) = (tensor.clone(), format.panel_bytes(tensor.inputs));
        let panels = b.weight::<u8>(outputs.len().div_ceil(PANEL) * bytes);
        *part = Some(Part { format, outputs: outputs.len(), panels });
        b.load_pieces(pieces(outputs.clone(), tensor.inputs, PANEL), move |loader, rows| {
            let piece = panels.part((rows.start - outputs.start) / PANEL * bytes, rows.len().div_ceil(PANEL) * bytes);
            // SAFETY: on the CPU the weights are host memory, and these panels are this piece's alone.
            fill(unsafe { piece.as_mut_slice() }, format, &tensor, rows)?;
            loader.advance(piece.len)
        });
    }
    matrix
}

fn fill(panels: &mut [u8], format: Format, tensor: &Affine, rows: &Range<usize>) -> Result {
    fn each_row<T>(panels: &mut [u8], bytes: usize, values: &[T], width: usize, pack: impl Fn(&mut [u8], usize, &[T])) {
        for (panel, rows) in panels.chunks_mut(bytes).zip(values.chunks(PANEL * width)) {
            panel.fill(0);
            rows.chunks(width).enumerate().for_each(|(lane, row)| pack(panel, lane, row));
        }
    }
    let (inputs, bytes) = (tensor.inputs, format.panel_bytes(tensor.inputs));
    match format {
        Format::Blocks(blocks) => {
            each_row(panels, bytes, &tensor.read_groups(rows)?, inputs / GROUP, |panel, lane, row| {
                pack_groups(blocks, panel, lane, row)
            })
        }
        Format::F32 => each_row(panels, bytes, &tensor.read_rows(rows.clone())?.weight, inputs, |panel, lane, row| {
            format.pack::<4>(panel, lane, bytemuck::cast_slice(row))
        }),
        Format::F16 | Format::Bf16 => {
            let half = if format == Format::F16 { HalfType::F16 } else { HalfType::Bf16 };
            each_row(panels, bytes, &half.read(tensor, rows)?, inputs, |panel, lane, row| {
                format.pack::<2>(panel, lane, bytemuck::cast_slice(row))
            })
        }
    }
    Ok(())
}

/// `x` and `out` are different values, of f32. There may be no bias.
pub fn multiply(b: &mut Builder, x: Tensor, (matrix, bias): (Packed, Value<f32>), finish: Finish, out: Tensor) {
    let (isa, bytes) = (Isa::best(), room_bytes(&matrix, x.per.most_rows(b.capacity)));
    let room = if bytes == 0 { Value::NONE } else { b.value(bytes) };
    b.step().reads(x).writes(room).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for different values. The weights are loaded, and nothing writes them.
        unsafe {
            let product = Product {
                isa,
                matrix: &matrix,
                bias: frame.get(bias).as_slice(),
                finish,
                rows: x.rows(frame),
                x: x.slice(frame),
                x_stride: x.stride,
                room: frame.get(room),
                out: frame.get(out.values.cast()),
                out_stride: out.stride,
            };
            product.compute()
        }
    });
}
