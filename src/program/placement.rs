//! Where and how an engine runs.

use crate::cuda::Limits;
use crate::device::Target;
use crate::host::{Mode, Result, Runtime, Threads};
use crate::weights::Residence;
use std::sync::Arc;

/// What every config says about that.
#[derive(Clone)]
pub struct Placement {
    pub target: Target,
    /// Those of the model that the engine runs, which also give the device. They must be loaded at create.
    pub weights: Option<Arc<Residence>>,
    pub runtime: Arc<Runtime>,
    pub max_threads: usize,
    pub limits: Limits,
}

impl Placement {
    pub fn is_cpu(&self) -> bool {
        matches!(self.target, Target::Cpu)
    }

    /// On the CPU, a state that decays into subnormals would make each token several times slower.
    pub fn threads(&self) -> Result<Threads> {
        let mode = if self.is_cpu() { Mode::WITHOUT_SUBNORMALS } else { Mode::STANDARD };
        Threads::new(self.max_threads, mode, &self.runtime)
    }
}
