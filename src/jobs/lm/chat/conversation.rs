//! What the host's side knows of one conversation: its slot's tokens, its turn, and its reply so far.

use super::transcript::Transcript;
use crate::host::{Error, Result};
use crate::jobs::lm::Model;
use crate::ops::sample;

/// Why a reply has ended.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum End {
    /// It goes on.
    NotYet = 0,
    /// The model drew one of its end tokens.
    Token = 1,
    /// The text came to a stop string, which is left out.
    StopString = 2,
    /// It has `max_new_tokens` tokens.
    Limit = 3,
    /// The prompt and the reply fill `max_context`.
    ContextFull = 4,
    /// `lm_chat_cancel` ended it.
    Cancelled = 5,
    /// There is no reply: the conversation has had no turn since it was created or loaded.
    #[default]
    NoTurn = 6,
}

/// How a reply is drawn, and where it ends.
pub struct Rules {
    pub sampling: sample::Settings,
    /// A bit for each token that may be drawn.
    pub allowed: Option<Vec<u32>>,
    pub max_new_tokens: usize,
    pub ignores_end_tokens: bool,
    /// Whether earlier work may stand in for the start of the prompt.
    pub reuses: bool,
    /// The most that a step may verify.
    pub drafts: usize,
}

impl Rules {
    pub fn allows(&self, token: i32) -> bool {
        self.allowed.as_ref().is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1)
    }

    /// How a reply ends if `token` brings it to `count` tokens, when the context has `room` for so many.
    fn end_at(
        &self,
        token: i32,
        [count, room]: [usize; 2],
        transcript: Option<&mut Transcript>,
        model: &Model,
    ) -> Result<End> {
        if !self.ignores_end_tokens && model.generation.end_tokens.contains(&token) {
            return Ok(End::Token);
        }
        let bytes = || model.text.as_ref().map(|text| text.bytes(token, false)).unwrap_or_default();
        Ok(match count {
            _ if transcript.map_or(Ok(false), |transcript| transcript.push(&bytes()))? => End::StopString,
            _ if count == self.max_new_tokens => End::Limit,
            _ if count == room => End::ContextFull,
            _ => End::NotYet,
        })
    }
}

pub struct Turn {
    /// Its place in the queue: from when it began, or when its last token came.
    pub ticket: u64,
    pub prompt: Vec<i32>,
    /// How many of the prompt's tokens a later turn is likely to start with. The last is never among them.
    pub stem: usize,
    pub rules: Rules,
    pub phase: Phase,
    /// Guesses at what follows the token of [`Phase::Talking`]. None of them would end the reply.
    pub drafts: Vec<i32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Its slot still holds the turn before.
    Queued,
    /// The same, until another conversation has read this many tokens, with which its own prompt starts too.
    Following {
        leader: usize,
        shared: usize,
    },
    Reading,
    /// The device is drawing a token.
    Drawing,
    /// This token has come, and is not in the slot yet.
    Talking(i32),
}

#[derive(Default)]
pub struct Reply {
    /// It has room for them all from the start, so it never moves.
    pub ids: Vec<i32>,
    /// How many of them the host has been told of.
    pub polled_ids: usize,
    pub transcript: Transcript,
    pub prompt_tokens: usize,
    pub reused_tokens: usize,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    pub end: End,
    /// Takes the place of an end.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub struct Conversation {
    /// The tokens in its slot, once all that is enqueued has run, but for drafts that are being verified. With none, the
    /// slot may hold anything.
    pub held: Vec<i32>,
    /// After how many of them the recurrent states were copied aside, or 0.
    pub kept: usize,
    /// Until its reply has ended.
    pub turn: Option<Turn>,
    pub reply: Reply,
}

impl Conversation {
    pub fn phase(&self) -> Option<Phase> {
        self.turn.as_ref().map(|turn| turn.phase)
    }

    /// Takes the tokens that the device has drawn, and its drafts of the next.
    pub fn receive(&mut self, tokens: &[i32], drafts: &[i32], ticket: u64, model: &Model, context: usize) {
        self.reply.accepted_tokens += tokens.len() - 1;
        for &token in tokens {
            match self.judge(token, model, context) {
                Ok(End::NotYet) => (),
                Ok(end) => return self.end(end),
                Err(failure) => return self.fail(failure),
            }
        }
        let (reply, turn) = (&self.reply, self.turn.as_mut().expect("a turn awaits the tokens"));
        (turn.phase, turn.ticket) = (Phase::Talking(tokens[tokens.len() - 1]), ticket);

        // An accepted draft goes into the slot, but a reply's last token must not: no recurrent state could go back.
        let (rules, room, mut rehearsal) = (&turn.rules, context - reply.prompt_tokens, reply.transcript.rehearsal());
        let goes_on = |&(&token, count): &(&i32, usize)| {
            (token as usize) < model.drawable()
                && rules.allows(token)
                && matches!(rules.end_at(token, [count, room], rehearsal.as_mut(), model), Ok(End::NotYet))
        };
        let numbered = drafts.iter().take(rules.drafts).zip(reply.ids.len() + 1..);
        turn.drafts.clear();
        turn.drafts.extend(numbered.take_while(goes_on).map(|(token, _)| token));
    }

    fn judge(&mut self, token: i32, model: &Model, context: usize) -> Result<End> {
        let (reply, rules) = (&mut self.reply, &self.turn.as_ref().expect("a turn awaits the token").rules);
        if rules.max_new_tokens == 0 {
            return Ok(End::Limit);
        }
        ensure!(
            (token as usize) < model.drawable(),
            NonFinite,
            "the model overflowed in {:?} after {} tokens; check its weights, or try a precision with more range",
            model.precision,
            self.held.len()
        );
        reply.ids.push(token);
        rules.end_at(token, [reply.ids.len(), context - reply.prompt_tokens], Some(&mut reply.transcript), model)
    }

    pub fn end(&mut self, end: End) {
        (self.turn, self.reply.end) = (None, end);
        self.reply.failure = self.reply.transcript.finish().err();
    }

    /// Nothing in the slot is trusted afterwards.
    pub fn fail(&mut self, failure: Error) {
        self.forget();
        (self.turn, self.reply.failure) = (None, Some(failure));
    }

    pub fn forget(&mut self) {
        self.held.clear();
        self.kept = 0;
    }
}
