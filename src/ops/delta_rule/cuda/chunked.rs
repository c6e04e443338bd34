//! The delta rule in chunks on CUDA. The convolution and the norm are kernels of their own.

use super::specialise;
use crate::cuda::{Gpu, Half, Kernel, KernelSpec, Kernels, Ptr};
use crate::ops::delta_rule::{DeltaRule, Gates, Layer, StepParams};
use crate::ops::sequences::{
    CHUNK, PieceList, Pieces, Pipeline, RowMaps, Rows, SIGNAL_BYTES, SLICE, Slots, TILE_ALIGNMENT, TRIANGLE_BYTES,
    View, most_pieces, tile_bytes, wgmma_scan,
};
use crate::ops::{HalfType, Operand, Per};
use crate::program::Builder;

/// Warpgroups that take a pipeline's chunks in turn.
const HELPERS: usize = 2;
/// Of `Factors` in kernels/delta_rule/chunk.cuh.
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
    struct Carried {
        slots: Slots,
        states: Ptr<u8>,
        state_stride: i64,
        records: Ptr<u8>,
    }
}

device_struct! {
    struct ScanParams {
        carried: Carried,
        v: View,
        out: View,
        prepared: Ptr<u8>,
    }
}

device_struct! {
    struct PipelineParams {
        /// Of q, k, v and the output.
        views: RowMaps,
        carried: Carried,
        gates: Gates,
        normalise: i32,
    }
}

/// Of `Prepared` in kernels/delta_rule/chunk.cuh.
fn prepared_bytes(layer: &Layer) -> usize {
    CHUNK * layer.firsts()[2] * size_of::<Half>() + layer.heads * FACTORS_BYTES
}

/// What kernels/delta_rule/chunk.cuh needs.
fn chunk_spec(layer: &Layer, spec: KernelSpec) -> KernelSpec {
    specialise(layer, HalfType::F16, spec).define("PREPARED_BYTES", prepared_bytes(layer)).using::<Carried>()
}

fn pipeline_spec(layer: &Layer, carriers: usize) -> KernelSpec {
    // How many turns ahead a helper loads: as far as shared memory allows.
    let ahead = if carriers == 1 { 3 } else { 2 };
    // What one helper has of `Shared` in kernels/delta_rule/scan_sm90.cu.
    let tiles = (ahead + 1) * 2 * tile_bytes(layer.key) + (ahead + 2) * carriers * tile_bytes(SLICE);
    let factors = 2 * 2 * TRIANGLE_BYTES + (4 * 4 * CHUNK + 16 * 2 * 20) * size_of::<f32>();
    let shared_bytes = HELPERS * (tiles + factors) + SIGNAL_BYTES + TILE_ALIGNMENT;
    let name = if carriers == 1 { "gdn_pipeline" } else { "gdn_paired_pipeline" };
    chunk_spec(layer, KernelSpec::new(name, "delta_rule/scan_sm90.cu", 128 * (carriers + HELPERS), shared_bytes))
        .define("WGMMA_SCAN", 1)
        .define("SLICE", SLICE)
        .define("CARRIERS", carriers)
        .define("HELPERS", HELPERS)
        .define("AHEAD", ahead)
        .using::<RowMaps>()
        .using::<PipelineParams>()
}

/// The kernels of the delta rule.
enum Method {
    Pipeline(Pipeline),
    /// For any GPU and shape. A block of the scan carries `slice` values.
    TwoPasses {
        prepare: Kernel,
        scan: Kernel,
        slice: usize,
    },
}

