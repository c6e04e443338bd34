//! The half of a layer that mixes tokens: attention, Gated DeltaNet or Mamba-2, each between two projections.

use super::architecture::{Architecture, Attention, Recurrence, Recurrent};
use crate::host::{Precision, Result};
use crate::ops::causal_attention::{CausalAttention, HeadNorms, Rope};
use crate::ops::contexts::{Admitted, PADDING};
use crate::ops::delta_rule::{self, DeltaRule};
use crate::ops::linear::Arithmetic;
use crate::ops::norm::Rms;
use crate::ops::sequences::{Formats, Rows};
use crate::ops::ssd_scan::{self, Heads, Options, SsdScan};
use crate::ops::windows::{Trace, TraceShape, is_verify};
use crate::ops::{HalfType, Operand, Per, Tensor};
use crate::program::{Argument, Builder, Value};
use crate::weights::Modules;

/// [`Architecture::scan_options`], which a call must give if there are any.
pub const SCAN_OPTIONS: Argument<Options> = Argument::new("options");

pub(super) struct Mixer<'a> {
    pub model: &'a Architecture,
    /// Of the activations.
    pub operand: Operand,
    pub arithmetic: Arithmetic,
    pub admitted: Admitted,
    /// Where the recurrent layers leave a verify's tokens, if the engine has that call.
    pub trace: Option<Trace>,
    /// The stream, which it reads through `norm` and adds to.
    pub h: Tensor,
    pub norm: Rms,
    /// Among the layers with its kind of mixer.
    pub rank: usize,
    pub w: Modules,
}

impl Recurrent {
    pub(super) fn trace_shape(&self) -> TraceShape {
        let (left, right) = match self.kind {
            Recurrence::DeltaRule => (self.key_size, self.head_size),
            Recurrence::Mamba2 { .. } => (self.head_size, self.key_size),
        };
        TraceShape { heads: self.heads, left, right, channels: self.channels() }
    }
}

