//! The shared attention of kernels/attention/attention.cuh: tile choice and launch.

use super::{Destination, Heads};
use crate::cuda::{Gpu, Half, Kernel, KernelSpec, Kernels, Launcher, Ptr, TensorMap};
use crate::host::{Buffer, Result};
use crate::ops::linear::gemm::Rows;
use crate::ops::sequences::{Tile, WorkList};
use crate::ops::{Operand, Quantised, Tensor};
use crate::program::Builder;
use std::f32::consts::LOG2_E;

device_struct! {
    pub(super) struct AttentionParams {
        q_map: TensorMap,
        k_map: TensorMap,
        v_map: TensorMap,
        q: Ptr<Half>,
        k: Ptr<Half>,
        v: Ptr<Half>,
        out: Ptr<Half>,
        quantised: Quantised,
        /// Null when every sequence has `length` tokens; there are then `units` units of work.
        tiles: Ptr<Tile>,
        tile_count: Ptr<i32>,
        /// Between tokens, in 16-bit elements, in q, k and v.
        stride: i64,
        out_stride: i64,
        length: i32,
        units: i32,
        heads: i32,
        backwards: i32,
        /// The scores' scale times log2(e).
        scale_log2: f32,
    }
}

#[derive(Clone, Copy)]
pub enum Sequences<'a> {
    /// In tiles of [`Attention::query_tile`].
    Listed(&'a WorkList),
    /// All of this length.
    Uniform(usize),
}

pub struct Attention {
    pub(super) kernel: Kernel,
    heads: Heads,
    /// The type of q, k and v.
    stored: Operand,
    hopper: bool,
    queries: usize,
    keys: usize,
    cluster: usize,
    /// Multiplies the scores, with log2(e).
    scale_log2: f32,
}

impl Attention {
    /// The tile size of the work list that a plan needs. It does not depend on the window.
    pub fn query_tile(gpu: &Gpu, rows: Rows, head_size: usize, operand: Operand) -> usize {
        match (rows, gpu.has_hopper_path()) {
            _ if operand.bytes() == 4 => 64,
            (Rows::Large, true) if head_size <= 64 => 192,
            (Rows::Medium, true) | (Rows::Large, _) => 128,
            _ => 64,
        }
    }

    /// For a result that is such an operand, from inputs of its stored type. In f32, heads are at most 64 wide.
    pub fn new(kernels: &mut Kernels, gpu: &Gpu, rows: Rows, heads: Heads, operand: Operand) -> Self {
        let queries = Self::query_tile(gpu, rows, heads.size, operand);
        Self::plan(kernels, (queries, gpu.has_hopper_path() && queries >= 128), None, heads, operand, |spec| spec)
    }

