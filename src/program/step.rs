//! A step: its work on one device, and the memory that the work touches.

use super::{Argument, Builder, Call, Frame, Home, Value};
use crate::cuda::{Gpu, KernelSpec, Kernels, Launcher};
use crate::host::Result;

/// A value, or something that is made of values.
pub trait Memory {
    fn homes(&self) -> Vec<Home>;
}

impl<T> Memory for Value<T> {
    fn homes(&self) -> Vec<Home> {
        vec![self.home]
    }
}

/// It stands for the buffers in it.
impl<T> Memory for Argument<T> {
    fn homes(&self) -> Vec<Home> {
        vec![Home::Host(self.name)]
    }
}

impl<T: Memory> Memory for Option<T> {
    fn homes(&self) -> Vec<Home> {
        self.iter().flat_map(T::homes).collect()
    }
}

impl<T: Memory, const COUNT: usize> Memory for [T; COUNT] {
    fn homes(&self) -> Vec<Home> {
        self.iter().flat_map(T::homes).collect()
    }
}

/// Makes a struct stand for the memory of these fields.
macro_rules! made_of {
    ($name:ident: $($field:ident),*) => {
        impl $crate::program::Memory for $name {
            fn homes(&self) -> Vec<$crate::program::Home> {
                [$($crate::program::Memory::homes(&self.$field)),*].concat()
            }
        }
    };
}

#[derive(Default)]
pub(super) struct Access {
    pub reads: Vec<Home>,
    pub writes: Vec<Home>,
    /// What the step's first kernel touches while the kernel before it may still run.
    pub early_reads: Vec<Home>,
    pub early_writes: Vec<Home>,
    /// Whether its work goes to a library, whose kernels may let the next one start at any time.
    pub calls_library: bool,
    pub heap_bytes: Option<HeapBytes>,
    pub scratch_floats: usize,
}

impl Access {
    pub fn all(&self) -> impl Iterator<Item = &Home> {
        self.reads.iter().chain(&self.writes)
    }

    /// Whether this step's first kernel may start before the last one of `previous` has ended.
    pub fn may_overlap(&self, previous: &Self, share_bytes: impl Fn(Home, Home) -> bool) -> bool {
        let meet = |ours: &[Home], theirs: &[Home]| ours.iter().any(|&a| theirs.iter().any(|&b| share_bytes(a, b)));
        if previous.calls_library {
            return self.early_reads.is_empty() && self.early_writes.is_empty();
        }
        !meet(&self.early_reads, &previous.writes)
            && !meet(&self.early_writes, &previous.writes)
            && !meet(&self.early_writes, &previous.reads)
    }
}

type Compute = Box<dyn Fn(&Frame) + Send + Sync>;
type Launch = Box<dyn Fn(&Frame, &mut Launcher) -> Result + Send + Sync>;
type Plan = Box<dyn FnOnce(&mut Kernels, &Gpu) -> Launch + Send + Sync>;
type HeapBytes = Box<dyn Fn(&Call, usize) -> usize + Send + Sync>;
pub(super) type Condition = Box<dyn Fn(&Call) -> bool + Send + Sync>;

pub(super) enum Work {
    Compute(Compute),
    /// Becomes a `Launch` once the GPU is known.
    Plan(Plan),
    Launch(Launch),
    /// A call that does not meet the condition skips so many steps.
    Branch(Condition, usize),
}

pub(super) struct Step {
    pub access: Access,
    pub work: Work,
}

/// A step that is being declared. It may use only the workspace values that it names, and finds garbage in any that no
/// earlier step has written.
#[must_use = "a step is recorded by `compute` or `launch`"]
pub struct NewStep<'a> {
    pub(super) builder: &'a mut Builder,
    pub(super) access: Access,
}

