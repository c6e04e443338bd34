//! Gated DeltaNet's prefill on CUDA, in four kernels: the convolution, the chunks' factors, the scan and the norm.

use super::spec;
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, Kernels, Launcher};
use crate::error::Result;
use crate::gdn::{Gates, Layer, Rule, StepParams};
use crate::memory::{Arena, Buffer};
use crate::ops::HalfType;
use crate::ops::conv::CausalConv;
use crate::ops::packing::WorkList;
use crate::ops::pieces::{Cutter, GatedNorm, Pieces, most_pieces};
use crate::ops::slots::{CHUNK, Slots, TILE_ALIGNMENT, TRIANGLE_BYTES, View, tile_bytes, wgmma_scan};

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

pub struct Prefill {
    layer: Layer,
    cutter: Cutter,
    conv: CausalConv,
    prepare: Kernel,
    scan: Kernel,
    /// How many values a block of the scan carries.
    slice: usize,
    norm: Kernel,
}

/// Every launch needs all buffers to be device memory, within the capacities, that stays valid until the work is done.
impl Prefill {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let Layer { formats, key, value, .. } = *layer;
        let spec = |name, file, half, threads, shared_bytes| {
            spec(layer, name, file, half, threads, shared_bytes).define("PREPARED_BYTES", prepared_bytes(layer))
        };
        let scratch = TILE_ALIGNMENT
            + 2 * tile_bytes(key)
            + (4 * CHUNK * (CHUNK + 4 + 24 + 4 * (CHUNK + 8))).next_multiple_of(TILE_ALIGNMENT);
        let slice = if value.is_multiple_of(64) { 64 } else { 32 };
        let stage = 2 * tile_bytes(key) + tile_bytes(slice) + FACTORS_BYTES.next_multiple_of(TILE_ALIGNMENT);
        // Three stages cover the memory's latency, and leave room for a second block.
        let stages = (gpu.shared_bytes.saturating_sub(TILE_ALIGNMENT) / stage).clamp(2, 3);
        let scan = spec("gdn_scan", "gdn/scan.cu", HalfType::F16, 2 * slice + 64, stages * stage + TILE_ALIGNMENT);
        Self {
            layer: *layer,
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
