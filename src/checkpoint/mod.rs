//! Reading a checkpoint folder: JSON, safetensors and the tokenizer. Knows no device.

mod files;
pub mod room;
pub mod sealed;
mod tensors;
mod tokenizer;
mod tokenizer_limits;

pub use files::{module_folder, read_json, read_optional_json};
pub use tensors::TensorFile;
pub use tokenizer::{Tokenizer, Tokens};