    /// For a kernel's name and file that change the scores of kernels/attention/attention_sm80.cuh, and for any scale.
    /// Its tiles are small, so that a few hundred tokens fill a GPU.
    pub(super) fn adjusted(
        kernels: &mut Kernels,
        kernel: (&str, &'static str),
        heads: Heads,
        (operand, scale): (Operand, f32),
        specialise: impl FnOnce(KernelSpec) -> KernelSpec,
    ) -> Self {
        Self {
            scale_log2: LOG2_E * scale,
            ..Self::plan(kernels, (64, false), Some(kernel), heads, operand, specialise)
        }
    }

    fn plan(
        kernels: &mut Kernels,
        (queries, hopper): (usize, bool),
        portable_kernel: Option<(&str, &'static str)>,
        heads: Heads,
        operand: Operand,
        specialise: impl FnOnce(KernelSpec) -> KernelSpec,
    ) -> Self {
        let (stored, wide) = (operand.stored(), heads.size > 64);
        let (keys, stages, query_stages) = match (hopper, heads.window) {
            (true, _) if wide => (128, 3, 1),
            (true, None) => (128, 5, 2),
            (true, Some(_)) => (64, 10, 2),
            (false, _) if stored.bytes() == 4 => (32, 2, 1),
            (false, _) if wide => (48, 2, 1),
            (false, _) => (64, if queries == 64 { 2 } else { 3 }, 1),
        };
        let take_turns = wide && heads.window.is_none();
        // Wide heads would otherwise read their keys about as fast as L2 can give them.
        let cluster = if hopper && take_turns { 2 } else { 1 };
        let tiles = (query_stages * queries + 2 * stages * keys) * heads.size * stored.bytes();
        let name = format!("attention_{}_{queries}x{keys}", if heads.window.is_some() { "local" } else { "global" });
        let spec = if hopper {
            // The barriers and the alignment take 1 KiB each.
            KernelSpec::new(name, "attention/attention_sm90.cu", 128 * (queries / 64 + 1), tiles + 2048)
                .define("QUERY_STAGES", query_stages)
                .define("TAKE_TURNS", take_turns)
        } else {
            let (name, file) = portable_kernel.unwrap_or((&name, "attention/attention_sm80.cu"));
            KernelSpec::new(name, file, 128, tiles)
        };
        let spec = spec
            .clustered(cluster)
            .with_operand(stored)
            .quantising_to(operand)
            .define("FOR_8_BITS", u8::from(operand.is_quantised()))
            .define("HEAD", heads.size)
            .define("WINDOW", format_args!("({})", heads.window.map_or(-1, |window| window as i64)))
            .define("TILE", queries)
            .define("KEYS", keys)
            .define("STAGES", stages)
            .using::<Tile>()
            .using::<AttentionParams>();
        let scale_log2 = LOG2_E / (heads.size as f32).sqrt();
        Self { kernel: kernels.add(specialise(spec)), heads, stored, hopper, queries, keys, cluster, scale_log2 }
    }

    /// A row of `qkv` is all heads of q, then of k, then of v. A result in FP8 goes to `quantised`. For INT8, that
    /// takes the largest of each row of `out`. The kernel reads a list early.
    ///
    /// # Safety
    /// All buffers must be device memory that stays valid until the work is done, and the sequences must cover at most
    /// `tokens` tokens.
    pub unsafe fn launch(
        &self,
        launcher: &mut Launcher,
        sequences: Sequences,
        tokens: usize,
        qkv: Buffer<Half>,
        out: (Buffer<Half>, usize),
        quantised: Quantised,
    ) -> Result {
        let (blocks, params) = self.arguments(launcher, sequences, tokens, qkv, out, quantised)?;
        // SAFETY: the caller's promise; `arguments` has checked the sizes.
        unsafe { launcher.launch(self.kernel, blocks, arguments!(&params)) }
    }

    /// The blocks and the parameters of that launch.
    pub(super) fn arguments(
        &self,
        launcher: &Launcher,
        sequences: Sequences,
        tokens: usize,
        qkv: Buffer<Half>,
        (out, out_stride): (Buffer<Half>, usize),
        quantised: Quantised,
    ) -> Result<(usize, AttentionParams)> {
        let width = self.stored.elements(self.heads.count * self.heads.size);
        let [q, k, v] = [0, 1, 2].map(|index| qkv.part(index * width, (3 * tokens - 2) * width));
        let map = |values, rows| match self.hopper {
            true => TensorMap::ragged(values, [tokens, width], 3 * width, [rows, self.heads.size.min(64)]),
            false => Ok(TensorMap::default()),
        };
        let (list, length, tiles) = match sequences {
            Sequences::Listed(list) => (Some(list), 0, list.tiles.len),
            Sequences::Uniform(length) => {
                (None, length, tokens / length * length.div_ceil(self.queries).next_multiple_of(self.cluster))
            }
        };
        assert!(self.cluster == 1 || list.is_none(), "a list does not pair its tiles");
        let units = tiles * self.heads.count;
        let blocks =
            if self.hopper { units.min(launcher.multiprocessors().next_multiple_of(self.cluster)) } else { units };
        let params = AttentionParams {
            q_map: map(q, self.queries)?,
            k_map: map(k, self.keys)?,
            v_map: map(v, self.keys)?,
            q: q.into(),
            k: k.into(),
            v: v.into(),
            out: out.part(0, (tokens - 1) * out_stride + width).into(),
            quantised,
            tiles: list.map(|list| list.tiles).into(),
            tile_count: list.map(|list| list.tile_count).into(),
            stride: 3 * width as i64,
            out_stride: out_stride as i64,
            length: length as i32,
            units: units as i32,
            heads: self.heads.count as i32,
            backwards: launcher.backwards(),
            scale_log2: self.scale_log2,
        };
        Ok((blocks, params))
    }
}

pub fn attend_uniform(b: &mut Builder, qkv: Tensor, heads: Heads, joined: impl Destination) {
    b.step().reads(qkv).writes(joined.attended_places()).launch(move |kernels, gpu| {
        let attention = Attention::new(kernels, gpu, Rows::Large, heads, qkv.element);
        move |frame, launcher| {
            let (sequences, out) = (Sequences::Uniform(frame.tokens / frame.sequences), joined.attended(frame));
            let (qkv, out) = (frame.get(qkv.values.cast()), (frame.get(out.values.cast()), out.stride));
            // SAFETY: the frame's promise; the sequences are the call's tokens.
            unsafe { attention.launch(launcher, sequences, frame.tokens, qkv, out, Quantised::default()) }
        }
    });
}
