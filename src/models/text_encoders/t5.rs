//! T5's encoder, with the gated MLP of version 1.1 or the plain one of the first.

use super::files::{Stored, agrees, epsilon};
use super::{Encoder, IDS, LONGEST, STATUS, Sizes, curve};
use crate::checkpoint::{Layout, TensorFile, View};
use crate::host::Result;
use crate::models::checks::{require, size};
use crate::ops::Tensor;
use crate::ops::attention::Heads;
use crate::ops::linear::Curve;
use crate::ops::norm::Rms;
use crate::program::Builder;
use crate::weights::Modules;

pub const LAYERS: &str = "encoder.block.";
/// One that every checkpoint has.
pub const MATRIX: &str = "encoder.block.0.layer.0.SelfAttention.q.weight";
const BIAS: &str = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias";

config_file! {
    struct Config {
        model_type: Option<String>,
        d_model: Option<usize>,
        d_ff: Option<usize>,
        d_kv: Option<usize>,
        num_layers: Option<usize>,
        num_heads: Option<usize>,
        vocab_size: Option<usize>,
        relative_attention_num_buckets: Option<usize>,
        relative_attention_max_distance: usize = 128,
        layer_norm_epsilon: Option<f64>,
        feed_forward_proj: Option<String>,
        is_decoder: bool,
    }
}

pub struct Settings {
    /// The embeddings' module, for which files have either of two names.
    table: &'static str,
    is_gated: bool,
    curve: Curve,
    epsilon: f32,
    buckets: usize,
    max_distance: usize,
}

pub fn read(stored: &Stored) -> Result<(Sizes, Settings)> {
    let table = if stored.has("encoder.embed_tokens.weight") && !stored.has("shared.weight") {
        "encoder.embed_tokens"
    } else {
        "shared"
    };
    let [vocabulary, hidden] = stored.shape(&format!("{table}.weight"))?;
    let ([inner, _], [buckets, count]) = (stored.shape(MATRIX)?, stored.shape(&format!("{BIAS}.weight"))?);
    let [_, mlp] = stored.shape("encoder.block.0.layer.1.DenseReluDense.wo.weight")?;
    let is_gated = !stored.has("encoder.block.0.layer.1.DenseReluDense.wi.weight");
    let (layers, config) =
        (stored.count_layers(LAYERS, "layer.0.layer_norm")?, stored.config::<Config>()?.unwrap_or_default());
    let gguf_layers = stored.number("block_count")?.map(|count| count as usize);
    let saved_epsilon = config.layer_norm_epsilon.or(stored.number("attention.layer_norm_rms_epsilon")?);
    stored.checking(|| {
        let kind = config.model_type.as_deref().unwrap_or("t5");
        require(kind == "t5", "model_type", kind, "t5")?;
        require(!config.is_decoder, "is_decoder", true, "false")?;
        let heads = Heads { count, size: inner / count, window: None };
        agrees([
            ("d_model", config.d_model, hidden),
            ("d_ff", config.d_ff, mlp),
            ("d_kv", config.d_kv, heads.size),
            ("num_layers", config.num_layers, layers),
            ("block_count", gguf_layers, layers),
            ("num_heads", config.num_heads, count),
            ("vocab_size", config.vocab_size, vocabulary),
            ("relative_attention_num_buckets", config.relative_attention_num_buckets, buckets),
        ])?;
        let form = config.feed_forward_proj.as_deref().unwrap_or(if is_gated { "gated-gelu" } else { "relu" });
        let wanted = if is_gated { "gated, as the tensors are" } else { "without a gate, as the tensors are" };
        require(form.starts_with("gated-") == is_gated, "feed_forward_proj", form, wanted)?;
        let activation = if form == "gated-gelu" { "gelu_new" } else { form.trim_start_matches("gated-") };
        let (curve, epsilon) =
            (curve("feed_forward_proj", activation)?, epsilon("layer_norm_epsilon", saved_epsilon.unwrap_or(1e-6))?);
        let max_distance = size("relative_attention_max_distance", config.relative_attention_max_distance, LONGEST)?;
        let wanted = "at least 4, and under four times relative_attention_max_distance";
        require((4..4 * max_distance).contains(&buckets), "relative_attention_num_buckets", buckets, wanted)?;
        let sizes = Sizes { hidden, mlp, layers, heads, vocabulary, max_length: LONGEST }.checked()?;
        Ok((sizes, Settings { table, is_gated, curve, epsilon, buckets, max_distance }))
    })
}

