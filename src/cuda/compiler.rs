//! From kernel specs to cubins: out of the cache where possible, else through NVRTC. Needs no GPU.

use super::cache::{self, Entry};
use super::nvrtc::{Needs, Nvrtc};
use super::{Gpu, KernelSpec};
use crate::host::{LogLevel, Mode, Result, Runtime, Threads, apart, parallel};

pub struct Compiler<'a> {
    pub runtime: &'a Runtime,
    pub max_threads: usize,
    pub gpu: Gpu,
}

impl Compiler<'_> {
    /// Makes sure that the cache holds every kernel.
    pub fn fill_cache(&self, specs: &[&KernelSpec]) -> Result {
        let Some(folder) = &self.runtime.cache_dir else {
            return Err(error!(InvalidArgument, "the runtime has no kernel cache to fill; set its cache_dir"));
        };
        self.check_fit(specs)?;
        let missing: Vec<_> = specs.iter().copied().filter(|spec| self.cached(spec).is_none()).collect();
        let unwritable = |cause: &dyn std::fmt::Display| {
            error!(BadFile, "cannot write to the kernel cache {} ({cause}); choose another cache_dir", folder.display())
        };
        if !missing.is_empty() {
            // Before the slow part.
            cache::new_file(folder).map_err(|cause| unwritable(&cause))?;
        }
        self.compile(&missing, i32::MAX)?;
        match missing.iter().find(|spec| self.cached(spec).is_none()) {
            Some(spec) => Err(unwritable(&format_args!("{} was not stored", spec.name))),
            None => Ok(()),
        }
    }

    pub(super) fn check_fit(&self, specs: &[&KernelSpec]) -> Result {
        let needed = specs.iter().map(|spec| spec.shared_bytes).max().unwrap_or(0);
        ensure!(
            needed <= self.gpu.shared_bytes,
            Unsupported,
            "the kernels need {needed} bytes of shared memory, but {} are allowed; raise max_shared_bytes",
            self.gpu.shared_bytes
        );
        Ok(())
    }

    pub(super) fn cached(&self, spec: &KernelSpec) -> Option<Vec<u8>> {
        self.entry(spec)?.read()
    }

    /// Compiles on threads of its own, with an NVRTC of at most CUDA `newest_major`, and stores the results where it can.
    pub(super) fn compile(&self, specs: &[&KernelSpec], newest_major: i32) -> Result<Vec<Vec<u8>>> {
        if specs.is_empty() {
            return Ok(Vec::new());
        }
        let needs = Needs { capability: self.gpu.capability, fp8_mma: specs.iter().any(|spec| spec.uses_fp8_mma()) };
        let ((nvrtc, place), flags) = (Nvrtc::find(self.runtime, newest_major, needs)?, self.flags());
        self.runtime.log(LogLevel::Info, &format!("using {place}"));
        let threads = Threads::of_our_own(self.max_threads.min(specs.len()), Mode::STANDARD)?;
        let compile = || parallel::try_map(specs.len(), |index| nvrtc.compile(&specs[index].sources(), &flags));
        let results = apart("compile kernels", || threads.install(compile)?)??;
        let mut unstored = None;
        for (spec, compiled) in specs.iter().zip(&results) {
            self.runtime.log(LogLevel::Info, &format!("compiled {}\n{}", spec.name, compiled.log));
            if let Some(entry) = self.entry(spec)
                && let Err(cause) = entry.write(&compiled.cubin)
            {
                unstored =
                    Some(format!("cannot write {} ({cause}); kernels will be compiled again", entry.path.display()));
            }
        }
        if let Some(message) = unstored {
            self.runtime.log(LogLevel::Warning, &message);
        }
        Ok(results.into_iter().map(|compiled| compiled.cubin).collect())
    }

    fn flags(&self) -> [String; 3] {
        [format!("-arch={}", self.gpu.architecture()), "-std=c++17".into(), "--ptxas-options=-v".into()]
    }

    fn entry(&self, spec: &KernelSpec) -> Option<Entry> {
        let (sources, flags) = (spec.sources(), self.flags());
        let inputs = sources.iter().flat_map(|&(name, text)| [name, text]).chain(flags.iter().map(String::as_str));
        Some(Entry::new(self.runtime.cache_dir.as_ref()?, &spec.name, inputs))
    }
}
