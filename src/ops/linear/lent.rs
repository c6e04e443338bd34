//! Matrices that the host lends for one call, as it stores them, and what passes between the products of such a block.

use super::gemm::Shape;
use crate::cuda::{Gpu, Half, KernelSpec, Ptr};
use crate::host::Buffer;
use crate::ops::attention::Destination;
use crate::ops::{HalfType, Operand, Per, Tensor};
use crate::program::{Argument, Builder, Call, Later, Value};
use std::sync::Arc;

/// The channels of each head.
pub const HEAD: usize = 128;

/// A block that runs attention and an MLP side by side, between two products.
#[derive(Clone, Copy)]
pub struct Block {
    /// A multiple of 128, as is `mlp`.
    pub hidden: usize,
    pub mlp: usize,
    /// Of the parameters, and of what passes between the products.
    pub half: HalfType,
    /// The Flux DLL's types: all in f16, except x, and the result when the second product's weights are FP8. Otherwise
    /// vec and the result are bf16, and the table of rotations f32.
    pub dll_types: bool,
    /// Multiplies FP8 values as a GPU without FP8 does.
    pub widen_fp8: bool,
    /// Of all norms, as 1 / this.
    pub inverse_epsilon: u32,
}

impl Block {
    pub fn epsilon(self) -> f32 {
        1.0 / self.inverse_epsilon as f32
    }
}

/// Those of one stream of a block.
pub type HostMatrices = smallvec::SmallVec<[HostMatrix; 4]>;

/// A matrix as one call gives it.
#[derive(Clone, Copy)]
pub struct HostMatrix {
    /// `[outputs][inputs]`: e4m3 when there are scales, else 16-bit.
    pub rows: Buffer<u8>,
    /// The rows of k, of v and of the MLP, where the host keeps them apart. `rows` then has only those of q.
    pub later_rows: Option<[Buffer<u8>; 3]>,
    /// One, or one for each output.
    pub scales: Option<Buffer<f32>>,
    pub bias: Option<Buffer<Half>>,
}

impl HostMatrix {
    fn value_bytes(&self) -> usize {
        if self.scales.is_some() { 1 } else { size_of::<Half>() }
    }

    /// One output's weights, which take so many `bytes`. q, k and v have `hidden` outputs each.
    pub(super) fn row(&self, output: usize, hidden: usize, bytes: usize) -> Buffer<u8> {
        let (part, first) = match self.later_rows {
            Some(later) if output >= hidden => (later[(output / hidden).min(3) - 1], (output / hidden).min(3) * hidden),
            _ => (self.rows, 0),
        };
        part.part((output - first) * bytes, bytes)
    }

    /// Its first three runs of so many `values` and the rest, as far as it has them.
    pub(super) fn quarters(&self, values: usize) -> [Buffer<u8>; 4] {
        let bytes = values * self.value_bytes();
        match self.later_rows {
            Some([key, value, mlp]) => [self.rows, key, value, mlp],
            None => [0, 1, 2, 3].map(|quarter| {
                let (start, end) = (quarter * bytes, if quarter < 3 { (quarter + 1) * bytes } else { usize::MAX });
                let [start, end] = [start, end].map(|byte| byte.min(self.rows.len));
                self.rows.part(start, end - start)
            }),
        }
    }
}

device_struct! {
    pub struct Affine {
        scales: Ptr<f32>,
        bias: Ptr<Half>,
        per_row: i64,
    }
}

impl From<&HostMatrix> for Affine {
    fn from(matrix: &HostMatrix) -> Self {
        let per_row = matrix.scales.is_some_and(|scales| scales.len > 1);
        Self { scales: matrix.scales.into(), bias: matrix.bias.into(), per_row: per_row.into() }
    }
}

/// The same as a description names it. Each call may give it in another format.
#[derive(Clone, Copy)]
pub struct LentMatrix {
    pub given: Argument<HostMatrix>,
    /// `[outputs, inputs]`
    pub shape: [usize; 2],
    pub block: Block,
}

made_of!(LentMatrix: given);

impl LentMatrix {
    pub(in crate::ops) fn of<'a>(&self, call: &Call<'a>) -> &'a HostMatrix {
        call.argument(self.given)
    }

    pub(super) fn is_fp8(&self, call: &Call) -> bool {
        self.of(call).scales.is_some()
    }

    /// Its first three runs of `hidden` rows and the rest, as far as it has them.
    pub(super) fn quarters(&self, given: &HostMatrix) -> [Buffer<u8>; 4] {
        given.quarters(self.block.hidden * self.shape[1])
    }

    pub(super) fn format(self, gpu: &Gpu, fp8: bool) -> Format {
        Format::new(gpu, self.block, self.shape, fp8)
    }

    pub(in crate::ops) fn by_format<T>(self, gpu: &Gpu, mut make: impl FnMut(Format) -> T) -> ByFormat<T> {
        ByFormat(self, [false, true].map(|fp8| make(self.format(gpu, fp8))))
    }
}

/// Something for 16-bit weights, and for FP8.
pub struct ByFormat<T>(LentMatrix, [T; 2]);

impl<T> ByFormat<T> {
    pub fn of(&self, call: &Call) -> &T {
        &self.1[usize::from(self.0.is_fp8(call))]
    }
}

