//! Text to token ids through `tokenizer.json`, reading no more of a text than its truncation keeps.

use super::byte_level::ByteLevelWords;
use super::files::{malformed, read_text};
use super::splitter::Splitter;
use super::words::Words;
use super::{TokenizerConfig, tokenizer_limits};
use crate::host::{Error, Hazard, Location, Result, Room, try_collect};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::normalizers::{ByteLevel, Lowercase, Sequence};
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, Encoding, Model, NormalizerWrapper, OffsetReferential, OffsetType,
    PostProcessor, PostProcessorWrapper, TokenizerImpl, TruncationDirection, TruncationParams, truncate_encodings,
};

/// Tokens near the end of a prefix may differ from the whole text's. This many are not trusted.
const UNSETTLED_TOKENS: usize = 64;
/// A first guess that suffices for ordinary text.
const BYTES_PER_TOKEN: usize = 6;
/// Published tokenizers put two to four special tokens around a text.
const MOST_FRAMING: usize = 256;
/// The memory that the crate takes for each byte that it reads, when every byte is a word: while it works, and in the
/// cache of words.
const WORKING_BYTES: usize = 1024;
const CACHED_BYTES: usize = 64;
/// What a thread's regular expressions take as scratch.
const SCRATCH_BYTES: usize = 1 << 20;

pub(super) type Inner = TokenizerImpl<Words, NormalizerWrapper, Splitter, PostProcessorWrapper, DecoderWrapper>;

pub struct Tokenizer {
    pub(super) inner: Inner,
    /// How many special tokens frame a text.
    pub framing: usize,
    /// How many frame a pair of texts.
    pub pair_framing: usize,
}

/// The tokens of the start of a text.
struct Prefix {
    encoding: Encoding,
    /// How many bytes of the text were read.
    bytes: usize,
    is_whole: bool,
    /// For a prefix longer than `Tokenizer::reserve` allows for.
    _room: Option<Room>,
}

/// The ids of a text or of a pair.
pub struct Tokens {
    pub ids: Vec<i32>,
    /// On request, the bytes of its text that each token covers. Empty for the framing and the prompt.
    pub spans: Vec<[i64; 2]>,
    /// Whether the text had more tokens.
    pub is_cut: bool,
}

impl Tokenizer {
    /// The most that is read of one text: 64 bytes a token, or 256 KiB. Only a longer text can be refused.
    pub fn byte_limit(max_length: usize) -> usize {
        (64 * max_length).max(256 << 10)
    }

