//! A checkpoint's chat template, and what transformers gives it to read.

use super::files::{malformed, read_text};
use super::shield::{self, Revealed};
use super::{ControlTokens, Keys, LONGEST_TEXT, TokenizerConfig, jinja, json_room};
use crate::host::{Location, Result, Room};
use minijinja::value::{Value, ValueKind};
use minijinja::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// In bytes. The longest published templates have about 20 KiB.
const LONGEST_TEMPLATE: usize = 128 << 10;
/// One fuel pays for an instruction, or for this many bytes of what a template makes.
const BYTES_PER_FUEL: usize = 64;
/// Published templates use a few hundred for each message, and less than one for each byte of it.
const FUEL: usize = 100_000;
const FUEL_PER_MESSAGE: usize = 2000;
const FUEL_PER_INPUT_BYTE: usize = 4;
const MOST_FUEL: usize = 16 << 20;
/// What compiling takes for each byte of a template.
const COMPILING_BYTES: usize = 512;
/// What a message takes as a template's value, beside its text.
const MESSAGE_BYTES: usize = 1024;
const EMPTY_MESSAGE: usize = r#"{"role":"","content":""}"#.len();

pub struct ChatTemplate {
    default: Source,
    /// For a conversation with tools, if the checkpoint has a template of its own for that.
    tool_use: Option<Source>,
    named_tokens: Vec<(String, String)>,
}

struct Source {
    path: PathBuf,
    text: String,
}

/// A conversation as the host gives it.
#[derive(Clone, Copy)]
pub struct Dialogue<'a> {
    pub messages: Messages<'a>,
    /// A JSON object.
    pub variables: Option<&'a str>,
    pub add_generation_prompt: bool,
}

#[derive(Clone, Copy)]
pub enum Messages<'a> {
    /// Each one's role and content.
    Plain(&'a [(&'a str, &'a str)]),
    Json(&'a str),
}

impl Dialogue<'_> {
    /// About its size as JSON.
    pub fn bytes(&self) -> usize {
        let messages = match self.messages {
            Messages::Plain(all) => all.iter().map(|(role, content)| EMPTY_MESSAGE + role.len() + content.len()).sum(),
            Messages::Json(json) => json.len(),
        };
        messages + self.variables.map_or(0, str::len)
    }
}

impl ChatTemplate {
    /// `None` if the checkpoint has none. It is compiled only when it is used, so a model that is given plain text or
    /// ids does not depend on it.
    pub fn read(folder: &Location, config: &TokenizerConfig) -> Result<Option<Self>> {
        let file = |name: &str| {
            let path = folder.join(name);
            let text = path.open_optional()?.map(|file| read_text(file, None));
            Ok(text.transpose()?.map(|text| Source { path: path.path().into(), text }))
        };
        let field = |name: &str| {
            let path = folder.join("tokenizer_config.json");
            let text = match config.others.get("chat_template") {
                None | Some(serde_json::Value::Null) => None,
                Some(serde_json::Value::Array(named)) => {
                    named.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"])
                }
                Some(only) => Some(only).filter(|_| name == "default"),
            };
            let text =
                text.map(|text| text.as_str().ok_or_else(|| malformed(path.path(), &"chat_template is not text")));
            Ok(text.transpose()?.map(|text| Source { path: path.path().into(), text: text.into() }))
        };
        let sources: [Result<Option<Source>>; 2] = match file("chat_template.jinja")? {
            None => [field("default"), field("tool_use")],
            default => [Ok(default), file("additional_chat_templates/tool_use.jinja")],
        };
        let [default, tool_use] = sources;
        let named_tokens = config.named_tokens().map(|(name, text)| (name.into(), text.into())).collect();
        let tool_use = tool_use?;
        Ok(default?.map(|default| Self { default, tool_use, named_tokens }))
    }

    /// The same for a GGUF file, whose vocabulary has these tokens with names.
    pub fn of_gguf(keys: &Keys, named_tokens: Vec<(String, String)>) -> Result<Option<Self>> {
        let source = |key| {
            let Some(text) = keys.text(key)? else { return Ok(None) };
            let _room = Room::reserve("the chat template", text.len())?;
            Result::Ok(Some(Source { path: keys.path().into(), text: text.trim_start_matches('\u{feff}').into() }))
        };
        let tool_use = source("tokenizer.chat_template.tool_use")?;
        Ok(source("tokenizer.chat_template")?.map(|default| Self { default, tool_use, named_tokens }))
    }

    /// Call this [`apart`](crate::host::apart).
    pub fn render(&self, dialogue: Dialogue, controls: &ControlTokens) -> Result<Revealed> {
        let (bytes, count) =
            (dialogue.bytes(), if let Messages::Plain(all) = dialogue.messages { all.len() } else { 0 });
        ensure!(bytes <= LONGEST_TEXT, InvalidArgument, "the messages have {bytes} bytes; the limit is {LONGEST_TEXT}");
        // A stand-in has four bytes, and a text is copied twice on its way into a value.
        let room = Room::reserve("reading the messages", count * MESSAGE_BYTES + 16 * bytes)?;
        let variables = self.variables(dialogue, controls)?;
        drop(room);
        let Source { path, text } =
            self.tool_use.as_ref().filter(|_| !variables["tools"].is_none()).unwrap_or(&self.default);
        let (file, length) = (path.display(), text.len());
        ensure!(
            length <= LONGEST_TEMPLATE,
            BadFile,
            "the chat template in {file} has {length} bytes; the limit is {LONGEST_TEMPLATE}"
        );
        let messages = variables["messages"].len().unwrap_or(0);
        let fuel = (FUEL + FUEL_PER_MESSAGE * messages + FUEL_PER_INPUT_BYTE * bytes).min(MOST_FUEL);
        // A growing text is held twice while it moves, and the result once more, with a place for each stand-in.
        let _room = Room::reserve("the chat template", 6 * fuel * BYTES_PER_FUEL + length * COMPILING_BYTES)?;
        let hidden =
            jinja::render(text, Value::from_pairs(variables), fuel as u64)?.map_err(|cause| explain(&file, &cause))?;
        Ok(shield::reveal(&hidden))
    }

