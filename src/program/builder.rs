//! Recording a description.

use super::layout::{self, Place};
use super::step::{Access, Step, Work};
use super::{Call, Home, Memory, NewStep, Value};
use crate::cuda::{Context, Gpu, Kernels};
use crate::device::Target;
use crate::host::{Arena, Buffer, Result, Runtime};
use crate::weights::Loader;
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// The most that one call may have.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub tokens: usize,
    pub sequences: usize,
}

/// A model, or a layer, with all the calls that its engine has.
pub trait Description {
    fn capacity(&self) -> Capacity;

    /// Must record the same whenever it is asked, and the same weights for any capacity.
    fn describe(&self, b: &mut Builder) -> Result;
}

/// Kernels that are not ours, such as cuBLASLt's.
pub trait Library: Any + Send + Sync {
    /// Does the slow work for all the recorded steps, when an engine is created on CUDA. It leaves `workspace`
    /// untouched.
    fn open(&self, context: &Context, runtime: &Runtime, workspace: Buffer<u8>) -> Result;
}

/// A job that fills weights, and the runs of rows that it does one by one.
struct Load {
    job: Box<LoadRows>,
    pieces: Vec<Range<usize>>,
}

type LoadRows = dyn Fn(&Loader, &Range<usize>) -> Result + Sync;

/// The operations in src/ops are its methods.
pub struct Builder {
    target: Target,
    pub capacity: Capacity,
    /// The bytes of each value in the workspace.
    sizes: Vec<usize>,
    pub(super) steps: Vec<Step>,
    libraries: Vec<Arc<dyn Library>>,
    weights: Arena,
    loads: Vec<Load>,
}

impl Builder {
    /// Records steps that run only in the calls that meet `condition`.
    pub fn when<T>(
        &mut self,
        condition: impl Fn(&Call) -> bool + Send + Sync + 'static,
        describe: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let branch = self.steps.len();
        let described = describe(self);
        let work = Work::Branch(Box::new(condition), self.steps.len() - branch);
        self.steps.insert(branch, Step { access: Access::default(), work });
        described
    }

    /// Keeps a value's bytes from all others up to here, as if a step read it.
    pub fn keep(&mut self, memory: impl Memory) {
        let access = Access { reads: memory.homes(), ..Access::default() };
        self.steps.push(Step { access, work: Work::Branch(Box::new(|_| true), 0) });
    }

    /// Lets a short call begin beside the host's last work, which hides a microsecond. The operation that comes first
    /// must then rely on nothing that it reads early.
    pub fn start_early(&mut self) {
        if !self.is_cpu() {
            self.step().launch(|_, _| {
                |_, launcher| {
                    launcher.start_early();
                    Ok(())
                }
            });
        }
    }
}

/// What operations are made of. Descriptions have no use for these.
impl Builder {
    pub fn is_cpu(&self) -> bool {
        matches!(self.target, Target::Cpu)
    }

    /// Room in the workspace, from the first step that names it to the last.
    pub fn value<T>(&mut self, len: usize) -> Value<T> {
        self.sizes.push(len * size_of::<T>());
        Value::at(Home::Workspace(self.sizes.len() - 1))
    }

    pub fn step(&mut self) -> NewStep<'_> {
        NewStep { builder: self, access: Access::default() }
    }

    /// The one that all steps share. An engine opens only those that were asked for.
    pub fn library<T: Library + Default>(&mut self) -> Arc<T> {
        let known = self.libraries.iter().find_map(|known| Arc::downcast(known.clone()).ok());
        known.unwrap_or_else(|| {
            let library = Arc::<T>::default();
            self.libraries.push(library.clone());
            library
        })
    }

    /// Room in the model's weight buffer.
    pub fn weight<T>(&mut self, len: usize) -> Buffer<T> {
        self.weights.take(len)
    }

    /// Records a job that fills weights which no other job writes. Jobs run side by side.
    pub fn load(&mut self, job: impl Fn(&Loader) -> Result + Sync + 'static) {
        self.load_pieces(std::iter::once(0..0), move |loader, _| job(loader));
    }

    /// The same for a job whose pieces run side by side too.
    pub fn load_pieces(
        &mut self,
        pieces: impl Iterator<Item = Range<usize>>,
        job: impl Fn(&Loader, &Range<usize>) -> Result + Sync + 'static,
    ) {
        self.loads.push(Load { job: Box::new(job), pieces: pieces.collect() });
    }
}

/// A recording.
pub struct Program {
    pub(super) steps: Vec<Step>,
    pub(super) places: Vec<Place>,
    pub(super) libraries: Vec<Arc<dyn Library>>,
    pub weights_size: usize,
    loads: Vec<Load>,
}

impl Program {
    /// Checks the description's tensors, and reads none. Without `weights`, it only gives sizes and kernels.
    pub fn record(description: &impl Description, target: Target, weights: Option<Buffer<u8>>) -> Result<Self> {
        let mut b = Builder {
            target,
            capacity: description.capacity(),
            sizes: Vec::new(),
            steps: Vec::new(),
            libraries: Vec::new(),
            weights: Arena::at(weights.unwrap_or(Buffer::new(0, 0))),
            loads: Vec::new(),
        };
        description.describe(&mut b)?;
        let places = layout::place(&b.sizes, b.steps.iter().map(|step| &step.access));
        Ok(Self { steps: b.steps, places, libraries: b.libraries, weights_size: b.weights.used(), loads: b.loads })
    }

    pub fn workspace_size(&self) -> usize {
        layout::size(&self.places)
    }

    /// What each of the CPU's threads needs.
    pub fn scratch_floats(&self) -> usize {
        self.steps.iter().map(|step| step.access.scratch_floats).max().unwrap_or(0)
    }

    pub fn load(&self, loader: &Loader) -> Result {
        let jobs = self.loads.iter().flat_map(|Load { job, pieces }| pieces.iter().map(move |rows| (job, rows)));
        loader.each(&Vec::from_iter(jobs), |(job, rows)| job(loader, rows)).map(drop)
    }

    pub(super) fn plan(&mut self, gpu: &Gpu) -> Kernels {
        let mut kernels = Kernels::default();
        let planned = |Step { access, work }| match work {
            Work::Plan(plan) => Step { access, work: Work::Launch(plan(&mut kernels, gpu)) },
            work => Step { access, work },
        };
        self.steps = self.steps.drain(..).map(planned).collect();
        kernels
    }
}
