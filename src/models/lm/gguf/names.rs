//! Where GGUF keeps each of transformers' tensors, and what llama.cpp's converter has done to it.

use super::Family;
use crate::checkpoint::{Layout, Rows, TensorFile, View};
use crate::models::lm::Architecture;
use crate::models::lm::architecture::{Attention, Recurrence, Recurrent};
use std::sync::Arc;

/// Collects the views of one part of a model.
struct Part<'a> {
    all: &'a mut Vec<View>,
    /// Of transformers' names and of GGUF's.
    prefixes: [String; 2],
}

/// Of every tensor that a model of this architecture may have.
pub fn views(model: &Architecture, family: Family, head_layers: usize, file: &TensorFile) -> Vec<View> {
    let (mut all, names, layers) = (Vec::new(), &model.names, model.attends.len());
    let mut whole = Part { all: &mut all, prefixes: Default::default() };
    whole.weight(&format!("{}.{}", names.body, names.embedding), "token_embd");
    whole.weight(&format!("{}.{}", names.body, names.last_norm), "output_norm");
    whole.weight("lm_head", "output");
    for (index, &attends) in model.attends.iter().enumerate() {
        whole.under(&format!("{}.layers.{index}", names.body), index).layer(model, family, attends, file);
    }
    for index in 0..head_layers {
        whole.under(&format!("mtp.layers.{index}"), layers + index).layer(model, family, true, file);
        let mut head = whole.under(&if index == 0 { "mtp".into() } else { format!("mtp.{index}") }, layers + index);
        head.weight("fc", "nextn.eh_proj");
        head.weight("pre_fc_norm_embedding", "nextn.enorm");
        head.weight("pre_fc_norm_hidden", "nextn.hnorm");
        head.weight("norm", "nextn.shared_head_norm");
        head.weight("embed_tokens", "nextn.embed_tokens");
        head.weight("lm_head", "nextn.shared_head_head");
    }
    all
}

