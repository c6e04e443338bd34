//! The operations on CUDA.

mod decode;
mod scan;
mod training;

pub use decode::fuses_step;

use super::Setup;
use super::model::half_type;
use super::ops::{Admit, Enter, Method, Mix, MixerWeights, Norm, Op, Projection, Roster, Seat, Swiglu};
use super::parameters::Part;
use super::shape::Activation;
use crate::cuda::{Context, Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::host::precision::Precision;
use crate::host::runtime::Runtime;
use crate::ops::HalfType;
use crate::ops::linear::product::{Kind, Product, Products, Role, SCRATCH_BYTES};
use crate::ops::sample::Sampler;
use crate::ops::sequences::copy_slots::SlotCopier;
use decode::{FEW_ROWS, FewRowKernels, Steps, WholeStepKernel};

/// Of a kernel with a warp for each row, and of one with a thread for eight values.
const ROW_WARPS: usize = 4;
const FLAT_THREADS: usize = 256;

impl Setup {
    /// A kernel that may include kernels/sequences/roster.cuh.
    fn spec(&self, name: &str, file: &'static str, threads: usize, shared_bytes: usize) -> KernelSpec {
        let (shape, half) = (&self.shape, half_type(self.precision));
        KernelSpec::new(format!("m3_{name}"), file, threads, shared_bytes)
            .define("REAL_F32", u8::from(half.is_none()))
            .with_half(half.unwrap_or(HalfType::Bf16))
            .with_sequences(half.unwrap_or(HalfType::Bf16), Precision::F32)
            .define("MODEL_WIDTH", shape.hidden_size)
            .define("HEADS", shape.heads())
            .define("HEAD", shape.head_size)
            .define("STATE", shape.state_size)
            .define("GROUPS", shape.groups)
            .define("ANGLES", shape.angles())
            .define("MLP", shape.mlp_size)
            .define("VOCABULARY", u8::from(shape.vocabulary_size > 0))
            .define("INPUTS", shape.input_size)
            .define("OUTPUT_NORM", shape.output_norm)
            .define("SOFTPLUS_A", shape.a_activation == Activation::Softplus)
            .define_float("A_FLOOR", shape.a_floor)
            .define_float("EPSILON", shape.norm_epsilon)
            .define_float("MIXER_EPSILON", shape.mixer_epsilon)
            .using::<Seat>()
            .using::<Roster>()
            .using::<Admit>()
            .using::<Enter>()
            .using::<Norm>()
            .using::<MixerWeights>()
            .using::<Mix>()
    }

    /// The matrices that take part in products.
    fn matrices(&self) -> impl Iterator<Item = Part> {
        let parts = if self.whole_model {
            &[Part::Input, Part::In, Part::Out, Part::Up, Part::Down, Part::Head][..]
        } else {
            &[Part::In, Part::Out]
        };
        parts.iter().copied().filter(|&part| self.linear(part).outputs * self.linear(part).inputs > 0)
    }

    /// The lanes that kernels/m3_scan/gate.cuh gives a row.
    fn gate_lanes(&self) -> usize {
        self.shape.heads() * (self.shape.head_size / 8).next_power_of_two()
    }
}

pub struct Scratch {
    products: Buffer<u8>,
    scan: scan::Scratch,
    training: Option<training::Scratch>,
}

impl Scratch {
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        Self {
            products: arena.take(SCRATCH_BYTES),
            scan: scan::Scratch::carve(arena, setup),
            training: (setup.trains && setup.whole_model).then(|| training::Scratch::carve(arena, setup)),
        }
    }
}

