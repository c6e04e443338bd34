//! What a multi-token head needs around its layer.
//!
//! Its row for position i joins the model's hidden state there with the token after it. So a slot of n tokens has n − 1
//! positions in the head's cache, and keeps the last hidden state, which still waits for its token. Drafts use the
//! positions after those, which mean nothing between calls.

use super::{Drafting, drafting_kernel};
use crate::cuda::{KernelSpec, Ptr};
use crate::ops::contexts::{Admitted, Contexts, Extent, HEADER_BYTES, POOL, ROW_COUNTERS, SlotLayout};
use crate::ops::math::inverse_rms;
use crate::ops::norm::Rms;
use crate::ops::rows::{each_row, put, row, row_mut};
use crate::ops::windows::{MOST_ROWS, NO_TOKEN};
use crate::ops::{Operand, Per, Tensor};
use crate::program::{Argument, Builder, Frame, Value};

const THREADS: usize = 256;
const CHOOSING_THREADS: usize = 1024;

/// The head's part in a call.
#[derive(Clone, Copy)]
pub struct HeadRows {
    /// Their positions are those of the head's cache.
    pub admitted: Admitted,
    pub ids: Value<i32>,
    /// The model's hidden states, or the head's own from the draft before, in dense f32.
    pub hidden: Tensor,
    /// For each row, the row of `hidden` that it joins, or [`KEPT`].
    partners: Value<i32>,
}

made_of!(HeadRows: admitted, ids, hidden, partners);

/// Stands for the hidden state that a slot keeps.
const KEPT: i32 = -1;

device_struct! {
    struct HeadCall {
        contexts: Contexts,
        counters: Ptr<u32>,
        ids: Ptr<i32>,
        partners: Ptr<i32>,
        hidden: Ptr<f32>,
        /// The offset of a slot's hidden state.
        kept: i64,
        width: i32,
        counter_count: i32,
    }
}

device_struct! {
    /// The head beside the model's own rows.
    struct Following {
        head: HeadCall,
        model: Contexts,
    }
}

device_struct! {
    /// The head on its own, with a row for each sequence.
    struct Guessing {
        head: HeadCall,
        drafting: Drafting,
        logits: Ptr<f32>,
    }
}

device_struct! {
    struct Joining {
        head: HeadCall,
        embedded: Ptr<f32>,
        gains: [Ptr<f32>; 2],
        out: Ptr<u8>,
        epsilon: f32,
    }
}

impl HeadRows {
    fn get(&self, frame: &Frame) -> HeadCall {
        HeadCall {
            contexts: self.admitted.get(frame),
            counters: frame.ptr(self.admitted.counters),
            ids: frame.ptr(self.ids),
            partners: frame.ptr(self.partners),
            hidden: frame.ptr(self.hidden.values.cast()),
            kept: self.admitted.layout.hidden_state() as i64,
            width: self.hidden.width as i32,
            counter_count: (frame.tokens.min(MOST_ROWS) * ROW_COUNTERS) as i32,
        }
    }
}

fn head_kernel(name: &str, file: &'static str, threads: usize) -> KernelSpec {
    drafting_kernel(name, file, threads).define("KEPT", KEPT).with_contexts().using::<HeadCall>()
}

fn sequences(head: &HeadCall) -> [usize; 2] {
    [head.contexts.sequences as usize, 1]
}

/// None of their kernels reads anything before it waits.
impl Builder {
    /// Room for them. [`Self::follow_model`] or [`Self::place_draft`] fills all but the hidden states and the owners.
    pub fn head_rows(&mut self, layout: SlotLayout) -> HeadRows {
        HeadRows {
            admitted: self.unfilled_contexts(layout, 1),
            ids: self.value(self.capacity.tokens),
            hidden: self.tensor(Per::Token, layout.hidden_values, Operand::F32),
            partners: self.value(self.capacity.tokens),
        }
    }

