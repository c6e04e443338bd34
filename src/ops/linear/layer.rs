//! A linear layer that always gets many rows, as those of FLUX's text encoders do. It is stored and multiplied as a
//! decoder's matrices are, but may also have a bias, any activation, and on CUDA weights that stay in FP8.

use super::finishing::Curve;
use super::packed::layout::Format;
use super::packed::{Finish, Packed};
use super::stacked::{Arithmetic, Ending, Stacked, Storage};
use super::{Linear, packing, tiled};
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::host::{Buffer, Precision, Result, try_collect, try_zeroed};
use crate::ops::{Operand, Tensor, fp8_scale, to_nearest_fp8};
use crate::program::{Builder, Value};
use crate::weights::{Affine, pieces};
use std::ops::Range;

/// `[outputs][inputs]`, and its bias.
#[derive(Clone, Copy)]
pub struct Layer {
    weights: Weights,
    outputs: usize,
    bias: Value<f32>,
}

#[derive(Clone, Copy)]
enum Weights {
    Cpu(Packed),
    Cuda(Stacked),
    /// With a scale for each row. Each call widens them into the workspace.
    Fp8(Buffer<u8>, Buffer<f32>),
}

device_struct! {
    struct WidenRows {
        bytes: Ptr<u8>,
        scales: Ptr<f32>,
        out: Ptr<Half>,
    }
}

impl Builder {
    /// At most four modules, one below the other. GGUF's quantised matrices stay so, unless the layer is `in_fp8`,
    /// which only CUDA has.
    pub fn layer(&mut self, parts: Vec<Affine>, activations: Operand, in_fp8: bool) -> Layer {
        let (outputs, biased) = (parts.iter().map(|part| part.outputs).sum(), parts.clone());
        let read_bias = move || {
            let biases = biased.iter().map(|part| part.read_bias(0..part.outputs));
            Ok(biases.collect::<Result<Vec<_>>>()?.concat())
        };
        let bias = if parts[0].has_bias { self.floats(outputs, read_bias) } else { Value::NONE };
        let weights = if self.is_cpu() {
            Weights::Cpu(packing::pack(self, &parts, false, Precision::F32, |part| match part.precision() {
                Precision::Bf16 | Precision::Fp8 => Format::Bf16,
                Precision::F16 => Format::F16,
                _ => Format::F32,
            }))
        } else if in_fp8 {
            store_in_fp8(self, parts, outputs)
        } else {
            Weights::Cuda(self.stack(parts, Arithmetic { activations, inputs: Precision::F32, quantises: false }))
        };
        Layer { weights, outputs, bias }
    }
}

/// The input is dense rows of the layer's activations.
impl Linear<'_, Tensor, Layer> {
    /// curve(result)
    pub fn through(self, curve: Curve) -> Tensor {
        let width = self.weights.outputs;
        self.finish(curve, width)
    }

    /// curve(the first half of the result)·(the second half)
    pub fn glu(self, curve: Curve) -> Tensor {
        let width = self.weights.outputs / 2;
        self.finish(curve, width)
    }

    /// To dense rows of f32.
    pub fn add_to(self, h: Tensor) {
        self.weights.multiply(self.b, self.input, Ending::Add, h);
        if !self.weights.bias.is_none() {
            self.b.finish_rows(h, self.weights.bias, Curve::IDENTITY, h);
        }
    }

    fn finish(self, curve: Curve, width: usize) -> Tensor {
        let Self { b, input: x, weights: layer, .. } = self;
        // Sums are rounded only once they have their bias.
        let sums = b.tensor(x.per, layer.outputs, if layer.bias.is_none() { x.element } else { Operand::F32 });
        layer.multiply(b, x, Ending::Store, sums);
        if layer.bias.is_none() && curve == Curve::IDENTITY && width == layer.outputs {
            return sums;
        }
        let out = b.tensor(x.per, width, x.element);
        b.finish_rows(sums, layer.bias, curve, out);
        out
    }
}

impl Layer {
    fn multiply(&self, b: &mut Builder, x: Tensor, ending: Ending, out: Tensor) {
        match self.weights {
            Weights::Cpu(matrix) => {
                let finish = if ending == Ending::Add { Finish::Add } else { Finish::Store };
                packing::multiply(b, x, (matrix, Value::NONE), finish, out);
            }
            Weights::Cuda(matrix) => {
                let Storage::Cuda(weights) = matrix.storage else { unreachable!("the rows have 16 bits") };
                tiled::multiply(b, (matrix, weights), x, ending, out);
            }
            Weights::Fp8(bytes, scales) => {
                let widened = widen(b, bytes, scales, x.element);
                tiled::product(b, (self.outputs, false), widened, x, ending, out);
            }
        }
    }
}

fn store_in_fp8(b: &mut Builder, parts: Vec<Affine>, outputs: usize) -> Weights {
    let (inputs, mut next) = (parts[0].inputs, 0);
    let (bytes, scales) = (b.weight(outputs * inputs), b.weight(outputs));
    for part in parts {
        let first = next;
        next += part.outputs;
        b.load_pieces(pieces(0..part.outputs, inputs, 1), move |loader, rows| {
            let (values, factors) = part.read_if_e4m3(rows)?.map_or_else(|| quantise(&part, rows), Ok)?;
            loader.write(bytes.part((first + rows.start) * inputs, values.len()), &values)?;
            loader.write(scales.part(first + rows.start, rows.len()), &factors)
        });
    }
    Weights::Fp8(bytes, scales)
}

fn quantise(part: &Affine, rows: &Range<usize>) -> Result<(Vec<u8>, Vec<f32>)> {
    let values = part.read_rows(rows.clone())?.weight;
    let (scales, mut bytes) = (try_collect(values.chunks(part.inputs).map(fp8_scale))?, try_zeroed(values.len())?);
    for ((bytes, row), scale) in bytes.chunks_mut(part.inputs).zip(values.chunks(part.inputs)).zip(&scales) {
        to_nearest_fp8(bytes, row, *scale);
    }
    Ok((bytes, scales))
}

fn widen(b: &mut Builder, bytes: Buffer<u8>, scales: Buffer<f32>, element: Operand) -> Value<Half> {
    let (widened, spec) = (b.value(bytes.len), KernelSpec::new("widen_rows", "linear/widen_rows.cu", 128, 0));
    let spec = spec.with_operand(element).define("K", bytes.len / scales.len).using::<WidenRows>();
    b.step().writes(widened).launch(move |kernels, _| {
        let kernel = kernels.add(spec);
        move |frame, launcher| {
            let params = WidenRows { bytes: bytes.into(), scales: scales.into(), out: frame.ptr(widened) };
            // SAFETY: there is a scale for each row, and room for as many values as there are bytes.
            unsafe { launcher.launch(kernel, scales.len, arguments!(&params)) }
        }
    });
    widened
}
