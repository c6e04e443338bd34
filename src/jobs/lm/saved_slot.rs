//! One slot as bytes that any device can load, into a context of any size that holds its tokens.
//!
//! The cache and the convolution states keep their type, so on the same device they load with the same bits.

use super::Engine;
use crate::checkpoint::sealed::{self, Format, Names, Opened};
use crate::cuda::Stream;
use crate::device::Device;
use crate::host::{Buffer, Result, in_range, try_zeroed};
use crate::ops::HalfType;
use crate::ops::contexts::{HEADER_BYTES, SlotLayout};
use half::{bf16, f16};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use std::ops::Range;

const SOURCE: &str = "the saved slot";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    fn values(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.bytes()).map(move |raw| match self {
            Self::F32 => bytemuck::pod_read_unaligned(raw),
            Self::F16 => f16::from_bits(bytemuck::pod_read_unaligned(raw)).to_f32(),
            Self::Bf16 => bf16::from_bits(bytemuck::pod_read_unaligned(raw)).to_f32(),
        })
    }

    fn fill(self, bytes: &mut [u8], values: impl Iterator<Item = f32>) {
        bytes.chunks_exact_mut(self.bytes()).zip(values).for_each(|(raw, value)| match self {
            Self::F32 => raw.copy_from_slice(&value.to_le_bytes()),
            Self::F16 => raw.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => raw.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        });
    }
}

#[derive(Serialize, Deserialize)]
struct SavedSlot {
    /// The digest of the model that filled the slot.
    weights: String,
    tokens: usize,
    /// Of the cache and the convolution states.
    float: Float,
    /// The digest of the multi-token head, if the model had loaded one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    head: Option<String>,
}

impl Format for SavedSlot {
    const NAME: &'static str = "lm-slot";
    const VERSION: u32 = 1;

    fn dtype(&self, tensor: &str) -> Dtype {
        match (tensor, self.float) {
            ("token_ids", _) => Dtype::I32,
            ("states" | "hidden_state", _) | (_, Float::F32) => Dtype::F32,
            (_, Float::F16) => Dtype::F16,
            (_, Float::Bf16) => Dtype::BF16,
        }
    }
}

/// A saved tensor, which is made of runs of one size from several places in a slot.
struct Part {
    name: &'static str,
    shape: Vec<usize>,
    starts: Vec<usize>,
    run_bytes: usize,
}

/// An empty slot has no states.
fn parts(layout: &SlotLayout, tokens: usize) -> Vec<Part> {
    let &SlotLayout { state_values, conv_values, hidden_values, kv_heads, head_size, value_bytes, .. } = layout;
    let attention_layers = layout.attention_layers - usize::from(hidden_values > 0);
    let layers = if tokens > 0 { layout.recurrent_layers } else { 0 };
    let part = |name, shape: &[usize], starts, run_bytes| Part { name, shape: shape.to_vec(), starts, run_bytes };
    let (states, convs) = (0..layers).map(|layer| (layout.state(layer), layout.conv(layer))).unzip();
    let cache = |name, layers: Range<usize>, positions: usize| {
        let tracks = if positions > 0 { layers.len() * 2 * kv_heads } else { 0 };
        let starts = (0..tracks).map(|track| layout.cache(layers.start) + track * layout.track_bytes()).collect();
        part(name, &[layers.len(), 2, kv_heads, positions, head_size], starts, positions * head_size * value_bytes)
    };
    let mut parts = vec![
        part("token_ids", &[tokens], vec![HEADER_BYTES], tokens * size_of::<i32>()),
        part("states", &[layers, state_values], states, state_values * size_of::<f32>()),
        part("conv", &[layers, conv_values], convs, conv_values * value_bytes),
        cache("cache", 0..attention_layers, tokens),
    ];
    if hidden_values > 0 && tokens > 0 {
        let bytes = hidden_values * size_of::<f32>();
        parts.push(part("hidden_state", &[hidden_values], vec![layout.hidden_state()], bytes));
        parts.push(cache("head_cache", attention_layers..attention_layers + 1, tokens - 1));
    }
    parts
}

fn contents(parts: &[Part]) -> Vec<(String, Vec<usize>)> {
    parts.iter().map(|part| (part.name.into(), part.shape.clone())).collect()
}

/// Room for any one run.
fn staging(parts: &[Part]) -> Result<Vec<u8>> {
    try_zeroed(parts.iter().map(|part| part.run_bytes).max().unwrap_or(0))
}

/// Each `slot` must be one slot of this engine in the memory of its device. All these wait for the stream.
impl Engine {
    fn label(&self, tokens: usize) -> SavedSlot {
        let model = &self.settings.model;
        let float = match HalfType::of(model.precision) {
            None => Float::F32,
            Some(HalfType::F16) => Float::F16,
            Some(HalfType::Bf16) => Float::Bf16,
        };
        let digest = model.digest.get().expect("an engine's model is loaded");
        let head = model.head_digest.get().map(|digest| format!("{digest:032x}"));
        SavedSlot { weights: format!("{digest:032x}"), tokens, float, head }
    }

    fn device_of(&self, slot: Buffer<u8>, stream: Stream) -> Result<&Device> {
        let device = &self.settings.model.residence.loaded()?.0;
        device.check_copy("slot", slot, stream)?;
        Ok(device)
    }

    /// The first of some ids that is no token.
    fn foreign(&self, mut ids: impl Iterator<Item = i32>) -> Option<i32> {
        ids.find(|&id| id as usize >= self.settings.model.architecture.vocabulary)
    }

