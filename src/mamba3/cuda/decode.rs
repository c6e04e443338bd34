//! The kernels for few tokens: the recurrence token by token, products that stream their weights, and a small model's
//! whole step.

use crate::cuda::params::{Ptr, Real};
use crate::cuda::{Kernel, Kernels, Launcher};
use crate::host::error::Result;
use crate::mamba3::ops::{Mix, Projection, WholeStep};
use crate::mamba3::parameters::Part;
use crate::mamba3::{Setup, Shape};
use crate::ops::linear::product::{Linear, padded};

/// The tokens that one tensor-core product takes beside its weights.
pub(super) const FEW_ROWS: usize = 8;
/// These kernels stay within what every GPU has.
const MOST_SHARED_BYTES: usize = 80 << 10;
const WHOLE_STEP_THREADS: usize = 512;

/// The threads of a head in kernels/m3_scan/head_lane.cuh.
fn team(shape: &Shape) -> usize {
    let lanes = shape.state_size.div_ceil(4).next_power_of_two().min(32);
    lanes * shape.head_size / if lanes > 8 { 8 } else { 4 }
}

/// Of eight tokens' rows in shared memory (`token_stride` in kernels/linear/weight_strip.cuh).
fn token_bytes(setup: &Setup, width: usize) -> usize {
    let value_bytes = setup.precision.bytes();
    FEW_ROWS * (width.next_multiple_of(64) + if value_bytes == 2 { 32 } else { 4 }) * value_bytes
}

pub struct Steps {
    kernel: Kernel,
    /// For each sequence.
    blocks: usize,
}

impl Steps {
    pub fn new(kernels: &mut Kernels, setup: &Setup) -> Self {
        let team = team(&setup.shape);
        let threads = (team * (128 / team).clamp(1, setup.shape.heads())).next_multiple_of(32);
        Self {
            kernel: kernels.add(setup.spec("steps", "m3_scan/steps.cu", threads, 0)),
            blocks: setup.shape.heads().div_ceil(threads / team),
        }
    }

    /// # Safety
    /// As for the plan. The roster must not come from the kernel just before, unless this one cannot start early.
    pub unsafe fn launch(&self, launcher: &mut Launcher, mix: &Mix) -> Result {
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(self.kernel, mix.roster.sequences as usize * self.blocks, arguments!(mix)) }
    }
}

device_struct! {
    struct FewRows {
        weights: Ptr<Real>,
        /// The operand, or the residual and the gain of the norm that makes it.
        x: Ptr<Real>,
        residual: Ptr<f32>,
        gain: Ptr<f32>,
        out: Ptr<Real>,
        tokens: i32,
        /// Whether an f32 result is added to `out`.
        adds: i32,
    }
}

struct FewRowKernel {
    /// With whether it has the norm and the gate.
    key: (Linear, bool, bool),
    kernel: Kernel,
    /// How many blocks a multiprocessor holds.
    resident: usize,
}

#[derive(Default)]
pub struct FewRowKernels(Vec<FewRowKernel>);

impl FewRowKernels {
    /// False if the tokens do not fit in shared memory.
    pub fn add(&mut self, kernels: &mut Kernels, setup: &Setup, part: Part) -> bool {
        let (linear, normed, gated) =
            (setup.linear(part), setup.whole_model && matches!(part, Part::In | Part::Up), part == Part::Up);
        let (depth, value_bytes) = (padded(linear.inputs), setup.precision.bytes());
        // Each warp holds all its weights of a strip at once, where sixteen warps can.
        let warps = (depth * value_bytes).div_ceil(512).min(16);
        let shared_bytes = warps * (1024 + 32) + if normed { token_bytes(setup, depth) } else { 0 };
        if shared_bytes > MOST_SHARED_BYTES {
            return false;
        }
        let resident = (16 / warps).min((96 << 10) / shared_bytes).max(1);
        let spec = setup
            .spec(&format!("few_rows_{part:?}").to_lowercase(), "linear/few_rows.cu", 32 * warps, shared_bytes)
            .define("OUT_COLUMNS", linear.outputs)
            .define("IN_COLUMNS", depth)
            .define("OUT_STRIDE", if gated { linear.outputs / 2 } else { linear.stride })
            .define("WIDE", linear.wide)
            .define("NORMED", u8::from(normed))
            .define("GATED", gated)
            .define("RESIDENT", resident)
            .using::<FewRows>();
        self.0.push(FewRowKernel { key: (linear, normed, gated), kernel: kernels.add(spec), resident });
        true
    }

