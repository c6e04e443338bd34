//! What one step does: whose tokens it takes, and which earlier work stands in for a prompt's start. Knows no device.
//!
//! A KV cache can be cut back to any length. Recurrent states cannot, so they are copied aside at each prompt's stem,
//! and a slot of such a model is of use only as it is now or as it was then.
//!
//! A conversation's bits must not depend on the others, and [`Cuts`] has what that takes.

use super::conversation::{Conversation, Phase, Turn};
use crate::ops::sequences::CHUNK;
use crate::ops::windows::MOST_ROWS;
use std::ops::{Range, RangeInclusive};

/// Fewer tokens are not worth the copy of another's slot, or the wait for it.
const LEAST_SHARED: usize = 16;

/// A change to a slot that takes no tokens.
#[derive(Clone, Copy)]
pub enum Move {
    Copy {
        target: usize,
        source: usize,
    },
    /// Gives the target the states that the source has kept.
    Restore {
        target: usize,
        source: usize,
    },
    Cut {
        target: usize,
        length: usize,
    },
    Keep(usize),
}

/// A conversation's part in a call.
pub struct Row {
    pub conversation: usize,
    /// Of those that it holds.
    pub tokens: Range<usize>,
    /// Whether the turn goes on from the logits after them.
    pub is_last: bool,
    /// How many of its turn's drafts follow them.
    pub drafts: usize,
}

/// How prompts can be cut up and packed without changing any bit.
pub struct Cuts {
    is_recurrent: bool,
    /// A piece that ends for another's sake has a multiple of so many tokens.
    chunk: usize,
    /// Those that a prefill may have.
    rows: RangeInclusive<usize>,
}

impl Cuts {
    /// On CUDA, a scan's rounding follows its chunks. Products round in one way up to [`MOST_ROWS`], and in another
    /// above, so the budget chooses between them, and not what there is to read.
    pub fn new(is_recurrent: bool, is_cuda: bool, budget: usize) -> Self {
        let rows = match (is_cuda, budget > 2 * MOST_ROWS) {
            (false, _) => 0..=budget,
            (true, false) => 0..=MOST_ROWS,
            (true, true) => MOST_ROWS + 1..=budget,
        };
        Self { is_recurrent, chunk: if is_recurrent && is_cuda { CHUNK } else { 1 }, rows }
    }
}

/// In the order in which they run.
#[derive(Default)]
pub struct Plan {
    pub before: Vec<Move>,
    pub decode: Vec<Row>,
    pub prefill: Vec<Row>,
    /// With any that belong to no sequence.
    pub prefill_rows: usize,
    pub after: Vec<Move>,
    /// How many drafts are then made for each row.
    pub next_drafts: usize,
}

struct Planner<'a> {
    all: &'a mut [Conversation],
    is_recurrent: bool,
    chunk: usize,
    plan: Plan,
}