impl Part<'_> {
    fn under(&mut self, module: &str, block: usize) -> Part<'_> {
        Part { all: self.all, prefixes: [format!("{module}."), format!("blk.{block}.")] }
    }

    fn layer(&mut self, model: &Architecture, family: Family, attends: bool, file: &TensorFile) {
        self.weight(model.names.mixer_norm, "attn_norm");
        if model.mlp.is_some() {
            let norm = if family == Family::Qwen { "post_attention_norm" } else { "ffn_norm" };
            self.weight("post_attention_layernorm", norm);
            for matrix in ["gate", "up", "down"] {
                self.weight(&format!("mlp.{matrix}_proj"), &format!("ffn_{matrix}"));
            }
        }
        self.prefixes[0] += &format!("{}.", if attends { "self_attn" } else { model.names.recurrent });
        match (&model.attention, &model.recurrent) {
            (Some(sizes), _) if attends => self.attention(sizes, family != Family::Qwen),
            (_, Some(sizes)) if matches!(sizes.kind, Recurrence::DeltaRule) => self.delta_rule(sizes, file),
            _ => self.mamba2(),
        }
    }

    /// With `has_adjacent_pairs`, rows 2j and 2j + 1 of a stored head of q or k are its rows j and j + size/2.
    fn attention(&mut self, &Attention { heads, kv_heads, head_size, .. }: &Attention, has_adjacent_pairs: bool) {
        let half = head_size.div_ceil(2);
        let paired = move |row: usize| row - row % head_size + row % head_size % half * 2 + row % head_size / half;
        for (name, source, heads) in
            [("q_proj.weight", "attn_q.weight", heads), ("k_proj.weight", "attn_k.weight", kv_heads)]
        {
            let count = heads * head_size;
            self.add(name, source).layout =
                if has_adjacent_pairs { rows(count, count, paired) } else { Layout::default() };
        }
        for (name, source) in [("v_proj", "v"), ("o_proj", "output"), ("q_norm", "q_norm"), ("k_norm", "k_norm")] {
            self.weight(name, &format!("attn_{source}"));
        }
    }

    /// The stored value heads are tiled: the first of each key head, then the second of each, and so on. That is undone
    /// here, except in the columns of `out_proj`, where a block may span heads.
    fn delta_rule(&mut self, sizes: &Recurrent, file: &TensorFile) {
        let (&Recurrent { key_heads, heads, head_size, .. }, width, channels) =
            (sizes, sizes.width(), sizes.channels());
        let (ratio, keys) = (heads / key_heads, channels - width);
        let head = move |head: usize| head % ratio * key_heads + head / ratio;
        let value = move |row: usize| head(row / head_size) * head_size + row % head_size;
        let channel = move |row: usize| if row < keys { row } else { keys + value(row - keys) };

        // Either pair of projections may be stored as one. Gives each one's source, first row and stored rows.
        let pair = |both: &'static str, [first, second]: [(&'static str, usize); 2]| match file
            .contains(&format!("{}{both}", self.prefixes[1]))
        {
            true => [0, first.1].map(|start| (both, start, first.1 + second.1)),
            false => [first, second].map(|(source, count)| (source, 0, count)),
        };
        let [qkv, z] = pair("attn_qkv_gate.weight", [("attn_qkv.weight", channels), ("attn_gate.weight", width)]);
        let [b, a] = pair("ssm_beta_alpha.weight", [("ssm_beta.weight", heads), ("ssm_alpha.weight", heads)]);
        self.add("in_proj_qkv.weight", qkv.0).layout = rows(channels, qkv.2, channel);
        self.add("in_proj_z.weight", z.0).layout = rows(width, z.2, move |row| z.1 + value(row));
        for (name, (source, start, stored)) in [("in_proj_b.weight", b), ("in_proj_a.weight", a)] {
            self.add(name, source).layout = rows(heads, stored, move |row| start + head(row));
        }
        self.convolution().layout.rows = rows(channels, channels, channel).rows;
        self.a_log().layout = rows(heads, heads, head);
        self.add("dt_bias", "ssm_dt.bias").layout = rows(heads, heads, head);
        self.weight("norm", "ssm_norm");
        self.weight("out_proj", "ssm_out");
    }

    fn mamba2(&mut self) {
        let flat = Layout { rows: None, reshape: Some(|shape| vec![shape.iter().product()]) };
        self.weight("in_proj", "ssm_in");
        self.convolution();
        self.add("conv1d.bias", "ssm_conv1d.bias");
        self.add("dt_bias", "ssm_dt.bias");
        self.a_log().layout = flat.clone();
        self.add("D", "ssm_d").layout = flat.clone();
        self.weight("norm", "ssm_norm").layout = flat;
        self.weight("out_proj", "ssm_out");
    }

    fn convolution(&mut self) -> &mut View {
        let view = self.weight("conv1d", "ssm_conv1d");
        view.layout.reshape = Some(|shape| [&shape[..1], &[1], &shape[1..]].concat());
        view
    }

    /// The file has −exp(A_log).
    fn a_log(&mut self) -> &mut View {
        let view = self.add("A_log", "ssm_a");
        view.convert = Some(|a| (-a).ln());
        view
    }

    fn weight(&mut self, module: &str, source: &str) -> &mut View {
        self.add(&format!("{module}.weight"), &format!("{source}.weight"))
    }

    fn add(&mut self, name: &str, source: &str) -> &mut View {
        let (name, source) = (format!("{}{name}", self.prefixes[0]), format!("{}{source}", self.prefixes[1]));
        self.all.push(View { name, source, layout: Layout::default(), convert: None });
        self.all.last_mut().expect("it has just been added")
    }
}

fn rows(count: usize, stored: usize, source: impl Fn(usize) -> usize + Send + Sync + 'static) -> Layout {
    Layout { rows: Some(Rows { count, stored, source: Arc::new(source) }), reshape: None }
}
