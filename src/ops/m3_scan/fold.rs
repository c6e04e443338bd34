//! Adding the rows of a matrix to a vector in a fixed order, which is how a small parameter's gradient ends.

use crate::cuda::{Kernel, KernelSpec, Kernels, Launcher, Ptr};
use crate::host::Result;
use crate::ops::rows::{add_scaled, row, row_mut};
use crate::program::{Builder, Value};

const THREADS: usize = 512;
/// The most blocks that share out a call's rows, where each leaves a partial sum.
pub(in crate::ops) const MOST_ROW_RUNS: usize = 1024;

device_struct! {
    pub struct Fold {
        pub source: Ptr<f32>,
        pub target: Ptr<f32>,
        pub rows: i32,
        pub columns: i32,
        pub stride: i32,
    }
}

device_struct! {
    struct Folds {
        jobs: [Fold; 8],
    }
}

impl Fold {
    pub fn dense(source: Ptr<f32>, target: Ptr<f32>, rows: usize, columns: usize) -> Self {
        Self { source, target, rows: rows as i32, columns: columns as i32, stride: columns as i32 }
    }
}

pub struct Folder(Kernel);

impl Folder {
    pub fn new(kernels: &mut Kernels) -> Self {
        let spec = KernelSpec::new("m3_fold", "m3_scan/fold.cu", THREADS, THREADS * size_of::<f32>());
        Self(kernels.add(spec.using::<Fold>().using::<Folds>()))
    }

    /// # Safety
    /// The jobs, at most eight, must describe device memory that stays valid until the work is done.
    pub unsafe fn launch(&self, launcher: &mut Launcher, jobs: &[Fold]) -> Result {
        let params = Folds { jobs: std::array::from_fn(|index| jobs.get(index).copied().unwrap_or_default()) };
        let widest = jobs.iter().map(|job| job.columns as usize).max().unwrap_or(0);
        // SAFETY: the caller's promise.
        unsafe { launcher.launch_with(self.0, [widest.div_ceil(32), jobs.len()], THREADS, arguments!(&params)) }
    }
}

impl Builder {
    /// Adds every token's row of `d_out` to `gradient`.
    pub fn bias_gradient(&mut self, width: usize, d_out: Value<f32>, gradient: Value<f32>) {
        self.step().reads(d_out).writes(gradient).compute_or_launch(
            move |frame| Fold::dense(frame.ptr(d_out), frame.ptr(gradient), frame.tokens, width),
            move |fold| {
                for index in 0..fold.rows as usize {
                    // SAFETY: `gradient` is one row, and `d_out` has one for each token.
                    unsafe { add_scaled(row_mut(fold.target, 0, width), 1.0, row(fold.source, index, width)) };
                }
            },
            |kernels, _| {
                let folder = Folder::new(kernels);
                // SAFETY: the same.
                move |fold, launcher| unsafe { folder.launch(launcher, &[*fold]) }
            },
        );
    }
}