fn common(a: &[i32], b: &[i32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Plan {
    /// Leaves the conversations as they will be once the plan has run. None may be drawing.
    ///
    /// Replies come first, but prompts are owed half of the budget. Drafts get what is left.
    pub fn make(all: &mut [Conversation], Cuts { is_recurrent, chunk, rows }: Cuts, budget: usize) -> Self {
        let mut planner = Planner { all, is_recurrent, chunk, plan: Self::default() };
        for index in planner.queue(|phase| matches!(phase, Phase::Queued | Phase::Following { .. })) {
            planner.start(index);
        }
        let mut readers = planner.queue(|phase| phase == Phase::Reading);
        readers.truncate(MOST_ROWS);
        let talkers = planner.queue(|phase| matches!(phase, Phase::Talking(_)));
        let unread: usize =
            readers.iter().map(|&index| planner.next_pause(index) - planner.all[index].held.len()).sum();
        let talking = talkers.len().min(budget - unread.min(budget / 2));
        talkers[..talking].iter().for_each(|&index| planner.talk(index));
        let (readable, mut read) = ((budget - talking).min(*rows.end()), 0);
        for index in readers {
            if read < readable {
                read += planner.read(index, readable - read);
            }
        }
        planner.plan.prefill_rows = read.max(*rows.start());
        planner.share_drafts(budget - talking - read);
        planner.plan
    }

    /// The positions that each reply has in the step's call.
    pub fn window(&self) -> usize {
        1 + self.decode.iter().map(|row| row.drafts).max().unwrap_or(0)
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.decode.iter().chain(&self.prefill)
    }
}

impl Planner<'_> {
    fn turn(&self, index: usize) -> &Turn {
        self.all[index].turn.as_ref().expect("only turns are planned")
    }

    fn enter(&mut self, index: usize, phase: Phase) {
        self.all[index].turn.iter_mut().for_each(|turn| turn.phase = phase);
    }

    /// The conversations in such a phase, from the longest waiting on.
    fn queue(&self, is_wanted: impl Fn(Phase) -> bool) -> Vec<usize> {
        let mut queue =
            Vec::from_iter((0..self.all.len()).filter(|&index| self.all[index].phase().is_some_and(&is_wanted)));
        queue.sort_unstable_by_key(|&index| self.turn(index).ticket);
        queue
    }

    /// How many of these tokens a conversation's slot can stand in for.
    fn offer(&self, source: usize, wanted: &[i32]) -> usize {
        let Conversation { held, kept, .. } = &self.all[source];
        let shared = common(held, wanted);
        if self.is_recurrent {
            [held.len(), *kept].into_iter().find(|&length| length <= shared).unwrap_or(0)
        } else {
            shared
        }
    }

    fn has_yet_to_read(&self, index: usize, length: usize) -> bool {
        self.all[index].phase() == Some(Phase::Reading) && self.all[index].held.len() < length
    }

    /// The last place up to `length` at which a reader can pause for another's sake.
    fn pause_within(&self, index: usize, length: usize) -> usize {
        let (read, stem) = (self.all[index].held.len(), self.turn(index).stem);
        let origin = if length >= stem { read.max(stem) } else { read };
        length - length.saturating_sub(origin) % self.chunk
    }

    /// Gives a queued turn the best start that there is, unless another conversation is on its way to a better one.
    fn start(&mut self, index: usize) {
        let Turn { prompt, stem, rules, phase, .. } = self.turn(index);
        if matches!(*phase, Phase::Following { leader, shared } if self.has_yet_to_read(leader, shared)) {
            return;
        }
        let wanted = &prompt[..if rules.reuses { *stem } else { 0 }];
        let others = || (0..self.all.len()).filter(|&other| other != index);
        let own = self.offer(index, wanted);
        let better = others().map(|other| (self.offer(other, wanted), other)).max();
        let (length, source) = better.filter(|&(length, _)| length >= own + LEAST_SHARED).unwrap_or((own, index));

        let prospects =
            others().filter_map(|other| Some((common(&self.all[other].turn.as_ref()?.prompt, wanted), other)));
        let prospects = prospects.map(|(shared, other)| (self.pause_within(other, shared), other));
        let best = prospects.filter(|&(shared, other)| self.has_yet_to_read(other, shared)).max();
        match best.filter(|&(shared, _)| shared >= length + LEAST_SHARED) {
            Some((shared, leader)) => self.enter(index, Phase::Following { leader, shared }),
            None => self.take_over(index, source, length),
        }
    }

    fn take_over(&mut self, target: usize, source: usize, length: usize) {
        let is_rewound = self.is_recurrent && 0 < length && length < self.all[source].held.len();
        let moves = &mut self.plan.before;
        moves.extend((source != target).then_some(Move::Copy { target, source }));
        moves.extend(is_rewound.then_some(Move::Restore { target, source }));
        moves.push(Move::Cut { target, length });

        self.enter(target, Phase::Reading);
        let Conversation { held, kept, turn, reply } = &mut self.all[target];
        held.clear();
        held.extend(turn.iter().flat_map(|turn| &turn.prompt[..length]));
        if source != target || *kept > length {
            *kept = 0;
        }
        reply.reused_tokens = length;
        let keep = self.keep_at_stem(target);
        self.plan.before.extend(keep);
    }

    fn keep_at_stem(&mut self, index: usize) -> Option<Move> {
        let (stem, Conversation { held, kept, .. }) = (self.turn(index).stem, &mut self.all[index]);
        (self.is_recurrent && held.len() == stem && std::mem::replace(kept, stem) != stem).then_some(Move::Keep(index))
    }

    /// Where a reader's piece must end: with its prompt, or where its recurrent states are wanted.
    fn next_pause(&self, index: usize) -> usize {
        let Turn { prompt, stem, .. } = self.turn(index);
        let followed = self.all.iter().filter_map(|other| match other.phase()? {
            Phase::Following { leader, shared } if leader == index => Some(shared),
            _ => None,
        });
        let pauses = self.is_recurrent.then(|| followed.chain([*stem])).into_iter().flatten();
        pauses.filter(|&pause| pause > self.all[index].held.len()).fold(prompt.len(), usize::min)
    }

    /// Returns how many tokens it took.
    fn read(&mut self, index: usize, budget: usize) -> usize {
        let (start, pause) = (self.all[index].held.len(), self.next_pause(index));
        let end = match budget / self.chunk * self.chunk {
            _ if start + budget >= pause => pause,
            // However small the budget is, some prompt goes on.
            0 if self.plan.prefill.is_empty() => start + budget,
            0 => return 0,
            whole_chunks => start + whole_chunks,
        };
        let is_last = end == self.turn(index).prompt.len();
        let Conversation { held, turn, .. } = &mut self.all[index];
        held.extend(turn.iter().flat_map(|turn| &turn.prompt[start..end]));
        if is_last {
            self.enter(index, Phase::Drawing);
        }
        let keep = self.keep_at_stem(index);
        self.plan.after.extend(keep);
        self.plan.prefill.push(Row { conversation: index, tokens: start..end, is_last, drafts: 0 });
        end - start
    }

    fn talk(&mut self, index: usize) {
        let Phase::Talking(token) = self.turn(index).phase else { return };
        self.enter(index, Phase::Drawing);
        let held = &mut self.all[index].held;
        held.push(token);
        let tokens = held.len() - 1..held.len();
        self.plan.decode.push(Row { conversation: index, tokens, is_last: true, drafts: 0 });
    }

    /// Every reply has the same window, whose rows count whether or not it has drafts for them.
    fn share_drafts(&mut self, budget: usize) {
        let room = |replies: usize| (MOST_ROWS / replies.max(1)).saturating_sub(1);
        let replies = self.plan.decode.len();
        let each = room(replies).min(budget / replies.max(1));
        for row in &mut self.plan.decode {
            let Conversation { turn, reply, .. } = &mut self.all[row.conversation];
            row.drafts = turn.as_ref().map_or(0, |turn| turn.drafts.len().min(each));
            reply.drafted_tokens += row.drafts;
        }
        let drawing = self.plan.rows().filter(|row| row.is_last);
        let wanted = drawing.map(|row| self.turn(row.conversation).rules.drafts).max().unwrap_or(0);
        self.plan.next_drafts = wanted.min(room(self.plan.rows().count()));
    }
}
