//! The encoder's tensors in a checkpoint: their names and shapes.

use super::architecture::Architecture;
use crate::checkpoint::TensorFile;
use crate::error::Result;
use std::path::Path;

pub(super) const TABLE: &str = "embeddings.tok_embeddings";
pub(super) const EMBEDDING_NORM: &str = "embeddings.norm";
pub(super) const FINAL_NORM: &str = "final_norm";
/// How many values of the embedding table are in host memory at a time.
const TABLE_PIECE: usize = 1 << 20;

/// Matrices are `[out, in]`.
pub struct LayerTensors {
    /// The first layer has none.
    pub attention_norm: Option<Vec<f32>>,
    pub qkv: Vec<f32>,
    pub attention_out: Vec<f32>,
    pub mlp_norm: Vec<f32>,
    pub mlp_in: Vec<f32>,
    pub mlp_out: Vec<f32>,
}

pub struct Tensors {
    file: TensorFile,
    /// `model.` in a checkpoint with a head.
    prefix: &'static str,
}

impl Tensors {
    /// Checks every tensor's shape and type, and reads none.
    pub fn open(folder: &Path, architecture: &Architecture) -> Result<Self> {
        let file = TensorFile::open_in(folder)?;
        let prefix = if file.contains(&format!("model.{TABLE}.weight")) { "model." } else { "" };
        let tensors = Self { file, prefix };
        let check = |name: &str, shape: &[usize]| tensors.file.check(&tensors.full_name(name), shape);
        let &Architecture { vocabulary, hidden, intermediate, .. } = architecture;
        check(TABLE, &[vocabulary, hidden])?;
        check(EMBEDDING_NORM, &[hidden])?;
        check(FINAL_NORM, &[hidden])?;
        for index in 0..architecture.layers.len() {
            let check = |name: &str, shape: &[usize]| check(&format!("layers.{index}.{name}"), shape);
            if index > 0 {
                check("attn_norm", &[hidden])?;
            }
            check("attn.Wqkv", &[3 * hidden, hidden])?;
            check("attn.Wo", &[hidden, hidden])?;
            check("mlp_norm", &[hidden])?;
            check("mlp.Wi", &[2 * intermediate, hidden])?;
            check("mlp.Wo", &[hidden, intermediate])?;
        }
        Ok(tensors)
    }

    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        self.file.read(&self.full_name(name))
    }

    /// Hands the table's `len` values to `take` in pieces, each with the index of its first value.
    pub fn read_table(&self, len: usize, mut take: impl FnMut(usize, &[f32]) -> Result) -> Result {
        (0..len).step_by(TABLE_PIECE).try_for_each(|start| {
            take(start, &self.file.read_part(&self.full_name(TABLE), start..len.min(start + TABLE_PIECE))?)
        })
    }

    pub fn read_layer(&self, index: usize) -> Result<LayerTensors> {
        let read = |name: &str| self.read(&format!("layers.{index}.{name}"));
        Ok(LayerTensors {
            attention_norm: (index > 0).then(|| read("attn_norm")).transpose()?,
            qkv: read("attn.Wqkv")?,
            attention_out: read("attn.Wo")?,
            mlp_norm: read("mlp_norm")?,
            mlp_in: read("mlp.Wi")?,
            mlp_out: read("mlp.Wo")?,
        })
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}.weight", self.prefix)
    }
}
