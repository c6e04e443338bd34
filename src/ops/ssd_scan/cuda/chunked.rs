//! The chunked Mamba-2 scan on CUDA.

use super::{scan_params, slice_of, spec};
use crate::cuda::{Gpu, Kernel, KernelSpec, Kernels, Launcher, Ptr};
use crate::host::Result;
use crate::ops::sequences::{
    CHUNK, Pipeline, RowMaps, SIGNAL_BYTES, SLICE, TILE_ALIGNMENT, TRIANGLE_BYTES, tile_bytes, wgmma_scan,
};
use crate::ops::ssd_scan::{Layer, Scan, SsdScan};
use crate::program::Builder;

/// About as many blocks of the scan as a large GPU runs at once.
const ENOUGH_BLOCKS: usize = 256;
/// What the scan keeps in shared memory beside its stages (`Shared` in kernels/ssd_scan/scan.cu).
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

device_struct! {
    struct PipelineParams {
        /// Of x, B, C and the output.
        views: RowMaps,
        pass: ScanParams,
        is_first: i32,
    }
}

/// The pipeline's chunks are twice as long.
const PIPELINE_CHUNK: usize = 2 * CHUNK;

/// What kernels/ssd_scan/chunk.cuh needs.
fn chunk_spec(
    layer: &Layer,
    name: &'static str,
    file: &'static str,
    threads: usize,
    shared_bytes: usize,
) -> KernelSpec {
    let division = Division::of(layer);
    spec(layer, name, file, threads, shared_bytes)
        .define("SEGMENTS", division.segments)
        .define("LEAST_SEGMENT", division.least_segment)
        .using::<ScanParams>()
}

fn pipeline_spec(gpu: &Gpu, layer: &Layer, carriers: usize) -> KernelSpec {
    // Of `Stage` and `Shared` in kernels/ssd_scan/scan_sm90.cu.
    let (tile, decays) = (2 * tile_bytes(SLICE), 4 * PIPELINE_CHUNK * size_of::<f32>());
    let stage = 4 * tile_bytes(layer.state) + carriers * (tile + decays);
    let rest = 3 * carriers * tile + SIGNAL_BYTES + TILE_ALIGNMENT;
    let stages = ((gpu.shared_bytes - rest) / stage).min(4);
    let name = if carriers == 1 { "ssd_pipeline" } else { "ssd_paired_pipeline" };
    chunk_spec(layer, name, "ssd_scan/scan_sm90.cu", 128 * (carriers + 2), stages * stage + rest)
        .define("WGMMA_SCAN", 1)
        .define("CARRIERS", carriers)
        .define("STAGES", stages)
        .using::<RowMaps>()
        .using::<PipelineParams>()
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
        let slice = slice_of(layer);
        let segments = ENOUGH_BLOCKS / (layer.width() / slice);
        Self {
            slice,
            segments: if segments > 4 { segments.min(32) } else { 1 },
            least_segment: 4 * layer.state.max(64),
        }
    }
}

pub fn chunks(b: &mut Builder, scan: SsdScan) {
    let (layer, division) = (scan.layer, Division::of(&scan.layer));
    let segments = if division.segments > 1 { b.capacity.tokens / division.least_segment } else { 0 };
    let summaries = b.value(segments * layer.width() * (layer.state + 2));
    let follows = scan.conv.is_some() || scan.norm_weight.is_some() || layer.formats.write_interval > 1;
    scan.step(b).writes(summaries).launch(move |kernels, gpu| {
        let passes = Passes::new(kernels, gpu, &layer);
        // SAFETY: there is a summary for each of the shortest segments that the capacity holds.
        move |frame, launcher| unsafe {
            passes.launch(launcher, &scan_params(&scan, frame), frame.ptr(summaries), follows)
        }
    });
}

struct Passes {
    layer: Layer,
    /// Takes the place of the others, except in calls with a gate.
    pipeline: Option<Pipeline>,
    first_pass: Kernel,
    /// Takes its place where no two blocks need share a multiprocessor.
    roomy_pass: Option<Kernel>,
    second_pass: Option<Kernel>,
}

impl Passes {
    fn new(kernels: &mut Kernels, gpu: &Gpu, layer: &Layer) -> Self {
        let division = Division::of(layer);
        let stage = 2 * tile_bytes(layer.state) + tile_bytes(division.slice);
        let stages = (gpu.shared_bytes.saturating_sub(FACTORS_BYTES) / stage).clamp(2, 4);
        let wgmma = wgmma_scan(gpu, division.slice, layer.state);
        let pass = |name, first: bool, movers: bool| {
            let helpers = if movers { 256 } else { 128 };
            chunk_spec(layer, name, "ssd_scan/scan.cu", 2 * division.slice + helpers, stages * stage + FACTORS_BYTES)
                .define("WGMMA_SCAN", u8::from(wgmma))
                .define("MOVERS", u8::from(movers))
                .define("STAGES", stages)
                .define("FIRST_PASS", first)
        };
        let pipeline = |carriers| kernels.add(pipeline_spec(gpu, layer, carriers));
        Self {
            layer: *layer,
            pipeline: (division.slice == SLICE)
                .then(|| Pipeline::new(gpu, layer.state, layer.width() / layer.groups, pipeline))
                .flatten(),
            first_pass: kernels.add(pass("ssd_scan", true, false)),
            // A larger state leaves no registers for the movers.
            roomy_pass: (wgmma && layer.state <= 128).then(|| kernels.add(pass("ssd_scan_roomy", true, true))),
            second_pass: (division.segments > 1).then(|| kernels.add(pass("ssd_scan_segments", false, false))),
        }
    }

    /// `follows` says whether another kernel of this call may come before it.
    ///
    /// # Safety
    /// `scan` must hold buffers of a frame, and `summaries` have room for its segments.
    unsafe fn launch(&self, launcher: &mut Launcher, scan: &Scan, summaries: Ptr<f32>, follows: bool) -> Result {
        let (division, length) = (Division::of(&self.layer), scan.slots.length as usize);
        let [width, keys, _] = self.layer.widths();
        // The first pass leaves out a sequence's last segment, unless that is its only one, and the second its first.
        let later = length.div_ceil(division.least_segment).clamp(1, division.segments) - 1;
        for (is_first, segments) in [(true, later.max(1)), (false, later)] {
            let channels = scan.slots.sequences as usize * segments * width;
            let pass = ScanParams { scan: *scan, summaries, segments: segments as i32 };
            if channels == 0 {
                break;
            } else if let Some(pipeline) = self.pipeline.filter(|_| scan.z.base.is_null()) {
                let views = [(scan.x, width), (scan.b, keys), (scan.c, keys), (scan.out, width)];
                let views = RowMaps::new(views, &scan.slots, PIPELINE_CHUNK)?;
                let params = PipelineParams { views, pass, is_first: is_first.into() };
                let (kernel, blocks) = pipeline.choose(launcher, channels);
                // SAFETY: the caller's promise. The maps cover just the rows of the call's views.
                unsafe { launcher.launch(kernel, blocks, arguments!(&params)) }?;
            } else {
                let blocks = channels / division.slice;
                let roomy = self.roomy_pass.filter(|_| blocks <= launcher.multiprocessors());
                let kernel = self.second_pass.filter(|_| !is_first).or(roomy).unwrap_or(self.first_pass);
                if follows {
                    launcher.spread_next();
                }
                // SAFETY: the caller's promise.
                unsafe { launcher.launch(kernel, blocks, arguments!(&pass)) }?;
            }
        }
        Ok(())
    }
}
