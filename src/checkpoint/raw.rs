//! Tensors as they are stored, for a reader that knows what their scheme of quantisation means.

use super::TensorFile;
use super::tensors::Stored;
use crate::host::{Result, try_zeroed};
use safetensors::Dtype;
use std::ops::Range;

impl TensorFile {
    /// `None` for GGUF's blocks.
    pub fn dtype(&self, name: &str) -> Result<Option<Dtype>> {
        Ok(if let Stored::Plain(dtype) = self.tensor(name)?.stored { Some(dtype) } else { None })
    }

    /// Some of a tensor's stored bytes. Those of e4m3 must be finite.
    pub fn read_raw(&self, name: &str, part: Range<usize>) -> Result<Vec<u8>> {
        let (tensor, mut bytes) = (self.tensor(name)?, try_zeroed::<u8>(part.len())?);
        assert!(part.end as u64 <= tensor.bytes.end - tensor.bytes.start, "the bytes are {name}'s");
        self.read_from(tensor, part.start, &mut bytes)?;
        let has_nan = || bytes.iter().fold(false, |has_nan, byte| has_nan | (byte & 127 == 127));
        if tensor.stored == Stored::Plain(Dtype::F8_E4M3) && has_nan() {
            return Err(self.is_damaged(tensor, "a NaN"));
        }
        Ok(bytes)
    }
}
