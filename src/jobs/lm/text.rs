//! A language model's text: from a prompt to ids and back. Needs neither weights nor an engine.

use crate::checkpoint::{
    ChatTemplate, ControlTokens, Dialogue, Keys, Spelling, Tokenizer, TokenizerConfig, Trust, Vocabulary,
};
use crate::host::{Error, Location, Result, Room, apart};
use std::path::Path;

pub struct Text {
    tokenizer: Tokenizer,
    controls: ControlTokens,
    /// Without one, the model still takes and gives ids.
    spelling: Result<Spelling>,
    template: Option<ChatTemplate>,
    /// Ids below this exist.
    pub id_count: usize,
    /// Those that the tokenizer's files name.
    pub end_tokens: Vec<u32>,
}

impl Text {
    pub fn open(folder: &Location) -> Result<Self> {
        let config = TokenizerConfig::read_without_truncation(folder)?;
        let tokenizer = Tokenizer::open(folder, &config, false)?;
        let end_token = config.named_tokens().find(|&(name, _)| name == "eos_token");
        let end_tokens = Vec::from_iter(end_token.and_then(|(_, token)| tokenizer.id_of(token)));
        Ok(Self::new(folder.join("tokenizer.json").path(), tokenizer, ChatTemplate::read(folder, &config)?, end_tokens))
    }

    pub fn of_gguf(keys: &Keys) -> Result<Self> {
        let vocabulary = Vocabulary::of(keys)?;
        let template = ChatTemplate::of_gguf(keys, vocabulary.named_tokens()?)?;
        let (json, end_tokens) = (vocabulary.tokenizer_json()?, vocabulary.usual_end_tokens());
        drop(vocabulary);
        let tokenizer = Tokenizer::parse(keys.path(), &json, &TokenizerConfig::default(), false)?;
        Ok(Self::new(keys.path(), tokenizer, template, end_tokens))
    }

    fn new(source: &Path, tokenizer: Tokenizer, template: Option<ChatTemplate>, end_tokens: Vec<u32>) -> Self {
        let spelling = Spelling::of(&tokenizer).map_err(about(source.display()));
        let (controls, id_count) = (ControlTokens::of(&tokenizer), tokenizer.id_count());
        Self { tokenizer, controls, spelling, template, id_count, end_tokens }
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn encode_plain(&self, text: &str, has_control_tokens: bool, framed: bool) -> Result<Vec<i32>> {
        let trust = if has_control_tokens { Trust::Everywhere } else { Trust::Nowhere };
        self.controls.encode(&self.tokenizer, text, trust, framed).map_err(about("the text"))
    }

    /// With `finds_generation_prompt`, also gives how many of the last ids are that, else 0.
    pub fn encode_dialogue(&self, dialogue: Dialogue, finds_generation_prompt: bool) -> Result<(Vec<i32>, usize)> {
        let Some(template) = &self.template else {
            return Err(error!(
                Unsupported,
                "the checkpoint has no chat template; give it plain text instead of messages"
            ));
        };
        let encode =
            |text, trust| self.controls.encode(&self.tokenizer, text, trust, false).map_err(about("the conversation"));
        let (whole, bare) = apart("render the chat template", || -> Result<_> {
            let whole = template.render(dialogue, &self.controls)?;
            let bare = Dialogue { add_generation_prompt: false, ..dialogue };
            let differs = finds_generation_prompt && dialogue.add_generation_prompt;
            Ok((whole, differs.then(|| template.render(bare, &self.controls)).transpose()?))
        })??;
        let common = |bare: &str| whole.text.bytes().zip(bare.bytes()).take_while(|(a, b)| a == b).count();
        let start = bare.map_or(whole.text.len(), |bare| whole.text.floor_char_boundary(common(&bare.text)));
        let ids = encode(&whole.text, Trust::Except(&whole.shielded))?;
        Ok((ids, encode(&whole.text[start..], Trust::Everywhere)?.len()))
    }

    pub fn check_decodes(&self) -> Result {
        self.spelling.as_ref().map(drop).map_err(Error::clone)
    }

    /// What a token adds to a text. It need not be whole characters.
    pub fn bytes(&self, id: i32, with_special: bool) -> Vec<u8> {
        self.spelling.as_ref().map_or(Vec::new(), |spelling| spelling.bytes(&self.tokenizer, id as u32, with_special))
    }

    /// Whether a space at the start of a text is only the tokenizer's own.
    pub fn drops_first_space(&self) -> bool {
        self.spelling.as_ref().is_ok_and(|spelling| spelling.drops_first_space())
    }

    /// Bytes that are no UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[i32], with_special: bool) -> Result<String> {
        self.check_decodes()?;
        let length: usize = ids.iter().map(|&id| self.bytes(id, with_special).len()).sum();
        // U+FFFD has three bytes, and a growing text is held twice while it moves.
        let _room = Room::reserve(format_args!("the text of {} ids", ids.len()), 12 * length)?;
        let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.bytes(id, with_special)));
        let start = usize::from(self.drops_first_space() && bytes.starts_with(b" "));
        Ok(String::from_utf8_lossy(&bytes[start..]).into_owned())
    }
}

/// Starts an error's sentence with its subject.
fn about(subject: impl std::fmt::Display) -> impl FnOnce(Error) -> Error {
    move |cause| Error { message: format!("{subject} {cause}"), ..cause }
}
