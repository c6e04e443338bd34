//! Gated DeltaNet on CUDA. A window takes one kernel, and in most cases a second for the convolution or its states.

mod chunked;

pub use chunked::chunks;

use super::layer::{INVERSE_L2_EPSILON, LARGEST_NORM, LEAST_ALPHA};
use super::{CommitParams, ConvolveParams, DeltaRule, Gates, Layer, Snapshots, StepParams, Window};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::Result;
use crate::ops::HalfType;
use crate::ops::sequences::{State, View, blocks_ahead};
use crate::ops::windows::TraceRows;
use crate::program::{Argument, Builder};

/// One head each.
const CONVOLVE_WARPS: usize = 2;
pub const COMMIT_THREADS: usize = 256;

/// What a step stores of the convolution's state. It may replace only what no other block still has to read, and
/// several blocks read each head of q and k.
#[derive(Clone, Copy, PartialEq)]
pub enum ConvStores {
    Nothing,
    /// The new state of v, where a head has one block.
    Values,
    /// The new state and its snapshots, where a cluster has all the blocks of a key head.
    All,
}

/// What kernels/delta_rule/layer.cuh needs.
fn specialise(layer: &Layer, half: HalfType, spec: KernelSpec) -> KernelSpec {
    let Layer { formats, key, value, window, .. } = *layer;
    spec.with_half(half)
        .with_slots(&formats)
        .define("KEY_HEADS", layer.key_heads)
        .define("HEADS", layer.heads)
        .define("KEY", key)
        .define("VALUE", value)
        .define("WINDOW", window)
        .define("KEYS_INNERMOST", layer.keys_innermost)
        .define("TILES_OUTPUT", layer.tiles_output)
        .define("SIGMOID_GATE", layer.sigmoid_gate)
        .define("CLAMP_NORM", layer.clamp_norm)
        .define("LARGEST_NORM", LARGEST_NORM)
        .define_float("LEAST_ALPHA", LEAST_ALPHA)
        .define_reciprocal("L2_EPSILON", INVERSE_L2_EPSILON)
        .define("MOST_RECORDS", layer.most_records())
        .define("RECORDS_BYTES", layer.records_bytes())
        .using::<Gates>()
        .using::<Snapshots>()
        .using::<TraceRows>()
}

/// The kernels of kernels/delta_rule/convolve.cu: for any pool, and for a packed one.
pub struct Convolver([Kernel; 2]);

impl Convolver {
    /// Without `results`, it only stores states.
    pub fn new(kernels: &mut Kernels, layer: &Layer, results: bool) -> Self {
        let name = if results { "gdn_convolve" } else { "gdn_conv_states" };
        let spec = KernelSpec::new(name, "delta_rule/convolve.cu", 32 * CONVOLVE_WARPS, 0);
        let spec = specialise(layer, layer.formats.half, spec).define("RESULTS", results);
        let spec = |packed| spec.clone().define("PACKED_POOL", packed);
        Self([false, true].map(|packed| kernels.add(spec(packed).using::<ConvolveParams>())))
    }

    /// `heads` are those of q and k, and then all or none of v's.
    ///
    /// # Safety
    /// `params` must hold buffers of a frame.
    pub unsafe fn launch(&self, launcher: &mut Launcher, params: &ConvolveParams, heads: usize) -> Result {
        const { assert!(CONVOLVE_WARPS <= 2, "a block of q and k would reach into v") };
        let kernel = self.0[params.conv.pool.is_packed as usize];
        let grid = [params.slots.sequences as usize, heads.div_ceil(CONVOLVE_WARPS)];
        // SAFETY: the caller's promise.
        unsafe { launcher.launch_with(kernel, grid, 32 * CONVOLVE_WARPS, arguments!(params)) }
    }
}

/// Whether the kernels for any pool and for a packed one take it as packed. A whole model's pool is known beforehand.
fn packings(state: State) -> [bool; 2] {
    state.of_model.map_or([false, true], |model| [model.pools.conv.is_packed != 0; 2])
}

/// The kernels of kernels/delta_rule/step.cu.
pub struct Stepper {
    heads: usize,
    /// For any pool of the convolution, and for a packed one.
    whole: [Kernel; 2],
    /// The same, for a batch that leaves half of the GPU idle.
    split: Option<[Kernel; 2]>,
    /// Whether the clusters of those take a key head each, and so can store the convolution's state.
    clusters_key_heads: bool,
}

