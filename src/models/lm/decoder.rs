//! The decoder: x = E[token]; in each layer x += mixer(norm(x)) and x += MLP(norm(x)); logits = head(norm(x)).

use super::architecture::{Architecture, Mlp, Recurrence};
use super::checkpoint::{Checkpoint, has_no_effect};
use super::mixers::Mixer;
use super::multi_token::{self, DRAFTING};
use crate::host::Result;
use crate::ops::contexts::{Admitted, ContextCopy, SlotLayout, SlotList};
use crate::ops::linear::{Arithmetic, Stacked};
use crate::ops::norm::Rms;
use crate::ops::sample::{Draws, Vocabulary};
use crate::ops::windows::{self, Trace, is_verify};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Argument, Builder, Call, Capacity, Description, Value};
use crate::weights::Modules;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    /// Prefill, decode, or verify.
    Forward,
    Sample,
    Reset,
    Copy,
    Draft(Source),
}

/// Of drafts.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Lookup,
    Head,
}

pub(super) fn is(verb: Verb) -> impl Fn(&Call) -> bool + Copy {
    move |call| *call.argument(VERB) == verb
}

pub const VERB: Argument<Verb> = Argument::new("verb");
pub const DRAWS: Argument<Draws> = Argument::new("draws");
pub const RESET: Argument<SlotList> = Argument::new("reset");
pub const COPY: Argument<ContextCopy> = Argument::new("copy");
pub const TOKEN_IDS: Value<i32> = Value::of_host("token_ids");
pub const LOGITS: Value<f32> = Value::of_host("logits");
pub const TOKEN_LOGITS: Value<f32> = Value::of_host("token_logits");
pub const HIDDEN_STATES: Value<f32> = Value::of_host("hidden_states");

pub struct Decoder {
    pub checkpoint: Arc<Checkpoint>,
    /// The stream is always f32.
    pub arithmetic: Arithmetic,
    pub capacity: Capacity,
    pub layout: SlotLayout,
    /// Ids from this on are never drawn.
    pub drawable: usize,
    /// The longest in a verify. At 1 there is none.
    pub window: usize,
}

/// What a multi-token head shares with the model, and takes from its pass.
pub(super) struct Trunk {
    pub table: Stacked,
    pub head: Stacked,
    pub last_norm: Rms,
    pub admitted: Admitted,
    pub h: Tensor,
}

impl Description for Decoder {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (all, has_head) = (Modules::new(&self.checkpoint.tensors, ""), self.layout.hidden_values > 0);
        b.start_early();
        let trunk = b.when(is(Verb::Forward), |b| self.forward(b, &all))?;
        if has_head {
            let runs = |call: &Call| matches!(call.argument(VERB), Verb::Forward | Verb::Draft(Source::Head));
            b.when(runs, |b| self.multi_token_head(b, trunk, &all.under("mtp")))?;
        }
        if self.window > 1 {
            b.when(is(Verb::Draft(Source::Lookup)), |b| b.look_up_drafts(DRAFTING));
        }
        b.when(is(Verb::Sample), |b| b.draw_next_tokens(DRAWS, self.vocabulary()));
        b.when(is(Verb::Reset), |b| b.reset_contexts(RESET));
        b.when(is(Verb::Copy), |b| b.copy_contexts(COPY));
        all.check_all_are_used(|name| has_no_effect(name) && !(has_head && name.starts_with(multi_token::PREFIX)))
    }
}

impl Decoder {
    pub(super) fn model(&self) -> &Architecture {
        &self.checkpoint.architecture
    }

    fn vocabulary(&self) -> Vocabulary {
        Vocabulary { size: self.model().vocabulary, drawable: self.drawable }
    }

    /// The stream holds x over the residual multiplier, so that the layers can add to it as they are.
    fn forward(&self, b: &mut Builder, all: &Modules) -> Result<Trunk> {
        let (model, arithmetic) = (self.model(), self.arithmetic);
        let (body, shape) = (all.under(model.names.body), [model.vocabulary, model.width]);
        let table = b.stack(vec![body.get(model.names.embedding, &shape, false)?], arithmetic);

        let admitted = b.admit_contexts(self.layout, TOKEN_IDS, model.vocabulary, self.window);
        let traced = model.recurrent.as_ref().filter(|_| self.window > 1 && self.layout.recurrent_layers > 0);
        let trace = traced.map(|sizes| b.trace(admitted, sizes.trace_shape()));
        let h = b.look_up(admitted, TOKEN_IDS, table, model.multipliers.embedding / model.multipliers.residual);
        for index in 0..model.attends.len() {
            self.layer(b, (admitted, trace), h, index, &body.under(&format!("layers.{index}")))?;
        }
        let is_tied = model.may_tie && !self.checkpoint.tensors.contains("lm_head.weight");
        let head = if is_tied { table } else { b.stack(vec![all.get("lm_head", &shape, false)?], arithmetic) };
        let last_norm = self.norm(b, &body, model.names.last_norm, 1.0)?;
        let trunk = Trunk { table, head, last_norm, admitted, h };
        self.results(b, &trunk, trace, &body).map(|()| trunk)
    }

