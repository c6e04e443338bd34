//! The encoder, and the heads after it.

use super::Checkpoint;
use super::architecture::Architecture;
use super::head::{Head, Shortcut, Step};
use crate::host::Result;
use crate::ops::norm::LayerNorm;
use crate::ops::pool::{Embeddings, Output};
use crate::ops::residual::{Residual, Stack};
use crate::ops::sequences::HostBatch;
use crate::ops::{Activation, Operand};
use crate::program::{Argument, Builder, Capacity, Description, Value};
use crate::weights::Modules;
use std::sync::Arc;

pub const TOKEN_IDS: Value<i32> = Value::of_host("token ids");
pub const OFFSETS: Value<i64> = Value::of_host("offsets");
pub const STATUS: Value<u32> = Value::of_host("status");
pub const TOKEN_EMBEDDINGS: Value<f32> = Value::of_host("token embeddings");
/// For each [`super::Task`].
pub const OUTPUTS: [Output; 2] = [
    Output { values: Value::of_host("vectors"), summary: Argument::new("summary of vectors") },
    Output { values: Value::of_host("logits"), summary: Argument::new("summary of logits") },
];

const TABLE: &str = "embeddings.tok_embeddings";

pub struct ModernBert {
    pub checkpoint: Arc<Checkpoint>,
    pub operand: Operand,
    pub capacity: Capacity,
}

impl Description for ModernBert {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let Checkpoint { architecture, file, heads, .. } = &*self.checkpoint;
        let &Architecture { vocabulary, hidden, max_length, norm_bias, attention_bias, mlp_bias, .. } = architecture;
        // A checkpoint with a head has the encoder's names under this.
        let w = Modules::new(file, if file.contains(&format!("model.{TABLE}.weight")) { "model." } else { "" });
        let (head_size, biases) = (architecture.layers[0].heads.size, norm_bias || attention_bias || mlp_bias);
        let stack = Stack { hidden, head_size, operand: self.operand, norm_bias, biases };

        let (table, batch) =
            (w.get(TABLE, &[vocabulary, hidden], false)?, HostBatch { offsets: OFFSETS, status: STATUS, max_length });
        let mut h = b.embed((TOKEN_IDS, batch), table, self.norm(&w, "embeddings.norm")?, stack)?;
        b.when(
            |call| call.tokens > 0,
            |b| (0..architecture.layers.len()).try_for_each(|index| self.layer(b, &mut h, &w, index)),
        )?;
        let mut tokens = b.final_norm(h, &self.norm(&w, "final_norm")?, TOKEN_EMBEDDINGS);
        for (head, output) in heads.iter().zip(OUTPUTS).filter_map(|(head, output)| Some((head.as_ref().ok()?, output)))
        {
            b.when(move |call| call.has(output.values), |b| describe_head(b, head, &mut tokens, output));
        }
        b.write_embeddings(tokens);
        w.check_none_is_left_out()
    }
}

impl ModernBert {
    fn layer(&self, b: &mut Builder, h: &mut Residual, model: &Modules, index: usize) -> Result {
        let &Architecture { hidden, intermediate, activation, attention_bias, mlp_bias, ref layers, .. } =
            &self.checkpoint.architecture;
        let (w, layer) = (model.under(&format!("layers.{index}")), layers[index]);

        let norm = (index > 0).then(|| self.norm(&w, "attn_norm")).transpose()?;
        let qkv = w.get("attn.Wqkv", &[3 * hidden, hidden], attention_bias)?;
        let attended = b.linear(&mut *h, qkv).after_norm(norm).attend(layer.heads, layer.rope);
        b.linear(attended, w.get("attn.Wo", &[hidden, hidden], attention_bias)?).add_to(h);

        let norm = self.norm(&w, "mlp_norm")?;
        let up = w.get("mlp.Wi", &[2 * intermediate, hidden], mlp_bias)?;
        let gated = b.linear(&mut *h, up).after_norm(norm).glu(activation);
        b.linear(gated, w.get("mlp.Wo", &[hidden, intermediate], mlp_bias)?).add_to(h);
        Ok(())
    }

    fn norm(&self, w: &Modules, name: &str) -> Result<LayerNorm> {
        let Architecture { hidden, norm_bias, epsilon, .. } = self.checkpoint.architecture;
        Ok(LayerNorm { tensor: w.get(name, &[hidden], norm_bias)?, epsilon })
    }
}

fn describe_head(b: &mut Builder, head: &Head, tokens: &mut Embeddings, output: Output) {
    let mut x = b.pool(tokens, &head.poolings, output);
    for step in &head.steps {
        match step {
            Step::Dense { linear, activation, shortcut } => {
                let shortcut = match shortcut {
                    Shortcut::None => None,
                    Shortcut::Identity => Some(x),
                    Shortcut::Projected(matrix) => {
                        Some(b.linear(x, matrix.clone()).activate(Activation::Identity, None))
                    }
                };
                x = b.linear(x, linear.clone()).activate(*activation, shortcut);
            }
            Step::LayerNorm(norm) => b.layer_norm(x, norm),
            Step::Normalise => b.normalise(x),
        }
    }
    b.write_rows(tokens, x, output);
}
