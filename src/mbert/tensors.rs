//! A checkpoint's tensors: their names and shapes. Opening checks them all, and reads none.

use super::architecture::Architecture;
use crate::checkpoint::TensorFile;
use crate::host::error::Result;
use crate::host::memory::{try_with_capacity, try_zeroed};
use crate::ops::HalfType;
use crate::weights::pieces;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

const TABLE: &str = "embeddings.tok_embeddings";

/// A linear layer's matrix of `[outputs, inputs]`, or a norm's gain, with its bias.
pub struct Affine {
    file: Arc<TensorFile>,
    pub name: String,
    pub outputs: usize,
    /// 1 for a norm.
    pub inputs: usize,
    pub has_bias: bool,
}

pub struct AffineValues {
    pub weight: Vec<f32>,
    /// Zeros if there is none.
    pub bias: Vec<f32>,
}

impl Affine {
    pub fn new(file: &Arc<TensorFile>, name: String, shape: &[usize], has_bias: bool) -> Result<Self> {
        file.check(&format!("{name}.weight"), shape)?;
        if has_bias {
            file.check(&format!("{name}.bias"), &shape[..1])?;
        }
        Ok(Self { file: file.clone(), name, outputs: shape[0], inputs: shape[1..].iter().product(), has_bias })
    }

    pub fn read(&self) -> Result<AffineValues> {
        self.read_rows(0..self.outputs)
    }

    /// Those of the outputs that exist.
    pub fn read_rows(&self, outputs: Range<usize>) -> Result<AffineValues> {
        let outputs = outputs.start.min(self.outputs)..outputs.end.min(self.outputs);
        let weight = self.file.read_part(&self.weight_name(), self.values_of(&outputs))?;
        Ok(AffineValues { weight, bias: self.read_bias(outputs)? })
    }

    pub fn read_bias(&self, outputs: Range<usize>) -> Result<Vec<f32>> {
        if self.has_bias {
            self.file.read_part(&format!("{}.bias", self.name), outputs)
        } else {
            try_zeroed(outputs.len())
        }
    }

    /// The weights of some outputs as they are stored, if that is in this 16-bit type.
    pub fn read_if_stored_as(&self, half: HalfType, outputs: &Range<usize>) -> Result<Option<Vec<u16>>> {
        let name = self.weight_name();
        (self.file.precision(&name)? == half.precision())
            .then(|| self.file.read_halves(&name, self.values_of(outputs)))
            .transpose()
    }

    /// Runs of outputs that are small enough to hold.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        pieces(0..self.outputs, self.inputs, 16)
    }

    pub fn values_of(&self, outputs: &Range<usize>) -> Range<usize> {
        outputs.start * self.inputs..outputs.end * self.inputs
    }

    fn weight_name(&self) -> String {
        format!("{}.weight", self.name)
    }
}

impl AffineValues {
    /// These outputs, and then the other's.
    pub fn followed_by(self, other: Self) -> Result<Self> {
        let join = |first: &[f32], second: &[f32]| {
            let mut both = try_with_capacity(first.len() + second.len())?;
            both.extend_from_slice(first);
            both.extend_from_slice(second);
            Result::Ok(both)
        };
        Ok(Self { weight: join(&self.weight, &other.weight)?, bias: join(&self.bias, &other.bias)? })
    }
}

pub struct LayerTensors {
    /// The first layer has none.
    pub attention_norm: Option<Affine>,
    pub qkv: Affine,
    pub attention_out: Affine,
    pub mlp_norm: Affine,
    pub mlp_in: Affine,
    pub mlp_out: Affine,
}

/// The encoder's tensors.
pub struct Tensors {
    /// May also hold a classifier.
    pub file: Arc<TensorFile>,
    pub table: Affine,
    pub embedding_norm: Affine,
    pub layers: Vec<LayerTensors>,
    pub final_norm: Affine,
}

impl Tensors {
    pub fn open(folder: &Path, architecture: &Architecture) -> Result<Self> {
        let file = Arc::new(TensorFile::open_in(folder)?);
        // A checkpoint with a head has the encoder's names under this.
        let prefix = if file.contains(&format!("model.{TABLE}.weight")) { "model." } else { "" };
        let find = |name: &str, shape: &[usize], bias| Affine::new(&file, format!("{prefix}{name}"), shape, bias);
        let &Architecture { vocabulary, hidden, intermediate, norm_bias, attention_bias, mlp_bias, .. } = architecture;
        let layer = |index| {
            let find = |name: &str, shape: &[usize], bias| find(&format!("layers.{index}.{name}"), shape, bias);
            Ok(LayerTensors {
                attention_norm: (index > 0).then(|| find("attn_norm", &[hidden], norm_bias)).transpose()?,
                qkv: find("attn.Wqkv", &[3 * hidden, hidden], attention_bias)?,
                attention_out: find("attn.Wo", &[hidden, hidden], attention_bias)?,
                mlp_norm: find("mlp_norm", &[hidden], norm_bias)?,
                mlp_in: find("mlp.Wi", &[2 * intermediate, hidden], mlp_bias)?,
                mlp_out: find("mlp.Wo", &[hidden, intermediate], mlp_bias)?,
            })
        };
        let tensors = Self {
            table: find(TABLE, &[vocabulary, hidden], false)?,
            embedding_norm: find("embeddings.norm", &[hidden], norm_bias)?,
            final_norm: find("final_norm", &[hidden], norm_bias)?,
            layers: (0..architecture.layers.len()).map(layer).collect::<Result<_>>()?,
            file,
        };
        tensors.check_none_is_left_out()?;
        Ok(tensors)
    }

    /// A tensor in one of the encoder's modules, such as an adapter's or a scale, would change what that computes.
    fn check_none_is_left_out(&self) -> Result {
        let in_layers = self.layers.iter().flat_map(|layer| {
            layer.attention_norm.iter().chain([
                &layer.qkv,
                &layer.attention_out,
                &layer.mlp_norm,
                &layer.mlp_in,
                &layer.mlp_out,
            ])
        });
        let modules = in_layers.chain([&self.table, &self.embedding_norm, &self.final_norm]);
        let has_bias: HashMap<_, _> = modules.map(|module| (module.name.as_str(), module.has_bias)).collect();
        for name in self.file.names() {
            let mut cuts = name.match_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
            let is_left_out = cuts.any(|(module, part)| {
                has_bias.get(module).is_some_and(|&has_bias| part != "weight" && !(has_bias && part == "bias"))
            });
            ensure!(
                !is_left_out,
                Unsupported,
                "{} has a tensor {name}, for which its config has no place; merge any adapter, and use files of one \
                 checkpoint",
                self.file.path().display()
            );
        }
        Ok(())
    }
}