    /// Opens the `tokenizer.json` of a folder, with its own padding and truncation switched off.
    pub fn open(folder: &Location, config: &TokenizerConfig, lower_case: bool) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        Self::parse(path.path(), &read_text(path.open()?, None)?, config, lower_case)
    }

    /// The same for a text in the form of `tokenizer.json`, which was made of the file at `path`.
    pub fn parse(path: &Path, text: &str, config: &TokenizerConfig, lower_case: bool) -> Result<Self> {
        let _room = tokenizer_limits::check(path, text, config.token_bytes())?;
        initialise_statics()?;
        let mut cuts_on_the_left = false;
        let inner = caught(|| {
            let mut inner: Inner = text.parse()?;
            cuts_on_the_left = inner.get_truncation().is_some_and(|rule| rule.direction == TruncationDirection::Left);
            inner.with_padding(None).with_truncation(None)?;
            inner.add_tokens(config.additions(inner.get_added_vocabulary()))?;
            inner.set_encode_special_tokens(config.split_special_tokens);
            if lower_case {
                let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned()).collect();
                inner.with_normalizer(Some(Sequence::new(steps)))?;
            }
            Ok(inner)
        })
        .map_err(|cause| malformed(path, &cause))?;
        ensure!(
            config.ignores_saved_truncation || !cuts_on_the_left,
            Unsupported,
            "{}: truncation.direction is \"Left\", which is not supported; it must be \"Right\"",
            path.display()
        );
        let framing = |pair| inner.get_post_processor().map_or(0, |framing| framing.added_tokens(pair));
        let most = framing(false).max(framing(true));
        ensure!(
            most <= MOST_FRAMING,
            Unsupported,
            "{} puts {most} special tokens around a text, and the limit is {MOST_FRAMING}; use another copy",
            path.display()
        );
        Ok(Self { framing: framing(false), pair_framing: framing(true), inner })
    }

    /// One more than its highest id.
    pub fn id_count(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|&id| id as usize + 1).fold(self.inner.get_model().get_vocab_size(), usize::max)
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Has these tokens matched whole, unless the files already say how.
    pub(super) fn add_special<'a>(&mut self, tokens: impl Iterator<Item = &'a str>) -> Result {
        let is_new = |token: &&str| !self.inner.get_added_vocabulary().get_vocab().contains_key(*token);
        let tokens = Vec::from_iter(tokens.filter(is_new).map(|token| AddedToken::from(token, true)));
        attempt(|| self.inner.add_tokens(tokens)).map(drop)
    }

    /// Room for `threads` threads to tokenise these texts and to keep their tokens. Hold it over the calls below.
    pub fn reserve(
        &self,
        prompt: &str,
        texts: &[(&str, Option<&str>)],
        max_length: usize,
        threads: usize,
    ) -> Result<Room> {
        let read = |text: &str| text.len().min(first_guess(max_length));
        let bytes = texts.iter().map(|&(text, second)| prompt.len() + read(text) + second.map_or(0, read));
        let working = threads.min(texts.len()) * (bytes.clone().max().unwrap_or(0) * WORKING_BYTES + SCRATCH_BYTES);
        let kept = bytes.map(|bytes| (bytes + self.pair_framing) * (CACHED_BYTES + size_of::<(i32, [i64; 2])>()));
        Room::reserve(format_args!("tokenising {} texts", texts.len()), working + kept.sum::<usize>())
    }

    /// Room for one thread to tokenise all of a text.
    pub(super) fn reserve_whole(text: &str) -> Result<Room> {
        Room::reserve("tokenising it", text.len() * (WORKING_BYTES + CACHED_BYTES) + SCRATCH_BYTES)
    }

    /// The ids of `prompt` followed by `text`, cut on the right to `max_length` with the framing kept.
    /// An error is the end of a sentence about the text.
    pub fn encode(&self, prompt: &str, text: &str, max_length: usize) -> Result<Vec<i32>> {
        Ok(self.tokens(prompt, (text, None), max_length, false)?.ids)
    }

    /// The same for a text or a pair, of which the longer is cut first.
    pub fn tokens(
        &self,
        prompt: &str,
        (text, second): (&str, Option<&str>),
        max_length: usize,
        with_spans: bool,
    ) -> Result<Tokens> {
        let kept = max_length.saturating_sub(if second.is_some() { self.pair_framing } else { self.framing });
        let limit = Self::byte_limit(max_length);
        let read = |prompt: &str, text: &str, bytes: usize| {
            let needed = (prompt.len() + text.len().min(bytes)) * (WORKING_BYTES + CACHED_BYTES);
            let room = (bytes > first_guess(kept)).then(|| Room::reserve("is so long that tokenising it", needed));
            let room = room.transpose()?;
            Ok(Prefix {
                encoding: self.prefix(prompt, text, bytes, with_spans)?,
                bytes,
                is_whole: bytes >= text.len(),
                _room: room,
            })
        };
        let enough = |prompt, text| {
            let mut bytes = first_guess(kept);
            loop {
                let prefix = read(prompt, text, bytes)?;
                if prefix.is_whole || prefix.encoding.len() >= kept + UNSETTLED_TOKENS {
                    return Ok(prefix);
                }
                ensure!(
                    bytes < limit,
                    InvalidArgument,
                    "has only {} tokens in its first {limit} bytes; shorten it",
                    prefix.encoding.len()
                );
                bytes = (4 * bytes).min(limit);
            }
        };
        let (mut first, mut other) = (enough(prompt, text)?, second.map(|second| enough("", second)).transpose()?);
        if let (Some(other), Some(second)) = (&mut other, second) {
            // When both are cut to half of an odd number, the longer keeps one token more. Read on to see which it is.
            while kept % 2 == 1 && !first.is_known_shorter_than(other) && !other.is_known_shorter_than(&first) {
                let can_grow = |prefix: &Prefix| !prefix.is_whole && prefix.bytes < limit;
                let (prefix, prompt, text) = match (can_grow(&first), can_grow(other)) {
                    (true, both) if !both || first.bytes <= other.bytes => (&mut first, prompt, text),
                    (_, true) => (&mut *other, "", second),
                    _ => break,
                };
                *prefix = read(prompt, text, (4 * prefix.bytes).min(limit))?;
            }
        }
        let tokens =
            self.frame(first.encoding, other.map(|other| other.encoding), kept, with_spans.then_some(prompt.len()))?;
        if tokens.ids.len() > max_length {
            return Err(faulty(&format_args!("its post_processor gives {} tokens of {max_length}", tokens.ids.len())));
        }
        Ok(tokens)
    }

    /// How many tokens a text starts with because of this prompt: its own and the framing before them.
    pub fn prompt_tokens(&self, prompt: &str, max_length: usize) -> Result<usize> {
        let ids = self.encode("", prompt, max_length)?;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_special = |&id: &i32| added.get(&(id as u32)).is_some_and(|token| token.special);
        Ok(ids.len() - usize::from(ids.last().is_some_and(is_special)))
    }

    fn prefix(&self, prompt: &str, text: &str, bytes: usize, with_spans: bool) -> Result<Encoding> {
        let joined = [prompt, &text[..text.floor_char_boundary(bytes)]].concat();
        attempt(|| match self.inner.get_pre_tokenizer().and_then(|splitter| splitter.plain_words.as_ref()) {
            _ if with_spans => self.inner.encode(joined, false),
            Some(words) => self.encode_words(words, &joined),
            None => self.inner.encode_fast(joined, false),
        })
    }

    /// What `encode_fast` gives.
    fn encode_words(&self, words: &ByteLevelWords, text: &str) -> tokenizers::Result<Encoding> {
        let changes_text = |normalizer: &&_| !(matches!(normalizer, NormalizerWrapper::NFC(_)) && text.is_ascii());
        let normalizer = self.inner.get_normalizer().filter(changes_text);
        let pieces = self.inner.get_added_vocabulary().extract_and_normalize(normalizer, text);
        let mut ids = Vec::new();
        for (piece, _, added) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match added {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => words.for_each(piece, |word| {
                    ids.extend(self.inner.get_model().tokenize(word)?.iter().map(|token| token.id));
                    Ok(())
                })?,
            }
        }
        let encoding = ids.into_iter().map(|id| (id, String::new(), (0, 0), None, 0)).collect();
        self.inner.post_process(encoding, None, false)
    }

    /// Cuts to `kept` tokens and adds the framing. With `prompt_bytes`, also gives the spans.
    fn frame(
        &self,
        mut first: Encoding,
        mut second: Option<Encoding>,
        kept: usize,
        prompt_bytes: Option<usize>,
    ) -> Result<Tokens> {
        let is_cut = first.len() + second.as_ref().map_or(0, Encoding::len) > kept;
        let rule = TruncationParams { max_length: kept, direction: TruncationDirection::Right, ..Default::default() };
        (first, second) = attempt(|| truncate_encodings(first, second, &rule))?;
        for encoding in [Some(&mut first), second.as_mut()].into_iter().flatten() {
            encoding.take_overflowing();
        }
        let framed = attempt(|| self.inner.post_process(first, second, true))?;
        let spans = prompt_bytes.map_or(Ok(vec![]), |prompt| {
            let span = |(&(start, end), which): (&(usize, usize), Option<usize>)| {
                [start, end].map(|byte| byte.saturating_sub(if which == Some(1) { 0 } else { prompt }) as i64)
            };
            try_collect(framed.get_offsets().iter().zip(framed.get_sequence_ids()).map(span))
        })?;
        Ok(Tokens { ids: try_collect(framed.get_ids().iter().map(|&id| id as i32))?, spans, is_cut })
    }
}

