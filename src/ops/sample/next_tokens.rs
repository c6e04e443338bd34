//! A language model's sampler, in which each sequence has settings of its own and a history in its slot.
//!
//! The repetition penalty, the presence penalty and the host's mask make scores of the logits, and mod.rs's rule draws
//! from those. The noise follows from the sequence's seed and the length of its slot, so a draw changes nothing.

use super::{SHARED_BYTES, THREADS, drawing_kernel};
use crate::cuda::{KernelSpec, Ptr};
use crate::host::{Fault, Result};
use crate::ops::contexts::{Admitted, Extent, SlotList};
use crate::ops::windows;
use crate::program::{Argument, Builder, Frame, Value};

/// The range of temperatures above zero. At the upper end, logits that differ by 3e-5 count as ties.
const COLDEST: f32 = 1e-6;
const HOTTEST: f32 = 1e3;
/// The greatest penalty of either kind.
const HARSHEST: f32 = 1e6;
/// The tokens that a warp of score.cu sums up.
const GROUP: usize = 128;

device_struct! {
    /// One sequence's, as `lm_sampling` describes them.
    pub struct Settings {
        pub seed: u64,
        pub temperature: f32,
        pub top_k: i32,
        pub top_p: f32,
        pub min_p: f32,
        pub presence_penalty: f32,
        pub repetition_penalty: f32,
        pub reply_start: i32,
        pub reserved: i32,
    }
}

