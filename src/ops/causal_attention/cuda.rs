//! Causal attention on CUDA: how its work is divided, and the launches of kernels/causal_attention.

use super::CausalAttention;
use crate::cuda::{Gpu, Half, Kernel, KernelSpec, Kernels, Launcher, Ptr, TensorMap};
use crate::host::Result;
use crate::ops::Tensor;
use crate::ops::contexts::{Admitted, Contexts, POOL, ROW_COUNTERS};
use crate::ops::windows::{self, MOST_ROWS};
use crate::program::{Builder, Frame, NewStep};

device_struct! {
    struct CausalLayer {
        contexts: Contexts,
        qkv: Ptr<Half>,
        out: Ptr<Half>,
        frequencies: Ptr<f32>,
        q_norm: Ptr<f32>,
        k_norm: Ptr<f32>,
        /// Between the rows of `qkv`, in elements.
        stride: i64,
        /// The offset of the layer's first track in a slot.
        cache: i64,
        track_bytes: i64,
        kv_heads: i32,
        /// The scores' scale times log2(e).
        scale_log2: f32,
        epsilon: f32,
    }
}

device_struct! {
    /// How a decode divides a sequence's keys into parts.
    struct Splits {
        /// A result from each block.
        partials: Ptr<f32>,
        /// How many parts have arrived, for each column of the grid.
        counters: Ptr<u32>,
        /// So many fill the GPU if all sequences are alike. One gets more only where they would be long.
        usual_parts: i32,
        most_parts: i32,
        /// Whether the new keys and values are still to be stored. In a verify the kernel before has done that.
        appends: i32,
    }
}

/// What both forms work on.
#[derive(Clone, Copy)]
struct Layer {
    admitted: Admitted,
    qkv: Tensor,
    attention: CausalAttention,
    out: Tensor,
}

impl Layer {
    /// The query heads that share a head of keys and values.
    fn group(&self) -> usize {
        self.attention.heads / self.attention.kv_heads
    }

    fn step<'a>(&self, b: &'a mut Builder) -> NewStep<'a> {
        b.step().reads_early(self.admitted).reads(self.qkv).writes(self.out).writes(POOL)
    }

    fn spec(&self, name: &str, file: &'static str, threads: usize, shared_bytes: usize) -> KernelSpec {
        let CausalAttention { head_size, rope, norms, gated, .. } = self.attention;
        KernelSpec::new(name, file, threads, shared_bytes)
            .with_half(self.qkv.half_type())
            .define("HEAD", head_size)
            .define("GROUP", self.group())
            .define("ROTATED", rope.map_or(0, |rope| rope.channels))
            .define("NORMED", norms.is_some())
            .define("GATED", gated)
            .with_contexts()
            .using::<CausalLayer>()
    }

    fn params(&self, frame: &Frame) -> CausalLayer {
        let CausalAttention { kv_heads, scale, rope, norms, layer, .. } = self.attention;
        CausalLayer {
            contexts: self.admitted.get(frame),
            qkv: frame.ptr(self.qkv.values.cast()),
            out: frame.ptr(self.out.values.cast()),
            frequencies: rope.map(|rope| frame.get(rope.frequencies)).into(),
            q_norm: norms.map(|norms| frame.get(norms.q)).into(),
            k_norm: norms.map(|norms| frame.get(norms.k)).into(),
            stride: self.qkv.stride as i64,
            cache: self.admitted.layout.cache(layer) as i64,
            track_bytes: self.admitted.layout.track_bytes() as i64,
            kv_heads: kv_heads as i32,
            scale_log2: scale * std::f32::consts::LOG2_E,
            epsilon: norms.map_or(0.0, |norms| norms.epsilon),
        }
    }

    fn append_kernel(&self, kernels: &mut Kernels) -> Kernel {
        kernels.add(self.spec("causal_append", "causal_attention/append.cu", APPEND_THREADS, 0))
    }

    /// # Safety
    /// `kernel` must be [`Self::append_kernel`].
    unsafe fn append(&self, kernel: Kernel, frame: &Frame, launcher: &mut Launcher) -> Result {
        let CausalAttention { kv_heads, head_size, .. } = self.attention;
        let blocks = [(frame.tokens * head_size / 8).div_ceil(APPEND_THREADS), kv_heads];
        // SAFETY: the frame's promise; admitted extents keep to the call's rows and their slots' tracks.
        unsafe { launcher.launch_with(kernel, blocks, APPEND_THREADS, arguments!(&self.params(frame))) }
    }

    /// The layer's tracks in every slot, as rows of one head, in boxes of so many keys.
    fn map_tracks(&self, frame: &Frame, keys: usize) -> Result<TensorMap> {
        let (layout, pool) = (self.admitted.layout, frame.get(POOL));
        let CausalAttention { kv_heads, head_size, layer, .. } = self.attention;
        let rows = 2 * kv_heads * layout.track_bytes() / (head_size * size_of::<Half>());
        let sizes = [pool.len / layout.bytes(), rows, head_size];
        let strides = [head_size, layout.bytes() / size_of::<Half>()];
        TensorMap::ragged_sequences(pool.address + layout.cache(layer), sizes, strides, [keys, 64])
    }
}

