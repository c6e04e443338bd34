//! What a trainer needs beyond the mixer's gradient: those of the norms and the embedding, the loss, and AdamW.

use super::scan::{self, MOST_ROW_RUNS};
use super::{FLAT_THREADS, planned};
use crate::cuda::params::Ptr;
use crate::cuda::{Kernel, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::Arena;
use crate::mamba3::Setup;
use crate::mamba3::ops::{
    EmbeddingBackward, Fold, LOSS_SCALES, Loss, LossKind, NormBackward, Op, Progress, Tuning, Update,
};

/// The blocks that sum the gradients' squares, and the threads of the one that sums those.
const SQUARE_BLOCKS: usize = 1024;
const MOST_BUCKETS: usize = 1024;
/// What kernels/common/block_reduce.cuh needs at most.
const REDUCE_BYTES: usize = 32 * size_of::<f64>();

pub struct Scratch {
    gains: Ptr<f32>,
    squares: Ptr<f64>,
}

impl Scratch {
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        Self {
            gains: arena.take(setup.max_tokens.min(MOST_ROW_RUNS) * setup.shape.hidden_size).into(),
            squares: arena.take(SQUARE_BLOCKS).into(),
        }
    }
}

pub struct Plan {
    width: usize,
    buckets: usize,
    norm: Kernel,
    embedding: Option<Kernel>,
    /// By their PHASE.
    loss: [Kernel; 3],
    update: [Kernel; 3],
}

impl Plan {
    pub fn new(kernels: &mut Kernels, setup: &Setup) -> Self {
        let (shape, width) = (&setup.shape, setup.shape.hidden_size);
        let (buckets, row_threads) =
            (shape.vocabulary_size.min(MOST_BUCKETS), (shape.outputs() / 8).next_power_of_two().clamp(32, 1024));
        let norm = setup.spec(
            "norm_backward",
            "norm/rms_backward.cu",
            (width / 8).next_multiple_of(32).min(512),
            REDUCE_BYTES,
        );
        let embedding = setup.spec("embedding_backward", "embed/backward.cu", 32, 0).define("BUCKETS", buckets);
        let loss = [(0, "count_targets", 1024), (1, "loss", row_threads), (2, "mean_loss", 1024)].map(
            |(phase, name, threads)| {
                let spec = setup
                    .spec(name, "loss/loss.cu", threads, REDUCE_BYTES)
                    .define("PHASE", phase)
                    .define("LOGITS", shape.logits_size)
                    .define("GIVEN_GRADIENT", LossKind::GivenGradient as i32)
                    .define("CROSS_ENTROPY", LossKind::CrossEntropy as i32)
                    .define("SQUARED_ERROR", LossKind::SquaredError as i32);
                kernels.add(spec.using::<Progress>().using::<Loss>())
            },
        );
        let update =
            [(0, "gradient_norm", FLAT_THREADS), (1, "decide_step", SQUARE_BLOCKS), (2, "adamw", FLAT_THREADS)].map(
                |(phase, name, threads)| {
                    let spec = setup
                        .spec(name, "adamw/update.cu", threads, REDUCE_BYTES)
                        .define("PHASE", phase)
                        .define_float("LEAST_LOSS_SCALE", LOSS_SCALES[0])
                        .define_float("MOST_LOSS_SCALE", LOSS_SCALES[1]);
                    kernels.add(spec.using::<Progress>().using::<Tuning>().using::<Update>())
                },
            );
        let embedding = (buckets > 0).then(|| kernels.add(embedding.using::<EmbeddingBackward>()));
        Self { width, buckets, norm: kernels.add(norm.using::<NormBackward>()), embedding, loss, update }
    }

    /// # Safety
    /// As for the whole plan.
    pub unsafe fn run(&self, launcher: &mut Launcher, (scratch, folds): (&Scratch, &scan::Plan), op: &Op) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            match op {
                Op::NormBackward(norm) => {
                    let (runs, width) = (norm.rows.min(MOST_ROW_RUNS as i32), self.width as i32);
                    launcher.launch(
                        self.norm,
                        runs as usize,
                        arguments!(&NormBackward { partials: scratch.gains, ..*norm }),
                    )?;
                    folds.fold(
                        launcher,
                        &[Fold {
                            source: scratch.gains,
                            target: norm.d_gain,
                            rows: runs,
                            columns: width,
                            stride: width,
                        }],
                    )
                }
                Op::EmbeddingBackward(embedding) => launcher.launch_with(
                    *planned(&self.embedding),
                    [self.buckets, self.width.div_ceil(128)],
                    32,
                    arguments!(embedding),
                ),
                Op::CountTargets(loss) => launcher.launch(self.loss[0], 1, arguments!(loss)),
                Op::Loss(loss) => launcher.launch(self.loss[1], loss.rows as usize, arguments!(loss)),
                Op::MeanLoss(loss) => launcher.launch(self.loss[2], 1, arguments!(loss)),
                Op::Update(update) => {
                    let update = Update { squares: scratch.squares, ..*update };
                    let blocks = [SQUARE_BLOCKS, 1, (update.count as usize / 8).div_ceil(FLAT_THREADS)];
                    self.update
                        .into_iter()
                        .zip(blocks)
                        .try_for_each(|(kernel, blocks)| launcher.launch(kernel, blocks, arguments!(&update)))
                }
                _ => unreachable!("not an operation of training alone"),
            }
        }
    }
}
