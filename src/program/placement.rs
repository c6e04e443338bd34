//! Where and how an engine runs.

use crate::cuda::Limits;
use crate::device::Target;
use crate::host::error::Result;
use crate::host::float_mode::Mode;
use crate::host::runtime::Runtime;
use crate::host::threads::Threads;
use std::sync::Arc;

/// What every config says about that.
#[derive(Clone)]
pub struct Placement {
    pub target: Target,
    pub runtime: Arc<Runtime>,
    pub max_threads: usize,
    pub limits: Limits,
}

impl Placement {
    pub fn is_cpu(&self) -> bool {
        matches!(self.target, Target::Cpu)
    }

    /// On the CPU, a state that decays into subnormals would make each token several times slower. On CUDA the threads
    /// compile, which must keep them.
    pub fn threads(&self) -> Result<Threads> {
        Threads::new(self.max_threads, if self.is_cpu() { Mode::WITHOUT_SUBNORMALS } else { Mode::STANDARD })
    }
}
