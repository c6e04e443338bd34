//! The Mamba-2 scan on CUDA: one kernel, with one more each for the convolution and the norm.

use super::{Call, Layer, Scan};
use crate::cuda::params::{Half, Ptr};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::error::Result;
use crate::memory::{Arena, Buffer};
use crate::ops::conv::CausalConv;
use crate::ops::copy_slots::SlotCopier;
use crate::ops::packing::WorkList;
use crate::ops::pieces::{Cutter, GatedNorm};
use crate::ops::slots::{CHUNK, TILE_ALIGNMENT, TRIANGLE_BYTES, View, tile_bytes, wgmma_scan};

/// About as many blocks of the scan as a large GPU runs at once.
const ENOUGH_BLOCKS: usize = 256;
/// What the scan keeps in shared memory beside its stages (`Shared` in kernels/ssd/scan.cu).
const FACTORS_BYTES: usize =
    TILE_ALIGNMENT + (2 * TRIANGLE_BYTES + 3 * 4 * CHUNK * size_of::<f32>()).next_multiple_of(TILE_ALIGNMENT);

device_struct! {
    struct ScanParams {
        scan: Scan,
        summaries: Ptr<f32>,
        /// How many this launch covers for each sequence.
        segments: i32,
    }
}

/// How the scan divides a sequence. It depends on the shape alone, so a sequence's bits do not depend on its batch.
#[derive(Clone, Copy)]
struct Division {
    /// How many of a head's channels a block carries.
    slice: usize,
    /// The most segments. Cutting costs half as much work again, so it is only for a sequence that would leave most
    /// of the GPU idle.
    segments: usize,
    /// The fewest tokens in a segment: enough for its summary to take half the room of its x.
    least_segment: usize,
}

impl Division {
    fn of(layer: &Layer) -> Self {
        // Two stages of a wider slice would not fit beside the widest B and C on the portable path.
        let widest = if layer.state > 192 { 64 } else { 80 };
        let slice = (16..=widest).rev().step_by(16).find(|&slice| layer.head.is_multiple_of(slice)).unwrap_or(16);
        let segments = ENOUGH_BLOCKS / (layer.width() / slice);
        Self {
            slice,
            segments: if segments > 4 { segments.min(32) } else { 1 },
            least_segment: 4 * layer.state.max(64),
        }
    }
}

/// The convolution writes x straight to the output, where the scan and the norm work in place.
pub struct Workspace {
    list: WorkList,
    /// B and C after the convolution.
    keys: Buffer<Half>,
    summaries: Buffer<f32>,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, layer: &Layer) -> Self {
        let (division, tokens) = (Division::of(layer), layer.formats.max_tokens);
        let summaries = if division.segments > 1 { tokens / division.least_segment } else { 0 };
        Self {
            list: Cutter::carve(arena, &layer.formats),
            keys: arena.take(tokens * (layer.channels() - layer.width())),
            summaries: arena.take(summaries * layer.width() * (layer.state + 2)),
        }
    }
}

pub struct Plan {
    layer: Layer,
    cutter: Cutter,
    conv: CausalConv,
    first_pass: Kernel,
    /// Takes its place where no two blocks need share a multiprocessor.
    roomy_pass: Option<Kernel>,
    second_pass: Option<Kernel>,
    decode: Kernel,
    norm: Kernel,
    pub copier: SlotCopier,
}

impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let (division, norm_width) = (Division::of(layer), layer.width() / layer.norm_groups);
        let spec = |name, file, threads, shared_bytes| {
            KernelSpec::new(name, file, threads, shared_bytes)
                .with_half(layer.formats.half)
                .with_slots(&layer.formats)
                .define("HEADS", layer.heads)
                .define("HEAD", layer.head)
                .define("STATE", layer.state)
                .define("GROUPS", layer.groups)
                .define("SLICE", division.slice)
                .using::<Scan>()
        };
        let stage = 2 * tile_bytes(layer.state) + tile_bytes(division.slice);
        let stages = (gpu.shared_bytes.saturating_sub(FACTORS_BYTES) / stage).clamp(2, 4);
        let wgmma = wgmma_scan(gpu, division.slice, layer.state);
        let pass = |name, first: bool, movers: bool| {
            let helpers = if movers { 256 } else { 128 };
            spec(name, "ssd/scan.cu", 2 * division.slice + helpers, stages * stage + FACTORS_BYTES)
                .define("WGMMA_SCAN", u8::from(wgmma))
                .define("MOVERS", u8::from(movers))
                .define("STAGES", stages)
                .define("SEGMENTS", division.segments)
                .define("LEAST_SEGMENT", division.least_segment)
                .define("FIRST_PASS", first)
                .using::<ScanParams>()
        };
        let warps = norm_width.div_ceil(8 * 4 * 32);
        let norm = spec("ssd_norm", "ssd/norm.cu", 32 * warps, warps * size_of::<f32>());
        Self {
            layer: *layer,
            copier: SlotCopier::new(kernels),
            cutter: Cutter::new(kernels),
            conv: CausalConv::new(kernels, &layer.formats),
            first_pass: kernels.add(pass("ssd_scan", true, false)),
            // A larger state leaves no registers for the movers.
            roomy_pass: (wgmma && layer.state <= 128).then(|| kernels.add(pass("ssd_scan_roomy", true, true))),
            second_pass: (division.segments > 1).then(|| kernels.add(pass("ssd_scan_segments", false, false))),
            decode: kernels.add(spec("ssd_decode", "ssd/decode.cu", 4 * division.slice, 0)),
            norm: kernels.add(
                norm.define("NORM_WIDTH", norm_width)
                    .define("GATE_AFTER_NORM", layer.gate_after_norm)
                    .using::<GatedNorm>(),
            ),
        }
    }

    /// # Safety
    /// All buffers must be device memory, within the capacities, that stays valid until the work is done.
    pub unsafe fn run(&self, launcher: &mut Launcher, workspace: &Workspace, call: &Call, decode: bool) -> Result {
        let (layer, division, has_norm) = (&self.layer, Division::of(&self.layer), !call.norm_weight.is_null());
        let (mut scan, Scan { slots, out, z, .. }) = (call.scan, call.scan);
        let (blocks, length) = (slots.sequences as usize * layer.width() / division.slice, slots.length as usize);
        launcher.start_early();
        // SAFETY: the caller's promise; the workspace was carved for these capacities. Every kernel waits first.
        unsafe {
            let (pieces, count) = match call.conv.is_some() || has_norm {
                true => self.cutter.launch(launcher, &slots, workspace.list)?,
                false => Default::default(),
            };
            if let Some(conv) = call.conv {
                let b = View::packed(workspace.keys, layer.channels() - layer.width());
                (scan.x, scan.b, scan.c) = (out, b, b.shifted(layer.groups * layer.state, size_of::<Half>()));
                self.conv.launch(launcher, slots, (pieces, count), conv, [scan.x, scan.b, scan.c])?;
            }
            if has_norm {
                scan.z = View::default();
            }
            if decode {
                launcher.launch(self.decode, blocks, arguments!(&scan))?;
            } else {
                // The first pass leaves out a sequence's last segment, unless that is its only one, and the second its first.
                let later = length.div_ceil(division.least_segment).clamp(1, division.segments) - 1;
                let roomy = self.roomy_pass.filter(|_| blocks * later.max(1) <= launcher.multiprocessors());
                for (pass, segments) in [(roomy.or(Some(self.first_pass)), later.max(1)), (self.second_pass, later)] {
                    let params = ScanParams { scan, summaries: workspace.summaries.into(), segments: segments as i32 };
                    if call.conv.is_some() || has_norm {
                        launcher.spread_next();
                    }
                    pass.map_or(Ok(()), |pass| launcher.launch(pass, blocks * segments, arguments!(&params)))?;
                }
            }
            if has_norm {
                let params = GatedNorm { slots, pieces, out, z, weight: call.norm_weight, epsilon: layer.epsilon };
                launcher.launch(self.norm, count * length.min(CHUNK) * layer.norm_groups, arguments!(&params))?;
            }
        }
        Ok(())
    }
}
