//! The 8-bit attention of kernels/attention/attention8.cuh.

use super::Destination;
use crate::cuda::{Half, KernelSpec, Ptr};
use crate::ops::linear::lent::{HEAD, Qkv};
use crate::ops::{HalfType, Quantised};
use crate::program::{Builder, Capacity};

const TILE: usize = 128;
const QUERY_TILE_BYTES: usize = TILE * (HEAD + size_of::<f32>());
const KEY_TILE_BYTES: usize = TILE * (2 * HEAD + 8);
const HOPPER_STAGES: usize = 4;

device_struct! {
    struct Attention8Params {
        qkv: Ptr<Half>,
        queries: Ptr<u8>,
        keys: Ptr<u8>,
        out: Ptr<Half>,
        /// The product's count of strips, which is complete at `ready_at`.
        ready: Ptr<i32>,
        out_stride: i64,
        ready_at: i32,
        sequences: i32,
        length: i32,
        heads: i32,
    }
}

/// For heads of 128 channels. One kernel rounds q, k and v into tiles, of which each sequence takes whole ones. It runs
/// beside the end of the product that makes them, whose count of strips tells it when they are all in memory.
pub fn attend(b: &mut Builder, qkv: Qkv, heads: usize, joined: impl Destination) {
    let Capacity { tokens, sequences } = b.capacity;
    let most_tiles = heads * ((tokens + sequences.min(tokens) * (TILE - 1)) / TILE);
    let [queries, keys] = [QUERY_TILE_BYTES, KEY_TILE_BYTES].map(|bytes| b.value::<u8>(most_tiles * bytes));
    qkv.is_watched.get_or_init(|| ());
    let step = b.step().reads(qkv.rows).reads(qkv.stored_strips).writes_early([queries, keys]);
    step.writes(joined.attended_places()).launch(move |kernels, gpu| {
        let (hopper, strips) = (gpu.has_hopper_path(), (qkv.strips)(gpu));
        let [quantise, attend] = specs(hopper, qkv.rows.half_type()).map(|spec| kernels.add(spec));
        move |frame, launcher| {
            let (length, out) = (frame.tokens / frame.sequences, joined.attended(frame));
            let tiles = frame.sequences * heads * length.div_ceil(TILE);
            let params = Attention8Params {
                qkv: frame.ptr(qkv.rows.values.cast()),
                queries: frame.get(queries).part(0, tiles * QUERY_TILE_BYTES).into(),
                keys: frame.get(keys).part(0, tiles * KEY_TILE_BYTES).into(),
                out: frame.ptr(out.values.cast()),
                ready: frame.ptr(qkv.stored_strips),
                out_stride: out.stride as i64,
                ready_at: strips(frame) as i32,
                sequences: frame.sequences as i32,
                length: length as i32,
                heads: heads as i32,
            };
            // On Hopper, two blocks can share a tile.
            let blocks = if hopper { (2 * tiles).min(launcher.multiprocessors()) } else { tiles };
            // SAFETY: the frame's promise; `part` has checked the room for the tiles.
            unsafe {
                launcher.launch(quantise, 3 * tiles, arguments!(&params))?;
                launcher.launch(attend, blocks, arguments!(&params))
            }
        }
    });
}

fn specs(hopper: bool, half: HalfType) -> [KernelSpec; 2] {
    let attend = if hopper {
        // The barriers and the alignment take 1 KiB each.
        let shared = 2 * QUERY_TILE_BYTES.next_multiple_of(1024) + HOPPER_STAGES * KEY_TILE_BYTES + 2048;
        KernelSpec::new("attention8_fp8", "attention/attention8_sm90.cu", 384, shared).define("STAGES", HOPPER_STAGES)
    } else {
        KernelSpec::new("attention8_int8", "attention/attention8_sm80.cu", 2 * TILE, 2 * KEY_TILE_BYTES)
    };
    let quantise = KernelSpec::new("attention8_quantise", "attention/attention8_quantise.cu", 2 * TILE, 2048);
    [quantise.using::<Quantised>(), attend].map(|spec| {
        spec.with_half(half)
            .define("FP8_VALUES", u8::from(hopper))
            .define("QUERY_TILE_BYTES", QUERY_TILE_BYTES)
            .define("KEY_TILE_BYTES", KEY_TILE_BYTES)
            .using::<Attention8Params>()
    })
}
