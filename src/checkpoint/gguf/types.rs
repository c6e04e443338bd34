//! ggml's types of tensors.

use crate::checkpoint::Blocks;
use crate::checkpoint::tensors::Stored;
use safetensors::Dtype;

pub const SUPPORTED: &str = "F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K and Q6_K";

/// By id. A dash is one that ggml has withdrawn.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0";

/// The error is the name of a type that is not supported.
pub fn stored(id: u32) -> Result<Stored, String> {
    Ok(match id {
        0 => Stored::Plain(Dtype::F32),
        1 => Stored::Plain(Dtype::F16),
        30 => Stored::Plain(Dtype::BF16),
        2 => Stored::Blocks(Blocks::Q4_0),
        6 => Stored::Blocks(Blocks::Q5_0),
        8 => Stored::Blocks(Blocks::Q8_0),
        12 => Stored::Blocks(Blocks::Q4K),
        13 => Stored::Blocks(Blocks::Q5K),
        14 => Stored::Blocks(Blocks::Q6K),
        _ => {
            let name = NAMES.split(' ').nth(id as usize).filter(|&name| name != "-");
            return Err(name.map_or_else(|| format!("number {id}"), str::to_owned));
        }
    })
}

/// The values in a block, and its bytes.
pub fn block_of(stored: Stored) -> (usize, usize) {
    match stored {
        Stored::Plain(kind) => (1, kind.bitsize() / 8),
        Stored::Blocks(blocks) => (blocks.values(), blocks.bytes()),
    }
}
