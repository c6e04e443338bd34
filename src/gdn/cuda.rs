//! Gated DeltaNet on CUDA. A window takes one kernel, and in most cases a second for the convolution or its states.

mod prefill;

use super::layer::{INVERSE_L2_EPSILON, LARGEST_NORM, LEAST_ALPHA};
use super::{CommitParams, ConvolveParams, Gates, Layer, Rule, Snapshots, StepParams};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::ops::HalfType;
use crate::ops::sequences::copy_slots::SlotCopier;
use crate::ops::sequences::slots::blocks_ahead;
use prefill::Prefill;
pub use prefill::Workspace;

/// One head each.
const CONVOLVE_WARPS: usize = 2;
const COMMIT_THREADS: usize = 256;

/// What a step stores of the convolution's state. It may replace only what no other block still has to read, and several
/// blocks read each head of q and k.
#[derive(Clone, Copy, PartialEq)]
enum ConvStores {
    Nothing,
    /// The new state of v, where a head has one block.
    Values,
    /// The new state and its snapshots, where a cluster has all the blocks of a key head.
    All,
}

/// What kernels/delta_rule/layer.cuh needs.
fn spec(
    layer: &Layer,
    name: &'static str,
    file: &'static str,
    half: HalfType,
    threads: usize,
    shared_bytes: usize,
) -> KernelSpec {
    let Layer { formats, key, value, window, .. } = *layer;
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
        .define("MOST_RECORDS", layer.most_records())
        .define("RECORDS_BYTES", layer.records_bytes())
        .using::<Gates>()
        .using::<Snapshots>()
}

pub struct Plan {
    layer: Layer,
    /// For any pool, and for a packed one.
    convolve: [Kernel; 2],
    /// The same.
    store_conv_states: [Kernel; 2],
    /// The same.
    step: [Kernel; 2],
    /// For a batch that leaves half of the GPU idle.
    split_step: Option<[Kernel; 2]>,
    /// Whether its clusters take a key head each, and so can store the convolution's state.
    clusters_key_heads: bool,
    commit: Kernel,
    prefill: Prefill,
    pub copier: SlotCopier,
}

