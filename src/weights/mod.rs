//! How every model's weights get from their source into the host's buffer: in small pieces, on several threads.

mod affine;
mod modules;
mod source;

pub use affine::{Affine, AffineValues};
pub use modules::Modules;
pub use source::Source;

use crate::cuda::Stream;
use crate::device::{Device, Target};
use crate::host::{Buffer, Mode, Result, Threads};
use rayon::ThreadPool;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::OnceLock;

/// About how many values a thread converts at a time. They stay in its cache.
const PIECE_VALUES: usize = 1 << 18;
/// More threads would only wait for the bus.
const MOST_THREADS: usize = 32;
/// Smaller weights load sooner than threads start.
const LEAST_PARALLEL_BYTES: usize = 8 << 20;

/// Cuts `rows` of `width` values into pieces, each but the last of a multiple of `unit` rows.
pub fn pieces(rows: Range<usize>, width: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (PIECE_VALUES.div_ceil(width).next_multiple_of(unit), rows.end);
    rows.step_by(each).map(move |first| first..end.min(first + each))
}

/// Where a model's weights go.
pub struct Residence {
    pub target: Target,
    max_threads: usize,
    /// The export that loads them.
    load_call: &'static str,
    loaded: OnceLock<(Device, Buffer<u8>)>,
}

impl Residence {
    pub fn new(target: Target, max_threads: usize, load_call: &'static str) -> Self {
        Self { target, max_threads, load_call, loaded: OnceLock::new() }
    }

    /// Has `fill` write the weights, once. After a failure, the host may try again.
    ///
    /// # Safety
    /// `buffer` must be memory of the target that the model may keep, and no two of `fill`'s jobs may write the same bytes.
    pub unsafe fn load(&self, buffer: Buffer<u8>, stream: Stream, fill: impl FnOnce(&Loader) -> Result) -> Result {
        ensure!(
            self.loaded.get().is_none(),
            InvalidArgument,
            "model is already loaded; open another for a second copy"
        );
        let device = Device::open(self.target)?;
        device.check_copy("weights", buffer, stream)?;
        // CUDA's per-thread stream is another on each of our threads, so the host's earlier work must be over.
        device.wait(stream)?;
        let count = if buffer.len < LEAST_PARALLEL_BYTES { 1 } else { self.max_threads.min(MOST_THREADS) };
        let threads = (count > 1).then(|| Threads::new(count, Mode::STANDARD)).transpose()?;
        let pool = threads.as_ref().map(Threads::pool).transpose()?;
        fill(&Loader { device: &device, stream, buffer, pool })?;
        self.loaded.get_or_init(|| (device, buffer));
        Ok(())
    }

    pub fn loaded(&self) -> Result<&(Device, Buffer<u8>)> {
        self.loaded
            .get()
            .ok_or_else(|| error!(InvalidArgument, "the model has no weights yet; call {}", self.load_call))
    }
}

/// Writes to the buffer of a [`Residence`].
pub struct Loader<'a> {
    pub device: &'a Device,
    stream: Stream,
    buffer: Buffer<u8>,
    pool: Option<&'a ThreadPool>,
}

impl Loader<'_> {
    /// Does the jobs side by side. If several fail, the error is that of the first in the list.
    pub fn each<Job: Sync, T: Send>(&self, jobs: &[Job], work: impl Fn(&Job) -> Result<T> + Sync) -> Result<Vec<T>> {
        let Some(pool) = self.pool else { return jobs.iter().map(work).collect() };
        let results: Vec<_> = pool.install(|| jobs.par_iter().with_max_len(1).map(&work).collect());
        results.into_iter().collect()
    }

    /// Fills the start of `target`, a part of the buffer that no other job writes, and waits.
    pub fn write<T: Copy>(&self, target: Buffer<T>, values: &[T]) -> Result {
        let (start, end) = (self.buffer.address, self.buffer.address + self.buffer.len);
        assert!(start <= target.address && target.address + target.bytes().len <= end, "weights lie in their buffer");
        // SAFETY: it lies in the buffer, which was promised to `Residence::load`.
        unsafe { self.device.write(target, values, self.stream) }
    }
}