    /// Gives the head a row for each token that the call has left in a slot, unless it is the slot's first.
    pub fn follow_model(&mut self, rows: HeadRows, model: Admitted) {
        let params = move |frame: &Frame| Following { head: rows.get(frame), model: model.get(frame) };
        let spec = head_kernel("follow_model", "drafts/follow.cu", THREADS).using::<Following>();
        let step = self.step().reads(model).reads(POOL).writes(rows);
        // SAFETY: the model's extents lie within the call's rows, and each slot's length within its extent.
        unsafe { step.compute_or_kernel(params, |p| p.follow(), spec, |p| sequences(&p.head)) }
    }

    /// Leaves in each slot the hidden state of the last token that it has taken.
    pub fn keep_hidden_state(&mut self, rows: HeadRows, model: Admitted) {
        let params = move |frame: &Frame| Following { head: rows.get(frame), model: model.get(frame) };
        let spec = head_kernel("keep_hidden_state", "drafts/keep.cu", THREADS).using::<Following>();
        let step = self.step().reads(model).reads(rows).writes(POOL);
        // SAFETY: the same.
        unsafe { step.compute_or_kernel(params, |p| p.keep(), spec, |p| sequences(&p.head)) }
    }

    /// Checks the call's sequences, and gives the head a row for each that can have this draft.
    pub fn place_draft(&mut self, rows: HeadRows, drafting: Argument<Drafting>) {
        let params = move |frame: &Frame| Guessing {
            head: rows.get(frame),
            drafting: *frame.argument(drafting),
            logits: Ptr::default(),
        };
        let spec = head_kernel("place_draft", "drafts/place.cu", THREADS).using::<Guessing>();
        let step = self.step().writes(drafting).writes(rows);
        // SAFETY: the argument's buffers are the call's, which has a token for each sequence.
        unsafe { step.compute_or_kernel(params, |p| p.place(), spec, |p| sequences(&p.head)) }
    }

    /// Each row's embedding and hidden state side by side, each through its norm. Both have the same epsilon.
    pub fn join_with_hidden(&mut self, rows: HeadRows, embedded: Tensor, norms: [Rms; 2], element: Operand) -> Tensor {
        let out = self.tensor(Per::Token, 2 * embedded.width, element);
        let params = move |frame: &Frame| Joining {
            head: rows.get(frame),
            embedded: frame.ptr(embedded.values.cast()),
            gains: norms.map(|norm| frame.ptr(norm.gain)),
            out: frame.ptr(out.values),
            epsilon: norms[0].epsilon,
        };
        let spec = head_kernel("join_with_hidden", "drafts/join.cu", THREADS).with_operand(element).using::<Joining>();
        let step = self.step().reads(rows).reads(embedded).reads(POOL).writes(out);
        // SAFETY: the tensors have the call's rows, among which a row of a sequence has its partner.
        unsafe { step.compute_or_kernel(params, |p| p.join(), spec, |p| [p.head.contexts.tokens as usize, 2]) };
        out
    }

    /// Drafts the first of the likeliest tokens in each dense row of logits.
    pub fn choose_draft(&mut self, rows: HeadRows, logits: Value<f32>, drafting: Argument<Drafting>) {
        let params = move |frame: &Frame| Guessing {
            head: rows.get(frame),
            drafting: *frame.argument(drafting),
            logits: frame.ptr(logits),
        };
        let spec = head_kernel("choose_draft", "drafts/choose.cu", CHOOSING_THREADS).using::<Guessing>();
        let step = self.step().reads(rows).reads(logits).writes(drafting);
        // SAFETY: the argument's buffers are the call's, and the logits have a row for each sequence.
        unsafe { step.compute_or_kernel(params, |p| p.choose(), spec, |p| sequences(&p.head)) }
    }
}

impl HeadCall {
    fn kept_state(&self, slot: i32) -> Ptr<f32> {
        self.contexts.slot(slot).offset(self.kept as usize).cast()
    }
}