/// Every launch needs all buffers to be device memory, within the capacities, that stays valid until the work is done.
impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let Layer { formats, key, value, window, .. } = *layer;
        let spec = |name, file, half, threads, shared_bytes| spec(layer, name, file, half, threads, shared_bytes);
        let pending = layer.most_records() * layer.record_floats() * size_of::<f32>();
        let staged = pending + window * (4 * (2 * key + value) + 2 * value + 8) + 2 * value + 128;
        // A cluster has at most eight blocks, and each needs a warp for q, one for k and one for v.
        let ratio = layer.heads / layer.key_heads;
        let clusters_key_heads = ratio <= 4 && value >= 96;
        let step = |name, blocks, cluster| {
            let spec = spec(name, "delta_rule/step.cu", formats.half, 2 * value / blocks, staged).clustered(cluster);
            let spec = spec
                .with_pending(&formats)
                .define("SPLIT", blocks)
                .define("AHEAD", blocks_ahead(gpu, key * value))
                .define("STORES_VALUES", ConvStores::Values as i32)
                .define("STORES_ALL", ConvStores::All as i32);
            [false, true].map(|packed| spec.clone().define("PACKED_POOL", packed).using::<StepParams>())
        };
        let convolve = |name, results: bool, packed: bool| {
            let spec = spec(name, "delta_rule/convolve.cu", formats.half, 32 * CONVOLVE_WARPS, 0);
            spec.define("RESULTS", results).define("PACKED_POOL", packed).using::<ConvolveParams>()
        };
        Self {
            layer: *layer,
            convolve: [false, true].map(|packed| kernels.add(convolve("gdn_convolve", true, packed))),
            store_conv_states: [false, true].map(|packed| kernels.add(convolve("gdn_conv_states", false, packed))),
            step: step("gdn_step", 1, 1).map(|spec| kernels.add(spec)),
            split_step: (gpu.has_hopper_path() && !layer.clamp_norm).then(|| {
                step("gdn_split_step", 2, if clusters_key_heads { 2 * ratio } else { 2 }).map(|spec| kernels.add(spec))
            }),
            clusters_key_heads,
            commit: kernels.add(
                spec("gdn_commit", "delta_rule/commit.cu", formats.half, COMMIT_THREADS, 0)
                    .with_pending(&formats)
                    .using::<CommitParams>(),
            ),
            copier: SlotCopier::new(kernels),
            prefill: Prefill::new(kernels, gpu, layer),
        }
    }

    pub unsafe fn convolve(&self, launcher: &mut Launcher, params: &ConvolveParams) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.by_head(launcher, self.convolve, params, self.layer.heads) }
    }

    pub unsafe fn window(&self, launcher: &mut Launcher, step: &StepParams, convolve: &ConvolveParams) -> Result {
        let (advance, snapshots) = (convolve.advance != 0, convolve.snapshots.taken != 0);
        if !advance && !snapshots {
            // SAFETY: the caller's promise.
            return unsafe { self.step(launcher, step) };
        }
        // The step does not convolve an empty sequence, whose state must advance all the same.
        let misses_some = advance && (!step.slots.offsets.is_null() || step.slots.length == 0);
        let stores = match self.split(launcher, step) {
            _ if misses_some => ConvStores::Nothing,
            Some(_) if self.clusters_key_heads => ConvStores::All,
            None if !snapshots => ConvStores::Values,
            _ => ConvStores::Nothing,
        };
        // SAFETY: the caller's promise. The second kernel follows the step, which has read the old states.
        unsafe {
            self.launch_step(launcher, step, stores)?;
            match stores {
                ConvStores::Nothing => self.by_head(launcher, self.store_conv_states, convolve, self.layer.heads),
                ConvStores::Values => self.by_head(launcher, self.store_conv_states, convolve, 0),
                ConvStores::All => Ok(()),
            }
        }
    }

    /// For all heads of q and k, and `value_heads` of v, which are all or none.
    unsafe fn by_head(
        &self,
        launcher: &mut Launcher,
        kernels: [Kernel; 2],
        params: &ConvolveParams,
        value_heads: usize,
    ) -> Result {
        const { assert!(CONVOLVE_WARPS <= 2, "a block of q and k would reach into v") };
        let kernel = kernels[params.conv.pool.is_packed as usize];
        let grid = [params.slots.sequences as usize, (2 * self.layer.key_heads + value_heads).div_ceil(CONVOLVE_WARPS)];
        // SAFETY: the caller's promise.
        unsafe { launcher.launch_with(kernel, grid, 32 * CONVOLVE_WARPS, arguments!(params)) }
    }

    fn split(&self, launcher: &Launcher, params: &StepParams) -> Option<[Kernel; 2]> {
        let is_small = 2 * params.slots.sequences as usize * self.layer.heads <= launcher.multiprocessors();
        self.split_step.filter(|_| is_small && launcher.allows_large_clusters())
    }

    pub unsafe fn step(&self, launcher: &mut Launcher, params: &StepParams) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.launch_step(launcher, params, ConvStores::Nothing) }
    }

    unsafe fn launch_step(&self, launcher: &mut Launcher, params: &StepParams, stores: ConvStores) -> Result {
        let heads = params.slots.sequences as usize * self.layer.heads;
        let (kernels, blocks) = self.split(launcher, params).map_or((self.step, heads), |split| (split, 2 * heads));
        let (kernel, stores) = (kernels[params.conv.pool.is_packed as usize], stores as i32);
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
        // SAFETY: the caller's promise.
        unsafe {
            if !step.records.is_null() {
                self.step(launcher, &step.flush_before())?;
            }
            self.prefill.run(launcher, workspace, step)
        }
    }

    pub unsafe fn rule(&self, launcher: &mut Launcher, workspace: &Workspace, rule: &Rule) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.prefill.rule(launcher, workspace, rule) }
    }
}
