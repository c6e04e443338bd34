//! Which compiled code a GPU can run.

use super::Gpu;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Cubin,
    /// The driver compiles it as it loads.
    Ptx,
}

/// Kernels that are planned and compiled for `gpu`. A plan holds for any number of multiprocessors.
#[derive(Clone, Copy)]
pub struct CodeTarget {
    pub gpu: Gpu,
    pub format: Format,
}

impl Gpu {
    /// All that this GPU can run, from the best, which is its own: newer before older, cubins before PTX, and for
    /// each architecture the plan with more shared memory first.
    pub(super) fn code_targets(self) -> Vec<CodeTarget> {
        let older = Self::known().rev().filter(|other| other.capability < self.capability && other.serves_later_gpus());
        let older = older.map(|other| Self { shared_bytes: other.shared_bytes.min(self.shared_bytes), ..other });
        let target = |gpu: Self| {
            let format = if self.runs_cubins_of(&gpu) { Format::Cubin } else { Format::Ptx };
            CodeTarget { gpu, format }
        };
        let mut targets = Vec::from_iter([self].into_iter().chain(older).flat_map(Self::and_portable).map(target));
        targets.sort_by_key(|target| target.format);
        targets
    }

    /// This, and then its portable form if that differs.
    fn and_portable(self) -> impl Iterator<Item = Self> {
        let portable = self.portable();
        [self].into_iter().chain((portable.shared_bytes < self.shared_bytes).then_some(portable))
    }

    /// Code for sm_90a runs on nothing else, not even as PTX.
    pub(super) fn serves_later_gpus(&self) -> bool {
        self.capability != 90
    }

    /// Of an architecture that is no newer. Jetson's sm_87 shares none with the other cards.
    fn runs_cubins_of(&self, other: &Self) -> bool {
        let family = |gpu: &Self| (gpu.capability / 10, gpu.capability == 87);
        family(self) == family(other)
    }
}

impl fmt::Display for CodeTarget {
    fn fmt(&self, text: &mut fmt::Formatter) -> fmt::Result {
        write!(text, "{}{}", self.gpu.architecture(), if self.format == Format::Ptx { " as PTX" } else { "" })
    }
}
