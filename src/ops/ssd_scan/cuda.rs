//! The Mamba-2 scan on CUDA: one kernel, with one more each for the convolution and the norm.

mod chunked;

pub use chunked::chunks;

use super::{Layer, Scan, SsdScan};
use crate::cuda::{Gpu, Half, KernelSpec};
use crate::ops::sequences::{CHUNK, Flush, Formats, Rows, Slots, State, View, blocks_ahead};
use crate::ops::windows::TraceRows;
use crate::ops::{Operand, Per};
use crate::program::{Builder, Frame, NewStep};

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
        .using::<TraceRows>()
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

/// One that includes kernels/ssd_scan/token.cuh.
fn token_spec(layer: &Layer, name: &'static str, file: &'static str, flush: bool) -> KernelSpec {
    let (slice, interval) = (slice_of(layer), layer.formats.write_interval);
    let is_small = layer.state <= 128 && slice <= 64;
    // Records cost each thread the same loads, however many channels it applies them to.
    let (rows, blocks) = match (is_small, interval) {
        (false, _) => (2, 1),
        (true, 1) => (2, 3),
        (true, _) => (4, 4),
    };
    let staged = interval * (layer.state.next_multiple_of(32) + slice + 4) * size_of::<f32>();
    spec(layer, name, file, 8 * slice / rows, staged)
        .with_pending(&layer.formats)
        .define("FLUSH", flush)
        .define("ROWS", rows)
        .define("BLOCKS_PER_SM", blocks)
        .define("MOST_RECORDS", most_records(layer))
        .define("RECORDS_BYTES", records_bytes(layer))
}

fn decode_spec(gpu: &Gpu, layer: &Layer, flush: bool) -> KernelSpec {
    let prefetches = layer.formats.write_interval > 1 && !flush;
    token_spec(layer, if flush { "ssd_flush" } else { "ssd_decode" }, "ssd_scan/decode.cu", flush)
        .define("AHEAD", if prefetches { blocks_ahead(gpu, slice_of(layer) * layer.state) } else { 0 })
}

fn norm_spec(layer: &Layer) -> KernelSpec {
    let width = layer.width() / layer.norm_groups;
    let warps = width.div_ceil(8 * 4 * 32);
    spec(layer, "ssd_norm", "ssd_scan/norm.cu", 32 * warps, warps * size_of::<f32>())
        .define("NORM_WIDTH", width)
        .define("GATE_AFTER_NORM", layer.gate_after_norm)
}

/// Records the stages around `middle`. The convolution writes x straight to the output, where the scan and the norm
/// work in place.
pub fn stages(b: &mut Builder, mut scan: SsdScan, middle: impl FnOnce(&mut Builder, SsdScan)) {
    let SsdScan { layer, state, conv, z, norm_weight, out, .. } = scan;
    if conv.is_none() && norm_weight.is_none() {
        return middle(b, scan);
    }
    let list = b.cut_into_pieces(state, |_| true);
    if let Some(conv) = conv {
        let [_, width, _] = layer.widths();
        let both = b.tensor(Per::Token, 2 * width, Operand::Half(layer.formats.half));
        let [keys, queries] = Rows::split(both, [width; 2]);
        scan.inputs = [out, keys, queries];
        b.convolve_pieces(list, conv, (state, layer.formats), scan.inputs, scan.trace);
    }
    middle(b, scan);
    if let Some(weight) = norm_weight {
        let blocks = move |slots: &Slots| (slots.length as usize).min(CHUNK) * layer.norm_groups;
        b.norm_pieces(list, [out, out, z], (weight, layer.epsilon), norm_spec(&layer), blocks);
    }
}

/// Of the scan's own kernel, which leaves the gate to a norm if there is one.
fn scan_params(scan: &SsdScan, frame: &Frame) -> Scan {
    let params = scan.params(frame);
    if scan.norm_weight.is_some() { Scan { z: View::default(), ..params } } else { params }
}

pub fn token(b: &mut Builder, scan: SsdScan) {
    decode(scan.step(b), scan.layer, false, move |frame| scan_params(&scan, frame));
}

pub fn window(b: &mut Builder, scan: SsdScan, window: usize) {
    // A block stages a window as it would the tokens of a write interval.
    let layer = Layer { formats: Formats { write_interval: window, ..scan.layer.formats }, ..scan.layer };
    scan.step(b).launch(move |kernels, _| {
        let kernel = kernels.add(token_spec(&layer, "ssd_window", "ssd_scan/window.cu", false));
        let slices = layer.width() / slice_of(&layer);
        move |frame, launcher| {
            // SAFETY: no sequence is longer than the window, and the trace has all the call's rows.
            unsafe { launcher.launch(kernel, frame.sequences * slices, arguments!(&scan_params(&scan, frame))) }
        }
    });
}

pub fn flush(b: &mut Builder, layer: Layer, state: State, flush: Flush) {
    decode(b.step().updates(state), layer, true, move |frame| {
        let (slots, pools) = state.get(frame);
        Scan::new(flush.slots(slots), &pools)
    });
}

fn decode(step: NewStep, layer: Layer, flush: bool, params: impl Fn(&Frame) -> Scan + Send + Sync + 'static) {
    step.launch(move |kernels, gpu| {
        let (kernel, slices) = (kernels.add(decode_spec(gpu, &layer, flush)), layer.width() / slice_of(&layer));
        // SAFETY: every sequence has one token, or none in a flush.
        move |frame, launcher| unsafe { launcher.launch(kernel, frame.sequences * slices, arguments!(&params(frame))) }
    });
}
