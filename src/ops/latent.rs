//! Between an image's latent and a transformer's tokens, each of which is 2 × 2 pixels: the kernels of kernels/latent.

use super::linear::lent::HEAD;
use super::linear::streams::{LENGTHS, Rows, Span};
use super::math::add_to;
use super::{HalfType, Per};
use crate::cuda::{KernelSpec, Ptr, Real};
use crate::host::Buffer;
use crate::program::{Argument, Builder, Call, Frame, Value};

/// For each block, the rows that the host may add to its result.
pub type GivenRows = smallvec::SmallVec<[Option<Buffer<u8>>; 64]>;

const THREADS: usize = 256;
/// The pairs of a head's channels that rotate with the image's number, with the row, and with the column.
const AXES: [usize; 3] = [8, 28, 28];

/// Planes of f32, with even sizes.
#[derive(Clone, Copy)]
pub struct Latents {
    pub latent: Value<f32>,
    /// Further channels of the same size.
    pub condition: Value<f32>,
    /// Another image, whose tokens follow.
    pub reference: Value<f32>,
    /// The height and width of the latent, and of the reference or zeros.
    pub sizes: Argument<[[usize; 2]; 2]>,
    /// Of the latent.
    pub channels: usize,
}

made_of!(Latents: latent, condition, reference);

device_struct! {
    struct PackParams {
        latent: Ptr<f32>,
        condition: Ptr<f32>,
        reference: Ptr<f32>,
        out: Ptr<Real>,
        heights: [i32; 2],
        widths: [i32; 2],
        tokens: i32,
        channels: i32,
        latent_channels: i32,
    }
}

device_struct! {
    struct UnpackParams {
        v: Ptr<Real>,
        base: Ptr<f32>,
        out: Ptr<f32>,
        height: i32,
        width: i32,
        channels: i32,
        factor: f32,
    }
}

device_struct! {
    struct PositionsParams {
        out: Ptr<f32>,
        frequencies: [[f32; 32]; 2],
        /// Of tokens, in each image.
        columns: [i32; 2],
        text: i32,
        generated: i32,
        tokens: i32,
    }
}

device_struct! {
    struct CopyParams {
        from: Ptr<u8>,
        to: Ptr<Real>,
        count: i64,
    }
}

fn spec(name: &str, file: &'static str, half: HalfType) -> KernelSpec {
    KernelSpec::new(format!("flux_{name}"), file, THREADS, 0).with_half(half)
}

fn blocks(threads: usize) -> [usize; 2] {
    [threads.div_ceil(THREADS), 1]
}

impl Builder {
    /// The image's tokens as a product's input. Value 4c + 2a + b is channel c at (2·row + a, 2·column + b).
    pub fn pack_latents(&mut self, latents: Latents, width: usize, half: HalfType) -> Rows {
        let out = Rows::alone(self.tensor(Per::Token, width, self.input_element(half)), Span::Image);
        let params = move |frame: &Frame| PackParams {
            latent: frame.ptr(latents.latent),
            condition: frame.ptr(latents.condition),
            reference: frame.ptr(latents.reference),
            out: out.get(frame).into(),
            heights: frame.argument(latents.sizes).map(|size| size[0] as i32),
            widths: frame.argument(latents.sizes).map(|size| size[1] as i32),
            tokens: out.count(frame) as i32,
            channels: (width / 4) as i32,
            latent_channels: latents.channels as i32,
        };
        let (spec, step) = (spec("pack", "latent/pack.cu", half), self.step().reads(latents).writes(out));
        let blocks = |p: &PackParams| blocks(p.tokens as usize * p.channels as usize);
        // SAFETY: the kernel keeps to the sizes, which are those of the call's buffers.
        unsafe { step.compute_or_kernel(params, pack, spec.using::<PackParams>(), blocks) };
        out
    }

    /// out = base + factor·v, in the latent's planes. `out` may be `base`, which may be missing.
    pub fn unpack_latent(&mut self, v: Rows, latents: Latents, factor: Argument<f32>, [base, out]: [Value<f32>; 2]) {
        let params = move |frame: &Frame| UnpackParams {
            v: v.get(frame).into(),
            base: frame.ptr(base),
            out: frame.ptr(out),
            height: frame.argument(latents.sizes)[0][0] as i32,
            width: frame.argument(latents.sizes)[0][1] as i32,
            channels: latents.channels as i32,
            factor: *frame.argument(factor),
        };
        let spec = spec("unpack", "latent/unpack.cu", HalfType::Bf16).using::<UnpackParams>();
        let blocks = |p: &UnpackParams| blocks(p.channels as usize * (p.height * p.width) as usize);
        // SAFETY: the kernel keeps to the sizes, which are those of the call's buffers.
        unsafe { self.step().reads(v).reads(base).writes(out).compute_or_kernel(params, unpack, spec, blocks) };
    }

