//! The Mamba-2 scan on CUDA: one kernel, with one more each for the convolution and the norm.

mod prefill;

use super::{Call, Layer, Scan};
use crate::cuda::params::Half;
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::ops::conv::CausalConv;
use crate::ops::sequences::copy_slots::SlotCopier;
use crate::ops::sequences::packing::WorkList;
use crate::ops::sequences::pieces::{Cutter, GatedNorm};
use crate::ops::sequences::slots::{CHUNK, View, blocks_ahead};
use prefill::Prefill;

/// How many of a head's channels a block carries.
fn slice_of(layer: &Layer) -> usize {
    // Two stages of a wider slice would not fit beside the widest B and C on the portable path.
    let widest = if layer.state > 192 { 64 } else { 80 };
    (16..=widest).rev().step_by(16).find(|&slice| layer.head.is_multiple_of(slice)).unwrap_or(16)
}

/// What kernels/ssd_scan/layer.cuh needs.
fn spec(layer: &Layer, name: &'static str, file: &'static str, threads: usize, shared_bytes: usize) -> KernelSpec {
    KernelSpec::new(name, file, threads, shared_bytes)
        .with_half(layer.formats.half)
        .with_slots(&layer.formats)
        .define("HEADS", layer.heads)
        .define("HEAD", layer.head)
        .define("STATE", layer.state)
        .define("GROUPS", layer.groups)
        .define("SLICE", slice_of(layer))
        .using::<Scan>()
}

/// The token that fills the interval needs no record, but an array needs an entry.
fn most_records(layer: &Layer) -> usize {
    (layer.formats.write_interval - 1).max(1)
}

/// Of `Records` in kernels/ssd_scan/decode.cu.
pub fn records_bytes(layer: &Layer) -> usize {
    let (slice, records) = (slice_of(layer), most_records(layer));
    let keys = layer.groups * records * layer.state * size_of::<Half>();
    layer.width() / slice * (16 + records * (slice * size_of::<Half>() + 16)) + keys
}

fn decode_spec(gpu: &Gpu, layer: &Layer, flush: bool) -> KernelSpec {
    let (slice, interval) = (slice_of(layer), layer.formats.write_interval);
    let is_small = layer.state <= 128 && slice <= 64;
    // Records cost each thread the same loads, however many channels it applies them to.
    let (rows, blocks) = match (is_small, interval) {
        (false, _) => (2, 1),
        (true, 1) => (2, 3),
        (true, _) => (4, 4),
    };
    let staged = interval * (layer.state.next_multiple_of(32) + slice + 4) * size_of::<f32>();
    spec(layer, if flush { "ssd_flush" } else { "ssd_decode" }, "ssd_scan/decode.cu", 8 * slice / rows, staged)
        .with_pending(&layer.formats)
        .define("FLUSH", flush)
        .define("ROWS", rows)
        .define("BLOCKS_PER_SM", blocks)
        .define("AHEAD", if interval > 1 && !flush { blocks_ahead(gpu, slice * layer.state) } else { 0 })
        .define("MOST_RECORDS", most_records(layer))
        .define("RECORDS_BYTES", records_bytes(layer))
}

/// The convolution writes x straight to the output, where the scan and the norm work in place.
pub struct Workspace {
    list: WorkList,
    /// B and C after the convolution.
    keys: Buffer<Half>,
    prefill: prefill::Workspace,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, layer: &Layer) -> Self {
        Self {
            list: Cutter::carve(arena, &layer.formats),
            keys: arena.take(layer.formats.max_tokens * (layer.channels() - layer.width())),
            prefill: prefill::Workspace::carve(arena, layer),
        }
    }
}

pub struct Plan {
    layer: Layer,
    cutter: Cutter,
    conv: CausalConv,
    prefill: Prefill,
    decode: Kernel,
    /// Where tokens can be pending.
    flush: Option<Kernel>,
    norm: Kernel,
    pub copier: SlotCopier,
}

/// Every launch needs all buffers to be device memory, within the capacities, that stays valid until the work is done.
impl Plan {
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let norm_width = layer.width() / layer.norm_groups;
        let spec = |name, file, threads, shared_bytes| spec(layer, name, file, threads, shared_bytes);
        let warps = norm_width.div_ceil(8 * 4 * 32);
        let norm = spec("ssd_norm", "ssd_scan/norm.cu", 32 * warps, warps * size_of::<f32>());
        Self {
            layer: *layer,
            copier: SlotCopier::new(kernels),
            cutter: Cutter::new(kernels),
            conv: CausalConv::new(kernels, &layer.formats),
            prefill: Prefill::new(kernels, gpu, layer),
            decode: kernels.add(decode_spec(gpu, layer, false)),
            flush: (layer.formats.write_interval > 1).then(|| kernels.add(decode_spec(gpu, layer, true))),
            norm: kernels.add(
                norm.define("NORM_WIDTH", norm_width)
                    .define("GATE_AFTER_NORM", layer.gate_after_norm)
                    .using::<GatedNorm>(),
            ),
        }
    }

    unsafe fn by_slice(&self, launcher: &mut Launcher, kernel: Kernel, scan: &Scan) -> Result {
        let blocks = scan.slots.sequences as usize * self.layer.width() / slice_of(&self.layer);
        // SAFETY: the caller's promise.
        unsafe { launcher.launch(kernel, blocks, arguments!(scan)) }
    }

    pub unsafe fn flush(&self, launcher: &mut Launcher, scan: &Scan) -> Result {
        // SAFETY: the caller's promise.
        self.flush.map_or(Ok(()), |kernel| unsafe { self.by_slice(launcher, kernel, scan) })
    }

    pub unsafe fn run(&self, launcher: &mut Launcher, workspace: &Workspace, call: &Call, decode: bool) -> Result {
        let (layer, has_norm) = (&self.layer, !call.norm_weight.is_null());
        let (mut scan, Scan { slots, out, z, .. }) = (call.scan, call.scan);
        let length = slots.length as usize;
        launcher.start_early();
        // SAFETY: the caller's promise; the workspace was carved for these capacities. Every kernel waits first.
        unsafe {
            if !decode {
                self.flush(launcher, &scan.flush_before())?;
            }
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
                self.by_slice(launcher, self.decode, &scan)?;
            } else {
                let follows_another = call.conv.is_some() || has_norm || self.flush.is_some();
                self.prefill.launch(launcher, &workspace.prefill, &scan, follows_another)?;
            }
            if has_norm {
                let params = GatedNorm { slots, pieces, out, z, weight: call.norm_weight, epsilon: layer.epsilon };
                launcher.launch(self.norm, count * length.min(CHUNK) * layer.norm_groups, arguments!(&params))?;
            }
        }
        Ok(())
    }
}
