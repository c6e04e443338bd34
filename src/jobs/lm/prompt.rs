//! A prompt of any kind as ids of the model's vocabulary.

use super::{Model, Text};
use crate::checkpoint::Dialogue;
use crate::host::{Result, try_collect};

/// What a model is to go on from.
#[derive(Clone, Copy)]
pub enum Prompt<'a> {
    Dialogue(Dialogue<'a>),
    Plain { text: &'a str, has_control_tokens: bool, framed: bool },
    Ids(&'a [i32]),
}

impl Prompt<'_> {
    /// Of what has to be tokenised.
    pub fn text_bytes(&self) -> usize {
        match self {
            Self::Dialogue(dialogue) => dialogue.bytes(),
            Self::Plain { text, .. } => text.len(),
            Self::Ids(_) => 0,
        }
    }
}

impl Model {
    pub fn text(&self) -> Result<&Text> {
        let missing = || {
            error!(
                InvalidArgument,
                "the model has no tokenizer; open it with load_tokenizer set to 1, from a checkpoint that has one"
            )
        };
        self.text.as_ref().ok_or_else(missing)
    }

    pub fn check_ids(&self, ids: &[i32]) -> Result {
        let vocabulary = self.architecture.vocabulary;
        let Some(index) = ids.iter().position(|&id| id as usize >= vocabulary) else { return Ok(()) };
        Err(error!(InvalidArgument, "token_ids[{index}] is {}; it must be from 0 to {}", ids[index], vocabulary - 1))
    }

    /// With `finds_generation_prompt`, also gives how many of the last ids are that, else 0.
    pub fn encode(&self, prompt: Prompt, finds_generation_prompt: bool) -> Result<(Vec<i32>, usize)> {
        let (ids, generation_prompt) = match prompt {
            Prompt::Dialogue(dialogue) => self.text()?.encode_dialogue(dialogue, finds_generation_prompt)?,
            Prompt::Plain { text, has_control_tokens, framed } => {
                (self.text()?.encode_plain(text, has_control_tokens, framed)?, 0)
            }
            Prompt::Ids(ids) => return self.check_ids(ids).and_then(|()| Ok((try_collect(ids.iter().copied())?, 0))),
        };
        ensure!(
            self.check_ids(&ids).is_ok(),
            BadFile,
            "tokenizer.json gave an id outside the vocabulary of {}; use files of one checkpoint",
            self.architecture.vocabulary
        );
        Ok((ids, generation_prompt))
    }
}
