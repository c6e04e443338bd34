//! A GGUF file's tokenizer, as the text of a `tokenizer.json`. The file has the tokens, but only names the other steps.

use super::Keys;
use crate::checkpoint::spelling::{SPACE, sentence_piece_decoders};
use crate::host::{Result, Room};
use serde_json::{Map, Value, json};

const TOKENS: &str = "tokenizer.ggml.tokens";
const MOST_TOKENS: usize = 1 << 19;
/// Of a SentencePiece token, each of whose cuts is tried as a merge.
const LONGEST_PIECE: usize = 256;
/// What a token or a merge takes as a JSON value, beside its text.
const ENTRY_BYTES: usize = 512;
/// What a byte of text takes there, and escaped in a growing text.
const TEXT_BYTES: usize = 24;

/// transformers' names, and GGUF's.
const ROLES: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

/// How a byte-level tokenizer prepares a text.
#[derive(Clone, Copy)]
struct Rule {
    words: Words,
    is_nfc: bool,
    /// Llama 3's: a word that is a token is taken whole, and a text has a start token unless the file says otherwise.
    is_llama3: bool,
}

#[derive(Clone, Copy)]
enum Words {
    Gpt2,
    /// GPT-2's, after each digit has been cut off.
    Gpt2AndDigits,
    /// Those of GPT-4's expression, with this class of letters and at most so many digits.
    Gpt4(&'static str, usize),
}

const fn rule(words: Words, is_nfc: bool) -> Rule {
    Rule { words, is_nfc, is_llama3: false }
}

/// By the values of `tokenizer.ggml.pre`.
const RULES: [(&str, Rule); 10] = [
    ("qwen35", rule(Words::Gpt4(r"\p{L}\p{M}", 1), true)),
    ("qwen2", rule(Words::Gpt4(r"\p{L}", 1), true)),
    ("dbrx", rule(Words::Gpt4(r"\p{L}", 3), false)),
    ("llama-bpe", Rule { is_llama3: true, ..rule(Words::Gpt4(r"\p{L}", 3), false) }),
    ("smollm", rule(Words::Gpt2AndDigits, false)),
    ("starcoder", rule(Words::Gpt2AndDigits, false)),
    ("refact", rule(Words::Gpt2AndDigits, false)),
    ("gpt-2", rule(Words::Gpt2, false)),
    ("olmo", rule(Words::Gpt2, true)),
    ("mpt", rule(Words::Gpt2, true)),
];

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Word,
    Control,
    /// Matched whole, as a control token is, but shown in replies.
    UserDefined,
    /// Padding up to the width of the logits.
    Unused,
    Byte,
}

pub struct Vocabulary<'a> {
    keys: &'a Keys,
    /// Without the unused ones at the end.
    tokens: Vec<&'a str>,
    classes: Vec<Class>,
    _room: Room,
}

impl<'a> Vocabulary<'a> {
    pub fn is_in(keys: &Keys) -> bool {
        keys.contains(TOKENS)
    }

    pub fn of(keys: &'a Keys) -> Result<Self> {
        let file = keys.path().display();
        let mut tokens = keys.required(TOKENS, Keys::texts)?;
        let count = tokens.len();
        ensure!(count <= MOST_TOKENS, BadFile, "{TOKENS} in {file} has {count} tokens; the limit is {MOST_TOKENS}");
        let _room = reserve(keys, count, tokens.iter().map(|token| 2 * token.len()).sum())?;
        let classes =
            Vec::from_iter(for_each_token(keys, "tokenizer.ggml.token_type", count)?.map(|id| match id as i32 {
                2 | 3 => Class::Control,
                4 => Class::UserDefined,
                5 => Class::Unused,
                6 => Class::Byte,
                _ => Class::Word,
            }));
        tokens.truncate(classes.iter().rposition(|&class| class != Class::Unused).map_or(0, |last| last + 1));
        Ok(Self { keys, tokens, classes, _room })
    }

    /// Each token that has a name such as `eos_token`, with that name.
    pub fn named_tokens(&self) -> Result<Vec<(String, String)>> {
        let named = |(name, role): (&str, &str)| Ok(self.token_of(role)?.map(|(_, text)| (name.into(), text.into())));
        ROLES.into_iter().map(named).filter_map(Result::transpose).collect()
    }

    /// The file names one end token, where a folder may list several. So these end a reply too, as in llama.cpp.
    pub fn usual_end_tokens(&self) -> Vec<u32> {
        const USUAL: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"];
        let ends = self.all().filter(|(_, text, class)| *class == Class::Control && USUAL.contains(text));
        ends.map(|(id, ..)| id as u32).collect()
    }