/// What aligning a kernel's tiles may cost, and as much again for its barriers.
const SHARED_SLACK: usize = 2048;
const APPEND_THREADS: usize = 128;

pub fn append(b: &mut Builder, admitted: Admitted, qkv: Tensor, attention: CausalAttention) {
    // The kernel leaves the queries there.
    let out = b.tensor(qkv.per, attention.heads * attention.head_size, qkv.element);
    let layer = Layer { admitted, qkv, attention, out };
    layer.step(b).launch(move |kernels, _| {
        let kernel = layer.append_kernel(kernels);
        // SAFETY: it is that kernel.
        move |frame, launcher| unsafe { layer.append(kernel, frame, launcher) }
    });
}

pub fn chunks(b: &mut Builder, admitted: Admitted, qkv: Tensor, attention: CausalAttention, out: Tensor) {
    let layer = Layer { admitted, qkv, attention, out };
    let CausalAttention { kv_heads, head_size, .. } = attention;
    layer.step(b).launch(move |kernels, gpu| {
        let append = layer.append_kernel(kernels);
        let hopper = gpu.has_hopper_path();
        let (tile, keys, stages) = match (hopper, head_size) {
            (true, 256) => (128, 64, 2),
            (true, _) => (128, 128, 3),
            (false, 256) => (64, 48, 1),
            (false, 128) => (128, 32, 1),
            (false, _) => (128, 64, 1),
        };
        let (file, threads) =
            if hopper { ("causal_attention/chunks_sm90.cu", 384) } else { ("causal_attention/chunks_sm80.cu", 128) };
        let shared_bytes = (tile + 2 * stages * keys) * head_size * size_of::<Half>() + SHARED_SLACK;
        let spec = layer.spec("causal_chunks", file, threads, shared_bytes);
        let attend = kernels.add(spec.define("TILE", tile).define("KEYS", keys).define("STAGES", stages));
        move |frame, launcher| {
            let params = layer.params(frame);
            let attending = ((frame.tokens * layer.group()).div_ceil(tile) + frame.sequences) * kv_heads;
            // SAFETY: the frame's promise; admitted extents keep to the call's rows and their slots' tracks.
            unsafe {
                layer.append(append, frame, launcher)?;
                if hopper {
                    launcher.launch(attend, attending, arguments!(&params, &layer.map_tracks(frame, keys)?))
                } else {
                    launcher.launch(attend, attending, arguments!(&params))
                }
            }
        }
    });
}

/// The keys of a part that is worth dividing even when the GPU is full.
const LONG_PART: usize = 2048;

