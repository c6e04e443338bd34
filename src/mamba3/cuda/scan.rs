//! The chunked scan and its gradient. kernels/m3_scan/chunked.cuh explains what their kernels pass to each other.

use super::planned;
use crate::cuda::params::{Ptr, Real};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::Arena;
use crate::mamba3::Setup;
use crate::mamba3::ops::{Fold, Mix, MixGradients, Roster};
use crate::ops::sequences::pieces::most_pieces;
use crate::ops::sequences::slots::{CHUNK, TILE_ALIGNMENT, TRIANGLE_BYTES};

const PREPARE_THREADS: usize = 256;
const FOLD_THREADS: usize = 512;
const GATE_THREADS: usize = 128;
const STEPS_THREADS: usize = 64;
/// Up to this many tokens, going back token by token is quicker than in one chunk.
const SHORT_WINDOW: usize = 4;
/// The most blocks that share out the rows, where each leaves a partial sum.
pub(super) const MOST_ROW_RUNS: usize = 1024;
/// Sequences are cut into segments until the scan has about this many warps for each multiprocessor.
const ENOUGH_WARPS: usize = 12;
/// That makes no more warps than this on any GPU, and no more segments of one sequence than this.
const MOST_SEGMENT_WARPS: usize = 2048;
const MOST_SEGMENTS: usize = 32;
const LEAST_SEGMENT: usize = 4 * CHUNK;
/// Of this many chunks, kernels/m3_scan/scan_keys.cu stores the state of one.
const ANCHOR_SPACING: usize = 4;

device_struct! {
    #[derive(Clone, Copy)]
    struct Prepared {
        keys: Ptr<Real>,
        rates: Ptr<f32>,
        steps: Ptr<f32>,
    }
}

device_struct! {
    /// What the backward kernels leave for later ones.
    #[derive(Clone, Copy, Default)]
    struct Partials {
        /// For each anchor and head, the state at its start.
        states: Ptr<Real>,
        /// For each piece and head, in the order of the lanes that have them: its angles at the start, the torques on
        /// its q, and the gradients of its keys and rates.
        angles: Ptr<f32>,
        torques: Ptr<f32>,
        keys: Ptr<Real>,
        rates: Ptr<Real>,
        /// Four gradients for each head, part of its keys, and token.
        steps: Ptr<f32>,
        /// For each sequence, head and strip: that of the carried token's weight.
        entry: Ptr<f32>,
        /// Rows that add up to a parameter's gradient: one for each sequence, for each piece, or for each run of tokens.
        b_bias: Ptr<f32>,
        c_bias: Ptr<f32>,
        d: Ptr<f32>,
        gains: Ptr<f32>,
        dt_bias: Ptr<f32>,
        norm: Ptr<f32>,
    }
}

device_struct! {
    #[derive(Clone, Copy)]
    struct ScanParams {
        mix: Mix,
        gradients: MixGradients,
        prepared: Prepared,
        partials: Partials,
        summaries: Ptr<f32>,
        /// The most of a sequence, and whether this launch takes those after the first.
        segments: i32,
        later: i32,
        /// Whether the launch before this one is the reverse scan.
        follows_reverse: i32,
    }
}

device_struct! {
    struct Folds {
        jobs: [Fold; 8],
    }
}

/// A head's sizes, padded for the tensor cores.
#[derive(Clone, Copy)]
struct Sizes {
    channels: usize,
    keys: usize,
    rates: usize,
    value_bytes: usize,
}

impl Sizes {
    fn of(Setup { shape, precision, .. }: &Setup) -> Self {
        Self {
            channels: shape.head_size.next_multiple_of(16),
            keys: shape.state_size.next_multiple_of(if shape.state_size > 64 { 64 } else { 16 }),
            rates: shape.angles().next_multiple_of(8),
            value_bytes: precision.bytes(),
        }
    }

    /// How many blocks of kernels/m3_scan/scan_keys.cu share a head. In f32, 128 keys would not fit the portable cap.
    fn parts(&self) -> usize {
        self.keys.div_ceil(if self.value_bytes == 2 && self.keys.is_multiple_of(128) { 128 } else { 64 })
    }

    /// Of a `PaddedTile`, which is no smaller than a `PanelTile` of whole panels.
    fn tile_bytes(&self, columns: usize) -> usize {
        CHUNK * (columns + 8) * self.value_bytes
    }

    fn rate_bytes(&self) -> usize {
        CHUNK * (self.rates + 4) * size_of::<f32>()
    }

