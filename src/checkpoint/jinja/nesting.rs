//! How deep a template can nest its values. Printing, comparing, iterating over or dropping one recurses that deep.
//!
//! Each level takes a bracket or an operator. A loop forgets its variables at each turn, and what goes into a namespace
//! is copied to a bounded depth. So a sign can add to a value only once for each call that is in progress, and it is
//! enough to count the signs and to bound the calls.

use super::invalid;
use minijinja::Error;
use minijinja::machinery::{Span, Token};

/// Of the signs that make one value. The stack of a thread of ours has 8 KiB for each.
const MOST_SIGNS: usize = 2048;
/// Of macros and loops within each other, as the crate counts them: a loop as one, and a call as this.
const DEEPEST_RECURSION: usize = 400;
const MACRO_CALL: usize = 6;

#[derive(Default)]
pub struct Nesting {
    /// The signs in the tags that give values names: outside of macros, in the present macro, in that with the most,
    /// and in all of the template.
    outside: usize,
    inside: usize,
    most_inside: usize,
    everywhere: usize,
    /// Of any one other tag, whose values end with it.
    most_passing: usize,
    open_macros: usize,
    has_recursive_loop: bool,
}

impl Nesting {
    pub fn count(&mut self, tag: &[(Token, Span)], is_statement: bool) {
        use Token::{BraceOpen, BracketOpen, Ident, Mul, ParenOpen, Pipe, Plus};
        let nests =
            |(token, _): &&(Token, Span)| matches!(token, BracketOpen | ParenOpen | BraceOpen | Pipe | Plus | Mul);
        // A tuple needs no brackets.
        let signs = 1 + tag.iter().filter(nests).count();
        let word = if let (Some((Ident(word), _)), true) = (tag.first(), is_statement) { word } else { "" };
        self.has_recursive_loop |= word == "for" && tag.iter().any(|(token, _)| matches!(token, Ident("recursive")));
        if matches!(word, "macro" | "call") {
            self.inside = if self.open_macros == 0 { 0 } else { self.inside };
            self.open_macros += 1;
        }
        if matches!(word, "set" | "with" | "for" | "macro" | "call" | "filter") {
            *(if self.open_macros == 0 { &mut self.outside } else { &mut self.inside }) += signs;
            (self.most_inside, self.everywhere) = (self.most_inside.max(self.inside), self.everywhere + signs);
        } else {
            self.most_passing = self.most_passing.max(signs);
        }
        if matches!(word, "endmacro" | "endcall") {
            self.open_macros = self.open_macros.saturating_sub(1);
        }
    }

    /// The crate's limit that keeps values within ours.
    pub fn recursion_limit(&self) -> Result<usize, Error> {
        let once = self.outside + self.most_passing;
        let (repeated, cost) =
            if self.has_recursive_loop { (self.everywhere, 1) } else { (self.most_inside, MACRO_CALL) };
        let Some(spare) = MOST_SIGNS.checked_sub(once + repeated) else {
            return Err(invalid(format!("its values may be nested by more than {MOST_SIGNS} brackets and operators")));
        };
        let calls = if repeated == 0 { DEEPEST_RECURSION } else { (spare + repeated) / (repeated + self.most_passing) };
        Ok(DEEPEST_RECURSION.min((calls + 1) * cost - 1))
    }
}
