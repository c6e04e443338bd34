//! What the handles of a language model do around its program.

mod chat;
mod drafting;
mod engine;
mod kernel_limits;
mod model;
mod prompt;
mod sampling;
mod saved_slot;
mod slots;
mod text;
mod verify;

pub use chat::{Chat, Reply, Rules, mask_words};
pub use drafting::Draft;
pub use engine::{Batch, Engine, Forward, Settings};
pub use model::Model;
pub use prompt::Prompt;
pub use sampling::Sample;
pub use text::Text;
pub use verify::Verify;
