//! The weight and the bias of one module of a checkpoint. Making one checks their shapes, and reads nothing.

use super::pieces;
use crate::checkpoint::{Blocks, GROUP, Group, TensorFile};
use crate::host::{Precision, Result, try_collect, try_joined, try_zeroed};
use std::ops::Range;
use std::sync::Arc;

/// A linear layer's matrix of `[outputs, inputs]`, or a norm's gain, with its bias.
#[derive(Clone)]
pub struct Affine {
    file: Arc<TensorFile>,
    pub name: String,
    weight_name: String,
    pub outputs: usize,
    /// 1 for a norm.
    pub inputs: usize,
    pub has_bias: bool,
    /// The type of [`Self::read_groups`], if the weights are quantised in the file or as they are read.
    pub blocks: Option<Blocks>,
}

pub struct AffineValues {
    pub weight: Vec<f32>,
    /// Zeros if there is none.
    pub bias: Vec<f32>,
}

impl Affine {
    pub fn new(file: &Arc<TensorFile>, name: String, shape: &[usize], has_bias: bool) -> Result<Self> {
        let weight = Self::bare(file, format!("{name}.weight"), shape)?;
        if has_bias {
            file.check(&format!("{name}.bias"), &shape[..1])?;
        }
        Ok(Self { name, has_bias, ..weight })
    }

    /// A tensor that is no module's weight, such as A_log.
    pub fn bare(file: &Arc<TensorFile>, name: String, shape: &[usize]) -> Result<Self> {
        file.check(&name, shape)?;
        let (outputs, inputs) = (shape[0], shape[1..].iter().product());
        let blocks = file.blocks(&name)?;
        Ok(Self { file: file.clone(), weight_name: name.clone(), name, outputs, inputs, has_bias: false, blocks })
    }

    /// The type of the weights in the file, or F32 for blocks.
    pub fn precision(&self) -> Precision {
        self.file.precision(&self.weight_name).expect("the tensor was checked")
    }

    /// With plain weights quantised to Q8_0, if its groups divide the rows.
    pub fn in_eight_bits(self) -> Self {
        Self { blocks: self.blocks.or(self.inputs.is_multiple_of(GROUP).then_some(Blocks::Q8_0)), ..self }
    }

    /// The weights of some outputs, row after row, if they have [`Self::blocks`].
    pub fn read_groups(&self, outputs: &Range<usize>) -> Result<Vec<Group>> {
        if self.file.blocks(&self.weight_name)?.is_some() {
            return self.file.read_groups(&self.weight_name, self.values_of(outputs));
        }
        let weights = self.file.read_part(&self.weight_name, self.values_of(outputs))?;
        let groups = try_collect(weights.as_chunks().0.iter().map(Group::of_eight_bits))?;
        ensure!(
            groups.iter().all(Group::is_finite),
            Unsupported,
            "{} is too large for 8 bits; use a precision with more range",
            self.weight_name
        );
        Ok(groups)
    }

    pub fn read(&self) -> Result<AffineValues> {
        self.read_rows(0..self.outputs)
    }

    /// Those of the outputs that exist.
    pub fn read_rows(&self, outputs: Range<usize>) -> Result<AffineValues> {
        let outputs = outputs.start.min(self.outputs)..outputs.end.min(self.outputs);
        let weight = self.file.read_part(&self.weight_name, self.values_of(&outputs))?;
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
    pub fn read_if_stored_as(&self, half: Precision, outputs: &Range<usize>) -> Result<Option<Vec<u16>>> {
        (self.precision() == half)
            .then(|| self.file.read_halves(&self.weight_name, self.values_of(outputs)))
            .transpose()
    }

    /// The same in e4m3, with each one's scale.
    pub fn read_if_e4m3(&self, outputs: &Range<usize>) -> Result<Option<(Vec<u8>, Vec<f32>)>> {
        self.file.read_e4m3_rows(&self.weight_name, outputs.clone())
    }

    /// Runs of outputs that are small enough to hold.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..self.outputs, self.inputs, 16)
    }

    pub fn values_of(&self, outputs: &Range<usize>) -> Range<usize> {
        outputs.start * self.inputs..outputs.end * self.inputs
    }
}

impl AffineValues {
    /// These outputs, and then the other's.
    pub fn followed_by(self, other: Self) -> Result<Self> {
        Ok(Self { weight: try_joined(&self.weight, &other.weight)?, bias: try_joined(&self.bias, &other.bias)? })
    }
}
