//! The block on CUDA: modulate, normalise, the first product, attention and the second product. In FP8, one more
//! kernel completes the second product's input, since a token's scale depends on all of its row.

mod plan;

pub use plan::Plan;

use super::{Finish, HEAD, Input, Linear, Prepared, Quantised, Settings, Shape};
use crate::cuda::Launcher;
use crate::cuda::params::{Half, Ptr};
use crate::host::error::Result;
use crate::host::memory::{Arena, Buffer};
use crate::ops::attention::cuda::Sequences;
use crate::ops::attention::eight_bit::{self as attention8, Progress, Tiles};
use plan::{
    AnyAttention, JoinParams, JoinRoundedParams, Linear1Params, Linear2Params, MODULATION_ROWS_PER_BLOCK,
    ModulateParams, NormaliseParams, QuantiseParams,
};
use std::ops::Range;

pub struct Workspace {
    shift_scale: Buffer<f32>,
    gate: Buffer<Half>,
    token_scales: Buffer<f32>,
    strip_largest: Buffer<f32>,
    stored_strips: Buffer<i32>,
    /// The first product's input; with [`Layout::Rounded`], then attention's result.
    normed: Buffer<Half>,
    /// q, k and v; after attention, the second product's input in FP8.
    qkv: Buffer<Half>,
    /// The second product's input in 16 bits, or with [`Layout::Rounded`] in FP8.
    joined: Buffer<Half>,
    /// Empty without 8-bit attention.
    tiles: Tiles,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, settings: &Settings) -> Self {
        let ([hidden, joined], tokens) = (settings.shape.linear2(), settings.max_tokens);
        let heads_in_8_bits = if settings.attention_8bit { settings.shape.heads } else { 0 };
        Self {
            shift_scale: arena.take(settings.max_batch * 2 * hidden),
            gate: arena.take(settings.max_batch * hidden),
            token_scales: arena.take(tokens),
            strip_largest: arena.take(tokens * settings.shape.mlp / HEAD),
            stored_strips: arena.take(1),
            normed: arena.take(tokens * hidden),
            qkv: arena.take(tokens * (3 * hidden).max(joined / 2)),
            joined: arena.take(tokens * joined),
            tiles: Tiles::carve(arena, heads_in_8_bits, tokens, settings.max_batch),
        }
    }
}

/// One call's launches.
pub struct Pass<'a, 'b> {
    pub plan: &'a Plan,
    pub launcher: &'a mut Launcher<'b>,
    pub workspace: Workspace,
    pub shape: Shape,
}

/// Where the first product's results go.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// As the Flux DLL's hosts take them: by head, and mlp before GELU.
    ForHost,
    /// As our attention and the second product take them.
    Own,
    /// The same, with mlp in FP8. Both products must be.
    Rounded,
}

/// Every method needs all buffers to be device memory, within the capacities, that stays valid until the work is
/// done. What is written must overlap nothing else, except that the result may replace x or the attended values.
impl Pass<'_, '_> {
    pub unsafe fn forward(&mut self, input: &Input, linear2: &Linear, out: Buffer<Half>) -> Result {
        let [hidden, wide] = self.shape.linear2();
        let Workspace { qkv, joined, gate, normed, .. } = self.workspace;
        let (layout, attended, attended_stride) = match input.linear1.scales.and(linear2.scales) {
            Some(_) => (Layout::Rounded, normed, hidden),
            None => (Layout::Own, joined, wide),
        };
        let from = |buffer: Buffer<Half>, start| buffer.part(start, buffer.len - start);
        let prepared =
            Prepared { qkv: [0, 1, 2].map(|part| from(qkv, part * hidden)), mlp: from(joined, hidden), gate };
        let call = Finish {
            batch: input.batch,
            length: input.length,
            attended,
            mlp: prepared.mlp,
            residual: Some([input.x, gate]),
            linear2: *linear2,
            out,
        };
        // SAFETY: the caller's promise; the workspace was carved for these capacities.
        unsafe {
            self.modulate(input, 0..2, gate)?;
            self.first_half(input, &prepared, layout)?;
            self.attend(input, attended, attended_stride)?;
            self.modulate(input, 2..3, gate)?;
            self.second_half(&call, layout)
        }
    }

    /// For the first (0) or the second (1) product. Call it before `forward`, whose products load weights early.
    pub unsafe fn quantise(&mut self, product: usize, linear: &Linear, copy: Quantised) -> Result {
        let quarters = linear.quarters(self.shape.hidden(), copy.weight.len / copy.scales.len);
        let params = QuantiseParams {
            quarters: quarters.map(|rows| rows.cast().into()),
            weight: copy.weight.cast().into(),
            scales: copy.scales.into(),
        };
        let kernel = self.plan.fp8().quantise.expect("only ssb_engine_forward quantises")[product];
        // SAFETY: the caller's promise. The kernel gets the struct that the plan declared to it.
        unsafe { self.launcher.launch(kernel, copy.scales.len, arguments!(&params)) }
    }