    pub fn tokenizer_json(&self) -> Result<String> {
        let mut ids = Map::new();
        for (id, text, _) in self.all() {
            if let Some(first) = ids.insert(text.into(), id.into()) {
                return Err(self.keys.is_not(TOKENS, &format!("free of repeats: {first} and {id} are both {text:?}")));
            }
        }
        let (mut whole, starts_by_default, _room) = match self.keys.required("tokenizer.ggml.model", Keys::text)? {
            "gpt2" => self.byte_level()?,
            "llama" => self.sentence_piece(&ids)?,
            other => return Err(self.unsupported("model", other, "gpt2 or llama")),
        };
        whole["model"]["type"] = "BPE".into();
        whole["model"]["vocab"] = ids.into();
        let added = self.all().filter(|&(.., class)| matches!(class, Class::Control | Class::UserDefined));
        let _room = reserve(self.keys, 8 * added.clone().count(), 0)?;
        let added = added.map(|(id, text, class)| {
            json!({
                "id": id, "content": text, "special": class == Class::Control,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        whole["added_tokens"] = added.collect();
        whole["post_processor"] = self.framing(starts_by_default)?;
        Ok(whole.to_string())
    }

    /// Also gives whether a text has a start token by default.
    fn byte_level(&self) -> Result<(Value, bool, Room)> {
        let name = self.keys.required("tokenizer.ggml.pre", Keys::text)?;
        let known = || format!("one of {}", RULES.map(|(name, _)| name).join(", "));
        let rule = RULES.iter().find(|(known, _)| *known == name);
        let &(_, Rule { words, is_nfc, is_llama3 }) = rule.ok_or_else(|| self.unsupported("pre", name, &known()))?;
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
        let steps = match words {
            Words::Gpt2 => vec![bytes(true)],
            Words::Gpt2AndDigits => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            Words::Gpt4(letters, digits) => {
                let number = r"\p{N}".to_owned() + &r"\p{N}?".repeat(digits - 1);
                let pattern = format!(
                    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
                );
                let split =
                    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
                vec![split, bytes(false)]
            }
        };
        let mut whole = json!({
            "normalizer": is_nfc.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes(true),
            "model": {"ignore_merges": is_llama3},
        });
        let key = "tokenizer.ggml.merges";
        let merges = self.keys.required(key, Keys::texts)?;
        let room = reserve(self.keys, merges.len(), merges.iter().map(|merge| merge.len()).sum())?;
        let pairs = merges.iter().map(|merge| merge.split_once(' ').map(|pair| json!(pair))).collect::<Option<_>>();
        whole["model"]["merges"] =
            pairs.ok_or_else(|| self.keys.is_not(key, "a list of pairs with a space between"))?;
        Ok((whole, is_llama3, room))
    }

    /// The same for SentencePiece's BPE, which merges any two tokens that make a third, the best score first.
    fn sentence_piece(&self, ids: &Map<String, Value>) -> Result<(Value, bool, Room)> {
        let scores = for_each_token(self.keys, "tokenizer.ggml.scores", self.classes.len())?;
        let mut words = Vec::from_iter(self.all().zip(scores).filter(|&((.., class), _)| class == Class::Word));
        if words.iter().any(|((_, text, _), _)| text.len() > LONGEST_PIECE) {
            return Err(self.keys.is_not(TOKENS, &format!("within the limit of {LONGEST_PIECE} bytes a token")));
        }
        words.sort_by(|(_, first), (_, second)| second.total_cmp(first));
        let cuts =
            words.iter().flat_map(|&((_, text, _), _)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        let merges = cuts.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
        let room = reserve(self.keys, merges.clone().count(), merges.clone().map(|(a, b)| a.len() + b.len()).sum())?;

        let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
        let mut decoders = Vec::from(sentence_piece_decoders());
        if self.keys.flag("tokenizer.ggml.add_space_prefix")? == Some(false) {
            decoders.pop();
        } else {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        }
        let mut whole = json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"byte_fallback": true},
        });
        whole["model"]["merges"] = merges.map(|pair| json!(pair)).collect();
        Ok((whole, true, room))
    }

    /// The step that puts a start and an end token around a text.
    fn framing(&self, starts_by_default: bool) -> Result<Value> {
        let (mut pieces, mut tokens) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], Map::new());
        for (role, by_default, place) in [("eos", false, 1), ("bos", starts_by_default, 0)] {
            if self.keys.flag(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(by_default) {
                let lacking = || self.keys.is_not(&format!("tokenizer.ggml.{role}_token_id"), "the id of a token");
                let (id, text) = self.token_of(role)?.ok_or_else(lacking)?;
                pieces.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                tokens.insert(role.into(), json!({"id": role, "ids": [id], "tokens": [text]}));
            }
        }
        Ok(json!({"type": "TemplateProcessing", "single": pieces, "pair": [], "special_tokens": tokens}))
    }

    fn token_of(&self, role: &str) -> Result<Option<(usize, &'a str)>> {
        let id = self.keys.count(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok(id.and_then(|id| Some((id, *self.tokens.get(id)?))))
    }

    fn all(&self) -> impl Iterator<Item = (usize, &'a str, Class)> + Clone {
        self.tokens.iter().zip(&self.classes).enumerate().map(|(id, (&text, &class))| (id, text, class))
    }

    fn unsupported(&self, key: &str, value: &str, wanted: &str) -> crate::host::Error {
        error!(
            Unsupported,
            "{}: tokenizer.ggml.{key} is \"{value:.64}\", which is not supported; it must be {wanted}. With \
             load_tokenizer = 0, the model takes ids",
            self.keys.path().display()
        )
    }
}

fn for_each_token(keys: &Keys, key: &str, count: usize) -> Result<impl Iterator<Item = f64>> {
    let numbers = keys.required(key, Keys::numbers)?;
    if numbers.len() == count { Ok(numbers) } else { Err(keys.is_not(key, &format!("a list of {count} numbers"))) }
}

fn reserve(keys: &Keys, entries: usize, text_bytes: usize) -> Result<Room> {
    let work = format_args!("reading the tokenizer of {}", keys.path().display());
    Room::reserve(work, entries * ENTRY_BYTES + text_bytes * TEXT_BYTES)
}
