//! Tokenising a language model's prompts, in which only some of the text may spell a control token.

use super::Tokenizer;
use super::shield;
use super::tokenizer::attempt;
use crate::host::{Result, try_collect};
use std::collections::BTreeMap;
use std::ops::Range;
use tokenizers::normalizer::Range::Original;
use tokenizers::{Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

/// In bytes: about four million tokens.
pub const LONGEST_TEXT: usize = 16 << 20;

/// The special tokens, and those other added ones that are in brackets, such as `<think>`.
pub struct ControlTokens {
    texts: BTreeMap<u32, String>,
    /// The first and last signs of them all, sorted.
    edges: Vec<char>,
    /// Those that are not special. A reply shows them.
    visible: Vec<String>,
}

/// Where a text may spell control tokens.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    Nowhere,
    Everywhere,
    /// Wherever they cover none of these bytes, which are sorted.
    Except(&'a [usize]),
}

impl ControlTokens {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let (mut texts, mut edges, mut visible) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (&id, token) in tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder() {
            let text = &token.content;
            if token.special || (text.starts_with(['<', '[']) && text.ends_with(['>', ']'])) {
                let mut signs = text.chars().filter(|&sign| shield::can_shield(sign));
                edges.extend(signs.next().into_iter().chain(signs.next_back()));
                visible.extend((!token.special).then(|| text.clone()));
                texts.insert(id, text.clone());
            }
        }
        edges.sort_unstable();
        edges.dedup();
        visible.sort_unstable();
        Self { texts, edges, visible }
    }

    /// A message's text for the template. The model's own replies keep the control tokens that they show.
    pub(super) fn shield(&self, text: &str, is_reply: bool) -> String {
        let (mut hidden, mut done) = (String::with_capacity(text.len()), 0);
        for (start, _) in text.match_indices(|sign| is_reply && matches!(sign, '<' | '[')) {
            let shown = self.visible.iter().find(|token| text[start..].starts_with(*token));
            if let Some(token) = shown.filter(|_| start >= done) {
                shield::hide(&text[done..start], &self.edges, &mut hidden);
                hidden.push_str(token);
                done = start + token.len();
            }
        }
        shield::hide(&text[done..], &self.edges, &mut hidden);
        hidden
    }

    /// The ids of all of `text`, and with `framed` also those that the tokenizer puts around it. An error is
    /// the end of a sentence about the text.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str, trust: Trust, framed: bool) -> Result<Vec<i32>> {
        let length = text.len();
        ensure!(length <= LONGEST_TEXT, InvalidArgument, "has {length} bytes; the limit is {LONGEST_TEXT}");
        let (_room, inner) = (Tokenizer::reserve_whole(text)?, &tokenizer.inner);
        let encoding = attempt(|| {
            let mut pieces = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
            if let Some(honest) = self.without_forgeries(&pieces, text, trust) {
                pieces = text.into();
                pieces.split(|_, whole| {
                    let cut = |(bytes, tokens)| Some((whole.slice(Original(bytes))?, tokens));
                    honest.iter().cloned().map(cut).collect::<Option<Vec<_>>>().ok_or("a piece has no place".into())
                })?;
                inner.get_normalizer().map_or(Ok(()), |steps| pieces.normalize(|piece| steps.normalize(piece)))?;
            }
            inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|word| self.plain_word(inner.get_model(), word.get()))?;
            inner.post_process(pieces.into_encoding(None, 0, OffsetType::None)?, None, framed)
        })?;
        try_collect(encoding.get_ids().iter().map(|&id| id as i32))
    }

    /// The added tokens of a text and the stretches between them, if any control token has to be taken as text.
    fn without_forgeries(&self, pieces: &PreTokenizedString, text: &str, trust: Trust) -> Option<Vec<Piece>> {
        let is_forged = |token: &Token, bytes: &Range<usize>| {
            self.texts.get(&token.id).is_some_and(|control| match trust {
                Trust::Nowhere => true,
                Trust::Everywhere => false,
                // A normalizer can make one out of other characters.
                Trust::Except(shielded) => {
                    let next = shielded.get(shielded.partition_point(|&at| at < bytes.start));
                    next.is_some_and(|at| bytes.contains(at)) || !text[bytes.clone()].contains(control)
                }
            })
        };
        let (mut honest, mut done, mut has_forgery) = (Vec::new(), 0, false);
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let Some(tokens) = tokens else { continue };
            if tokens.iter().any(|token| is_forged(token, &(start..end))) {
                has_forgery = true;
            } else {
                honest.extend([(done..start.max(done), None), (start..end, Some(tokens.clone()))]);
                done = end;
            }
        }
        honest.push((done..text.len(), None));
        honest.retain(|(bytes, _)| !bytes.is_empty());
        has_forgery.then_some(honest)
    }

    /// Some vocabularies also list their control tokens as words. Such a word is spelt out.
    fn plain_word(&self, model: &impl Model, word: &str) -> tokenizers::Result<Vec<Token>> {
        let tokens = model.tokenize(word)?;
        if !tokens.iter().any(|token| self.texts.get(&token.id).is_some_and(|control| word.contains(control))) {
            return Ok(tokens);
        }
        let letters = word.chars().map(|letter| model.tokenize(letter.encode_utf8(&mut [0; 4])));
        Ok(letters.collect::<tokenizers::Result<Vec<_>>>()?.concat())
    }
}

/// Bytes of a text, with their tokens if they are an added one.
type Piece = (Range<usize>, Option<Vec<Token>>);