impl Stepper {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer, state: State, is_traced: bool) -> Self {
        let Layer { formats, heads, key, value, window, .. } = *layer;
        let pending = layer.most_records() * layer.record_floats() * size_of::<f32>();
        let staged = pending + window * (4 * (2 * key + value) + 2 * value + 8) + 2 * value + 128;
        // A cluster has at most eight blocks, and each needs a warp for q, one for k and one for v.
        let clusters_key_heads = layer.ratio() <= 4 && value >= 96;
        let mut step = |name, blocks, cluster| {
            let spec = KernelSpec::new(name, "delta_rule/step.cu", 2 * value / blocks, staged);
            let spec = specialise(layer, formats.half, spec)
                .clustered(cluster)
                .with_pending(&formats)
                .define("SPLIT", blocks)
                .define("TRACED", is_traced)
                .define("AHEAD", blocks_ahead(gpu, key * value))
                .define("STORES_VALUES", ConvStores::Values as i32)
                .define("STORES_ALL", ConvStores::All as i32);
            packings(state).map(|packed| kernels.add(spec.clone().define("PACKED_POOL", packed).using::<StepParams>()))
        };
        let whole = step("gdn_step", 1, 1);
        let split = (gpu.has_hopper_path() && !layer.clamp_norm)
            .then(|| step("gdn_split_step", 2, if clusters_key_heads { 2 * layer.ratio() } else { 2 }));
        Self { heads, whole, split, clusters_key_heads }
    }

    /// Returns what it stores of the convolution's state: as much as it can, if it `may_store`.
    ///
    /// # Safety
    /// `params` must hold buffers of a frame.
    pub unsafe fn launch(&self, launcher: &mut Launcher, params: &StepParams, may_store: bool) -> Result<ConvStores> {
        let heads = params.slots.sequences as usize * self.heads;
        let split = self.split.filter(|_| 2 * heads <= launcher.multiprocessors() && launcher.allows_large_clusters());
        let stores = match split {
            Some(_) if may_store && self.clusters_key_heads => ConvStores::All,
            None if may_store && params.snapshots.taken == 0 => ConvStores::Values,
            _ => ConvStores::Nothing,
        };
        let (kernels, blocks) = split.map_or((self.whole, heads), |split| (split, 2 * heads));
        let (kernel, number) = (kernels[params.conv.pool.is_packed as usize], stores as i32);
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(kernel, blocks, arguments!(params, &number)) }?;
        Ok(stores)
    }
}

pub fn window(b: &mut Builder, rule: DeltaRule, window: Option<Argument<Window>>) {
    let layer = rule.layer;
    rule.step(b).writes(window).launch(move |kernels, gpu| {
        let stepper = Stepper::new(kernels, gpu, &layer, rule.state, rule.trace.is_some());
        let convolver = rule.conv.filter(|_| rule.trace.is_none()).map(|_| Convolver::new(kernels, &layer, false));
        move |frame, launcher| {
            let step = rule.params(frame, window);
            let convolver = convolver.as_ref().filter(|_| step.advance != 0 || step.snapshots.taken != 0);
            // The step does not convolve an empty sequence, whose state must advance all the same.
            let misses_some = step.advance != 0 && (!step.slots.offsets.is_null() || step.slots.length == 0);
            // SAFETY: no sequence is longer than the layer's window.
            let stored = unsafe { stepper.launch(launcher, &step, convolver.is_some() && !misses_some) }?;
            let Some(convolver) = convolver.filter(|_| stored != ConvStores::All) else { return Ok(()) };
            let heads = 2 * layer.key_heads + if stored == ConvStores::Values { 0 } else { layer.heads };
            // SAFETY: it writes no results, and stores the states that the step has left alone once that has ended.
            unsafe { convolver.launch(launcher, &step.convolve_into(View::default()), heads) }
        }
    });
}

/// The kernel of kernels/delta_rule/commit.cu.
pub fn commit_spec(layer: &Layer) -> KernelSpec {
    let spec = KernelSpec::new("gdn_commit", "delta_rule/commit.cu", COMMIT_THREADS, 0);
    specialise(layer, layer.formats.half, spec).with_pending(&layer.formats).using::<CommitParams>()
}