    fn triangle_bytes(&self) -> usize {
        TRIANGLE_BYTES * self.value_bytes / 2
    }

    /// The floats of a `Summary`.
    fn summary(&self) -> usize {
        self.keys * self.channels + self.rates + 8
    }
}

pub struct Scratch {
    prepared: Prepared,
    summaries: Ptr<f32>,
    partials: Partials,
}

impl Scratch {
    pub fn carve(arena: &mut Arena, setup: &Setup) -> Self {
        let (sizes, shape, heads) = (Sizes::of(setup), &setup.shape, setup.shape.heads());
        let (tokens, sequences) = if setup.windows { (setup.max_tokens, setup.max_sequences) } else { (0, 0) };
        let prepared = Prepared {
            keys: arena.take(tokens * 2 * shape.groups * sizes.keys * sizes.value_bytes).into(),
            rates: arena.take(tokens * sizes.rates).into(),
            steps: arena.take(4 * tokens * heads).into(),
        };
        let summaries = (MOST_SEGMENT_WARPS / (sizes.channels / 16)).min(sequences * heads * (tokens / LEAST_SEGMENT));
        let (summaries, pieces) = (arena.take(summaries * sizes.summary()).into(), most_pieces(tokens, sequences));
        let anchors = most_pieces(tokens / ANCHOR_SPACING, sequences);
        let partials = setup.trains.then(|| Partials {
            states: arena.take(anchors * heads * sizes.keys * sizes.channels * sizes.value_bytes).into(),
            angles: arena.take(pieces * heads * sizes.rates).into(),
            torques: arena.take(pieces * heads * sizes.rates).into(),
            keys: arena.take(pieces * heads * 2 * sizes.keys * CHUNK * sizes.value_bytes).into(),
            rates: arena.take(pieces * heads * sizes.rates * CHUNK * sizes.value_bytes).into(),
            steps: arena.take(4 * heads * sizes.parts() * tokens).into(),
            entry: arena.take(sequences * heads * sizes.keys / 16).into(),
            b_bias: arena.take(sequences * heads * shape.state_size).into(),
            c_bias: arena.take(sequences * heads * shape.state_size).into(),
            d: arena.take(sequences * heads).into(),
            gains: arena.take(pieces * shape.groups * 2 * shape.state_size).into(),
            dt_bias: arena.take(pieces * heads).into(),
            norm: arena.take(if shape.output_norm { tokens.min(MOST_ROW_RUNS) * shape.inner_size } else { 0 }).into(),
        });
        Self { prepared, summaries, partials: partials.unwrap_or_default() }
    }

    fn params(&self, mix: &Mix, gradients: MixGradients) -> ScanParams {
        ScanParams {
            mix: *mix,
            gradients,
            prepared: self.prepared,
            partials: self.partials,
            summaries: self.summaries,
            segments: 1,
            later: 0,
            follows_reverse: 0,
        }
    }
}

struct BackwardKernels {
    /// `None` where the next one does its work.
    gate: Option<Kernel>,
    keys: Kernel,
    reverse: Kernel,
    /// Takes the place of those two for short windows, where heads are small.
    steps: Option<Kernel>,
    prepare: Kernel,
    fold: Kernel,
}

