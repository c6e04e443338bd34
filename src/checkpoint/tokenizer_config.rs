//! What transformers lays over `tokenizer.json`: `tokenizer_config.json`, and the two files that came before its table
//! of added tokens.

use super::files::{malformed, read_optional_json};
use crate::host::{Location, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, HashSet};
use tokenizers::{AddedToken, AddedVocabulary};

/// In the order in which transformers gives them ids.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// Each replaces or rewrites a part of the tokenizer.
const REFUSED: [&str; 3] = ["fast_tokenizer_files", "fix_mistral_regex", "post_processor"];

/// The default lays nothing over it.
#[derive(Default)]
pub struct TokenizerConfig {
    pub max_length: Option<usize>,
    /// Whether the side on which `tokenizer.json` cuts is overruled, or does not matter.
    pub(super) ignores_saved_truncation: bool,
    pub(super) split_special_tokens: bool,
    /// Whether the table replaces entries of `tokenizer.json`, or only adds to them.
    table_wins: bool,
    table: Vec<AddedToken>,
    /// Those with a role, then the extra ones.
    special: Vec<AddedToken>,
    /// The fields that none of the above stands for.
    pub(super) others: Map<String, Value>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an object")]
struct ConfigFile {
    /// A float, since "no limit" is saved as 1e30.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
    split_special_tokens: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<String, SavedToken>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "a token's text or an object")]
struct SavedToken {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
}

impl From<SavedToken> for AddedToken {
    fn from(SavedToken { content, single_word, lstrip, rstrip, normalized, special }: SavedToken) -> Self {
        Self { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

impl TokenizerConfig {
    /// Every file is optional.
    pub fn read(folder: &Location) -> Result<Self> {
        Self::read_for(folder, true)
    }

    /// For a model whose texts are never cut.
    pub fn read_without_truncation(folder: &Location) -> Result<Self> {
        Self::read_for(folder, false)
    }

    fn read_for(folder: &Location, truncates: bool) -> Result<Self> {
        let path = folder.join("tokenizer_config.json");
        let mut file: ConfigFile = read_optional_json(&path)?.unwrap_or_default();
        let refuse = |field: &str, value: &dyn std::fmt::Display, wanted: &str| {
            error!(Unsupported, "{}: {field} is {value}, which is not supported; it must be {wanted}", path.display())
        };
        if let Some(side) = file.truncation_side.as_deref().filter(|&side| truncates && side != "right") {
            return Err(refuse("truncation_side", &format_args!("{side:?}"), "\"right\""));
        }
        for field in REFUSED {
            if let Some(value) = file.others.get(field).filter(|value| !value.is_null() && **value != false) {
                return Err(refuse(field, value, "absent"));
            }
        }
        let table_wins = file.added_tokens_decoder.is_some();
        if !table_wins {
            let older: Option<Map<_, _>> = read_optional_json(&folder.join("special_tokens_map.json"))?;
            file.others.extend(older.into_iter().flatten());
        }
        let special = special_tokens(&file.others).map_err(|cause| malformed(path.path(), &cause))?;
        let mut table = BTreeMap::new();
        for (id, token) in file.added_tokens_decoder.into_iter().flatten() {
            let not_an_id = |_| malformed(path.path(), &format_args!("added_tokens_decoder has the id {id:?}"));
            table.insert(id.parse::<u32>().map_err(not_an_id)?, token.into());
        }
        if !table_wins {
            let older: Option<BTreeMap<String, u32>> = read_optional_json(&folder.join("added_tokens.json"))?;
            let names: HashSet<_> = special.iter().map(|token| &token.content).collect();
            for (content, id) in older.into_iter().flatten() {
                let is_special = names.contains(&content);
                table.insert(id, AddedToken::from(content, is_special));
            }
        }
        Ok(Self {
            max_length: file.model_max_length.map(|length| length as usize),
            ignores_saved_truncation: !truncates || file.truncation_side.is_some(),
            split_special_tokens: file.split_special_tokens.unwrap_or(false),
            table_wins,
            table: table.into_values().collect(),
            special,
            others: file.others,
        })
    }

    /// Each token that has a name such as `eos_token`, with that name.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.others.iter().filter(|(field, _)| field.ends_with("_token"));
        named.filter_map(|(field, token)| Some((field.as_str(), token.as_str().or(token["content"].as_str())?)))
    }

    pub(super) fn token_bytes(&self) -> usize {
        self.table.iter().chain(&self.special).map(|token| token.content.len()).sum()
    }

    /// The tokens to add to those of `tokenizer.json`, in order.
    pub(super) fn additions(&self, known: &AddedVocabulary) -> Vec<AddedToken> {
        let saved = |token: &AddedToken| known.get_added_tokens_decoder().get(known.get_vocab().get(&token.content)?);
        let differs = |token: &&AddedToken| saved(token).is_none_or(|saved| self.table_wins && saved != *token);
        let mut listed: HashSet<_> = self.table.iter().map(|token| &token.content).collect();
        let unlisted = self.special.iter().filter(|token| saved(token).is_none() && listed.insert(&token.content));
        self.table.iter().filter(differs).chain(unlisted).cloned().collect()
    }
}

fn special_tokens(fields: &Map<String, Value>) -> std::result::Result<Vec<AddedToken>, String> {
    let with_role = ROLES.iter().filter_map(|&role| fields.get_key_value(role));
    let of_the_model = fields
        .iter()
        .filter(|(field, value)| field.ends_with("_token") && value.is_string() && !ROLES.contains(&field.as_str()));
    let extra =
        ["extra_special_tokens", "additional_special_tokens"].iter().find_map(|&field| fields.get_key_value(field));
    let extra = extra.into_iter().flat_map(|(field, tokens)| {
        let listed = tokens.as_array().into_iter().flatten();
        listed.chain(tokens.as_object().into_iter().flat_map(Map::values)).map(move |token| (field, token))
    });
    let parse = |(field, token): (&String, &Value)| match token.as_str() {
        Some(text) => Ok(AddedToken::from(text, true)),
        None => SavedToken::deserialize(token)
            .map(|saved| SavedToken { special: true, ..saved }.into())
            .map_err(|cause| format!("{field}: {cause}")),
    };
    with_role.chain(of_the_model).chain(extra).filter(|(_, token)| !token.is_null()).map(parse).collect()
}