/// These and the rest follow the rule of `ops::rows`.
impl Following {
    /// Each sequence's extent, without any drafts that a verify has rejected.
    unsafe fn taken(&self) -> impl Iterator<Item = Extent> {
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            self.model.extents().iter().map(|&extent| match extent.length {
                0 => Extent::SKIPPED,
                _ => Extent { length: self.model.slot(extent.slot).cast().get(0).unwrap_or(0) - extent.past, ..extent },
            })
        }
    }

    unsafe fn follow(&self) {
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for (sequence, extent) in self.taken().enumerate() {
                let (Extent { start, length, slot, past }, lacking) = (extent, i32::from(extent.past == 0));
                let lagging =
                    Extent { start: start + lacking, length: length - lacking, slot, past: past - 1 + lacking };
                put(self.head.contexts.extents, sequence, if lagging.length > 0 { lagging } else { Extent::SKIPPED });
                for (index, position) in extent.rows().zip(past as usize..) {
                    let history = self.model.slot(slot).offset(HEADER_BYTES).cast();
                    put(self.head.ids, index, history.buffer(position, 1).as_slice()[0]);
                    put(self.head.partners, index, if index as i32 == start { KEPT } else { index as i32 - 1 });
                }
            }
        }
    }

    unsafe fn keep(&self) {
        let (head, width) = (&self.head, self.head.width as usize);
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for extent in self.taken() {
                if let Some(last) = extent.rows().next_back() {
                    row_mut(head.kept_state(extent.slot), 0, width).copy_from_slice(row(head.hidden, last, width));
                }
            }
        }
    }
}

impl Guessing {
    unsafe fn place(&self) {
        let (Self { head, drafting, .. }, index) = (self, self.drafting.index as usize);
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for (sequence, &slot) in drafting.slots.ids().iter().enumerate() {
                let length = drafting.history(sequence).map_or(0, <[i32]>::len);
                let token = drafting.token_before(sequence, index);
                let extent = Extent { start: sequence as i32, length: 1, slot, past: (length + index) as i32 - 1 };
                let is_wanted = length > 0 && token != NO_TOKEN && drafting.has_room(length, index);
                put(head.contexts.extents, sequence, if is_wanted { extent } else { Extent::SKIPPED });
                put(head.ids, sequence, token);
                put(head.partners, sequence, if index == 0 { KEPT } else { sequence as i32 });
            }
        }
    }

    unsafe fn choose(&self) {
        let Drafting { logits: shown, count, index, vocabulary, drawable, .. } = self.drafting;
        let [count, index, vocabulary] = [count, index, vocabulary].map(|number| number as usize);
        // SAFETY: the rule of `ops::rows`.
        unsafe {
            for (sequence, extent) in self.head.contexts.extents().iter().enumerate() {
                let (logits, is_wanted) = (row(self.logits, sequence, vocabulary), extent.length > 0);
                let better = |best: (Option<i32>, f32), (token, &logit)| match logit > best.1 {
                    true => (Some(token), logit),
                    false => best,
                };
                let (token, _) = (0..drawable).zip(logits).fold((None, f32::NEG_INFINITY), better);
                self.drafting.set(sequence, index, token.filter(|_| is_wanted));
                if !shown.is_null() {
                    let copy = row_mut(shown, sequence * count + index, vocabulary).iter_mut().zip(logits);
                    copy.for_each(|(shown, &logit)| *shown = if is_wanted { logit } else { f32::NAN });
                }
            }
        }
    }
}

impl Joining {
    unsafe fn join(&self) {
        let (head, width) = (&self.head, self.head.width as usize);
        // SAFETY: the rule of `ops::rows`.
        each_row(head.contexts.tokens, |index| unsafe {
            let out = row_mut(self.out, index, 2 * width);
            let Some(Ok(owner)) = head.contexts.owners.get(index).map(usize::try_from) else {
                return out.fill(f32::NAN);
            };
            let hidden = match head.partners.buffer(index, 1).as_slice()[0] {
                KEPT => row(head.kept_state(head.contexts.extents()[owner].slot), 0, width),
                partner => row(head.hidden, partner as usize, width),
            };
            let halves = out.chunks_mut(width).zip([row(self.embedded, index, width), hidden]);
            for ((out, x), gain) in halves.zip(self.gains) {
                let (factor, terms) = (inverse_rms(x, self.epsilon), x.iter().zip(row(gain, 0, width)));
                out.iter_mut().zip(terms).for_each(|(out, (x, gain))| *out = x * factor * gain);
            }
        });
    }
}