    fn find(&self, Projection { norm, product, swiglu }: &Projection) -> Option<&FewRowKernel> {
        let key = (product.linear, norm.is_some(), swiglu.is_some());
        self.0.iter().find(|kernel| kernel.key == key && (1..=FEW_ROWS).contains(&product.rows))
    }

    pub fn takes(&self, projection: &Projection) -> bool {
        self.find(projection).is_some()
    }

    /// # Safety
    /// As for the plan, with a projection that it [`Self::takes`]. No kernel of this call may write weights, and what
    /// the product is added to must be its own result.
    pub unsafe fn launch(&self, launcher: &mut Launcher, projection: &Projection) -> Result {
        let (Projection { norm, product, swiglu }, found) =
            (projection, self.find(projection).expect("a projection that it takes"));
        let params = FewRows {
            weights: product.operands[1],
            x: product.operands[0],
            residual: norm.map(|norm| norm.residual).unwrap_or_default(),
            gain: norm.map(|norm| norm.gain).unwrap_or_default(),
            out: swiglu.map_or(product.out, |swiglu| swiglu.out),
            tokens: product.rows as i32,
            adds: (!product.added.is_null()).into(),
        };
        let blocks = product.linear.outputs.div_ceil(16).min(launcher.multiprocessors() * found.resident);
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(found.kernel, blocks, arguments!(&params)) }
    }
}

/// Of `Shared` in kernels/m3_step/whole_step.cu.
fn whole_step_bytes(setup: &Setup) -> usize {
    let shape = &setup.shape;
    let operands = [shape.hidden_size.max(padded(shape.input_size)), shape.inner_size.max(shape.mlp_size)];
    let rows = FEW_ROWS * (shape.hidden_size * size_of::<f32>() + shape.row() * setup.precision.bytes() + 16);
    rows + operands.map(|width| token_bytes(setup, width)).iter().sum::<usize>()
}

/// Whether one kernel takes a step of so many sequences, and so of any more. Each of its blocks reads every weight, which
/// is quicker than a launch for each product only while the layers are small.
pub fn fuses_step(setup: &Setup, sequences: usize) -> bool {
    let layer: usize = [Part::In, Part::Out, Part::Up, Part::Down]
        .map(|part| setup.linear(part))
        .iter()
        .map(|linear| linear.outputs * linear.inputs)
        .sum();
    let most_bytes = if sequences > FEW_ROWS { 1 << 20 } else { 256 << 10 };
    setup.whole_model
        && !setup.trains
        && layer * setup.precision.bytes() <= most_bytes
        && whole_step_bytes(setup) <= MOST_SHARED_BYTES
}

pub struct WholeStepKernel(Kernel);

impl WholeStepKernel {
    pub fn new(kernels: &mut Kernels, setup: &Setup) -> Self {
        Self(
            kernels.add(
                setup
                    .spec("whole_step", "m3_step/whole_step.cu", WHOLE_STEP_THREADS, whole_step_bytes(setup))
                    .using::<WholeStep>(),
            ),
        )
    }

    /// # Safety
    /// As for the plan.
    pub unsafe fn launch(&self, launcher: &mut Launcher, step: &WholeStep) -> Result {
        let sequences = step.mix.roster.sequences as usize;
        let tokens = sequences.div_ceil(launcher.multiprocessors()).clamp(1, FEW_ROWS);
        launcher.start_early();
        // SAFETY: the caller's promise. The kernel waits first.
        unsafe {
            launcher.launch(
                self.0,
                sequences.div_ceil(tokens),
                arguments!(&WholeStep { tokens: tokens as i32, ..*step }),
            )
        }
    }
}