/// One way to run kernels/causal_attention/token.cu. Its numbers are not the GPU's, because the workspace's size
/// follows from them.
#[derive(Clone, Copy)]
struct Division {
    cluster: usize,
    /// The blocks that keep the memory busy.
    usual_blocks: usize,
    /// The most blocks of a grid that has several parts. Those without work end at once, but not for free.
    most_blocks: usize,
}

impl Division {
    const PLAIN: Self = Self { cluster: 1, usual_blocks: 2 * ROW_COUNTERS, most_blocks: 1024 };
    /// On Hopper, unless the call has more than [`MOST_ROWS`].
    const CLUSTERED: Self = Self { cluster: 8, usual_blocks: 128, most_blocks: 256 };
    /// One block merges them, eight at a time.
    const MOST_PARTS: usize = 64;

    /// The 16-key tiles of keys and values that each warp buffers, and the warps of a block.
    fn stages_and_warps(self, head_size: usize) -> (usize, usize) {
        match head_size {
            64 => (2, 8),
            128 => (1, 8),
            _ => (1, if self.cluster > 1 { 6 } else { 4 }),
        }
    }

    /// The f32 that a block leaves for another: for each head a slice of sums, and four for its peak and total.
    fn partial_floats(self, layer: &Layer) -> usize {
        heads_in_unit(layer) * (layer.attention.head_size / self.cluster + 4)
    }

    /// With `in_turn`, it is for a grid that is lower than the most parts.
    fn kernel(self, kernels: &mut Kernels, layer: &Layer, in_turn: bool) -> Kernel {
        let head_size = layer.attention.head_size;
        let (stages, warps) = self.stages_and_warps(head_size);
        let tiles = (warps * stages * 2 * 16 + 8) * head_size * size_of::<Half>();
        let inbox = if self.cluster > 1 { self.cluster * self.partial_floats(layer) * size_of::<f32>() } else { 0 };
        let gates = heads_in_unit(layer) * head_size * size_of::<Half>();
        let rotations = head_size * size_of::<f32>();
        let shared_bytes = tiles + (gates + rotations + inbox).next_multiple_of(1024) + SHARED_SLACK;
        let name = if self.cluster > 1 { "causal_token_clustered" } else { "causal_token" };
        let spec = layer.spec(name, "causal_attention/token.cu", 32 * warps, shared_bytes).clustered(self.cluster);
        let spec = spec.define("STAGES", stages).define("LONG_PART", LONG_PART).define("IN_TURN", in_turn);
        kernels.add(spec.using::<Splits>())
    }

    /// The usual kernel, and the one whose blocks take several parts in turn, if a call of so many rows needs it.
    fn kernels(self, kernels: &mut Kernels, layer: &Layer, most_rows: usize) -> [Kernel; 2] {
        let rows = most_rows.min(MOST_ROWS);
        let takes_turns = self.grid(layer, rows)[1] < self.parts(layer, rows).1;
        [false, takes_turns].map(|in_turn| self.kernel(kernels, layer, in_turn))
    }

    fn grid(self, layer: &Layer, rows: usize) -> [usize; 2] {
        let width = rows * units(layer) * self.cluster;
        [width, (self.most_blocks / width.max(1)).clamp(1, self.parts(layer, rows).1)]
    }

    /// The usual number of parts and the most, in a call of so many rows. The context only drops parts that no
    /// sequence could have, so results do not depend on it.
    fn parts(self, layer: &Layer, rows: usize) -> (usize, usize) {
        let (context, sequences) = (layer.admitted.layout.context, planned_rows(rows));
        let width = sequences * units(layer) * self.cluster;
        let (stages, warps) = self.stages_and_warps(layer.attention.head_size);
        let buffered = self.cluster * warps * stages * 16;
        let usual = (self.usual_blocks / width.max(1)).clamp(1, Self::MOST_PARTS);
        let most = (self.most_blocks / width.max(1)).min(usual * sequences).clamp(1, Self::MOST_PARTS);
        let of_longest = context.div_ceil(buffered).min(usual).max(context.div_ceil(LONG_PART));
        (usual, if context <= 2 * buffered { 1 } else { most.min(of_longest) })
    }
}

