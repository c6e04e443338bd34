//! A head's steps on CUDA, in f32 whatever the encoder's precision. Rows are padded to a multiple of 64 values.

use super::matrix::{Matrix, Norm, Piece};
use crate::cuda::params::Ptr;
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::mbert::activation::Activation;
use crate::mbert::head::{Shortcut, Step};
use crate::mbert::tensors::Affine;
use crate::mbert::{Model, Output};
use crate::ops::linear::gemm::{Gemm, Rows, Shape, Tiling};
use crate::ops::operand::Operand;
use crate::ops::sequences::packing::{Batch, Sequence, Tile, WorkList};
use crate::weights::Loader;

/// One warp each.
const ROWS_PER_BLOCK: usize = 4;

device_struct! {
    struct DenseParams {
        out: Ptr<f32>,
        bias: Ptr<f32>,
        shortcut: Ptr<f32>,
    }
}

device_struct! {
    #[derive(Default)]
    struct RowParams {
        input: Ptr<f32>,
        out: Ptr<f32>,
        gain: Ptr<f32>,
        bias: Ptr<f32>,
        sequences: Ptr<Sequence>,
        tiles: Ptr<Tile>,
        status: Ptr<u32>,
        /// With `tiles`, whole tiles of `tile` rows.
        rows: i64,
        tile: i32,
        in_stride: i32,
        out_stride: i32,
        /// How many values are written.
        width: i32,
        measured: i32,
        epsilon: f32,
    }
}

fn padded(width: usize) -> usize {
    Operand::F32.padded(width)
}

pub enum StepWeights {
    /// As [`Step::tensors`] lists them.
    Matrices(Vec<Matrix>),
    Norm(Norm),
}

impl StepWeights {
    pub fn carve(arena: &mut Arena, step: &Step) -> Self {
        if let Step::LayerNorm { norm, .. } = step {
            return Self::Norm(Norm::carve(arena, norm.outputs, true));
        }
        let matrix = |of: &Affine| Matrix::carve(arena, [padded(of.outputs), of.inputs], Operand::F32, of.has_bias);
        Self::Matrices(step.tensors().into_iter().map(matrix).collect())
    }

    pub fn load(&self, loader: &Loader, step: &Step) -> Result {
        step.tensors().into_iter().enumerate().try_for_each(|(index, tensor)| match self {
            Self::Matrices(matrices) => matrices[index]
                .load(loader, tensor, &[], |run| Ok(Piece::in_order(tensor.read_rows(run.clone())?, run.len()))),
            Self::Norm(norm) => norm.load(loader, &tensor.read()?),
        })
    }
}

/// The same product for a few rows and for many.
type Dense = [Gemm; 2];

pub struct HeadPlan {
    rows: Kernel,
    /// By task and step, one for each of its matrices.
    products: [Vec<Vec<Dense>>; 2],
}

impl HeadPlan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, model: &Model) -> Self {
        let rows = KernelSpec::new("mbert_rows", "norm/rows.cu", 32 * ROWS_PER_BLOCK, 0).with_status_bits();
        let rows = kernels.add(rows.using::<Tile>().using::<Sequence>().using::<RowParams>());
        let mut dense = |(tensor, activation): (&Affine, Activation)| {
            let k = Operand::F32.elements(padded(tensor.inputs));
            let shape = Shape { n: padded(tensor.outputs), k, least_width: 32, host_weights: false };
            [Rows::Tiny, Rows::Small].map(|rows| {
                let tiling = Tiling::for_operand(gpu, rows, shape, Operand::F32);
                Gemm::new(kernels, ("mbert_dense", "linear/dense.cu"), tiling, |spec| {
                    spec.with_operand(Operand::F32)
                        .define("ACTIVATION", format_args!("{activation:?}"))
                        .using::<DenseParams>()
                })
            })
        };
        let products = model.for_each_step(|step| match step {
            Step::Dense { activation, .. } => {
                step.tensors().into_iter().zip([*activation, Activation::Identity]).map(&mut dense).collect()
            }
            _ => vec![],
        });
        Self { rows, products }
    }

    /// Runs the steps on what `x` holds, and writes the output. `list` has tiles of `tile` tokens.
    ///
    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done, with `x` and `y` from
    /// [`Model::carve_head_rows`] for a capacity that holds the batch.
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        output: &Output,
        weights: &[StepWeights],
        (batch, list, tile): (&Batch, &WorkList, usize),
        [mut x, mut y]: [Buffer<f32>; 2],
    ) -> Result {
        let Output { task, head, summary, values } = *output;
        let rows = head.rows(batch.tokens, batch.sequences());
        if rows == 0 {
            return Ok(());
        }
        let in_place = |x: Buffer<f32>, width: usize| RowParams {
            input: x.into(),
            out: x.into(),
            rows: rows as i64,
            in_stride: padded(width) as i32,
            out_stride: padded(width) as i32,
            width: width as i32,
            measured: width as i32,
            ..Default::default()
        };
        let on_rows = |launcher: &mut Launcher, params: RowParams| {
            // SAFETY: the caller's promise; the kernel gets the struct that was declared to it.
            unsafe { launcher.launch(self.rows, (params.rows as usize).div_ceil(ROWS_PER_BLOCK), arguments!(&params)) }
        };
        for (index, step) in head.steps.iter().enumerate() {
            let width = head.widths[index];
            match (step, &weights[index]) {
                (Step::Dense { shortcut, .. }, StepWeights::Matrices(matrices)) => {
                    let mut multiply = |which: usize, shortcut: Option<Buffer<f32>>| {
                        let gemm =
                            &self.products[task as usize][index][which][usize::from(Rows::of(rows) > Rows::Tiny)];
                        let params =
                            DenseParams { out: y.into(), bias: matrices[which].bias.into(), shortcut: shortcut.into() };
                        // SAFETY: as above.
                        unsafe { gemm.launch(launcher, x.cast(), matrices[which].values, rows, &params) }
                    };
                    let added = match shortcut {
                        Shortcut::None => None,
                        Shortcut::Identity => Some(x),
                        Shortcut::Projected(_) => multiply(1, None).map(|()| Some(y))?,
                    };
                    multiply(0, added)?;
                    (x, y) = (y, x);
                }
                (&Step::LayerNorm { epsilon, .. }, StepWeights::Norm(norm)) => {
                    let (gain, bias) = (norm.gain.into(), norm.bias.into());
                    on_rows(launcher, RowParams { gain, bias, epsilon, ..in_place(x, width) })?;
                }
                _ => on_rows(launcher, in_place(x, width))?,
            }
        }
        let last = RowParams {
            out: values.into(),
            sequences: list.sequences.into(),
            tiles: head.is_per_token().then_some(list.tiles).into(),
            status: batch.status.into(),
            rows: head.rows(list.tiles.len * tile, rows) as i64,
            tile: tile as i32,
            out_stride: summary.dimension as i32,
            width: summary.dimension as i32,
            measured: summary.measured as i32,
            ..in_place(x, head.width())
        };
        on_rows(launcher, last)
    }
}