    /// It grows with the tokens.
    pub fn saved_size(&self, tokens: usize) -> usize {
        sealed::size(&self.label(tokens), &contents(&parts(&self.settings.slot_layout(), tokens)))
    }

    pub unsafe fn slot_tokens(&self, slot: Buffer<u8>, stream: Stream) -> Result<Vec<i32>> {
        const REMEDY: &str = "pass a slot of an engine with this max_context, and start a new one with lm_reset";
        let (device, context, mut length) = (self.device_of(slot, stream)?, self.settings.context, [0i32]);
        // SAFETY: the caller's promise.
        unsafe { device.read(slot.cast(), &mut length, stream) }?;
        let length = in_range("the length in slot", length[0], 0, context);
        let mut ids = try_zeroed(length.map_err(|cause| error!(InvalidArgument, "{cause}: {REMEDY}"))?)?;
        if !ids.is_empty() {
            // SAFETY: the same.
            unsafe { device.read(slot.part(HEADER_BYTES, size_of_val(&ids[..])).cast(), &mut ids, stream) }?;
        }
        match self.foreign(ids.iter().copied()) {
            Some(id) => Err(error!(InvalidArgument, "slot holds the id {id}, which is no token; {REMEDY}")),
            None => Ok(ids),
        }
    }

    /// Returns how many of the bytes it has written.
    pub unsafe fn save_slot(&self, slot: Buffer<u8>, bytes: &mut [u8], stream: Stream) -> Result<usize> {
        // SAFETY: the caller's promise.
        let (device, tokens) = (self.device_of(slot, stream)?, unsafe { self.slot_tokens(slot, stream) }?.len());
        let (size, needed) = (bytes.len(), self.saved_size(tokens));
        ensure!(
            size >= needed,
            InvalidArgument,
            "size is {size}, but the slot's {tokens} tokens need {needed} bytes; ask lm_slot_saved_size"
        );
        let parts = parts(&self.settings.slot_layout(), tokens);
        let (mut staging, mut out) = (staging(&parts)?, std::io::Cursor::new(bytes));
        sealed::write((SOURCE, &mut out), &self.label(tokens), &contents(&parts), |index, sink| {
            let (Part { starts, run_bytes, .. }, run) = (&parts[index], &mut staging[..parts[index].run_bytes]);
            starts.iter().filter(|_| *run_bytes > 0).try_for_each(|&start| {
                // SAFETY: the caller's promise.
                unsafe { device.read(slot.part(start, *run_bytes), run, stream) }?;
                sink(run)
            })
        })?;
        Ok(needed)
    }

    /// Everything is checked before anything is written.
    pub unsafe fn load_slot(&self, slot: Buffer<u8>, bytes: &[u8], stream: Stream) -> Result {
        let (device, context) = (self.device_of(slot, stream)?, self.settings.context);
        let saved = Opened::<SavedSlot>::new(Names { source: SOURCE, writer: "lm_slot_save" }, bytes)?;
        let SavedSlot { weights, tokens, float, head } = &saved.label.content;
        let own = self.label(*tokens);
        ensure!(
            *weights == own.weights,
            BadFile,
            "{SOURCE} was made by other weights, so it means nothing to these; prefill its tokens again"
        );
        ensure!(
            own.head.is_none() || *head == own.head,
            BadFile,
            "{SOURCE} was made without this model's multi-token head, whose cache it lacks; prefill its tokens again, or \
             open the model with multi_token_head set to 0"
        );
        ensure!(
            *tokens <= context,
            InvalidArgument,
            "{SOURCE} holds {tokens} tokens, but config.max_context is {context}; create an engine with more"
        );
        let parts = parts(&self.settings.slot_layout(), *tokens);
        let stored = parts.iter().map(|part| saved.tensor(part.name, &part.shape)).collect::<Result<Vec<_>>>()?;
        if let Some(id) = self.foreign(stored[0].as_chunks().0.iter().map(|&raw| i32::from_le_bytes(raw))) {
            return Err(error!(BadFile, "{SOURCE} is damaged (its id {id} is no token); use another copy"));
        }
        let converts = |part: &Part| saved.label.content.dtype(part.name) != own.dtype(part.name);
        for (part, stored) in parts.iter().zip(&stored).filter(|(part, _)| own.float == Float::F16 && converts(part)) {
            ensure!(
                float.values(stored).all(|value| !value.is_finite() || f16::from_f32(value).is_finite()),
                NonFinite,
                "the {} of {SOURCE} has values beyond the range of F16; load it into a model in BF16",
                part.name
            );
        }
        let mut staging = staging(&parts)?;
        // SAFETY: the caller's promise.
        let write = |start: usize, run: &[u8]| unsafe { device.write(slot.part(start, run.len()), run, stream) };
        // If the driver fails on the way, the slot is empty, and no mixture of two sequences.
        write(0, &0i32.to_le_bytes())?;
        for (part, stored) in parts.iter().zip(stored).filter(|(_, stored)| !stored.is_empty()) {
            for (&start, mut run) in part.starts.iter().zip(stored.chunks(stored.len() / part.starts.len())) {
                if converts(part) {
                    own.float.fill(&mut staging[..part.run_bytes], float.values(run));
                    run = &staging[..part.run_bytes];
                }
                write(start, run)?;
            }
        }
        write(0, &(*tokens as i32).to_le_bytes())
    }
}