impl Settings {
    /// Names what would make a draw fail with [`Fault::BadSampling`]. kernels/sample/choose.cu has the same rule.
    pub fn check(&self) -> Result {
        let within = |name: &str, value: f32, low: f32, high: f32| {
            let holds = (low..=high).contains(&value);
            ensure!(holds, InvalidArgument, "{name} is {value}; it must be from {low} to {high}");
            Ok(())
        };
        let Self { temperature, top_k, top_p, reply_start, reserved, .. } = *self;
        if temperature != 0.0 {
            within("temperature, unless 0,", temperature, COLDEST, HOTTEST)?;
        }
        ensure!(top_k >= 0, InvalidArgument, "top_k is {top_k}; it must be above 0, or 0 for all tokens");
        ensure!(top_p > 0.0 && top_p <= 1.0, InvalidArgument, "top_p is {top_p}; it must be above 0 and at most 1");
        within("min_p", self.min_p, 0.0, 1.0)?;
        within("presence_penalty", self.presence_penalty, -HARSHEST, HARSHEST)?;
        within("repetition_penalty", self.repetition_penalty, 1.0 / HARSHEST, HARSHEST)?;
        ensure!(reply_start >= 0, InvalidArgument, "reply_start is {reply_start}; it must be 0 or more");
        ensure!(reserved == 0, InvalidArgument, "reserved is {reserved}; it must be 0");
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Vocabulary {
    /// Of a row of logits.
    pub size: usize,
    /// From 1 to `size`. Ids from this on are never drawn, and their logits never read.
    pub drawable: usize,
}

device_struct! {
    /// Every buffer has a row for each of the named slots. In a verify all but `settings` have `window` rows for each.
    pub struct Draws {
        pub slots: SlotList,
        pub logits: Ptr<f32>,
        pub settings: Ptr<Settings>,
        /// A bit for each token of the vocabulary, or null.
        pub allowed: Ptr<u32>,
        pub tokens: Ptr<i32>,
        /// Null, or a verify's [`Admitted::positions`]. Its faults are not reported: the token is their complement.
        pub positions: Ptr<Extent>,
        pub window: i32,
    }
}

device_struct! {
    /// A group's likeliest token. In a race among all tokens it is the group's winner, with its score below the top.
    struct Leader {
        token: i32,
        score: f32,
    }
}

device_struct! {
    /// What score.cu leaves for choose.cu, for each group of each row.
    struct Survey {
        /// Whole groups. Only rows with a filter have them.
        scores: Ptr<f32>,
        tops: Ptr<f32>,
        leaders: Ptr<Leader>,
        groups: i32,
        vocabulary: i32,
        drawable: i32,
    }
}

fn spec(name: &str, file: &'static str, shared_bytes: usize) -> KernelSpec {
    drawing_kernel(name, file, shared_bytes)
        .define("GROUP", GROUP)
        .define_float("COLDEST", COLDEST)
        .define_float("HOTTEST", HOTTEST)
        .define_float("HARSHEST", HARSHEST)
        .define("STATUS_BAD_SAMPLING", Fault::BadSampling as u32)
        .with_slot_list()
        .using::<Extent>()
        .using::<Settings>()
        .using::<Draws>()
        .using::<Leader>()
        .using::<Survey>()
}

impl Draws {
    pub(super) fn rows(&self) -> usize {
        (self.slots.count * self.window.max(1)) as usize
    }
}

/// What takes the place of the host's buffers in a verify.
#[derive(Clone, Copy)]
struct InWindows {
    positions: Value<Extent>,
    /// Unless the host has given a buffer for them.
    logits: Value<f32>,
    tokens: Value<i32>,
}

made_of!(InWindows: positions, logits, tokens);

impl InWindows {
    fn fill_in(&self, given: Draws, frame: &Frame) -> Draws {
        let logits = if given.logits.is_null() { frame.ptr(self.logits) } else { given.logits };
        Draws { logits, tokens: frame.ptr(self.tokens), positions: frame.ptr(self.positions), ..given }
    }
}

impl Builder {
    /// Its first kernel reads nothing before it waits.
    pub fn draw_next_tokens(&mut self, draws: Argument<Draws>, vocabulary: Vocabulary) {
        self.draw(draws, None, self.capacity.sequences, vocabulary);
    }

    /// Draws at each position of a verify what a decode would draw there.
    pub(in crate::ops) fn draw_in_windows(
        &mut self,
        draws: Argument<Draws>,
        admitted: Admitted,
        logits: Value<f32>,
        vocabulary: Vocabulary,
    ) -> Value<i32> {
        let rows = windows::most_rows(self.capacity, admitted.window);
        let tokens = self.value(rows);
        self.draw(draws, Some(InWindows { positions: admitted.positions, logits, tokens }), rows, vocabulary);
        tokens
    }

    fn draw(&mut self, draws: Argument<Draws>, windows: Option<InWindows>, most_rows: usize, vocabulary: Vocabulary) {
        let params = move |frame: &Frame| {
            let given = *frame.argument(draws);
            windows.map_or(given, |windows| windows.fill_in(given, frame))
        };
        if self.is_cpu() {
            let step = self.step().writes(draws).writes(windows).scratch(2 * vocabulary.drawable);
            // SAFETY: the argument's buffers are the call's, with rows of this vocabulary.
            return step.compute(move |frame| unsafe { params(frame).compute(vocabulary) });
        }
        let groups = vocabulary.drawable.div_ceil(GROUP);
        let most = most_rows * groups;
        let (scores, tops, leaders) = (self.value(most * GROUP), self.value(most), self.value(most));
        self.step().writes(draws).writes(windows).writes([scores, tops]).writes(leaders).launch(move |kernels, _| {
            let spec = |name, file, bytes| spec(name, file, bytes).define("IN_WINDOWS", windows.is_some());
            let score = kernels.add(spec("sample_score", "sample/score.cu", 2 * THREADS / 32 * GROUP / 8));
            let open_groups = (THREADS + 2) * size_of::<i32>();
            let choose = kernels.add(spec("sample_choose", "sample/choose.cu", SHARED_BYTES + open_groups));
            move |frame, launcher| {
                let draws = &params(frame);
                let survey = &Survey {
                    scores: frame.ptr(scores),
                    tops: frame.ptr(tops),
                    leaders: frame.ptr(leaders),
                    groups: groups as i32,
                    vocabulary: vocabulary.size as i32,
                    drawable: vocabulary.drawable as i32,
                };
                let rows = draws.rows();
                // SAFETY: as on the CPU, and the survey has room for the capacity's rows. Before its wait, choose.cu
                // reads only what was written before score.cu's.
                unsafe {
                    let blocks = [rows, groups.div_ceil(THREADS / 32)];
                    launcher.launch_with(score, blocks, THREADS, arguments!(draws, survey))?;
                    launcher.launch(choose, rows, arguments!(draws, survey))
                }
            }
        });
    }
}
