//! A linear layer's forward product through the shared one, on weights as the host stores them.

use super::gemm::{Gemm, Mainloop, Shape, Tiling};
use super::product::{Linear, Product, Role, padded};
use crate::cuda::{Gpu, Half, Kernels, Launcher, PLANNED_MULTIPROCESSORS, Ptr, Real, TensorMap};
use crate::host::{Precision, Result};
use crate::ops::Operand;
use std::iter::successors;

/// More rows than this are cut up in the same way.
const MOST_DISTINCT_ROWS: usize = 1 << 16;
/// What a warp hands to TMA at a time (kernels/linear/plain.cu), in rows and 16-bit elements.
const PANEL: [usize; 2] = [16, 64];
/// Of one for each warp of the epilogue.
const PANELS_BYTES: usize = 8 * PANEL[0] * PANEL[1] * size_of::<Half>();
/// Up to so many rows, reading the weights is all the work, and takes many blocks.
const FEW_ROWS: usize = 64;

device_struct! {
    struct PlainParams {
        out_map: TensorMap,
        added: Ptr<f32>,
        out: Ptr<u8>,
    }
}

/// Whether a row's bits may depend on how many rows the call has.
#[derive(Clone, Copy, PartialEq)]
pub enum Sums {
    Quickest,
    InOrder,
}

pub struct Plain {
    linear: Linear,
    /// The width of the result.
    results: usize,
    /// The 16-bit elements between the rows of both operands.
    stride: usize,
    /// The 16-bit elements in a value of the result.
    result_elements: usize,
    /// Those that are the best for some number of rows within the capacity.
    products: Vec<Gemm>,
}

/// The quickest, or the first of those.
fn best<T>(choices: &[T], tiling: fn(&T) -> &Tiling, rows: usize) -> &T {
    let cost = |tiling: &Tiling| {
        (rows <= FEW_ROWS && tiling.tile[1] > 64, tiling.cost(rows.min(MOST_DISTINCT_ROWS), PLANNED_MULTIPROCESSORS).0)
    };
    choices.iter().min_by_key(|choice| cost(tiling(choice))).expect("some candidate serves any shape")
}

impl Plain {
    /// If it `is_gated`, the result is silu(gate)·value, of half the width.
    pub fn new(
        kernels: &mut Kernels,
        gpu: &Gpu,
        (linear, is_gated): (Linear, bool),
        precision: Precision,
        max_rows: usize,
        sums: Sums,
    ) -> Self {
        let operand = Operand::of(precision);
        let (k, stride) = (operand.elements(linear.inputs), operand.elements(padded(linear.inputs)));
        let shape = Shape { n: linear.outputs, k, least_width: 32, host_weights: false };
        let result_elements = if linear.wide { 2 } else { operand.elements(1) };
        let mut candidates = Tiling::for_host_operands(gpu, shape, stride, operand);
        // TMA writes 16 aligned bytes at a time, even where a row ends within them.
        if [linear.outputs, linear.stride].iter().all(|count| (count * result_elements).is_multiple_of(8)) {
            candidates.iter_mut().for_each(|tiling| *tiling = tiling.with_epilogue_buffers(PANELS_BYTES));
        }
        candidates.retain(|tiling| !is_gated || tiling.strip_width().is_multiple_of(64));
        candidates.retain(|tiling| sums == Sums::Quickest || tiling.sums_in_order());
        // Nothing else would hide its stores.
        candidates.retain(|tiling| tiling.mainloop != Mainloop::HopperTogether || tiling.epilogue_bytes > 0);

        // The best stays so until its own cost rises, or the rows are no longer few.
        let best = |rows| best(&candidates, |tiling| tiling, rows);
        let last = |rows| {
            best(rows).cost(rows, PLANNED_MULTIPROCESSORS).1.min(if rows <= FEW_ROWS { FEW_ROWS } else { usize::MAX })
        };
        let changes = successors(Some(1), |&rows| Some(last(rows) + 1));
        let chosen: Vec<_> = changes.take_while(|&rows| rows <= max_rows.min(MOST_DISTINCT_ROWS)).map(best).collect();

        let add = |&tiling: &Tiling| {
            // That product cannot round its operands, and is too short for splitting them to count.
            let splits = (tiling.mainloop, operand) == (Mainloop::Skinny, Operand::Tf32);
            Gemm::new(kernels, ("plain", "linear/plain.cu"), tiling, |spec| {
                spec.with_operand(if splits { Operand::F32 } else { operand })
                    .define("OUT_STRIDE", linear.stride)
                    .define("GATED", is_gated)
                    .define("WIDE", result_elements == 2)
                    .define("STAGED_PANELS", tiling.epilogue_bytes / PANELS_BYTES)
                    .define("ADDS_LAST", sums == Sums::InOrder && gpu.has_hopper_path() && tiling.epilogue_bytes == 0)
                    .using::<PlainParams>()
            })
        };
        let products = candidates.iter().filter(|tiling| chosen.contains(tiling)).map(add).collect();
        Self { linear, results: linear.outputs / if is_gated { 2 } else { 1 }, stride, result_elements, products }
    }

    /// Only an f32 result can be added to anything. The kernel reads the weights before it waits for the previous one.
    ///
    /// # Safety
    /// All buffers must be device memory, aligned to 16 bytes, that stays valid until the work is done. The launcher's
    /// previous kernel must not write the weights.
    pub unsafe fn launch(&self, launcher: &mut Launcher, product: &Product) -> Result {
        let Product { linear, role, rows, operands: [x, w], added, out } = *product;
        let is_wide = self.result_elements == 2;
        assert!((linear, role) == (self.linear, Role::Forward) && (is_wide || added.is_null()), "not what was planned");
        if rows == 0 {
            return Ok(());
        }
        let gemm = best(&self.products, |gemm| &gemm.tiling, rows);
        let matrix = |start: Ptr<Real>, rows, stride| start.cast::<Half>().buffer(0, rows * stride);
        let mut params = PlainParams { out_map: TensorMap::default(), added, out: out.cast() };
        if gemm.tiling.epilogue_bytes > 0 {
            let [columns, stride] = [self.results, linear.stride].map(|count| count * self.result_elements);
            let describe = if is_wide { TensorMap::floats } else { TensorMap::padded };
            params.out_map = describe(matrix(out, rows, stride), [rows, columns], stride, PANEL)?;
        }
        let (x, w) = (matrix(x, rows, self.stride), matrix(w, linear.outputs, self.stride));
        // SAFETY: the caller's promise, for operands whose rows are padded as `Linear` says.
        unsafe { gemm.launch(launcher, x, w, rows, &params) }
    }
}