impl Prefix {
    /// How many of the tokens are also the whole text's.
    fn settled(&self) -> usize {
        self.encoding.len().saturating_sub(if self.is_whole { 0 } else { UNSETTLED_TOKENS })
    }

    fn is_known_shorter_than(&self, other: &Self) -> bool {
        self.is_whole && self.encoding.len() < other.settled()
    }
}

/// How many bytes of a text are read at first.
fn first_guess(tokens: usize) -> usize {
    (tokens + UNSETTLED_TOKENS) * BYTES_PER_TOKEN
}

/// The crate would do this when some text first needs them, at any later time.
fn initialise_statics() -> Result {
    static FIRST_TOKENIZER: Hazard = Hazard::new("opening the first tokenizer");
    FIRST_TOKENIZER.once(|| {
        let (mut added, token) = (AddedVocabulary::new(), AddedToken::from("a", true));
        let token = token.single_word(true).lstrip(true).rstrip(true);
        attempt(|| added.add_tokens([token], &WordLevel::default(), None::<&ByteLevel>))?;
        added.extract_and_normalize(Some(&ByteLevel), ". a .");
        Ok(())
    })
}

fn faulty(cause: &dyn std::fmt::Display) -> Error {
    error!(BadFile, "cannot be tokenised by tokenizer.json ({cause}); use another copy of that")
}

/// The tokenizers crate panics on some inconsistent files.
fn caught<T>(step: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err("its parts disagree".into()))
}

/// Some faults of a file show only on some texts.
pub(super) fn attempt<T>(step: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    caught(step).map_err(|cause| faulty(&cause))
}
