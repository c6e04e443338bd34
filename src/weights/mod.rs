//! How every model's weights get from their source into the host's buffer: in small pieces, on several threads.

mod affine;
mod meter;
mod modules;
mod source;

pub use affine::{Affine, AffineValues};
pub use modules::Modules;
pub use source::Source;

use crate::cuda::Stream;
use crate::device::{Device, Target};
use crate::host::{Buffer, Cancel, Mode, Progress, Result, Runtime, Threads, parallel};
use meter::Meter;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// About how many values a thread converts at a time. They stay in its cache.
const PIECE_VALUES: usize = 1 << 18;
/// More threads would only wait for the bus.
const MOST_THREADS: usize = 32;
/// Smaller weights load sooner than threads start.
const LEAST_PARALLEL_BYTES: usize = 8 << 20;
/// For each of the host's threads. Between rounds it has them back, and a caller that only waits can report progress.
const JOBS_IN_A_ROUND: usize = 8;

/// Cuts `rows` of `width` values into pieces, each but the last of a multiple of `unit` rows.
pub fn pieces(rows: Range<usize>, width: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (PIECE_VALUES.div_ceil(width).next_multiple_of(unit), rows.end);
    rows.step_by(each).map(move |first| first..end.min(first + each))
}

/// How the host wants a model to be loaded.
pub struct Loading {
    /// The export that does it.
    pub call: &'static str,
    pub max_threads: usize,
    pub progress: Option<Progress>,
    pub cancel: Cancel,
}

/// Where a model's weights go.
pub struct Residence {
    pub target: Target,
    pub runtime: Arc<Runtime>,
    pub loading: Loading,
    loaded: OnceLock<(Device, Buffer<u8>)>,
}

impl Residence {
    pub fn new(target: Target, runtime: Arc<Runtime>, loading: Loading) -> Self {
        Self { target, runtime, loading, loaded: OnceLock::new() }
    }

    /// Has `fill` write the weights, once. After a failure, the host may try again. Progress counts the buffer's
    /// bytes, and `other_bytes` of further work.
    ///
    /// # Safety
    /// `buffer` must be memory of the target that the model may keep, and no two of `fill`'s jobs may write the same bytes.
    pub unsafe fn load(
        &self,
        buffer: Buffer<u8>,
        other_bytes: usize,
        stream: Stream,
        fill: impl FnOnce(&Loader) -> Result,
    ) -> Result {
        ensure!(
            self.loaded.get().is_none(),
            InvalidArgument,
            "model is already loaded; open another for a second copy"
        );
        self.loading.cancel.check()?;
        let device = Device::open(self.target)?;
        device.check_copy("weights", buffer, stream)?;
        // CUDA's per-thread stream is another on each of our threads, so the host's earlier work must be over.
        device.wait(stream)?;
        let is_shared = buffer.len >= LEAST_PARALLEL_BYTES && self.runtime.files.is_concurrent();
        let count = if is_shared { self.loading.max_threads.min(MOST_THREADS) } else { 1 };
        let threads = Threads::new(count, Mode::STANDARD, &self.runtime)?;
        let round = if self.runtime.parallel_for.is_some() { JOBS_IN_A_ROUND * threads.count() } else { usize::MAX };
        let meter = &Meter::new(&self.loading, buffer.len + other_bytes);
        meter.advance(0)?;
        threads.install(|| fill(&Loader { device: &device, stream, buffer, round, meter }))??;
        meter.finish()?;
        self.loaded.get_or_init(|| (device, buffer));
        Ok(())
    }

    /// The same model's for an engine that runs only after its owner has put the weights into `buffer`.
    pub fn promised(&self, device: &Device, buffer: Buffer<u8>) -> Self {
        let loading = Loading { progress: None, cancel: Cancel::default(), ..self.loading };
        Self { loaded: (device.clone(), buffer).into(), ..Self::new(device.target(), self.runtime.clone(), loading) }
    }

    pub fn loaded(&self) -> Result<&(Device, Buffer<u8>)> {
        self.loaded
            .get()
            .ok_or_else(|| error!(InvalidArgument, "the model has no weights yet; call {}", self.loading.call))
    }
}

/// Writes to the buffer of a [`Residence`].
pub struct Loader<'a> {
    pub device: &'a Device,
    stream: Stream,
    buffer: Buffer<u8>,
    /// The most jobs in one loop.
    round: usize,
    meter: &'a Meter<'a>,
}

impl Loader<'_> {
    /// Does the jobs side by side. If several fail, the error is that of the first in the list.
    pub fn each<Job: Sync, T: Send>(&self, jobs: &[Job], work: impl Fn(&Job) -> Result<T> + Sync) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for jobs in jobs.chunks(self.round) {
            self.advance(0)?;
            results.extend(parallel::try_map(jobs.len(), |index| self.advance(0).and_then(|()| work(&jobs[index])))?);
        }
        Ok(results)
    }

    /// Fills the start of `target`, a part of the buffer that no other job writes, and waits.
    pub fn write<T: Copy>(&self, target: Buffer<T>, values: &[T]) -> Result {
        let (start, end) = (self.buffer.address, self.buffer.address + self.buffer.len);
        assert!(start <= target.address && target.address + target.bytes().len <= end, "weights lie in their buffer");
        // SAFETY: it lies in the buffer, which was promised to `Residence::load`.
        unsafe { self.device.write(target, values, self.stream) }?;
        self.advance(size_of_val(values))
    }

    /// Counts work that is no [`Self::write`], and fails if the host has cancelled.
    pub fn advance(&self, bytes: usize) -> Result {
        self.meter.advance(bytes)
    }
}
