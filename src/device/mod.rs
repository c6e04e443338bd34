//! Where a model runs, and the few memory operations that look the same on both devices.

pub mod allocator;
mod mailbox;

pub use mailbox::Mailbox;

use crate::cuda::{Context, ContextChoice, Stream};
use crate::host::{Buffer, Precision, Result};

/// Where memory lives and work runs. There is no default and no fallback: zero is refused.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// Host memory. Streams are ignored, and compute calls return when the work is done.
    Cpu = 1,
    /// An NVIDIA GPU of compute capability 8.0 or later.
    Cuda = 2,
}

/// A device as a config names it. Nothing is loaded or retained until it is opened.
#[derive(Clone, Copy)]
pub enum Target {
    Cpu,
    Cuda(ContextChoice),
}

impl Target {
    /// The precision that a config's choice means here, for a family with this default on CUDA.
    pub fn choose(self, precision: Precision, default: Precision) -> Result<Precision> {
        match (self, precision) {
            (Self::Cpu, Precision::Default | Precision::F32) => Ok(Precision::F32),
            (Self::Cpu, _) => Err(error!(Unsupported, "config.precision is {precision:?}, but the CPU runs only F32")),
            (Self::Cuda(_), _) => Ok(if precision == Precision::Default { default } else { precision }),
        }
    }
}

#[derive(Clone)]
pub enum Device {
    Cpu,
    Cuda(std::sync::Arc<Context>),
}

impl Device {
    pub fn open(target: Target) -> Result<Self> {
        Ok(match target {
            Target::Cpu => Self::Cpu,
            Target::Cuda(choice) => Self::Cuda(Context::open(choice)?.into()),
        })
    }

    /// Names this very context again.
    pub fn target(&self) -> Target {
        match self {
            Self::Cpu => Target::Cpu,
            Self::Cuda(context) => Target::Cuda(ContextChoice::Given(context.raw())),
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let context = |device: &Self| if let Self::Cuda(context) = device { Some(context.raw()) } else { None };
        context(self) == context(other)
    }

    /// The CPU has nothing to check, or to wait for.
    fn if_cuda(&self, work: impl FnOnce(&Context) -> Result) -> Result {
        if let Self::Cuda(context) = self { work(context) } else { Ok(()) }
    }

    /// Checks what can be known about the named buffers that a handle keeps, before anything touches them.
    pub fn check_lasting(&self, buffers: &[(&str, Buffer<u8>)]) -> Result {
        self.if_cuda(|context| context.enter()?.check_lasting(buffers))
    }

    /// Refuses a stream that is being captured, for calls that wait.
    pub fn check_can_wait(&self, stream: Stream) -> Result {
        ensure!(
            !self.is_capturing(stream)?,
            InvalidArgument,
            "stream is being captured, but this call waits for it; call it outside the capture"
        );
        Ok(())
    }

    pub fn is_capturing(&self, stream: Stream) -> Result<bool> {
        match self {
            Self::Cpu => Ok(false),
            Self::Cuda(context) => context.enter()?.is_capturing(stream),
        }
    }

    /// For a call that fills or reads one of the host's buffers, and waits for that.
    pub fn check_copy(&self, name: &str, buffer: Buffer<u8>, stream: Stream) -> Result {
        self.check_can_wait(stream)?;
        self.check_lasting(&[(name, buffer)])
    }

    pub fn wait(&self, stream: Stream) -> Result {
        self.check_can_wait(stream)?;
        self.if_cuda(|context| context.enter_relaxed()?.wait(stream))
    }

    /// Copies `values` to the start of `target`, in stream order, and waits.
    ///
    /// # Safety
    /// `target` must be memory of this device that the call may write.
    pub unsafe fn write<T: Copy>(&self, target: Buffer<T>, values: &[T], stream: Stream) -> Result {
        let target = target.part(0, values.len());
        // SAFETY: the caller's promise; `part` has checked the length.
        unsafe {
            match self {
                Self::Cpu => target.as_mut_slice().copy_from_slice(values),
                Self::Cuda(context) => context.enter_relaxed()?.upload(target, values, stream)?,
            }
        }
        Ok(())
    }

    /// Copies `source` to the start of `target`. On CUDA it only enqueues.
    ///
    /// # Safety
    /// Both must be memory of this device that lasts until the work is done, and they must not overlap.
    pub unsafe fn copy(&self, target: Buffer<u8>, source: Buffer<u8>, stream: Stream) -> Result {
        let target = target.part(0, source.len);
        // SAFETY: the caller's promise; `part` has checked the length.
        unsafe {
            match self {
                Self::Cpu => target.as_mut_slice().copy_from_slice(source.as_slice()),
                Self::Cuda(context) => context.enter()?.copy(target, source, stream)?,
            }
        }
        Ok(())
    }

    /// Fills `values` from the start of `source`, in stream order, and waits.
    ///
    /// # Safety
    /// `source` must be memory of this device that holds valid values of `T`.
    pub unsafe fn read<T: Copy>(&self, source: Buffer<T>, values: &mut [T], stream: Stream) -> Result {
        let source = source.part(0, values.len());
        // SAFETY: the caller's promise; `part` has checked the length.
        unsafe {
            match self {
                Self::Cpu => values.copy_from_slice(source.as_slice()),
                Self::Cuda(context) => context.enter_relaxed()?.download(source, values, stream)?,
            }
        }
        Ok(())
    }
}
