//! Gated DeltaNet on CUDA. A window takes one kernel, and in most cases a second where it writes convolution states.
//! Prefill takes four: the convolution, the chunks' factors, the scan and the norm.

use super::layer::{INVERSE_L2_EPSILON, LARGEST_NORM, LEAST_ALPHA, PENDING_MARK};
use super::{CommitParams, ConvolveParams, Gates, Layer, Rule, Snapshots, StepParams};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::error::Result;
use crate::memory::{Arena, Buffer};
use crate::ops::HalfType;
use crate::ops::conv::CausalConv;
use crate::ops::copy_slots::SlotCopier;
use crate::ops::packing::WorkList;
use crate::ops::pieces::{Cutter, GatedNorm, Pieces, most_pieces};
use crate::ops::slots::{CHUNK, Slots, TILE_ALIGNMENT, TRIANGLE_BYTES, View, tile_bytes, wgmma_scan};

/// One head each.
const CONVOLVE_WARPS: usize = 2;
const COMMIT_THREADS: usize = 256;
/// How many values of state ahead the step prefetches: about half of what a Hopper GPU's registers hold at once.
/// Other GPUs may not have the L2 cache for it.
const PREFETCHED_VALUES: usize = 9 << 18;
/// Of `Factors` in kernels/gdn/chunk.cuh.
const FACTORS_BYTES: usize = 2 * TRIANGLE_BYTES + 2 * CHUNK * size_of::<f32>();

device_struct! {
    struct PrepareParams {
        slots: Slots,
        pieces: Pieces,
        qk: [View; 2],
        gates: Gates,
        prepared: Ptr<u8>,
        normalise: i32,
    }
}

device_struct! {
    struct ScanParams {
        slots: Slots,
        v: View,
        out: View,
        prepared: Ptr<u8>,
        states: Ptr<u8>,
        state_stride: i64,
        records: Ptr<u8>,
    }
}

/// Of `Prepared` in kernels/gdn/chunk.cuh.
fn prepared_bytes(layer: &Layer) -> usize {
    CHUNK * layer.firsts()[2] * size_of::<Half>() + layer.heads * FACTORS_BYTES
}

/// Prefill's. Its convolution writes v straight to the output, where the scan and the norm work in place.
pub struct Workspace {
    list: WorkList,
    qk: Buffer<Half>,
    prepared: Buffer<u8>,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, layer: &Layer) -> Self {
        let formats = &layer.formats;
        Self {
            list: Cutter::carve(arena, formats),
            qk: arena.take(formats.max_tokens * layer.firsts()[2]),
            prepared: arena.take(most_pieces(formats.max_tokens, formats.max_sequences) * prepared_bytes(layer)),
        }
    }
}

pub struct Plan {
    layer: Layer,
    convolve: Kernel,
    /// For any pool, and for a packed one.
    store_conv_states: [Kernel; 2],
    /// The same.
    step: [Kernel; 2],
    /// For a batch that leaves half of the GPU idle.
    split_step: Option<[Kernel; 2]>,
    /// Whether its clusters take a key head each, and so can store the convolution's state.
    clusters_key_heads: bool,
    commit: Kernel,
    cutter: Cutter,
    conv: CausalConv,
    prepare: Kernel,
    scan: Kernel,
    /// How many values a block of the scan carries.
    slice: usize,
    norm: Kernel,
    pub copier: SlotCopier,
}