/// A kernel that the setup has no use for is `None`.
pub struct Plan {
    setup: Setup,
    admit: Option<Kernel>,
    enter: Option<Kernel>,
    norm: Option<Kernel>,
    swiglu: Option<Kernel>,
    gate: Option<Kernel>,
    copy_states: Option<SlotCopier>,
    sampler: Option<Sampler>,
    steps: Option<Steps>,
    whole_step: Option<WholeStepKernel>,
    few_rows: FewRowKernels,
    scan: Option<scan::Plan>,
    training: Option<training::Plan>,
    /// What is left to cuBLASLt, which is not loaded if that is nothing.
    kinds: Vec<Kind>,
    products: Option<Products>,
}

fn planned<T>(part: &Option<T>) -> &T {
    part.as_ref().expect("a setup's operations are planned at create")
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, setup: &Setup) -> Self {
        let (shape, whole) = (&setup.shape, setup.whole_model);
        let (infers, serves) = (!whole || !setup.trains, whole && !setup.trains);
        let by_layer = setup.windows || !fuses_step(setup, 1);
        let mut add = |wanted: bool, spec: KernelSpec| wanted.then(|| kernels.add(spec));
        let mut plan = Self {
            setup: *setup,
            admit: add(setup.windows || !whole, setup.spec("admit", "sequences/admit.cu", 32 * ROW_WARPS, 0)),
            enter: add(by_layer, setup.spec("enter", "embed/enter.cu", 32 * ROW_WARPS, 0)),
            norm: add(by_layer && whole, setup.spec("norm", "norm/rms.cu", 32 * ROW_WARPS, 0)),
            swiglu: add(
                by_layer && whole && shape.mlp_size > 0,
                setup.spec("swiglu", "linear/swiglu.cu", FLAT_THREADS, 0).using::<Swiglu>(),
            ),
            gate: add(
                by_layer && (shape.output_norm || setup.precision.bytes() == 4),
                setup.spec("gate", "m3_scan/gate.cu", FLAT_THREADS, 0),
            ),
            copy_states: serves.then(|| SlotCopier::new(kernels)),
            sampler: (serves && shape.logits_size > 0).then(|| Sampler::new(kernels)),
            steps: (infers && by_layer).then(|| Steps::new(kernels, setup)),
            whole_step: fuses_step(setup, setup.max_sequences).then(|| WholeStepKernel::new(kernels, setup)),
            few_rows: FewRowKernels::default(),
            scan: setup.windows.then(|| scan::Plan::new(kernels, gpu, setup)),
            training: (setup.trains && whole).then(|| training::Plan::new(kernels, setup)),
            kinds: Vec::new(),
            products: None,
        };
        for part in setup.matrices().filter(|&part| by_layer || part == Part::Head) {
            let (linear, rows) =
                (setup.linear(part), setup.max_tokens.max(if part == Part::Head { setup.max_sequences } else { 0 }));
            if !(infers && plan.few_rows.add(kernels, setup, part) && rows <= FEW_ROWS) {
                plan.kinds.push((linear, Role::Forward, rows));
            }
            let roles: &[_] = match part {
                _ if !setup.trains => &[],
                Part::Head => &[Role::Forward, Role::InputGradient, Role::WeightGradient],
                Part::Input => &[Role::FeatureGradient, Role::WeightGradient],
                _ if whole => &[Role::InputGradient, Role::WeightGradient],
                _ => &[Role::InputGradient, Role::WeightGradient, Role::RoundedWeightGradient],
            };
            let (linear, rows) =
                if part == Part::Head { (setup.loss_head(), setup.loss_rows()) } else { (linear, rows) };
            plan.kinds.extend(roles.iter().map(|&role| (linear, role, rows)));
        }
        plan
    }

    pub fn choose_products(&mut self, context: &Context, runtime: &Runtime, scratch: &Scratch) -> Result {
        if !self.kinds.is_empty() {
            self.products = Some(Products::new(context, runtime, self.setup.precision, &self.kinds, scratch.products)?);
        }
        Ok(())
    }

    /// # Safety
    /// All buffers must be device memory, within the capacities, that stays valid until the work is done.
    pub unsafe fn run(&self, launcher: &mut Launcher, scratch: &Scratch, ops: &[Op]) -> Result {
        let (shape, mut after_few_rows) = (&self.setup.shape, false);
        let by_warp = |rows: i32| (rows as usize).div_ceil(ROW_WARPS);
        // SAFETY: the caller's promise; the scratch was carved for these capacities.
        unsafe {
            let norm = |launcher: &mut Launcher, norm: &Norm| {
                launcher.launch(*planned(&self.norm), by_warp(norm.rows), arguments!(norm))
            };
            let swiglu = |launcher: &mut Launcher, swiglu: &Swiglu| {
                launcher.launch(
                    *planned(&self.swiglu),
                    (swiglu.rows as usize * shape.mlp_size / 8).div_ceil(FLAT_THREADS),
                    arguments!(swiglu),
                )
            };
            let multiply = |launcher: &Launcher, product: &Product| match product.rows {
                0 => Ok(()),
                _ => planned(&self.products).launch(launcher, product, scratch.products),
            };
            for op in ops {
                let follows_few_rows = std::mem::take(&mut after_few_rows);
                match op {
                    Op::Admit(admit) => {
                        launcher.launch(*planned(&self.admit), by_warp(admit.roster.sequences), arguments!(admit))
                    }
                    Op::Enter(enter) => {
                        launcher.launch(*planned(&self.enter), by_warp(enter.admit.roster.tokens), arguments!(enter))
                    }
                    Op::Norm(last) => norm(launcher, last),
                    Op::Project(projection) if self.few_rows.takes(projection) => {
                        after_few_rows = true;
                        self.few_rows.launch(launcher, projection)
                    }
                    Op::Project(Projection { norm: first, product, swiglu: last }) => {
                        first.map_or(Ok(()), |first| norm(launcher, &first))?;
                        multiply(launcher, product)?;
                        last.map_or(Ok(()), |last| swiglu(launcher, &last))
                    }
                    Op::Mix(mix, method) => self.mix(launcher, scratch, (mix, *method), follows_few_rows),
                    Op::WholeStep(step) => planned(&self.whole_step).launch(launcher, step),
                    Op::CopyStates(copy) => planned(&self.copy_states).launch(launcher, copy),
                    Op::Sample(sampling) => planned(&self.sampler).launch(launcher, sampling),
                    Op::Clear(values) => launcher.place().0.clear(*values, launcher.place().1),
                    Op::Product(product) => multiply(launcher, product),
                    Op::Swiglu(backward) => swiglu(launcher, backward),
                    Op::MixBackward(mix, gradients) => {
                        planned(&self.scan).backward(launcher, &scratch.scan, mix, gradients)
                    }
                    Op::Fold(fold) => planned(&self.scan).fold(launcher, &[*fold]),
                    _ => planned(&self.training).run(launcher, (planned(&scratch.training), planned(&self.scan)), op),
                }?;
            }
        }
        Ok(())
    }

    unsafe fn mix(
        &self,
        launcher: &mut Launcher,
        scratch: &Scratch,
        (mix, method): (&Mix, Method),
        follows_few_rows: bool,
    ) -> Result {
        let setup = &self.setup;
        // SAFETY: as in `run`.
        unsafe {
            let gated = if method == Method::Chunked {
                planned(&self.scan).forward(launcher, &scratch.scan, mix)?;
                setup.precision.bytes() == 2
            } else {
                // It reads the roster before it waits, so one of our own kernels must have come between.
                if !follows_few_rows {
                    launcher.spread_next();
                }
                planned(&self.steps).launch(launcher, mix)?;
                true
            };
            if gated && !setup.shape.output_norm {
                return Ok(());
            }
            launcher.launch(
                *planned(&self.gate),
                (mix.roster.tokens as usize * setup.gate_lanes()).div_ceil(FLAT_THREADS),
                arguments!(mix),
            )
        }
    }
}