impl Settings {
    pub fn describe(&self, b: &mut Builder, encoder: &Encoder, w: &Modules) -> Result {
        let Sizes { hidden, mlp, layers, heads, vocabulary, .. } = encoder.checkpoint.sizes;
        let (inner, &Self { buckets, max_distance, epsilon, .. }) = (heads.count * heads.size, self);
        let h =
            b.embed_tokens((IDS, STATUS), w.get(self.table, &[vocabulary, hidden], false)?, None, encoder.activations);
        let table = w.get(BIAS, &[buckets, heads.count], false)?;
        let bias = b.distance_bias(heads, max_distance, move |distance| {
            let bucket = bucket(distance, buckets, max_distance);
            Ok(table.read_rows(bucket..bucket + 1)?.weight)
        });
        let norm = |b: &mut Builder, w: &Modules, name, out: Option<Tensor>| -> Result<Tensor> {
            let gain = b.vector(w.get(name, &[hidden], false)?, |gain| gain);
            let out = out.unwrap_or_else(|| b.tensor(h.per, hidden, encoder.activations));
            b.rms_rows(h, Rms { gain, epsilon }, out);
            Ok(out)
        };
        for index in 0..layers {
            let (first, second) =
                (&w.under(&format!("{LAYERS}{index}.layer.0")), &w.under(&format!("{LAYERS}{index}.layer.1")));
            let (attention, dense) = (&first.under("SelfAttention"), &second.under("DenseReluDense"));
            let qkv = encoder.layer(b, attention, &["q", "k", "v"], [inner, hidden])?;
            let out = encoder.layer(b, attention, &["o"], [hidden, inner])?;
            let x = norm(b, first, "layer_norm", None)?;
            let qkv = b.linear(x, qkv).through(Curve::IDENTITY);
            let mixed = b.biased_attention(qkv, heads, 1.0, bias);
            b.linear(mixed, out).add_to(h);

            let up = encoder.layer(b, dense, if self.is_gated { &["wi_0", "wi_1"] } else { &["wi"] }, [mlp, hidden])?;
            let down = encoder.layer(b, dense, &["wo"], [hidden, mlp])?;
            let x = norm(b, second, "layer_norm", None)?;
            let activated =
                if self.is_gated { b.linear(x, up).glu(self.curve) } else { b.linear(x, up).through(self.curve) };
            b.linear(activated, down).add_to(h);
        }
        norm(b, w, "encoder.final_layer_norm", Some(encoder.states())).map(drop)
    }
}

/// Each side has half of the buckets. Half of those hold one distance each, and the others ever more.
fn bucket(distance: isize, buckets: usize, max_distance: usize) -> usize {
    let (side, exact, length) = (buckets / 2, buckets / 4, distance.unsigned_abs());
    let share = (length as f64 / exact as f64).ln() / (max_distance as f64 / exact as f64).ln();
    // A distance on a boundary must not be rounded into the bucket before.
    let far = (exact + (share * (side - exact) as f64 + 1e-9) as usize).min(side - 1);
    usize::from(distance > 0) * side + if length < exact { length } else { far }
}

/// Shows llama.cpp's tensors under transformers' names.
pub fn from_gguf(file: TensorFile) -> Result<TensorFile> {
    const OF_A_LAYER: [(&str, &str); 9] = [
        ("attn_norm", "0.layer_norm"),
        ("attn_q", "0.SelfAttention.q"),
        ("attn_k", "0.SelfAttention.k"),
        ("attn_v", "0.SelfAttention.v"),
        ("attn_o", "0.SelfAttention.o"),
        ("ffn_norm", "1.layer_norm"),
        ("ffn_gate", "1.DenseReluDense.wi_0"),
        ("ffn_up", "1.DenseReluDense.wi_1"),
        ("ffn_down", "1.DenseReluDense.wo"),
    ];
    let view = |source: &str, name: &str| View {
        name: format!("{name}.weight"),
        source: format!("{source}.weight"),
        layout: Layout::default(),
        convert: None,
    };
    let mut views = vec![
        view("token_embd", "shared"),
        view("enc.output_norm", "encoder.final_layer_norm"),
        view("enc.blk.0.attn_rel_b", BIAS),
    ];
    for index in (0..).take_while(|index| file.contains(&format!("enc.blk.{index}.attn_norm.weight"))) {
        let is_gated = file.contains(&format!("enc.blk.{index}.ffn_gate.weight"));
        views.extend(OF_A_LAYER.map(|(source, name)| {
            let name = if is_gated { name } else { name.trim_end_matches("_1") };
            view(&format!("enc.blk.{index}.{source}"), &format!("{LAYERS}{index}.layer.{name}"))
        }));
    }
    file.viewed(views)
}