    /// `rank` is its index among the layers that attend, or among the others.
    pub(super) fn mixer(
        &self,
        b: &mut Builder,
        (admitted, trace): (Admitted, Option<Trace>),
        h: Tensor,
        (attends, rank): (bool, usize),
        w: &Modules,
    ) -> Result<Mixer<'_>> {
        let model = self.model();
        Ok(Mixer {
            model,
            operand: self.arithmetic.activations,
            arithmetic: self.arithmetic,
            admitted,
            trace,
            h,
            norm: self.norm(b, w, model.names.mixer_norm, 1.0)?,
            rank,
            w: w.under(if attends { "self_attn" } else { model.names.recurrent }),
        })
    }

    fn layer(&self, b: &mut Builder, call: (Admitted, Option<Trace>), h: Tensor, index: usize, w: &Modules) -> Result {
        let (model, attends) = (self.model(), self.model().attends[index]);
        let rank = model.attends[..index].iter().filter(|&&other| other == attends).count();
        let mixer = self.mixer(b, call, h, (attends, rank), w)?;
        match (&model.attention, &model.recurrent) {
            (Some(attention), _) if attends => mixer.attention(b, attention)?,
            (_, Some(sizes)) => match sizes.kind {
                Recurrence::DeltaRule => mixer.delta_rule(b, sizes)?,
                Recurrence::Mamba2 { has_conv_bias, norm_groups, .. } => {
                    mixer.mamba2(b, sizes, has_conv_bias, norm_groups)?
                }
            },
            _ => unreachable!("an architecture has the mixers of its layers"),
        }
        self.mlp(b, h, w)
    }

    pub(super) fn mlp(&self, b: &mut Builder, h: Tensor, w: &Modules) -> Result {
        let Some(Mlp { width, is_fused }) = self.model().mlp else { return Ok(()) };
        let matrix = |name, outputs, inputs| w.get(name, &[outputs, inputs], false);
        let (up, down) = match is_fused {
            true => (vec![matrix("shared_mlp.input_linear", 2 * width, h.width)?], "shared_mlp.output_linear"),
            false => (
                vec![matrix("mlp.gate_proj", width, h.width)?, matrix("mlp.up_proj", width, h.width)?],
                "mlp.down_proj",
            ),
        };
        let (norm, up) = (self.norm(b, w, "post_attention_layernorm", 1.0)?, b.stack_gated(up, self.arithmetic));
        let gated = b.linear(h, up).after_norm(norm).project();
        let down = b.stack(vec![matrix(down, h.width, width)?], self.arithmetic);
        b.linear(gated, down).add_to(h);
        Ok(())
    }

    /// Those that the call has buffers for, and the end of a verify.
    fn results(&self, b: &mut Builder, trunk: &Trunk, trace: Option<Trace>, body: &Modules) -> Result {
        let (model, &Trunk { head, last_norm: plain, admitted, h, .. }) = (self.model(), trunk);
        let scaled = self.norm(b, body, model.names.last_norm, model.multipliers.logits)?;
        let hidden_states = Tensor::dense(HIDDEN_STATES.cast(), Per::Token, h.width, Operand::F32);
        b.when(|call| call.has(HIDDEN_STATES), |b| b.rms_rows(h, plain, hidden_states));
        b.when(|call| call.has(TOKEN_LOGITS), |b| b.linear(h, head).after_norm(scaled).write_to(TOKEN_LOGITS));
        let logits = |b: &mut Builder, last| b.linear(last, head).after_norm(scaled).write_to(LOGITS);
        b.when(
            |call| call.has(LOGITS),
            |b| {
                b.token_or_chunks(
                    |b| logits(b, Tensor { per: Per::Sequence, ..h }),
                    |b| {
                        let last = b.last_rows(admitted, h);
                        logits(b, last);
                    },
                )
            },
        );
        if self.window > 1 {
            let own = b.value(windows::most_rows(self.capacity, self.window) * model.vocabulary);
            b.when(is_verify, |b| {
                b.when(|call| !call.has(TOKEN_LOGITS), |b| b.linear(h, head).after_norm(scaled).write_to(own));
                b.settle_windows(admitted, (DRAWS, own), self.vocabulary(), trace);
            });
        }
        Ok(())
    }

    /// A norm of the stream, times `factor`.
    pub(super) fn norm(&self, b: &mut Builder, w: &Modules, name: &str, factor: f32) -> Result<Rms> {
        let (model, offset) = (self.model(), self.model().gain_offset);
        let gain = b.vector(w.get(name, &[model.width], false)?, move |weight| (offset + weight) * factor);
        Ok(Rms { gain, epsilon: model.epsilon / model.multipliers.residual.powi(2) })
    }
}
