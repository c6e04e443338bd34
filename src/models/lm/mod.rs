//! Language models. Each architecture reads its config into an [`Architecture`], and one [`Decoder`] describes them all.

mod architecture;
mod checkpoint;
mod decoder;
mod gguf;
mod granite;
mod llama;
mod mamba2;
mod mixers;
mod multi_token;
mod qwen;
mod rope;

pub use architecture::Architecture;
pub use checkpoint::Checkpoint;
pub use decoder::{COPY, DRAWS, Decoder, HIDDEN_STATES, LOGITS, RESET, Source, TOKEN_IDS, TOKEN_LOGITS, VERB, Verb};
pub use mixers::SCAN_OPTIONS;
pub use multi_token::DRAFTING;