/// What the kernels for one format of a matrix are specialised to.
#[derive(Clone, Copy)]
pub struct Format {
    block: Block,
    shape: [usize; 2],
    pub fp8: bool,
    widens: bool,
}

impl Format {
    pub(super) fn new(gpu: &Gpu, block: Block, shape: [usize; 2], fp8: bool) -> Self {
        Self { block, shape, fp8, widens: fp8 && (block.widen_fp8 || !gpu.has_fp8()) }
    }

    pub fn name(self, stage: &str) -> String {
        format!("flux_{stage}{}", if self.fp8 { "_fp8" } else { "" })
    }

    pub fn specialise(self, spec: KernelSpec) -> KernelSpec {
        let block = self.block;
        spec.with_half(block.half)
            .define("FP8", u8::from(self.fp8))
            .define("WIDEN_FP8", u8::from(self.widens))
            .define("DLL_TYPES", block.dll_types)
            .define("HIDDEN", block.hidden)
            .define("MLP", block.mlp)
            .define_reciprocal("EPSILON", block.inverse_epsilon)
            .using::<Affine>()
            .quantising_to(Operand::Fp8)
    }

    pub fn spec(self, stage: &str, file: &'static str, threads: usize, shared_bytes: usize) -> KernelSpec {
        self.specialise(KernelSpec::new(self.name(stage), file, threads, shared_bytes))
    }

    /// For a block on each row of `width` values, whose threads take at most `eights` eights of them each.
    pub fn by_row(self, stage: &str, file: &'static str, width: usize, eights: usize) -> KernelSpec {
        let warps = width.div_ceil(8 * eights * 32);
        self.spec(stage, file, 32 * warps, warps * size_of::<f32>())
    }

    pub fn shape(self, least_width: usize) -> Shape {
        let [n, k] = self.shape;
        Shape { n, k: if self.fp8 { k / 2 } else { k }, least_width, host_weights: true }
    }
}

/// A product's input on CUDA: 16-bit for such weights, else e4m3 with a scale for each token.
#[derive(Clone, Copy)]
pub struct Scaled {
    pub values: Value<Half>,
    pub scales: Value<f32>,
}

made_of!(Scaled: values, scales);

/// The host's buffers for the heads of q and k.
#[derive(Clone, Copy)]
pub struct HeadNorms {
    pub gains: [Value; 2],
    /// `[batch or 1][length][HEAD / 2][2]`: the cos and sin by which adjacent channels are rotated.
    pub table: Value,
}

pub(in crate::ops) type CountInCall = Box<dyn Fn(&Call) -> usize + Send + Sync>;

/// A row is all heads of q, then of k, then of v.
#[derive(Clone)]
pub struct Qkv {
    pub(in crate::ops) rows: Tensor,
    /// How many strips the product that makes them stores in all.
    pub(in crate::ops) strips: Arc<dyn Fn(&Gpu) -> CountInCall + Send + Sync>,
    /// How many strips of them are in memory. The product counts only if a later operation has set `is_watched`.
    pub(in crate::ops) stored_strips: Value<i32>,
    pub(in crate::ops) is_watched: Later<()>,
}

/// The second product's input: attention's result, and beside it the MLP's activated values.
#[derive(Clone, Copy)]
pub enum Joined {
    Own(SideBySide),
    /// The host's 16-bit rows, the MLP's still before GELU.
    FromHost {
        attended: Tensor,
        mlp: Tensor,
    },
}

/// When both products are in FP8, CUDA's first one rounds the MLP's values itself. `rows` then holds bytes, and
/// attention's result waits apart for each token's scale.
#[derive(Clone, Copy)]
pub struct SideBySide {
    pub(super) rows: Tensor,
    pub(super) matrices: [LentMatrix; 2],
    pub(super) apart: Tensor,
    /// The largest magnitude in each strip of each token's rounded values.
    pub(super) strip_largest: Value<f32>,
}

impl Builder {
    /// Room for what passes from the first matrix's product to the second's.
    pub fn side_by_side(&mut self, matrices: [LentMatrix; 2]) -> SideBySide {
        let Block { hidden, mlp, half, .. } = matrices[0].block;
        let element = if self.is_cpu() { Operand::F32 } else { Operand::Half(half) };
        let [rows, apart] = [hidden + mlp, hidden].map(|width| self.tensor(Per::Token, width, element));
        SideBySide { rows, matrices, apart, strip_largest: self.value(self.capacity.tokens * mlp / HEAD) }
    }
}

impl SideBySide {
    pub(super) fn is_rounded(&self, call: &Call) -> bool {
        self.matrices.iter().all(|matrix| matrix.is_fp8(call))
    }

    pub(super) fn mlp(&self) -> Tensor {
        self.rows.columns(self.apart.width..self.rows.width)
    }
}

impl Destination for SideBySide {
    /// In its columns, or apart.
    fn attended_places(&self) -> [Tensor; 2] {
        [self.rows.columns(0..self.apart.width), self.apart]
    }

    fn attended(&self, call: &Call) -> Tensor {
        self.attended_places()[usize::from(self.is_rounded(call))]
    }
}
