//! Where an engine's kernels come from: the shipped folder, the cache or NVRTC, for its GPU or for an older one.
//!
//! Kernels of different plans cannot be mixed, so each [`CodeTarget`] is planned anew and taken whole or not at all.

use super::code_target::CodeTarget;
use super::{Compiler, Context, Gpu, KernelSpec, Kernels};
use crate::host::{LogLevel, Result, Status};
use std::sync::Arc;

impl Compiler<'_> {
    /// Loads the best kernels that can be had. `plan` gives those of a GPU, with what launches them.
    ///
    /// Shipped ones go first, even an older card's, so that what a player runs does not depend on the tools that
    /// happen to be installed. Those of an older card in the cache serve only if NVRTC cannot do better.
    pub fn load_best<P>(
        &self,
        context: &Arc<Context>,
        plan: impl Fn(&Gpu) -> Result<(P, Kernels)>,
    ) -> Result<(P, Kernels)> {
        let (targets, mut reasons) = (self.gpu.code_targets(), Vec::new());
        let shipped = targets.iter().filter(|_| self.runtime.shipped_kernels.is_some()).map(|&one| (one, true));
        for (target, only_shipped) in shipped.chain(targets.iter().map(|&one| (one, false))) {
            let (program, mut kernels) = plan(&target.gpu)?;
            match kernels.check_fit(&target.gpu) {
                Err(cause) if target.gpu == self.gpu => return Err(cause),
                Err(_) => continue,
                Ok(()) => {}
            }
            let mut attempt = Attempt { own: self, target, context, reasons: &mut reasons };
            let is_loaded = if only_shipped { attempt.shipped(&mut kernels) } else { attempt.any(&mut kernels) }?;
            if is_loaded {
                self.runtime.log(LogLevel::Info, &format!("using the {} kernels for {target}", target.gpu.path_name()));
                return Ok((program, kernels));
            }
        }
        Err(error!(
            Unavailable,
            "no shipped or cached kernels of this config run on sm_{}; precompile them with the same settings, or \
             provide NVRTC: {}",
            self.gpu.capability,
            reasons.join(". ")
        ))
    }
}

/// At one target. Its calls say whether they have loaded the kernels.
struct Attempt<'a> {
    /// For the engine's GPU.
    own: &'a Compiler<'a>,
    target: CodeTarget,
    context: &'a Arc<Context>,
    /// Why attempts have failed, for the error if all do.
    reasons: &'a mut Vec<String>,
}

impl<'a> Attempt<'a> {
    fn shipped(&mut self, kernels: &mut Kernels) -> Result<bool> {
        let images = kernels.specs().into_iter().map(|spec| self.compiler().shipped(spec, self.target.format));
        match images.map(Result::transpose).collect::<Option<Result<Vec<_>>>>() {
            Some(images) => self.load_stored(kernels, &images?),
            None => Ok(false),
        }
    }

    fn any(&mut self, kernels: &mut Kernels) -> Result<bool> {
        let (compiler, format, specs) = (self.compiler(), self.target.format, kernels.specs());
        if specs.iter().any(|spec| spec.uses_fp8_mma()) && !self.target.gpu.has_fp8() {
            return Ok(false);
        }
        let stored = |spec| Ok(compiler.shipped(spec, format)?.or_else(|| compiler.cached(spec, format)));
        let stored: Vec<_> = specs.iter().copied().map(stored).collect::<Result<_>>()?;
        let missing = Vec::from_iter(specs.iter().zip(&stored).filter(|pair| pair.1.is_none()).map(|pair| *pair.0));
        let Some(mut fresh) = self.compile(&missing)?.map(Vec::into_iter) else { return Ok(false) };
        let images = Vec::from_iter(stored.into_iter().filter_map(|image| image.or_else(|| fresh.next())));
        if missing.len() == specs.len() {
            return kernels.load(self.context, &self.target.gpu, &images).map(|()| true);
        }
        if self.load_stored(kernels, &images)? {
            return Ok(true);
        }
        let Some(images) = self.compile(&kernels.specs())? else { return Ok(false) };
        kernels.load(self.context, &self.target.gpu, &images).map(|()| true)
    }

    /// The driver refuses what a compiler newer than itself has made.
    fn load_stored(&mut self, kernels: &mut Kernels, images: &[Vec<u8>]) -> Result<bool> {
        match kernels.load(self.context, &self.target.gpu, images) {
            Err(cause) if cause.status == Status::Cuda => {
                let reason = format!("the driver refused those for {} ({cause}); it may need an update", self.target);
                if !self.reasons.contains(&reason) {
                    self.reasons.insert(0, reason);
                }
                Ok(false)
            }
            loaded => loaded.map(|()| true),
        }
    }

    /// `None` if there is no NVRTC for them.
    fn compile(&mut self, specs: &[&KernelSpec]) -> Result<Option<Vec<Vec<u8>>>> {
        let CodeTarget { gpu, format } = self.target;
        match self.compiler().compile(specs, &[format], self.context.driver_version / 1000) {
            Ok(compiled) if compiled.is_empty() => Ok(Some(Vec::new())),
            Ok(compiled) => {
                self.warn_of_compiling();
                Ok(Some(compiled.iter().map(|one| one.image(format).to_vec()).collect()))
            }
            Err(cause) if cause.status == Status::Unavailable => {
                self.reasons.extend((gpu == self.own.gpu).then_some(cause.message));
                Ok(None)
            }
            Err(cause) => Err(cause),
        }
    }

    fn warn_of_compiling(&self) {
        let (Compiler { runtime, gpu, .. }, target) = (self.own, self.target);
        if let Some(folder) = &runtime.shipped_kernels {
            let message = format!("{} lacks kernels of this config for sm_{}", folder.display(), gpu.capability);
            runtime.log(LogLevel::Warning, &message);
        }
        if target.gpu.capability != gpu.capability {
            let message = format!("NVRTC is too old for sm_{}, and has compiled for {target}", gpu.capability);
            runtime.log(LogLevel::Warning, &message);
        }
    }

    fn compiler(&self) -> Compiler<'a> {
        Compiler { gpu: self.target.gpu, ..*self.own }
    }
}
