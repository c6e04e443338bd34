//! The scales that ComfyUI's FP8 files have beside their matrices.

use super::TensorFile;
use super::tensors::Stored;
use crate::host::{Result, try_collect};
use safetensors::Dtype;
use std::ops::Range;

/// Its older name and its newer one.
const SCALES: [&str; 2] = ["scale_weight", "weight_scale"];
/// These matter only to a product that rounds its input to FP8, or repeat what the types say.
const WITHOUT_EFFECT: [&str; 3] = ["scale_input", "input_scale", "comfy_quant"];

impl TensorFile {
    /// Makes each scale of a matrix under `prefix` part of that matrix. It is one number, or one for each row.
    pub fn with_scales_applied(mut self, prefix: &str) -> Result<Self> {
        for name in self.names().into_iter().filter(|name| name.starts_with(prefix)) {
            let Some(module) = name.strip_suffix("weight").filter(|module| module.ends_with('.')) else { continue };
            WITHOUT_EFFECT.iter().for_each(|part| drop(self.tensors.remove(&format!("{module}{part}"))));
            let scale = SCALES.iter().map(|part| format!("{module}{part}")).find(|scale| self.contains(scale));
            let (Some(scale), &[rows, _]) = (scale, self.shape(&name)?) else { continue };
            let shape = self.shape(&scale)?;
            self.check(&scale, shape)?;
            if !matches!(shape, [] | [1] | [1, 1]) && shape != [rows] && shape != [rows, 1] {
                let wanted = format_args!("one scale, or one for each of {rows} rows");
                return Err(self.has_other_shape(self.tensor(&scale)?, wanted));
            }
            let values = self.read(&scale)?;
            self.tensors.remove(&scale);
            self.tensors.entry(name).and_modify(|tensor| tensor.scales = Some(values.into()));
        }
        Ok(self)
    }

    /// Some rows of a checked matrix as they are stored, and the scale of each, if they are in e4m3.
    pub fn read_e4m3_rows(&self, name: &str, rows: Range<usize>) -> Result<Option<(Vec<u8>, Vec<f32>)>> {
        let tensor = self.tensor(name)?;
        if tensor.stored != Stored::Plain(Dtype::F8_E4M3) || tensor.rows.is_some() || tensor.convert.is_some() {
            return Ok(None);
        }
        let bytes = self.read_raw(name, rows.start * tensor.shape[1]..rows.end * tensor.shape[1])?;
        let scale = |row| tensor.scales.as_ref().map_or(1.0, |scales| scales[row % scales.len()]);
        Ok(Some((bytes, try_collect(rows.map(scale))?)))
    }
}
