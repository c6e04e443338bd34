//! Reading a checkpoint: JSON, safetensors, GGUF, the tokenizer and the chat template. Knows no device.

mod blocks;
mod byte_level;
mod chat_template;
mod control_tokens;
mod files;
mod generation;
mod gguf;
mod jinja;
pub mod json_room;
mod prompt_tokenizer;
mod raw;
mod safetensors_file;
mod scales;
pub mod sealed;
mod shield;
mod spelling;
mod splitter;
mod tensors;
mod tokenizer;
mod tokenizer_config;
mod tokenizer_limits;
mod views;
mod words;

pub use blocks::{Blocks, GROUP, Group};
pub use chat_template::{ChatTemplate, Dialogue, Messages};
pub use control_tokens::{ControlTokens, LONGEST_TEXT, Trust};
pub use files::{from_json, module_folder, names_folder, read_json, read_optional_json, read_python_json};
pub use generation::Generation;
pub use gguf::{Gguf, Keys, Vocabulary};
pub use prompt_tokenizer::PromptTokenizer;
pub use spelling::Spelling;
pub use tensors::TensorFile;
pub use tokenizer::{Tokenizer, Tokens};
pub use tokenizer_config::TokenizerConfig;
pub use views::{Layout, Rows, View};