    /// Each token's rotations. Its ids are (0, 0, 0) in the text, and else its image's number, its row and its column.
    pub fn positions(&mut self, latents: Latents) -> Value {
        let (out, mut frequencies) = (self.value::<f32>(self.capacity.tokens * HEAD), [[0.0; 32]; 2]);
        let of_axis = |pairs: usize| (0..pairs).map(move |j| 10000f64.powf(-(j as f64) / pairs as f64) as f32);
        frequencies.as_flattened_mut().iter_mut().zip(AXES.into_iter().flat_map(of_axis)).for_each(|(to, f)| *to = f);
        let params = move |frame: &Frame| PositionsParams {
            out: frame.ptr(out),
            frequencies,
            columns: frame.argument(latents.sizes).map(|size| size[1] as i32 / 2),
            text: frame.argument(LENGTHS).text as i32,
            generated: frame.argument(LENGTHS).generated as i32,
            tokens: frame.tokens as i32,
        };
        let spec = KernelSpec::new("flux_positions", "latent/positions.cu", HEAD / 2, 0);
        let spec = spec.define("IMAGE_PAIRS", AXES[0]).define("ROW_PAIRS", AXES[1]).using::<PositionsParams>();
        // SAFETY: a block writes the row of one of the call's tokens.
        unsafe { self.step().writes(out).compute_or_kernel(params, positions, spec, |p| [p.tokens as usize, 1]) };
        out.cast()
    }

    /// The host's rows of f32 as a product's input.
    pub fn narrowed(&mut self, x: Rows, half: HalfType) -> Rows {
        if self.is_cpu() {
            return x;
        }
        let out = Rows::alone(self.tensor(Per::Token, x.tensor.width, self.input_element(half)), x.span);
        let params = move |frame: &Frame| copy_params(frame, x.get(frame), out);
        let spec = spec("narrow", "latent/narrow.cu", half).using::<CopyParams>();
        // SAFETY: the kernel keeps to the count, which is a multiple of 8.
        unsafe { self.step().reads(x).writes(out).compute_or_kernel(params, |_| (), spec, by_eights) };
        out
    }

    /// Adds to a residual stream the host's rows of the same type, in the calls that give those at `index`.
    pub fn add_given(&mut self, x: Rows, given: Argument<GivenRows>, index: usize) {
        let terms = move |call: &Call| call.argument(given)[index];
        let params = move |frame: &Frame| copy_params(frame, terms(frame).expect("the step's condition holds"), x);
        let compute = |p: &CopyParams| {
            let [sums, terms] = [p.to.cast(), p.from.cast()].map(|values| values.buffer(0, p.count as usize));
            // SAFETY: the frame's promise; the host's rows are only read.
            unsafe { add_to(sums.as_mut_slice(), terms.as_slice()) };
        };
        let spec = spec("add", "latent/add.cu", HalfType::Bf16).using::<CopyParams>();
        self.when(
            move |call| terms(call).is_some(),
            // SAFETY: the kernel keeps to the count, which is a multiple of 8.
            |b| unsafe { b.step().reads(given).writes(x).compute_or_kernel(params, compute, spec, by_eights) },
        );
    }
}

fn copy_params(frame: &Frame, from: Buffer<u8>, to: Rows) -> CopyParams {
    CopyParams { from: from.into(), to: to.get(frame).into(), count: (to.count(frame) * to.tensor.width) as i64 }
}

fn by_eights(p: &CopyParams) -> [usize; 2] {
    blocks(p.count as usize / 8)
}

/// Where the value at `index` of some planes lies among tokens of so many `channels`.
fn packed_place(index: usize, [height, width]: [usize; 2], channels: usize) -> usize {
    let (channel, y, x) = (index / (height * width), index / width % height, index % width);
    ((y / 2 * (width / 2) + x / 2) * channels + channel) * 4 + y % 2 * 2 + x % 2
}

fn pack(p: &PackParams) {
    let [own, other] = [0, 1].map(|image| [p.heights[image] as usize, p.widths[image] as usize]);
    let [tokens, channels, latent] = [p.tokens, p.channels, p.latent_channels].map(|count| count as usize);
    // SAFETY: the frame's promise; this is the only slice of the step's result.
    let out = unsafe { p.out.cast::<f32>().buffer(0, tokens * channels * 4).as_mut_slice() };
    let parts = [
        (p.latent, own, latent, 0),
        (p.condition, own, channels - latent, 4 * latent),
        (p.reference, other, latent, own[0] * own[1] * channels),
    ];
    for (planes, size, count, first) in parts {
        // SAFETY: the frame's promise; the host's planes are only read.
        let values = unsafe { planes.buffer(0, count * size[0] * size[1]).as_slice() };
        values.iter().enumerate().for_each(|(index, &value)| out[first + packed_place(index, size, channels)] = value);
    }
}

fn unpack(p: &UnpackParams) {
    let [height, width, channels] = [p.height, p.width, p.channels].map(|count| count as usize);
    let count = channels * height * width;
    // SAFETY: the frame's promise. `out` may be the base, so each of its values is borrowed only after that is read.
    unsafe {
        let v = p.v.cast::<f32>().buffer(0, count).as_slice();
        for index in 0..count {
            let value = p.base.get(index).unwrap_or(0.0) + p.factor * v[packed_place(index, [height, width], channels)];
            p.out.buffer(index, 1).as_mut_slice()[0] = value;
        }
    }
}

fn positions(p: &PositionsParams) {
    // SAFETY: the frame's promise, for the step's only value.
    let rows = unsafe { p.out.buffer(0, p.tokens as usize * HEAD).as_mut_slice() };
    for (token, row) in (-p.text..).zip(rows.chunks_mut(HEAD)) {
        let image = i32::from(token >= p.generated);
        let (own, columns) = ((token - image * p.generated).max(0), p.columns[image as usize]);
        let ids = [image, own / columns, own % columns].into_iter().zip(AXES);
        let ids = ids.flat_map(|(id, pairs)| std::iter::repeat_n(id, pairs));
        for ((pair, id), frequency) in row.chunks_mut(2).zip(ids).zip(p.frequencies.as_flattened()) {
            (pair[1], pair[0]) = (id as f32 * frequency).sin_cos();
        }
    }
}
