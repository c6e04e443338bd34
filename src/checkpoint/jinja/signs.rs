//! Jinja's filters that go by a text's signs, and so must see through the stand-ins in a message.

use crate::checkpoint::shield;
use minijinja::{Error, State, Value};

const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];

pub fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let (text, mut escaped) = (text_of(state, value)?, String::new());
    for (character, is_shielded) in shield::characters(&text) {
        match ENTITIES.iter().find(|(sign, _)| *sign == character) {
            Some((_, entity)) => escaped.push_str(entity),
            None => shield::push(&mut escaped, character, is_shielded),
        }
    }
    Ok(Value::from_safe_string(escaped))
}

pub fn title(state: &State, value: &Value) -> Result<String, Error> {
    let (text, mut titled, mut word) = (text_of(state, value)?, String::new(), String::new());
    for (character, is_shielded) in shield::characters(&text) {
        shield::push(&mut word, character, is_shielded);
        if character.is_whitespace() || "-({[<".contains(character) {
            titled += &capitalised(&std::mem::take(&mut word));
        }
    }
    Ok(titled + &capitalised(&word))
}

fn capitalised(word: &str) -> String {
    let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
    first.to_uppercase() + &rest.to_lowercase()
}

/// Pays for a result of up to five times its length.
fn text_of(state: &State, value: &Value) -> Result<String, Error> {
    let text = value.to_string();
    state.consume_fuel(5 * text.len() as u64 / 64)?;
    Ok(text)
}