    fn variables(&self, dialogue: Dialogue, controls: &ControlTokens) -> Result<BTreeMap<String, Value>> {
        let mut all = BTreeMap::from_iter(self.named_tokens.iter().map(|(name, text)| (name.clone(), text.into())));
        all.extend(["tools", "documents"].map(|name| (name.into(), ().into())));
        let (extra, _room) = parse("variables", dialogue.variables.unwrap_or("{}"))?;
        ensure!(extra.kind() == ValueKind::Map, InvalidArgument, "variables is not a JSON object; pass one, or NULL");
        for (name, value) in jinja::pairs(&extra) {
            let name = name.to_string();
            let is_reserved = matches!(&*name, "messages" | "add_generation_prompt");
            ensure!(!is_reserved, InvalidArgument, "variables sets {name}, which has a field of its own; use that");
            all.insert(name, shielded(&value, controls, false));
        }

        let plain = |&(role, content): &(&str, &str)| Value::from_pairs([("role", role), ("content", content)]);
        let (messages, _room) = match dialogue.messages {
            Messages::Plain(messages) => (messages.iter().map(plain).collect(), None),
            Messages::Json(json) => parse("messages_json", json).map(|(messages, room)| (messages, Some(room)))?,
        };
        ensure!(
            messages.kind() == ValueKind::Seq,
            InvalidArgument,
            "the messages are not a list; pass a list of objects"
        );
        ensure!(messages.len() != Some(0), InvalidArgument, "there are no messages; pass at least one");
        let messages = messages.try_iter().into_iter().flatten().enumerate().map(|(index, message)| {
            let role = message.get_attr("role").unwrap_or_default();
            ensure!(
                role.as_str().is_some(),
                InvalidArgument,
                "messages[{index}] has no role; give it one, such as \"user\""
            );
            let has = |field| message.get_attr(field).is_ok_and(|value| !value.is_undefined());
            ensure!(
                has("content") || has("tool_calls"),
                InvalidArgument,
                "messages[{index}] has no content; give it one"
            );
            Ok(shielded(&message, controls, role.as_str() == Some("assistant")))
        });
        all.insert("messages".into(), messages.collect::<Result<Vec<_>>>()?.into());
        all.insert("add_generation_prompt".into(), dialogue.add_generation_prompt.into());
        Ok(all)
    }
}

/// Keeps the order of keys, as Python does. The parser bounds the depth.
fn parse(name: &str, json: &str) -> Result<(Value, Room)> {
    let room = json_room::reserve(&name, json.as_bytes(), 8 * json.len())?;
    let value = serde_json::from_str(json.trim_start_matches('\u{feff}'));
    let value = value.map_err(|cause| error!(InvalidArgument, "{name} is not valid JSON: {cause}"))?;
    match overlong_integer(json) {
        Some(digits) => {
            Err(error!(InvalidArgument, "{name} has {digits:.60}, which exceeds 64 bits; pass it as a string"))
        }
        None => Ok((value, room)),
    }
}

/// The first integer of valid JSON that the parser has rounded to a float.
fn overlong_integer(json: &str) -> Option<&str> {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let mut bare_words = json.split(|sign: char| {
        is_in_string ^= sign == '"' && !is_escaped;
        is_escaped = sign == '\\' && !is_escaped;
        is_in_string || !(sign.is_ascii_alphanumeric() || "+-.".contains(sign))
    });
    let is_integer = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    bare_words.find(|word| is_integer(word) && word.parse::<i64>().is_err() && word.parse::<u64>().is_err())
}

/// With every text in it shielded, keys too.
fn shielded(value: &Value, controls: &ControlTokens, is_reply: bool) -> Value {
    let inner = |value: Value| shielded(&value, controls, is_reply);
    match value.kind() {
        ValueKind::Seq => value.try_iter().into_iter().flatten().map(inner).collect(),
        ValueKind::Map => Value::from_pairs(jinja::pairs(value).map(|(key, value)| (inner(key), inner(value)))),
        _ => value.as_str().map_or_else(|| value.clone(), |text| controls.shield(text, is_reply).into()),
    }
}

fn explain(file: &dyn std::fmt::Display, cause: &Error) -> crate::host::Error {
    let line = cause.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = shield::reveal(cause.detail().unwrap_or_default()).text;
    match cause.kind() {
        _ if jinja::was_raised(cause) => error!(InvalidArgument, "the chat template refuses these messages: {detail}"),
        ErrorKind::OutOfFuel => error!(
            BadFile,
            "the chat template in {file} does not end: it ran out of steps and memory{line}; use another copy"
        ),
        kind => {
            error!(BadFile, "the chat template in {file} fails{line} ({kind}: {detail}); check it and the messages")
        }
    }
}
