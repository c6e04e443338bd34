//! Reading a checkpoint folder: JSON, safetensors and the tokenizer. Knows no device.

mod files;
pub mod sealed;
mod tensors;
mod tokenizer;

pub use files::{module_folder, read_json, read_optional_json};
pub use tensors::TensorFile;
pub use tokenizer::{Tokenizer, Tokens};
