//! The kernels of the LayerNorms: on a head's rows, on a residual stream in 8 bits, and with modulation.

use super::{LayerNorm, NormWeights};
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::ops::Tensor;
use crate::ops::linear::lent::{LentMatrix, Scaled};
use crate::ops::residual::{ResidualStream, Stream, TOKENS_PER_BLOCK};
use crate::ops::sequences::{Sequence, Tile};
use crate::program::{Builder, Frame, Value};

/// One warp each.
const ROWS_PER_BLOCK: usize = 4;

device_struct! {
    pub struct RowParams {
        pub input: Ptr<f32>,
        pub out: Ptr<f32>,
        pub gain: Ptr<f32>,
        pub bias: Ptr<f32>,
        pub sequences: Ptr<Sequence>,
        pub tiles: Ptr<Tile>,
        pub status: Ptr<u32>,
        /// With `tiles`, whole tiles of `tile` rows.
        pub rows: i64,
        pub tile: i32,
        pub in_stride: i32,
        pub out_stride: i32,
        /// How many values are written.
        pub width: i32,
        pub measured: i32,
        pub epsilon: f32,
    }
}

impl RowParams {
    /// Scales the rows to unit length.
    pub fn in_place(frame: &Frame, x: Tensor) -> Self {
        let (values, stride, width) = (frame.ptr(x.values.cast()), x.stride as i32, x.width as i32);
        let input = Self { input: values, in_stride: stride, rows: x.rows(frame) as i64, ..Self::default() };
        Self { out: values, out_stride: stride, width, measured: width, ..input }
    }

    pub fn spec() -> KernelSpec {
        let spec = KernelSpec::new("mbert_rows", "norm/rows.cu", 32 * ROWS_PER_BLOCK, 0).with_status_bits();
        spec.using::<Tile>().using::<Sequence>().using::<Self>()
    }

    pub fn blocks(&self) -> usize {
        (self.rows as usize).div_ceil(ROWS_PER_BLOCK)
    }
}

/// Without a norm, it scales to unit length. `out` has the stride of `x`, and may be `x`.
pub fn rows(b: &mut Builder, x: Tensor, norm: Option<&LayerNorm>, out: Tensor) {
    let weights = norm.map(|norm| NormWeights::load_with(b, norm, true));
    b.step().reads(x).writes(out).launch(move |kernels, _| {
        let kernel = kernels.add(RowParams::spec());
        move |frame, launcher| {
            let mut params = RowParams { out: frame.ptr(out.values.cast()), ..RowParams::in_place(frame, x) };
            if let Some(NormWeights { gain, bias, epsilon }) = weights {
                params = RowParams { gain: gain.into(), bias: bias.into(), epsilon, ..params };
            }
            // SAFETY: the frame's promise, and the weights are as wide as the rows.
            unsafe { launcher.launch(kernel, params.blocks(), arguments!(&params)) }
        }
    });
}

device_struct! {
    struct NormParams {
        stream: ResidualStream,
        gain: Ptr<f32>,
        tokens: i32,
        backwards: i32,
        epsilon: f32,
    }
}

/// Makes a product's input, in the calls that store it in 8 bits.
pub fn quantised(b: &mut Builder, stream: Stream, NormWeights { gain, epsilon, .. }: NormWeights) {
    b.step().writes(stream).launch(move |kernels, gpu| {
        let spec = stream.specialise(KernelSpec::new("mbert_norm", "norm/quantised.cu", 32 * TOKENS_PER_BLOCK, 0));
        let spec = spec.define("MIXED", 0).using::<NormParams>();
        let plan = stream.by_class(gpu, |class| class.is_quantised.then(|| kernels.add(spec.clone())));
        move |frame, launcher| {
            let &Some(kernel) = plan.of(frame).1 else { return Ok(()) };
            let (tokens, backwards) = (frame.tokens as i32, launcher.backwards());
            let params = NormParams { stream: stream.params(frame), gain: gain.into(), tokens, backwards, epsilon };
            // SAFETY: the frame's promise; the stream has a row for each token.
            unsafe { launcher.launch(kernel, frame.tokens.div_ceil(TOKENS_PER_BLOCK), arguments!(&params)) }
        }
    });
}

device_struct! {
    struct NormaliseParams {
        x: Ptr<Half>,
        shift_scale: Ptr<f32>,
        operand: Ptr<Half>,
        token_scales: Ptr<f32>,
        stored_strips: Ptr<i32>,
        length: i32,
    }
}

/// As [`super::cpu::modulated`], into the format of the matrix that follows. It also clears `counter`.
pub fn modulated(b: &mut Builder, [x, shift_scale]: [Tensor; 2], matrix: LentMatrix, out: Scaled, counter: Value<i32>) {
    b.step().reads_early(x).reads(shift_scale).writes(out).writes(counter).launch(move |kernels, gpu| {
        let plan = matrix.by_format(gpu, |format| {
            kernels.add(format.by_row("normalise", "norm/modulated.cu", x.width, 3).using::<NormaliseParams>())
        });
        move |frame, launcher| {
            let params = NormaliseParams {
                x: frame.ptr(x.values.cast()),
                shift_scale: frame.ptr(shift_scale.values.cast()),
                operand: frame.ptr(out.values),
                token_scales: frame.ptr(out.scales),
                stored_strips: frame.ptr(counter),
                length: (frame.tokens / frame.sequences) as i32,
            };
            // SAFETY: the frame's promise; a block takes one of the call's tokens.
            unsafe { launcher.launch(*plan.of(frame), frame.tokens, arguments!(&params)) }
        }
    });
}