    pub unsafe fn prepare(&mut self, input: &Input, prepared: &Prepared) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            self.modulate(input, 0..3, prepared.gate)?;
            self.first_half(input, prepared, Layout::ForHost)
        }
    }

    pub unsafe fn finish(&mut self, call: &Finish) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.second_half(call, Layout::ForHost) }
    }

    /// Computes some of shift (0), scale (1) and gate (2).
    unsafe fn modulate(&mut self, input: &Input, parts: Range<usize>, gate: Buffer<Half>) -> Result {
        let params = ModulateParams {
            affine: (&input.modulation).into(),
            weight: input.modulation.weight.into(),
            vec: input.vec.into(),
            shift_scale: self.workspace.shift_scale.into(),
            gate: gate.into(),
            batch: input.batch as i32,
            first_row: (parts.start * self.shape.hidden()) as i32,
        };
        let blocks = parts.len() * self.shape.hidden() / MODULATION_ROWS_PER_BLOCK;
        // SAFETY: the caller's promise. The kernel gets the struct that the plan declared to it.
        unsafe { self.launcher.launch(self.plan.of(&input.modulation).modulate, blocks, arguments!(&params)) }
    }

    unsafe fn first_half(&mut self, input: &Input, prepared: &Prepared, layout: Layout) -> Result {
        let (w, hidden, length) = (&self.workspace, self.shape.hidden(), input.length);
        let normalise = NormaliseParams {
            x: input.x.into(),
            shift_scale: w.shift_scale.into(),
            operand: w.normed.into(),
            token_scales: w.token_scales.into(),
            stored_strips: w.stored_strips.into(),
            length: length as i32,
        };
        let [item_stride, head_stride, token_stride, mlp_stride] = match layout {
            Layout::ForHost => [length * hidden, length * HEAD, HEAD, self.shape.mlp],
            Layout::Own | Layout::Rounded => [length * 3 * hidden, HEAD, 3 * hidden, hidden + self.shape.mlp],
        }
        .map(|stride| stride as i64);
        let (kernels, tokens) = (self.plan.of(&input.linear1), input.batch * length);
        let weights = input.linear1.quarters(hidden, hidden).map(Buffer::cast);
        let [query, key, value, mlp] = weights.map(|rows| kernels.linear1.weight_map(rows));
        let linear1 = Linear1Params {
            maps: [query?, key?, value?, mlp?],
            weights: weights.map(Into::into),
            affine: (&input.linear1).into(),
            token_scales: w.token_scales.into(),
            gains: input.gains.map(Into::into),
            table: input.table.into(),
            qkv: prepared.qkv.map(Into::into),
            mlp: prepared.mlp.into(),
            rounded_mlp: if layout == Layout::Rounded {
                Ptr::from(w.joined.bytes()).offset(hidden)
            } else {
                Ptr::default()
            },
            strip_largest: w.strip_largest.into(),
            stored_strips: matches!(self.plan.attention, AnyAttention::EightBit(_)).then_some(w.stored_strips).into(),
            item_stride,
            head_stride,
            token_stride,
            mlp_stride,
            length: length as i32,
            table_for_each_item: input.table_for_each_item.into(),
            activate: (layout != Layout::ForHost).into(),
        };
        // SAFETY: the caller's promise. Each kernel gets the struct that the plan declared to it.
        unsafe {
            self.launcher.launch(kernels.normalise, tokens, arguments!(&normalise))?;
            kernels.linear1.launch_with(self.launcher, w.normed, None, tokens, &linear1)
        }
    }

    unsafe fn attend(&mut self, input: &Input, out: Buffer<Half>, out_stride: usize) -> Result {
        let (Workspace { qkv, tiles, stored_strips, .. }, Input { batch, length, .. }) = (&self.workspace, *input);
        // SAFETY: the caller's promise.
        unsafe {
            match &self.plan.attention {
                AnyAttention::Half(attention) => {
                    attention.launch(self.launcher, Sequences::Uniform(length), batch * length, *qkv, out, out_stride)
                }
                AnyAttention::EightBit(attention) => {
                    let complete = (batch * length).div_ceil(16) * self.plan.of(&input.linear1).head_strips;
                    let progress = Progress { count: *stored_strips, complete };
                    let call = attention8::Call { sequences: batch, length, qkv: *qkv, progress, out, out_stride };
                    attention.launch(self.launcher, &call, *tiles)
                }
            }
        }
    }

    unsafe fn second_half(&mut self, call: &Finish, layout: Layout) -> Result {
        let (w, [hidden, wide], tokens) = (&self.workspace, self.shape.linear2(), call.batch * call.length);
        let (from_host, fp8) = (matches!(layout, Layout::ForHost), call.linear2.scales.is_some());
        let operand = if fp8 && layout != Layout::Rounded { w.qkv } else { w.joined };
        let join = JoinParams {
            attended: call.attended.into(),
            mlp: call.mlp.into(),
            operand: operand.into(),
            token_scales: w.token_scales.into(),
            attended_stride: if from_host { hidden } else { wide } as i64,
            mlp_stride: if from_host { self.shape.mlp } else { wide } as i64,
            activate: from_host.into(),
        };
        let join_rounded = JoinRoundedParams {
            attended: call.attended.into(),
            strip_largest: w.strip_largest.into(),
            operand: operand.bytes().into(),
            token_scales: w.token_scales.into(),
        };
        let linear2 = Linear2Params {
            affine: (&call.linear2).into(),
            token_scales: w.token_scales.into(),
            x: call.residual.map(|[x, _]| x).into(),
            gate: call.residual.map(|[_, gate]| gate).into(),
            out: call.out.into(),
            length: call.length as i32,
            x_is_f16: from_host.into(),
        };
        let (kernels, multiprocessors) = (self.plan.of(&call.linear2), self.launcher.multiprocessors());
        let gemm =
            kernels.linear2.iter().min_by_key(|gemm| gemm.cost(tokens, multiprocessors)).expect("there is a tiling");
        // SAFETY: the caller's promise. Each kernel gets the struct that the plan declared to it.
        unsafe {
            if layout == Layout::Rounded {
                let kernel = kernels.join_rounded.expect("the second product is in FP8");
                self.launcher.launch(kernel, tokens, arguments!(&join_rounded))?;
            } else if from_host || fp8 {
                self.launcher.launch(kernels.join, tokens, arguments!(&join))?;
            }
            gemm.launch(self.launcher, operand, call.linear2.weight.cast(), tokens, &linear2)
        }
    }
}
