//! Gated DeltaNet's prefill on CUDA, in three steps: the convolution, the delta rule and the norm.

use super::spec;
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::gdn::{Gates, Layer, Rule, StepParams};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::ops::HalfType;
use crate::ops::conv::CausalConv;
use crate::ops::pipeline::{Pipeline, RowMaps, SIGNAL_BYTES, SLICE};
use crate::ops::sequences::packing::WorkList;
use crate::ops::sequences::pieces::{Cutter, GatedNorm, Pieces, most_pieces};
use crate::ops::sequences::slots::{CHUNK, Slots, TILE_ALIGNMENT, TRIANGLE_BYTES, View, tile_bytes, wgmma_scan};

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

/// What kernels/delta_rule/chunk.cuh needs.
fn chunk_spec(
    layer: &Layer,
    name: &'static str,
    file: &'static str,
    threads: usize,
    shared_bytes: usize,
) -> KernelSpec {
    spec(layer, name, file, HalfType::F16, threads, shared_bytes)
        .define("PREPARED_BYTES", prepared_bytes(layer))
        .using::<Carried>()
}

fn pipeline_spec(layer: &Layer, carriers: usize) -> KernelSpec {
    // How many turns ahead a helper loads: as far as shared memory allows.
    let ahead = if carriers == 1 { 3 } else { 2 };
    // What one helper has of `Shared` in kernels/delta_rule/scan_sm90.cu.
    let tiles = (ahead + 1) * 2 * tile_bytes(layer.key) + (ahead + 2) * carriers * tile_bytes(SLICE);
    let factors = 2 * 2 * TRIANGLE_BYTES + (4 * 4 * CHUNK + 16 * 2 * 20) * size_of::<f32>();
    let shared_bytes = HELPERS * (tiles + factors) + SIGNAL_BYTES + TILE_ALIGNMENT;
    let name = if carriers == 1 { "gdn_pipeline" } else { "gdn_paired_pipeline" };
    chunk_spec(layer, name, "delta_rule/scan_sm90.cu", 128 * (carriers + HELPERS), shared_bytes)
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
        let prepare = chunk_spec(layer, "gdn_prepare", "delta_rule/prepare.cu", 128, scratch).using::<PrepareParams>();
        let slice = if value.is_multiple_of(64) { 64 } else { 32 };
        let stage = 2 * tile_bytes(key) + tile_bytes(slice) + FACTORS_BYTES.next_multiple_of(TILE_ALIGNMENT);
        // Three stages cover the memory's latency, and leave room for a second block.
        let stages = (gpu.shared_bytes.saturating_sub(TILE_ALIGNMENT) / stage).clamp(2, 3);
        let scan = chunk_spec(layer, "gdn_scan", "delta_rule/scan.cu", 2 * slice + 64, stages * stage + TILE_ALIGNMENT)
            .define("WGMMA_SCAN", u8::from(wgmma_scan(gpu, slice, key)))
            .define("SLICE", slice)
            .define("STAGES", stages)
            .using::<ScanParams>();
        Self::TwoPasses { prepare: kernels.add(prepare), scan: kernels.add(scan), slice }
    }
}

pub struct Prefill {
    layer: Layer,
    cutter: Cutter,
    conv: CausalConv,
    method: Method,
    norm: Kernel,
}

/// Every launch needs all buffers to be device memory, within the capacities, that stays valid until the work is done.
impl Prefill {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        Self {
            layer: *layer,
            cutter: Cutter::new(kernels),
            conv: CausalConv::new(kernels, &layer.formats),
            method: Method::new(kernels, gpu, layer),
            norm: kernels
                .add(spec(layer, "gdn_norm", "delta_rule/norm.cu", layer.formats.half, 256, 0).using::<GatedNorm>()),
        }
    }

    pub unsafe fn run(&self, launcher: &mut Launcher, workspace: &Workspace, step: &StepParams) -> Result {
        let StepParams { slots, states, state_stride, records, gates, z, out, .. } = *step;
        let [_, keys, width] = self.layer.firsts();
        let q = View::packed(workspace.qk, width);
        let qkv = [q, q.shifted(keys, size_of::<Half>()), out];
        // SAFETY: the caller's promise; the workspace was carved for these capacities.
        unsafe {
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
            let pieces = match self.method {
                Method::Pipeline(_) => Default::default(),
                Method::TwoPasses { .. } => self.cutter.launch(launcher, &rule.slots, workspace.list)?,
            };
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
        let Rule { slots, states, state_stride, qkv: [q, k, v], normalise, gates, out } = *rule;
        let carried = Carried { slots, states, state_stride, records };
        let (keys, values) = (self.layer.key_heads * self.layer.key, self.layer.heads * self.layer.value);
        let (channels, normalise) = (slots.sequences as usize * values, normalise.into());
        match self.method {
            Method::Pipeline(pipeline) => {
                let views = RowMaps::new([(q, keys), (k, keys), (v, values), (out, values)], &slots, CHUNK)?;
                let params = PipelineParams { views, carried, gates, normalise };
                let (kernel, blocks) = pipeline.choose(launcher, channels);
                // SAFETY: the caller's promise. The maps cover just the rows of the call's views.
                unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }
            }
            Method::TwoPasses { prepare, scan, slice } => {
                let prepared = workspace.prepared.into();
                let first = PrepareParams { slots, pieces, qk: [q, k], gates, prepared, normalise };
                // SAFETY: the caller's promise. The scan reads only the chunks that the first pass has prepared.
                unsafe {
                    launcher.launch(prepare, count * self.layer.key_heads, arguments!(&first))?;
                    launcher.spread_next();
                    launcher.launch(scan, channels / slice, arguments!(&ScanParams { carried, v, out, prepared }))
                }
            }
        }
    }
}