/// The division decides the order of the sums. So up to [`MOST_ROWS`], each row gets that of a sequence alone.
fn planned_rows(rows: usize) -> usize {
    if rows <= MOST_ROWS { 1 } else { rows }
}

/// Those of one row.
fn units(layer: &Layer) -> usize {
    layer.attention.kv_heads * units_in_group(layer)
}

/// A unit of work has at most eight query heads.
fn units_in_group(layer: &Layer) -> usize {
    layer.group().div_ceil(8)
}

fn heads_in_unit(layer: &Layer) -> usize {
    layer.group().div_ceil(units_in_group(layer))
}

pub fn token(b: &mut Builder, admitted: Admitted, qkv: Tensor, attention: CausalAttention, out: Tensor) {
    attend_rows(b, Layer { admitted, qkv, attention, out }, b.capacity.sequences, false);
}

/// Appends all the windows' keys and values, and then runs each row as the decode that it stands for.
pub fn window(b: &mut Builder, admitted: Admitted, qkv: Tensor, attention: CausalAttention, out: Tensor) {
    attend_rows(b, Layer { admitted, qkv, attention, out }, windows::most_rows(b.capacity, admitted.window), true);
}

fn attend_rows(b: &mut Builder, layer: Layer, most_rows: usize, in_windows: bool) {
    let (admitted, head_size) = (layer.admitted, layer.attention.head_size);
    let floats = |division: Division| {
        let (rows, (_, parts)) = (most_rows.min(MOST_ROWS), division.parts(&layer, 1));
        let as_alone = if parts > 1 { rows * units(&layer) * division.cluster * parts } else { 0 };
        as_alone.max(if most_rows > MOST_ROWS { division.most_blocks } else { 0 }) * division.partial_floats(&layer)
    };
    let partials = b.value::<f32>(floats(Division::PLAIN).max(floats(Division::CLUSTERED)));
    let step = layer.step(b).reads_early(POOL).writes(partials).writes(admitted.counters);
    step.launch(move |kernels, gpu: &Gpu| {
        let append = in_windows.then(|| layer.append_kernel(kernels));
        let plain = Division::PLAIN.kernels(kernels, &layer, most_rows);
        let clustered = gpu.has_hopper_path().then(|| Division::CLUSTERED.kernels(kernels, &layer, most_rows));
        move |frame, launcher| {
            let (rows, mut params) = (frame.tokens, layer.params(frame));
            if let Some(append) = append {
                // SAFETY: it is that kernel.
                unsafe { layer.append(append, frame, launcher) }?;
                params.contexts.extents = frame.ptr(admitted.positions);
            }
            let clustered_blocks = planned_rows(rows) * units(&layer) * Division::CLUSTERED.cluster;
            let are_few = clustered_blocks <= Division::CLUSTERED.usual_blocks;
            let (division, kernels) = match clustered {
                Some(kernels) if are_few && launcher.allows_large_clusters() => (Division::CLUSTERED, kernels),
                _ => (Division::PLAIN, plain),
            };
            let (usual_parts, most_parts) = division.parts(&layer, rows);
            let splits = Splits {
                partials: frame.ptr(partials),
                counters: frame.ptr(admitted.counters),
                usual_parts: usual_parts as i32,
                most_parts: most_parts as i32,
                appends: (!in_windows).into(),
            };
            let blocks = division.grid(&layer, rows);
            let kernel = kernels[usize::from(blocks[1] < most_parts)];
            let threads = 32 * division.stages_and_warps(head_size).1;
            // SAFETY: the frame's promise. There are partials for all parts. A grid with several is at most
            // half of `usual_blocks` wide for each row, or half of `most_blocks` for many, so there are counters too.
            unsafe { launcher.launch_with(kernel, blocks, threads, arguments!(&params, &splits)) }
        }
    });
}