impl NewStep<'_> {
    pub fn reads(mut self, memory: impl Memory) -> Self {
        self.access.reads.extend(memory.homes());
        self
    }

    /// It may read it too.
    pub fn writes(mut self, memory: impl Memory) -> Self {
        self.access.writes.extend(memory.homes());
        self
    }

    /// Its first kernel reads it before `wait_for_previous_kernel`. If that kernel writes it, the two do not overlap.
    pub fn reads_early(mut self, memory: impl Memory) -> Self {
        self.access.early_reads.extend(memory.homes());
        self.reads(memory)
    }

    /// The same for writing. Such a value shares no bytes with those of the step before.
    pub fn writes_early(mut self, memory: impl Memory) -> Self {
        self.access.early_writes.extend(memory.homes());
        self.writes(memory)
    }

    /// On CUDA its work goes to a [`super::Library`].
    pub fn calls_library(mut self) -> Self {
        self.access.calls_library = true;
        self
    }

    /// What it allocates on the CPU with so many threads. A call that lacks the room fails before its first step.
    pub fn allocates(mut self, bytes: impl Fn(&Call, usize) -> usize + Send + Sync + 'static) -> Self {
        self.access.heap_bytes = Some(Box::new(bytes));
        self
    }

    /// What each of its tasks needs of [`crate::host::parallel::each_with_scratch`] on the CPU.
    pub fn scratch(mut self, floats: usize) -> Self {
        self.access.scratch_floats = floats;
        self
    }

    /// For the CPU. The engine's threads share the loops of `work`. It cannot fail, so no call ends half done.
    pub fn compute(self, work: impl Fn(&Frame) + Send + Sync + 'static) {
        self.record(Work::Compute(Box::new(work)));
    }

    /// For CUDA. `plan` runs after the whole recording. It adds the kernels for a GPU, and returns what launches them.
    pub fn launch<L>(self, plan: impl FnOnce(&mut Kernels, &Gpu) -> L + Send + Sync + 'static)
    where
        L: Fn(&Frame, &mut Launcher) -> Result + Send + Sync + 'static,
    {
        self.record(Work::Plan(Box::new(|kernels, gpu| Box::new(plan(kernels, gpu)))));
    }

    /// For either device, where both work from the same struct, which `params` fills in each call.
    pub fn compute_or_launch<P, L>(
        self,
        params: impl Fn(&Frame) -> P + Send + Sync + 'static,
        compute: impl Fn(&P) + Send + Sync + 'static,
        plan: impl FnOnce(&mut Kernels, &Gpu) -> L + Send + Sync + 'static,
    ) where
        L: Fn(&P, &mut Launcher) -> Result + Send + Sync + 'static,
    {
        if self.builder.is_cpu() {
            return self.compute(move |frame| {
                compute(&params(frame));
            });
        }
        self.launch(move |kernels, gpu| {
            let launch = plan(kernels, gpu);
            move |frame, launcher| launch(&params(frame), launcher)
        });
    }

    /// The same where CUDA's form is one kernel, with so many `blocks` down and across.
    ///
    /// # Safety
    /// The kernel must take a `P`, and keep to the step's values with what `params` makes of any frame.
    pub unsafe fn compute_or_kernel<P: 'static>(
        self,
        params: impl Fn(&Frame) -> P + Send + Sync + 'static,
        compute: impl Fn(&P) + Send + Sync + 'static,
        spec: KernelSpec,
        blocks: impl Fn(&P) -> [usize; 2] + Send + Sync + 'static,
    ) {
        self.compute_or_launch(params, compute, move |kernels, _| {
            let (threads, kernel) = (spec.threads, kernels.add(spec));
            // SAFETY: the caller's promise.
            move |params, launcher| unsafe { launcher.launch_with(kernel, blocks(params), threads, arguments!(params)) }
        });
    }

    fn record(self, work: Work) {
        assert_eq!(self.builder.is_cpu(), matches!(work, Work::Compute(_)), "a step is for the builder's device");
        self.builder.steps.push(Step { access: self.access, work });
    }
}
