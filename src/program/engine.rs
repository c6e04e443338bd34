//! The engine of every family: a recorded description, its workspace, and threads or kernels.

use super::layout::{self, Place};
use super::step::{Access, Step, Work};
use super::{Call, Description, Frame, Placement, Program};
use crate::cuda::{Compiler, Context, Gpu, Kernels, Launcher, Stream};
use crate::device::Device;
use crate::host::{Buffer, Result, Room, Threads, Uses, check_disjoint, parallel};
use std::sync::Arc;

const WEIGHTS: &str = "the model's weights";

/// A checked config.
pub struct Settings<D> {
    pub description: D,
    pub placement: Placement,
}

impl<D: Description> Settings<D> {
    pub fn workspace_size(&self) -> Result<usize> {
        Ok(Program::record(&self.description, self.placement.target, None)?.workspace_size())
    }

    /// Compiles into the cache every kernel that an engine would need on such a GPU. Except on Hopper's path, it adds
    /// those for a card or context with less shared memory, which are mostly the same.
    pub fn precompile(&self, gpu: Gpu) -> Result {
        let Self { description, placement } = self;
        ensure!(!placement.is_cpu(), InvalidArgument, "the config is for the CPU, which has no kernels; choose CUDA");
        let gpu = gpu.within(placement.limits)?;
        let compiler = Compiler { runtime: &placement.runtime, max_threads: placement.max_threads, gpu };
        let plan = |gpu: &Gpu| Program::record(description, placement.target, None).map(|mut all| all.plan(gpu));
        let mut kernels = plan(&gpu)?;
        kernels.check_fit(&gpu)?;
        let smaller = plan(&gpu.portable())?;
        if !gpu.has_hopper_path() && smaller.check_fit(&gpu.portable()).is_ok() {
            smaller.specs().into_iter().for_each(|spec| _ = kernels.add(spec.clone()));
        }
        compiler.fill_cache(&kernels.specs())
    }

    /// `workspace` gets the bytes that are needed. On CUDA, threads live only as long as kernels compile.
    ///
    /// # Safety
    /// It must give at least so many aligned bytes of the device, free for each call. Any weights must be those that
    /// the description records.
    pub unsafe fn start(self, workspace: impl FnOnce(usize) -> Result<Buffer<u8>>) -> Result<Engine<D>> {
        // SAFETY: the caller's promise.
        unsafe { self.start_on(None, workspace) }
    }

    /// The same, but on the CPU it may share `threads` with engines that never run at the same time. They must have
    /// the scratch that it needs.
    pub unsafe fn start_on(
        self,
        threads: Option<Arc<Threads>>,
        workspace: impl FnOnce(usize) -> Result<Buffer<u8>>,
    ) -> Result<Engine<D>> {
        let Self { description, placement } = self;
        let (device, weights) = placement.weights.as_ref().map(|model| model.loaded().cloned()).transpose()?.unzip();
        let mut program = Program::record(&description, placement.target, weights)?;
        let workspace = workspace(program.workspace_size())?;
        weights.map_or(Ok(()), |weights| check_disjoint(&[(WEIGHTS, weights), ("workspace", workspace)]))?;
        let device = device.map_or_else(|| Device::open(placement.target), Ok)?;
        device.check_lasting(&[("workspace", workspace)])?;
        let executor = match &device {
            Device::Cpu => Executor::Cpu(match threads {
                Some(shared) => shared,
                None => placement.threads()?.with_scratch(program.scratch_floats())?.into(),
            }),
            Device::Cuda(context) => {
                let (gpu, runtime) = (context.gpu.within(placement.limits)?, &placement.runtime);
                let plan = |gpu: &Gpu| {
                    let mut program = Program::record(&description, placement.target, weights)?;
                    let kernels = program.plan(gpu);
                    Ok((program, kernels))
                };
                let kernels;
                (program, kernels) =
                    Compiler { runtime, max_threads: placement.max_threads, gpu }.load_best(context, plan)?;
                program.libraries.iter().try_for_each(|library| library.open(context, runtime, workspace))?;
                Executor::Cuda(kernels, context.clone())
            }
        };
        Ok(Engine { steps: program.steps, places: program.places, workspace, weights, executor, description })
    }
}

enum Executor {
    Cpu(Arc<Threads>),
    Cuda(Kernels, Arc<Context>),
}

pub struct Engine<D> {
    steps: Vec<Step>,
    places: Vec<Place>,
    pub workspace: Buffer<u8>,
    weights: Option<Buffer<u8>>,
    executor: Executor,
    pub description: D,
}

impl<D> Engine<D> {
    /// Those of an engine on the CPU.
    pub fn threads(&self) -> Option<&Arc<Threads>> {
        match &self.executor {
            Executor::Cpu(threads) => Some(threads),
            Executor::Cuda(..) => None,
        }
    }

    /// The engine's own buffers, to which a call adds the host's.
    pub fn uses(&self) -> Uses {
        let mut uses = Uses::with_workspace(self.workspace);
        self.weights.map(|weights| uses.read(WEIGHTS, weights));
        uses
    }

    /// Checks the call's buffers against the device and each other, then runs or enqueues its steps.
    ///
    /// # Safety
    /// `uses` must hold all the call's buffers. They must have the sizes and alignments that the description states, for
    /// sizes within its capacity, and stay valid until the work is done.
    pub unsafe fn run(&self, call: &Call, uses: &Uses, stream: Stream) -> Result {
        let (steps, places, workspace) = (&self.steps, &self.places[..], self.workspace);
        let frame = |step| Frame { call, workspace, places, step };
        match &self.executor {
            Executor::Cpu(threads) => {
                uses.check_apart()?;
                let allocating = taken(steps, call).filter_map(|(_, step)| step.access.heap_bytes.as_ref());
                let most = allocating.map(|bytes| bytes(call, threads.count())).max();
                let _room = most.map(|bytes| Room::reserve("the call", bytes)).transpose()?;
                threads.install(|| {
                    parallel::steps_until(call.cancel, taken(steps, call), |(index, step)| match &step.work {
                        Work::Compute(compute) => compute(&frame(index)),
                        _ => unreachable!("steps are for the engine's device"),
                    })
                })?
            }
            Executor::Cuda(kernels, context) => {
                let mut launcher = Launcher::new(context, kernels, stream)?;
                launcher.place().0.check_buffers(&uses.all(), stream)?;
                uses.check_apart()?;
                let mut previous = &Access::default();
                for (index, Step { access, work }) in taken(steps, call) {
                    let Work::Launch(launch) = work else { unreachable!("steps are planned at create") };
                    if !access.may_overlap(previous, |a, b| layout::share_bytes(places, a, b)) {
                        launcher.spread_next();
                    }
                    let launched = launcher.launched();
                    launch(&frame(index), &mut launcher)?;
                    if launcher.launched() > launched || access.calls_library {
                        previous = access;
                    }
                }
                Ok(())
            }
        }
    }
}

/// The steps of one call, with their numbers.
fn taken<'a>(steps: &'a [Step], call: &'a Call) -> impl Iterator<Item = (usize, &'a Step)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        while let Work::Branch(condition, skipped) = &steps.get(next)?.work {
            next += 1 + if condition(call) { 0 } else { *skipped };
        }
        next += 1;
        Some((next - 1, &steps[next - 1]))
    })
}
