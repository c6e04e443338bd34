//! A template's source as the crate gets it.
//!
//! The crate bounds nested brackets, blocks and calls. But it recurses without a bound along a chain of operators or of
//! `elif`, and into a value that a loop has nested by way of a namespace. Either would overflow the stack.
//! [`Nesting`] bounds the other ways to nest a value.

use super::nesting::Nesting;
use super::{invalid, pairs};
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};

/// Of the words and signs in a tag, and of all `elif` tags.
const LONGEST_CHAIN: usize = 1024;
/// Of the lists and maps in a value.
pub const DEEPEST_VALUE: usize = 128;
/// The name of [`snapshot`] as a filter.
pub const SNAPSHOT: &str = "inlay_snapshot";

/// With the line ends that Jinja2 reads, with [`snapshot`] before each assignment to a namespace, and without
/// transformers' `generation` blocks, which only mark their contents.
pub fn prepare(template: &str, syntax: &SyntaxConfig) -> Result<(String, Nesting), Error> {
    let source = template.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut done, mut tag, mut branches) = (String::new(), 0, Vec::new(), 0);
    let mut nesting = Nesting::default();
    let mut replace = |start: u32, end: u32, text: &str| {
        prepared.extend([&source[done..start as usize], text]);
        done = end as usize;
    };
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token?;
        branches += usize::from(matches!(token, Token::Ident("elif")));
        if tag.len().max(branches) > LONGEST_CHAIN {
            let line = span.start_line;
            return Err(invalid(format!("line {line} has a chain of more than {LONGEST_CHAIN} words or branches")));
        }
        if matches!(token, Token::BlockEnd | Token::VariableEnd) {
            nesting.count(&tag, matches!(token, Token::BlockEnd));
        }
        match (token, &tag[..]) {
            (Token::BlockStart | Token::VariableStart, _) => tag.clear(),
            (Token::BlockEnd, [(Token::Ident(name @ ("generation" | "endgeneration")), only)]) => {
                let Span { start_offset, end_offset, .. } = *only;
                replace(start_offset, end_offset, &name.replace("generation", "with"));
            }
            (Token::BlockEnd, [(Token::Ident("set"), _), rest @ .., (_, last)]) => {
                let end = rest.iter().position(|(token, _)| matches!(token, Token::Assign | Token::Pipe));
                if let Some(end) = end.filter(|&end| rest[..end].iter().any(|(token, _)| matches!(token, Token::Dot))) {
                    let is_block = matches!(rest[end].0, Token::Pipe);
                    replace(rest[end].1.end_offset, rest[end].1.end_offset, if is_block { "" } else { "(" });
                    replace(
                        last.end_offset,
                        last.end_offset,
                        &format!("{}|{SNAPSHOT}", if is_block { "" } else { ")" }),
                    );
                }
            }
            (token, _) => tag.push((token, span)),
        }
    }
    Ok((prepared + &source[done..], nesting))
}

/// A copy of bounded depth, which refers to nothing that can change.
pub fn snapshot(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    if depth > DEEPEST_VALUE {
        return Err(invalid(format!("a value is nested more than {DEEPEST_VALUE} deep")));
    }
    state.consume_fuel(1)?;
    let copy = |inner: Value| snapshot(state, &inner, depth + 1);
    Ok(match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(copy).collect::<Result<Vec<_>, _>>()?;
            if value.is_tuple() { Tuple::from(items).into() } else { items.into() }
        }
        ValueKind::Map => {
            let entries = pairs(value).map(|(key, value)| Ok((copy(key)?, copy(value)?)));
            Value::from_pairs(entries.collect::<Result<Vec<_>, Error>>()?)
        }
        _ => value.clone(),
    })
}
