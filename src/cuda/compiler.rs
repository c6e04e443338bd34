//! From kernel specs to cubins or PTX, through NVRTC and into the cache. Needs no GPU.

use super::cache::{self, Entry};
use super::code_target::Format;
use super::nvrtc::{Compiled, Needs, Nvrtc};
use super::{Gpu, KernelSpec};
use crate::host::{LogLevel, Mode, Result, Runtime, Threads, apart, parallel};

#[derive(Clone, Copy)]
pub struct Compiler<'a> {
    pub runtime: &'a Runtime,
    pub max_threads: usize,
    pub gpu: Gpu,
}

impl Compiler<'_> {
    /// Makes sure that the cache holds every kernel, and its PTX if later GPUs can run that.
    pub fn fill_cache(&self, specs: &[&KernelSpec]) -> Result {
        let Some(folder) = &self.runtime.cache_dir else {
            return Err(error!(InvalidArgument, "the runtime has no kernel cache to fill; set its cache_dir"));
        };
        let formats: &[_] = if self.gpu.serves_later_gpus() { &[Format::Cubin, Format::Ptx] } else { &[Format::Cubin] };
        let is_missing = |spec: &&KernelSpec| formats.iter().any(|&format| self.cached(spec, format).is_none());
        let missing: Vec<_> = specs.iter().copied().filter(is_missing).collect();
        let unwritable = |cause: &dyn std::fmt::Display| {
            error!(BadFile, "cannot write to the kernel cache {} ({cause}); choose another cache_dir", folder.display())
        };
        if !missing.is_empty() {
            // Before the slow part.
            cache::new_file(folder).map_err(|cause| unwritable(&cause))?;
        }
        self.compile(&missing, formats, i32::MAX)?;
        match missing.into_iter().find(is_missing) {
            Some(spec) => Err(unwritable(&format_args!("{} was not stored", spec.name))),
            None => Ok(()),
        }
    }

    pub(super) fn cached(&self, spec: &KernelSpec, format: Format) -> Option<Vec<u8>> {
        self.entry(spec, format).read_cached(self.runtime.cache_dir.as_ref()?)
    }

    pub(super) fn shipped(&self, spec: &KernelSpec, format: Format) -> Result<Option<Vec<u8>>> {
        self.runtime.shipped_kernels.as_ref().map_or(Ok(None), |folder| self.entry(spec, format).read_shipped(folder))
    }

    /// Compiles on threads of its own, with an NVRTC of at most CUDA `newest_major`, and stores the `formats` where it
    /// can.
    pub(super) fn compile(
        &self,
        specs: &[&KernelSpec],
        formats: &[Format],
        newest_major: i32,
    ) -> Result<Vec<Compiled>> {
        if specs.is_empty() {
            return Ok(Vec::new());
        }
        let needs = Needs { capability: self.gpu.capability, fp8_mma: specs.iter().any(|spec| spec.uses_fp8_mma()) };
        let ((nvrtc, place), flags) = (Nvrtc::find(self.runtime, newest_major, needs)?, self.flags());
        self.runtime.log(LogLevel::Info, &format!("using {place}"));
        let threads = Threads::of_our_own(self.max_threads.min(specs.len()), Mode::STANDARD)?;
        let compile = || parallel::try_map(specs.len(), |index| nvrtc.compile(&specs[index].sources(), &flags));
        let results = apart("compile kernels", || threads.install(compile)?)??;
        let mut stored = Ok(());
        for (spec, compiled) in specs.iter().zip(&results) {
            self.runtime.log(LogLevel::Info, &format!("compiled {}\n{}", spec.name, compiled.log));
            stored = stored.and(formats.iter().try_for_each(|&format| self.store(spec, format, compiled)));
        }
        if let Err(cause) = stored {
            self.runtime.log(LogLevel::Warning, &format!("{cause}; kernels will be compiled again"));
        }
        Ok(results)
    }

    fn store(&self, spec: &KernelSpec, format: Format, compiled: &Compiled) -> Result {
        let Some(folder) = &self.runtime.cache_dir else { return Ok(()) };
        let entry = self.entry(spec, format);
        let written = entry.write(folder, compiled.image(format));
        written.map_err(|cause| error!(BadFile, "cannot write {} ({cause})", folder.join(&entry.name).display()))
    }

    fn flags(&self) -> [String; 3] {
        [format!("-arch={}", self.gpu.architecture()), "-std=c++17".into(), "--ptxas-options=-v".into()]
    }

    fn entry(&self, spec: &KernelSpec, format: Format) -> Entry {
        let (sources, flags) = (spec.sources(), self.flags());
        let inputs = sources.iter().flat_map(|&(name, text)| [name, text]).chain(flags.iter().map(String::as_str));
        Entry::new(&spec.name, format, inputs)
    }
}