/// Every launch needs all buffers to be device memory, within the capacities, that stays valid until the work is done.
impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let Layer { formats, key, value, window, .. } = *layer;
        let spec = |name, file, half, threads, shared_bytes| {
            KernelSpec::new(name, file, threads, shared_bytes)
                .with_half(half)
                .with_slots(&formats)
                .define("KEY_HEADS", layer.key_heads)
                .define("HEADS", layer.heads)
                .define("KEY", key)
                .define("VALUE", value)
                .define("WINDOW", window)
                .define("KEYS_INNERMOST", layer.keys_innermost)
                .define("SIGMOID_GATE", layer.sigmoid_gate)
                .define("CLAMP_NORM", layer.clamp_norm)
                .define("LARGEST_NORM", LARGEST_NORM)
                .define_float("LEAST_ALPHA", LEAST_ALPHA)
                .define_reciprocal("L2_EPSILON", INVERSE_L2_EPSILON)
                .define("PENDING_MARK", PENDING_MARK)
                .define("RECORDS_BYTES", layer.records_bytes())
                .define("PREPARED_BYTES", prepared_bytes(layer))
                .using::<Gates>()
                .using::<Snapshots>()
        };
        let staged = window * (4 * (layer.record_floats() + 2 * key + value) + 2 * value + 8) + 2 * value + 128;
        let scratch = TILE_ALIGNMENT
            + 2 * tile_bytes(key)
            + (4 * CHUNK * (CHUNK + 4 + 24 + 4 * (CHUNK + 8))).next_multiple_of(TILE_ALIGNMENT);
        let slice = if value.is_multiple_of(64) { 64 } else { 32 };
        let stage = 2 * tile_bytes(key) + tile_bytes(slice) + FACTORS_BYTES.next_multiple_of(TILE_ALIGNMENT);
        // Three stages cover the memory's latency, and leave room for a second block.
        let stages = (gpu.shared_bytes.saturating_sub(TILE_ALIGNMENT) / stage).clamp(2, 3);
        let scan = spec("gdn_scan", "gdn/scan.cu", HalfType::F16, 2 * slice + 64, stages * stage + TILE_ALIGNMENT);
        let ahead = if gpu.has_hopper_path() { PREFETCHED_VALUES / (key * value) } else { 0 };
        // A cluster has at most eight blocks, and each needs a warp for q, one for k and one for v.
        let ratio = layer.heads / layer.key_heads;
        let clusters_key_heads = ratio <= 4 && value >= 96;
        let step = |name, blocks, cluster| {
            let spec = spec(name, "gdn/step.cu", formats.half, 2 * value / blocks, staged).clustered(cluster);
            let spec = spec.define("SPLIT", blocks).define("AHEAD", ahead);
            [false, true].map(|packed| spec.clone().define("PACKED_POOL", packed).using::<StepParams>())
        };
        let convolve = |name, results: bool, packed: bool| {
            let spec = spec(name, "gdn/convolve.cu", formats.half, 32 * CONVOLVE_WARPS, 0);
            spec.define("RESULTS", results).define("PACKED_POOL", packed).using::<ConvolveParams>()
        };
        Self {
            layer: *layer,
            convolve: kernels.add(convolve("gdn_convolve", true, false)),
            store_conv_states: [false, true].map(|packed| kernels.add(convolve("gdn_conv_states", false, packed))),
            step: step("gdn_step", 1, 1).map(|spec| kernels.add(spec)),
            split_step: (gpu.has_hopper_path() && !layer.clamp_norm).then(|| {
                step("gdn_split_step", 2, if clusters_key_heads { 2 * ratio } else { 2 }).map(|spec| kernels.add(spec))
            }),
            clusters_key_heads,
            commit: kernels
                .add(spec("gdn_commit", "gdn/commit.cu", formats.half, COMMIT_THREADS, 0).using::<CommitParams>()),
            copier: SlotCopier::new(kernels),
            cutter: Cutter::new(kernels),
            conv: CausalConv::new(kernels, &formats),
            prepare: kernels
                .add(spec("gdn_prepare", "gdn/prepare.cu", HalfType::F16, 128, scratch).using::<PrepareParams>()),
            scan: kernels.add(
                scan.define("WGMMA_SCAN", u8::from(wgmma_scan(gpu, slice, key)))
                    .define("SLICE", slice)
                    .define("STAGES", stages)
                    .using::<ScanParams>(),
            ),
            slice,
            norm: kernels.add(spec("gdn_norm", "gdn/norm.cu", formats.half, 256, 0).using::<GatedNorm>()),
        }
    }

    pub unsafe fn convolve(&self, launcher: &mut Launcher, params: &ConvolveParams) -> Result {
        // SAFETY: the caller's promise. As the call's first kernel, it starts after the host's work.
        unsafe { self.by_head(launcher, self.convolve, params) }
    }

    pub unsafe fn window(&self, launcher: &mut Launcher, step: &StepParams, convolve: &ConvolveParams) -> Result {
        let (advance, snapshots) = (convolve.advance != 0, convolve.snapshots.taken != 0);
        // The step keeps only the last token's convolution window, and has none for an empty sequence.
        let has_tokens = step.slots.offsets.is_null() && step.slots.length > 0;
        let in_step =
            self.clusters_key_heads && self.split(launcher, step).is_some() && advance && !snapshots && has_tokens;
        // SAFETY: the caller's promise. The second kernel follows the step, which has read the old states.
        unsafe {
            self.launch_step(launcher, step, in_step)?;
            if in_step || !(advance || snapshots) {
                return Ok(());
            }
            self.by_head(launcher, self.store_conv_states[convolve.conv.pool.is_packed as usize], convolve)
        }
    }

    unsafe fn by_head(&self, launcher: &mut Launcher, kernel: Kernel, params: &ConvolveParams) -> Result {
        let heads = 2 * self.layer.key_heads + self.layer.heads;
        let grid = [params.slots.sequences as usize, heads.div_ceil(CONVOLVE_WARPS)];
        // SAFETY: the caller's promise.
        unsafe { launcher.launch_with(kernel, grid, 32 * CONVOLVE_WARPS, arguments!(params)) }
    }

    fn split(&self, launcher: &Launcher, params: &StepParams) -> Option<[Kernel; 2]> {
        let is_small = 2 * params.slots.sequences as usize * self.layer.heads <= launcher.multiprocessors();
        self.split_step.filter(|_| is_small && launcher.allows_large_clusters())
    }

    pub unsafe fn step(&self, launcher: &mut Launcher, params: &StepParams) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.launch_step(launcher, params, false) }
    }

    unsafe fn launch_step(&self, launcher: &mut Launcher, params: &StepParams, stores_conv_states: bool) -> Result {
        let heads = params.slots.sequences as usize * self.layer.heads;
        let (kernels, blocks) = self.split(launcher, params).map_or((self.step, heads), |split| (split, 2 * heads));
        let (kernel, stores) = (kernels[params.conv.pool.is_packed as usize], i32::from(stores_conv_states));
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(kernel, blocks, arguments!(params, &stores)) }
    }

    pub unsafe fn commit(&self, launcher: &mut Launcher, params: &CommitParams) -> Result {
        // A replay moves so little that all its blocks should run at once.
        let threads = if params.replay != 0 { 32 } else { COMMIT_THREADS };
        let blocks = params.slots.sequences as usize * self.layer.heads;
        // SAFETY: the caller's promise.
        unsafe { launcher.launch_with(self.commit, [blocks, 1], threads, arguments!(params)) }
    }

    pub unsafe fn prefill(&self, launcher: &mut Launcher, workspace: &Workspace, step: &StepParams) -> Result {
        let StepParams { slots, states, state_stride, records, gates, z, out, .. } = *step;
        let [_, keys, width] = self.layer.firsts();
        let q = View::packed(workspace.qk, width);
        let qkv = [q, q.shifted(keys, size_of::<Half>()), out];
        // SAFETY: the caller's promise; the workspace was carved for these capacities.
        unsafe {
            if !records.is_null() {
                self.step(launcher, &step.flush_before())?;
            }
            let (pieces, count) = self.cutter.launch(launcher, &slots, workspace.list)?;
            self.conv.launch(launcher, slots, (pieces, count), step.conv, qkv)?;
            let rule = Rule { slots, states, state_stride, qkv, normalise: true, gates, out };
            self.chunks(launcher, workspace, (pieces, count), &rule, records)?;
            let norm = GatedNorm { slots, pieces, out, z, weight: step.norm_weight, epsilon: step.epsilon };
            launcher.launch(self.norm, count * self.layer.heads, arguments!(&norm))
        }
    }

    pub unsafe fn rule(&self, launcher: &mut Launcher, workspace: &Workspace, rule: &Rule) -> Result {
        // SAFETY: the caller's promise; the workspace was carved for these capacities.
        unsafe {
            let pieces = self.cutter.launch(launcher, &rule.slots, workspace.list)?;
            self.chunks(launcher, workspace, pieces, rule, Ptr::default())
        }
    }

    unsafe fn chunks(
        &self,
        launcher: &mut Launcher,
        workspace: &Workspace,
        (pieces, count): (Pieces, usize),
        rule: &Rule,
        records: Ptr<u8>,
    ) -> Result {
        let (Rule { slots, states, state_stride, qkv: [q, k, v], normalise, gates, out }, prepared) =
            (*rule, workspace.prepared.into());
        let prepare = PrepareParams { slots, pieces, qk: [q, k], gates, prepared, normalise: normalise.into() };
        let scan = ScanParams { slots, v, out, prepared, states, state_stride, records };
        // SAFETY: the caller's promise.
        unsafe {
            launcher.launch(self.prepare, count * self.layer.key_heads, arguments!(&prepare))?;
            launcher.spread_next();
            launcher.launch(
                self.scan,
                slots.sequences as usize * self.layer.heads * self.layer.value / self.slice,
                arguments!(&scan),
            )
        }
    }
}
