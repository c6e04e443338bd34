//! Qwen3.5's multi-token head. With h the model's output after its last norm,
//! g[i] = norm(layer(fc(norm(E[t[i + 1]]), norm(h[i])))), and the model's own head makes of that the logits of t[i + 2].
//! A further draft takes the last one for t, and its g for h.

use super::checkpoint::Checkpoint;
use super::decoder::{Decoder, Source, Trunk, Verb, is};
use crate::host::Result;
use crate::ops::contexts::SlotLayout;
use crate::ops::drafts::Drafting;
use crate::ops::windows::MOST_ROWS;
use crate::ops::{Per, Tensor};
use crate::program::{Argument, Builder};
use crate::weights::Modules;

pub const DRAFTING: Argument<Drafting> = Argument::new("drafting");
/// Of the names of its tensors.
pub(super) const PREFIX: &str = "mtp.";

impl Checkpoint {
    pub fn has_multi_token_head(&self) -> bool {
        self.architecture.attention.as_ref().is_some_and(|attention| attention.is_gated)
            && self.head_tensors().next().is_some()
    }

    pub fn head_tensors(&self) -> impl Iterator<Item = String> {
        self.tensors.names().into_iter().filter(|name| name.starts_with(PREFIX))
    }
}

impl SlotLayout {
    /// For a model of this width.
    pub fn with_multi_token_head(self, width: usize) -> Self {
        Self { hidden_values: width, attention_layers: self.attention_layers + 1, ..self }
    }
}

impl Decoder {
    /// After the model's own pass it only brings its cache up to date, for which keys and values are enough.
    pub(super) fn multi_token_head(&self, b: &mut Builder, trunk: Trunk, w: &Modules) -> Result {
        let (model, layer) = (self.model(), w.under("layers.0"));
        let (follows, drafts) = (is(Verb::Forward), is(Verb::Draft(Source::Head)));
        let rows = b.head_rows(self.layout);
        b.when(follows, |b| {
            b.rms_rows(trunk.h, trunk.last_norm, rows.hidden);
            b.follow_model(rows, trunk.admitted);
        });
        b.when(drafts, |b| b.place_draft(rows, DRAFTING));

        let embedded = b.look_up(rows.admitted, rows.ids, trunk.table, 1.0);
        let norms = [self.norm(b, w, "pre_fc_norm_embedding", 1.0)?, self.norm(b, w, "pre_fc_norm_hidden", 1.0)?];
        let joined = b.join_with_hidden(rows, embedded, norms, self.arithmetic.activations);
        b.when(follows, |b| b.keep_hidden_state(rows, trunk.admitted));
        let fc = b.stack(vec![w.get("fc", &[model.width, joined.width], false)?], self.arithmetic);
        let g = b.linear(joined, fc).start_stream();

        let mixer = self.mixer(b, (rows.admitted, None), g, (true, self.layout.attention_layers - 1), &layer)?;
        let (qkv, attention) = mixer.before_attention(b, model.attention.as_ref().expect("a head's model attends"))?;
        b.when(follows, |b| b.append_causally(rows.admitted, qkv, attention));
        b.when(drafts, |b| {
            let attended = b.attend_causally(rows.admitted, qkv, attention);
            mixer.add(b, attended, "o_proj")?;
            self.mlp(b, g, &layer)?;
            let (g, norm) = (Tensor { per: Per::Sequence, ..g }, self.norm(b, w, "norm", 1.0)?);
            // A window with a draft has two rows.
            let logits = b.value(self.capacity.sequences.min(MOST_ROWS / 2) * model.vocabulary);
            b.linear(g, trunk.head).after_norm(norm).write_to(logits);
            b.choose_draft(rows, logits, DRAFTING);
            b.rms_rows(g, norm, rows.hidden);
            Ok(())
        })
    }
}