pub struct Plan {
    setup: Setup,
    prepare: Kernel,
    scan: Kernel,
    backward: Option<BackwardKernels>,
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, setup: &Setup) -> Self {
        let sizes = Sizes::of(setup);
        let Sizes { channels, keys, value_bytes, .. } = sizes;
        let spec = |name: &str, file, threads, shared_bytes| {
            let spec = setup
                .spec(name, file, threads, shared_bytes)
                .define("PADDED_STATE", keys)
                .define("PARTS", sizes.parts());
            spec.using::<MixGradients>().using::<Prepared>().using::<Partials>().using::<ScanParams>()
        };
        let wgmma = gpu.has_hopper_path() && value_bytes == 2 && channels.is_multiple_of(64) && keys.is_multiple_of(64);
        // `stage` and `rest` are the bytes of the kernel's `Stage` and of what else it shares.
        let staged = |name, file, threads: usize, [stage, rest]: [usize; 2], registers: usize| {
            let (stage, rest) =
                if wgmma { (stage.next_multiple_of(TILE_ALIGNMENT), rest + 2 * TILE_ALIGNMENT) } else { (stage, rest) };
            let stages = if 2 * stage + rest <= gpu.shared_bytes { 2 } else { 1 };
            spec(name, file, threads, stages * stage + rest)
                .define("STAGES", stages)
                .define("WGMMA_SCAN", u8::from(wgmma))
                .define("RESIDENT", (65536 / registers / threads).max(1))
        };
        let steps_bytes = 4 * CHUNK * size_of::<f32>();
        let scan = |name, reverse: bool| {
            let beside_keys = if value_bytes == 2 { 2 * sizes.tile_bytes(channels) + sizes.rate_bytes() } else { 0 };
            let bytes = [
                2 * sizes.tile_bytes(keys) + beside_keys + steps_bytes + 4 * sizes.rates,
                sizes.triangle_bytes() + steps_bytes + 8 * keys,
            ];
            let registers = if keys <= 32 {
                128
            } else if keys <= 128 && value_bytes == 2 {
                168
            } else {
                255
            };
            staged(name, "m3_scan/scan.cu", 2 * channels, bytes, registers)
                .define("REVERSE", reverse)
                .define("LEAST_SEGMENT", LEAST_SEGMENT)
        };
        let backward = setup.trains.then(|| {
            let own = keys / sizes.parts();
            let is_small = channels <= 32 && keys <= 64;
            // One block must have the whole head, and threads enough for its channels.
            let gates = value_bytes == 2 && !setup.shape.output_norm && !is_small && own == keys && keys >= channels;
            let torque_bytes = CHUNK * sizes.rates.min(own / 2) * value_bytes + 4 * own;
            let tiles = 2 * (sizes.tile_bytes(channels) + sizes.tile_bytes(own));
            let gate_bytes = if gates { 2 * CHUNK * channels * value_bytes } else { 0 };
            // The diagonal is a fourth block of the triangle.
            let bytes = [
                tiles + sizes.rate_bytes() + 2 * steps_bytes + torque_bytes,
                sizes.triangle_bytes() / 3 * 4 + 3 * steps_bytes + 24 * own + gate_bytes,
            ];
            // With wgmma, heads of 64 channels leave room for twice the warps.
            let registers = if wgmma && channels == 64 { 128 } else { 255 };
            let scan_keys = staged("scan_keys", "m3_scan/scan_keys.cu", 2 * own, bytes, registers);
            let fold = KernelSpec::new("m3_fold", "m3_scan/fold.cu", FOLD_THREADS, FOLD_THREADS * size_of::<f32>());
            BackwardKernels {
                gate: (!gates).then(|| kernels.add(spec("gate_backward", "m3_scan/gate_backward.cu", GATE_THREADS, 0))),
                keys: kernels.add(scan_keys.define("GATES", u8::from(gates)).define("ANCHOR_SPACING", ANCHOR_SPACING)),
                reverse: kernels.add(scan("scan_reverse", true)),
                steps: is_small.then(|| {
                    let spec = spec(
                        "steps_backward",
                        "m3_scan/steps_backward.cu",
                        STEPS_THREADS,
                        SHORT_WINDOW * STEPS_THREADS * 16,
                    );
                    kernels.add(spec.define("SHORT_WINDOW", SHORT_WINDOW))
                }),
                prepare: kernels.add(spec(
                    "prepare_backward",
                    "m3_scan/prepare_backward.cu",
                    PREPARE_THREADS,
                    CHUNK * (keys + 8) * size_of::<f32>(),
                )),
                fold: kernels.add(fold.using::<Fold>().using::<Folds>()),
            }
        });
        Self {
            setup: *setup,
            prepare: kernels.add(spec("prepare", "m3_scan/prepare.cu", PREPARE_THREADS, 0)),
            scan: kernels.add(scan("scan", false)),
            backward,
        }
    }

    /// The blocks of a kernel that takes pieces: each has `jobs` for its keys, one for its rates, and some for its heads.
    fn piece_blocks(&self, roster: &Roster, jobs: usize) -> [usize; 2] {
        let of_heads = self.setup.shape.heads().div_ceil(2 * PREPARE_THREADS / 32);
        [most_pieces(roster.tokens as usize, roster.sequences.max(1) as usize), jobs + 1 + of_heads]
    }

    /// # Safety
    /// As for the whole plan.
    pub unsafe fn forward(&self, launcher: &mut Launcher, scratch: &Scratch, mix: &Mix) -> Result {
        let (shape, threads, params) =
            (&self.setup.shape, 2 * Sizes::of(&self.setup).channels, scratch.params(mix, MixGradients::default()));
        let blocks = mix.roster.sequences as usize * shape.heads();
        let room = (ENOUGH_WARPS * launcher.multiprocessors()).min(MOST_SEGMENT_WARPS) / (blocks * threads / 32).max(1);
        // The first segment and the last take turns, so a cut pays only from four on.
        let segments = Some(room.min(MOST_SEGMENTS).min(mix.roster.longest as usize / LEAST_SEGMENT))
            .filter(|&segments| segments >= 4);
        // SAFETY: the caller's promise; the summaries were carved for the most segments.
        unsafe {
            launcher.launch_with(
                self.prepare,
                self.piece_blocks(&mix.roster, shape.groups),
                PREPARE_THREADS,
                arguments!(&params),
            )?;
            for later in 0..=i32::from(segments.is_some()) {
                let params = ScanParams { segments: segments.unwrap_or(1) as i32, later, ..params };
                launcher.spread_next();
                launcher.launch_with(
                    self.scan,
                    [blocks, segments.map_or(1, |segments| segments - 1)],
                    threads,
                    arguments!(&params),
                )?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for the whole plan.
    pub unsafe fn backward(
        &self,
        launcher: &mut Launcher,
        scratch: &Scratch,
        mix: &Mix,
        gradients: &MixGradients,
    ) -> Result {
        let (shape, kernels, params) = (&self.setup.shape, planned(&self.backward), scratch.params(mix, *gradients));
        let (sequences, heads, keys) = (mix.roster.sequences as usize, shape.heads(), shape.state_size);
        let (pieces, runs) =
            (self.piece_blocks(&mix.roster, 2 * shape.groups), (mix.roster.tokens as usize).min(MOST_ROW_RUNS));
        let (from, to) = (scratch.partials, gradients.weights);
        let dense = |source, target, rows: usize, columns: usize| Fold {
            source,
            target,
            rows: rows as i32,
            columns: columns as i32,
            stride: columns as i32,
        };
        let gain =
            |source, target| Fold { stride: 2 * keys as i32, ..dense(source, target, pieces[0] * shape.groups, keys) };
        let folds = [
            dense(from.b_bias, to.b_bias, sequences, heads * keys),
            dense(from.c_bias, to.c_bias, sequences, heads * keys),
            dense(from.d, to.d, sequences, heads),
            dense(from.dt_bias, to.dt_bias, pieces[0], heads),
            gain(from.gains, to.b_norm),
            gain(from.gains.offset(keys), to.c_norm),
            dense(from.norm, to.norm, runs, shape.inner_size),
        ];
        // SAFETY: the caller's promise.
        unsafe {
            launcher.launch_with(
                self.prepare,
                self.piece_blocks(&mix.roster, shape.groups),
                PREPARE_THREADS,
                arguments!(&params),
            )?;
            if let Some(gate) = kernels.gate {
                let blocks = [runs, self.setup.gate_lanes().div_ceil(GATE_THREADS)];
                launcher.launch_with(gate, blocks, GATE_THREADS, arguments!(&params))?;
            }
            let steps = kernels.steps.filter(|_| mix.roster.longest as usize <= SHORT_WINDOW);
            if let Some(steps) = steps {
                let lanes = sequences * heads * (keys / 2).next_power_of_two();
                launcher.launch(steps, lanes.div_ceil(STEPS_THREADS), arguments!(&params))?;
            } else {
                for (kernel, parts) in [(kernels.keys, Sizes::of(&self.setup).parts()), (kernels.reverse, 1)] {
                    launcher.spread_next();
                    launcher.launch(kernel, sequences * heads * parts, arguments!(&params))?;
                }
            }
            let params = ScanParams { follows_reverse: i32::from(steps.is_none() && sequences > 0), ..params };
            launcher.launch_with(kernels.prepare, pieces, PREPARE_THREADS, arguments!(&params))?;
            self.fold(launcher, &folds[..folds.len() - usize::from(!shape.output_norm)])
        }
    }

    /// # Safety
    /// As for the whole plan.
    pub unsafe fn fold(&self, launcher: &mut Launcher, jobs: &[Fold]) -> Result {
        let params = Folds { jobs: std::array::from_fn(|index| jobs.get(index).copied().unwrap_or_default()) };
        let widest = jobs.iter().map(|job| job.columns as usize).max().unwrap_or(0);
        // SAFETY: the caller's promise.
        unsafe {
            launcher.launch_with(
                planned(&self.backward).fold,
                [widest.div_ceil(32), jobs.len()],
                FOLD_THREADS,
                arguments!(&params),
            )
        }
    }
}