impl Mixer<'_> {
    pub fn attention(&self, b: &mut Builder, sizes: &Attention) -> Result {
        let (qkv, attention) = self.before_attention(b, sizes)?;
        let attended = b.attend_causally(self.admitted, qkv, attention);
        self.add(b, attended, "o_proj")
    }

    /// The rows of q, k and v, and what is to be done with them.
    pub fn before_attention(&self, b: &mut Builder, sizes: &Attention) -> Result<(Tensor, CausalAttention)> {
        let Attention { heads, kv_heads, head_size, scale, is_gated, .. } = *sizes;
        let (queries, keys) = (heads * head_size * if is_gated { 2 } else { 1 }, kv_heads * head_size);
        let qkv = self.project(b, &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
        let (frequencies, pairs, offset) = (sizes.frequencies.clone(), sizes.frequencies.len(), self.model.gain_offset);
        let rope = (pairs > 0)
            .then(|| Rope { channels: 2 * pairs, frequencies: b.floats(pairs, move || Ok(frequencies.clone())) });
        let mut gain =
            |name| Result::Ok(b.vector(self.w.get(name, &[head_size], false)?, move |weight| offset + weight));
        let norms = match is_gated {
            true => Some(HeadNorms { q: gain("q_norm")?, k: gain("k_norm")?, epsilon: self.model.epsilon }),
            false => None,
        };
        let attention =
            CausalAttention { heads, kv_heads, head_size, scale, rope, norms, gated: is_gated, layer: self.rank };
        Ok((qkv, attention))
    }

    pub fn delta_rule(&self, b: &mut Builder, sizes: &Recurrent) -> Result {
        let Recurrent { key_heads, heads, key_size, head_size, .. } = *sizes;
        let layer = delta_rule::Layer {
            formats: self.formats(b, sizes),
            key_heads,
            heads,
            key: key_size,
            value: head_size,
            window: 1,
            keys_innermost: false,
            interleaved: false,
            tiles_output: sizes.has_tiled_output,
            sigmoid_gate: false,
            limit_alpha: false,
            clamp_norm: false,
            beta_scale: 1.0,
            epsilon: self.model.epsilon,
        };
        let (keys, width) = (key_heads * key_size, sizes.width());
        let parts =
            [("in_proj_qkv", sizes.channels()), ("in_proj_z", width), ("in_proj_a", heads), ("in_proj_b", heads)];
        let [q, k, v, z, decay, beta] = Rows::split(self.project(b, &parts)?, [keys, keys, width, width, heads, heads]);
        let out = b.tensor(Per::Token, width, self.operand);
        let state = self.admitted.state(self.rank, sizes.channels());
        let rule = DeltaRule::new(layer, state, [q, k, v], [decay, beta], Rows::Tensor(out))
            .after_conv(self.conv_weight(b, sizes)?)
            .with_gate_weights(self.of_heads(b, "A_log", heads)?, self.of_heads(b, "dt_bias", heads)?)
            .then_gated_norm(z, b.scan_weight(self.w.get("norm", &[head_size], false)?, self.operand));
        b.token_or_chunks(|b| b.delta_rule_token(rule), |b| b.delta_rule_chunks(rule));
        if let Some(trace) = self.trace {
            b.when(is_verify, |b| b.delta_rule_verify(rule, self.admitted.window, trace.of_layer(self.rank)));
        }
        self.add(b, out, "out_proj")
    }

    pub fn mamba2(&self, b: &mut Builder, sizes: &Recurrent, has_conv_bias: bool, norm_groups: usize) -> Result {
        let Recurrent { key_heads: groups, heads, key_size: state, head_size: head, .. } = *sizes;
        let (formats, epsilon) = (self.formats(b, sizes), self.model.epsilon);
        let layer =
            ssd_scan::Layer { formats, heads, head, state, groups, norm_groups, gate_after_norm: false, epsilon };
        let (keys, width) = (groups * state, sizes.width());
        let projected = self.project(b, &[("in_proj", width + sizes.channels() + heads)])?;
        let [z, x, keys, queries, dt] = Rows::split(projected, [width, width, keys, keys, heads]);
        let learned = Heads {
            a: self.of_heads(b, "A_log", heads)?,
            dt_bias: self.of_heads(b, "dt_bias", heads)?,
            d: self.of_heads(b, "D", heads)?,
            options: SCAN_OPTIONS,
        };
        let conv_bias = match has_conv_bias {
            true => b.scan_weight(self.w.bare("conv1d.bias", &[sizes.channels()])?, self.operand),
            false => Value::NONE,
        };
        let (out, state) =
            (b.tensor(Per::Token, width, self.operand), self.admitted.state(self.rank, sizes.channels()));
        let scan = SsdScan::new(layer, state, [x, keys, queries, dt, z], learned, Rows::Tensor(out))
            .after_conv(self.conv_weight(b, sizes)?, conv_bias)
            .then_gated_norm(b.scan_weight(self.w.get("norm", &[width], false)?, self.operand));
        b.token_or_chunks(|b| b.ssd_scan_token(scan), |b| b.ssd_scan_chunks(scan));
        if let Some(trace) = self.trace {
            b.when(is_verify, |b| b.ssd_scan_verify(scan, self.admitted.window, trace.of_layer(self.rank)));
        }
        self.add(b, out, "out_proj")
    }

    /// The normed stream times these matrices, of so many outputs each.
    fn project(&self, b: &mut Builder, parts: &[(&str, usize)]) -> Result<Tensor> {
        let parts = parts.iter().map(|&(name, outputs)| self.w.get(name, &[outputs, self.h.width], false));
        let matrix = b.stack(parts.collect::<Result<_>>()?, self.arithmetic);
        Ok(b.linear(self.h, matrix).after_norm(self.norm).project())
    }

    pub fn add(&self, b: &mut Builder, mixed: Tensor, name: &str) -> Result {
        let matrix = b.stack(vec![self.w.get(name, &[self.h.width, mixed.width], false)?], self.arithmetic);
        b.linear(mixed, matrix).add_to(self.h);
        Ok(())
    }

    fn conv_weight(&self, b: &mut Builder, sizes: &Recurrent) -> Result<Value<u16>> {
        Ok(b.scan_weight(self.w.get("conv1d", &[sizes.channels(), 1, sizes.conv_width], false)?, self.operand))
    }

    fn of_heads(&self, b: &mut Builder, name: &str, heads: usize) -> Result<Value<f32>> {
        Ok(b.vector(self.w.bare(name, &[heads])?, |value| value))
    }

    fn formats(&self, b: &Builder, sizes: &Recurrent) -> Formats {
        let half = HalfType::of(self.operand.precision());
        Formats {
            half: half.unwrap_or(HalfType::Bf16),
            is_wide: half.is_none(),
            state: Precision::F32,
            conv_width: sizes.conv_width,
            conv_columns: sizes.conv_width - 1,
            conv_state_is_f32: half.is_none(),
            write_interval: 1,
            padding: PADDING,
            capacity: b.capacity,
        }
    }
}