impl Method {
    fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let Layer { key, value, .. } = *layer;
        if let Some(pipeline) = Pipeline::new(gpu, key, value, |carriers| kernels.add(pipeline_spec(layer, carriers))) {
            return Self::Pipeline(pipeline);
        }
        let scratch = TILE_ALIGNMENT
            + 2 * tile_bytes(key)
            + (4 * CHUNK * (CHUNK + 4 + 24 + 4 * (CHUNK + 8))).next_multiple_of(TILE_ALIGNMENT);
        let prepare = chunk_spec(layer, KernelSpec::new("gdn_prepare", "delta_rule/prepare.cu", 128, scratch));
        let slice = if value.is_multiple_of(64) { 64 } else { 32 };
        let stage = 2 * tile_bytes(key) + tile_bytes(slice) + FACTORS_BYTES.next_multiple_of(TILE_ALIGNMENT);
        // Three stages cover the memory's latency, and leave room for a second block.
        let stages = (gpu.shared_bytes.saturating_sub(TILE_ALIGNMENT) / stage).clamp(2, 3);
        let scan = KernelSpec::new("gdn_scan", "delta_rule/scan.cu", 2 * slice + 64, stages * stage + TILE_ALIGNMENT);
        let scan = chunk_spec(layer, scan)
            .define("WGMMA_SCAN", u8::from(wgmma_scan(gpu, slice, key)))
            .define("SLICE", slice)
            .define("STAGES", stages)
            .using::<ScanParams>();
        Self::TwoPasses { prepare: kernels.add(prepare.using::<PrepareParams>()), scan: kernels.add(scan), slice }
    }
}

/// The convolution writes v straight to the output, where the scan and the norm work in place, unless the norm
/// has to move the heads.
pub fn chunks(b: &mut Builder, rule: DeltaRule) {
    let DeltaRule { layer, state, mut qkv, conv, norm, out, .. } = rule;
    let moved = || Rows::Tensor(b.tensor(Per::Token, layer.heads * layer.value, Operand::Half(layer.formats.half)));
    let scanned = layer.tiles_output.then(moved).unwrap_or(out);
    let has_stages = conv.is_some() || norm.is_some();
    let list = b.cut_into_pieces(state, move |gpu| has_stages || !Pipeline::suits(gpu, layer.key, layer.value));
    if let Some(conv) = conv {
        let [keys, ..] = layer.widths();
        let [q, k] = Rows::split(b.tensor(Per::Token, 2 * keys, Operand::Half(layer.formats.half)), [keys; 2]);
        qkv = [q, k, scanned];
        b.convolve_pieces(list, conv, (state, layer.formats), qkv, None);
    }
    scan(b, list, DeltaRule { qkv, conv: None, norm: None, out: scanned, ..rule });
    if let Some((z, weight)) = norm {
        let spec = specialise(&layer, layer.formats.half, KernelSpec::new("gdn_norm", "delta_rule/norm.cu", 256, 0));
        b.norm_pieces(list, [scanned, out, z], (weight, layer.epsilon), spec, move |_| layer.heads);
    }
}

fn scan(b: &mut Builder, list: PieceList, rule: DeltaRule) {
    let layer = rule.layer;
    let prepared = b.value(most_pieces(b.capacity.tokens, b.capacity.sequences) * prepared_bytes(&layer));
    rule.step(b).reads(list).writes(prepared).launch(move |kernels, gpu| {
        let method = Method::new(kernels, gpu, &layer);
        move |frame, launcher| {
            let StepParams { slots, states, state_stride, records, qkv: [q, k, v], gates, out, .. } =
                rule.params(frame, None);
            let carried = Carried { slots, states, state_stride, records };
            let [keys, _, values] = layer.widths();
            let (channels, normalise) = (frame.sequences * values, rule.normalise.into());
            match method {
                Method::Pipeline(pipeline) => {
                    let views = RowMaps::new([(q, keys), (k, keys), (v, values), (out, values)], &slots, CHUNK)?;
                    let params = PipelineParams { views, carried, gates, normalise };
                    let (kernel, blocks) = pipeline.choose(launcher, channels);
                    // SAFETY: the maps cover just the rows of the call's views.
                    unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
                }
                Method::TwoPasses { prepare, scan, slice } => {
                    let (_, pieces, count) = list.get(frame);
                    let prepared = frame.ptr(prepared);
                    let first = PrepareParams { slots, pieces, qk: [q, k], gates, prepared, normalise };
                    // SAFETY: there is room for every piece, and the scan reads only those that have been prepared.
                    unsafe {
                        launcher.launch(prepare, count * layer.key_heads, arguments!(&first))?;
                        launcher.spread_next();
                        launcher.launch(scan, channels / slice, arguments!(&ScanParams { carried, v, out, prepared }))
                    }
                }
            }
        }
    });
}
