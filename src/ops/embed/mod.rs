//! From token ids to the start of a residual stream.

mod backward;
mod cpu;
mod cuda;
pub mod enter;
mod tokens;

use super::norm::LayerNorm;
use super::residual::{Residual, Stack, Storage};
use super::sequences::{HostBatch, Packed};
use crate::host::Result;
use crate::program::{Builder, Value};
use crate::weights::Affine;

impl Builder {
    /// Checks the batch, and starts the stream at norm(table[id]). A sequence with an id outside the table is skipped.
    pub fn embed(
        &mut self,
        (ids, batch): (Value<i32>, HostBatch),
        table: Affine,
        norm: LayerNorm,
        stack: Stack,
    ) -> Result<Residual> {
        let packed = Packed::new(self, batch);
        let storage = match self.is_cpu() {
            true => Storage::Cpu(cpu::embed(self, ids, packed, table, &norm), stack.operand),
            false => Storage::Cuda(cuda::embed(self, ids, packed, table, norm, stack)?),
        };
        Ok(Residual { packed, storage })
    }
}
