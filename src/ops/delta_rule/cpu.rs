//! Gated DeltaNet in plain f32, token by token in every call.
//!
//! Every unsafe function here needs its pointers to lead to host memory of the sizes that the header gives.

use super::layer::{Counts, INVERSE_L2_EPSILON, LARGEST_NORM, LEAST_ALPHA, LONGEST_WINDOW};
use super::{CommitParams, ConvolveParams, DeltaRule, Gates, Layer, Snapshots, StepParams, Window};
use crate::cuda::Ptr;
use crate::host::{Buffer, Fault, Precision, parallel};
use crate::ops::conv::{ConvPool, ConvSlot};
use crate::ops::math::{dot, inverse_rms, inverse_root, sigmoid, silu, softplus, vectorised};
use crate::ops::sequences::{Numbers, PENDING_MARK, Place, Rows, Slots, rounded};
use crate::ops::{Operand, Per};
use crate::program::{Argument, Builder};

const LARGEST_SIZE: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// A 16-bit state is rounded after every token, as if each were decoded alone.
    Window,
    Prefill,
    /// From 16-bit q, k and v that no convolution has normalised.
    Rule {
        normalise: bool,
    },
}

/// The convolution hands its results to the rule in f32, and the rule takes the norm along.
pub fn rule(b: &mut Builder, mut rule: DeltaRule, form: Form, window: Option<Argument<Window>>) {
    let layer = rule.layer;
    if rule.conv.is_some() {
        let qkv = b.tensor(Per::Token, layer.channels(), Operand::F32);
        rule.step(b).writes(qkv).compute(move |frame| {
            let p = rule.params(frame, window);
            // SAFETY: the tensor has all channels for each of the call's tokens, and so has a trace.
            unsafe {
                convolve(&layer, &p.convolve_into(Rows::Tensor(qkv).view(frame)));
                if rule.trace.is_some() {
                    p.slots.places().for_each(|place| p.conv.trace(&layer.formats, &place, p.trace.inputs));
                }
            }
        });
        rule = DeltaRule { qkv: Rows::split(qkv, layer.widths()), conv: None, ..rule };
    }
    rule.step(b).scratch(layer.key * layer.value).compute(move |frame| {
        // SAFETY: q, k and v have the type that `form` says.
        unsafe { step_heads(&layer, &rule.params(frame, window), form) };
    });
}

fn normalise(head: &mut [f32], epsilon: f32) {
    let factor = inverse_root(dot(head, head), epsilon);
    head.iter_mut().for_each(|value| *value *= factor);
}

impl Snapshots {
    /// The slot of the snapshot after a position, if there is one. It may be out of range.
    unsafe fn slot(&self, layer: &Layer, place: &Place, position: usize) -> Option<usize> {
        let wanted = position < LONGEST_WINDOW && self.taken >> position & 1 != 0;
        // SAFETY: the module's rule.
        match wanted.then(|| unsafe { self.slots.get(place.sequence * layer.window + position) })? {
            None => Some(place.sequence),
            Some(slot) => (slot != layer.formats.padding).then_some(slot as usize),
        }
    }

    /// A sequence with any bad snapshot slot is skipped whole.
    unsafe fn places(&self, layer: &Layer, slots: &Slots) -> impl Iterator<Item = Place> {
        // SAFETY: the module's rule.
        unsafe {
            slots.places().filter(move |place| {
                let mut snapshots = (0..place.length).filter_map(|at| self.slot(layer, place, at));
                let is_good = snapshots.all(|slot| slot < self.slot_count as usize);
                if !is_good {
                    slots.report(Fault::BadIndex);
                }
                is_good
            })
        }
    }

    fn conv_slot(&self, layer: &Layer, layout: ConvPool, position: usize, slot: usize) -> ConvSlot {
        ConvPool { base: self.conv_states[position], slot_stride: self.conv_stride, ..layout }
            .slot(&layer.formats, slot)
    }
}

/// A slot's replay records, laid out as `Records` in kernels/delta_rule/layer.cuh.
#[derive(Clone, Copy)]
struct Records<'a> {
    layer: &'a Layer,
    bytes: Buffer<u8>,
}

impl<'a> Records<'a> {
    fn of(layer: &'a Layer, pool: Ptr<u8>, slot: usize) -> Option<Self> {
        let bytes = Buffer::new(pool.address() + slot * layer.records_bytes(), layer.records_bytes());
        (!pool.is_null()).then_some(Self { layer, bytes })
    }

    unsafe fn counts(self, head: usize) -> &'a mut Counts {
        let start = self.bytes.cast::<f32>().part(head * self.layer.head_record_floats(), 4);
        // SAFETY: the module's rule; each head is worked on by one thread.
        unsafe { &mut start.cast().as_mut_slice()[0] }
    }

    /// The key, the update and α.
    unsafe fn token(self, head: usize, position: usize) -> &'a mut [f32] {
        let (Layer { key, value, .. }, start) = (self.layer, head * self.layer.head_record_floats() + 4);
        // SAFETY: as in `counts`.
        unsafe { self.bytes.cast().part(start + position * self.layer.record_floats(), key + value + 1).as_mut_slice() }
    }

    fn inputs(self, position: usize) -> Numbers {
        let heads = self.layer.heads * self.layer.head_record_floats() * 2;
        Numbers::new(self.bytes.into(), self.layer.formats.rows(), heads + position * self.layer.channels())
    }
}

/// A head's first value in the slot that starts at value `slot` of `pool`, and the bits of it that may be the mark.
fn first_value(layer: &Layer, (pool, slot): (Ptr<u8>, usize), head: usize) -> (Numbers, Buffer<u16>) {
    let (index, precision) = (slot + head * layer.key * layer.value, layer.formats.state);
    (Numbers::new(pool, precision, index), pool.cast().buffer((index + 1) * precision.bytes() / 2 - 1, 1))
}

pub unsafe fn convolve(layer: &Layer, p: &ConvolveParams) {
    let (formats, channels) = (&layer.formats, layer.channels());
    let precision = if p.out_is_f32 != 0 { Precision::F32 } else { formats.rows() };
    // SAFETY: the module's rule. Each thread writes other channels or tokens, and the state is written after all reads.
    unsafe {
        for place in p.snapshots.places(layer, &p.slots) {
            let place = &place;
            let runs = channels.div_ceil(layer.key);
            parallel::each(place.length * runs, 1, |index| {
                let (position, first) = (index / runs, index % runs * layer.key);
                let run = &mut [0.0; LARGEST_SIZE][..layer.key.min(channels - first)];
                p.conv.apply(formats, place, position, first, run);
                if first < layer.firsts()[2] {
                    normalise(run, p.l2_epsilon);
                }
                p.out.at(precision, place, position, first).write(run);
                if let Some(records) = Records::of(layer, p.records, place.source) {
                    let record =
                        |channel| records.inputs(position).set(channel, p.conv.own(formats, place, channel, position));
                    (first..first + run.len()).for_each(record);
                }
            });
            // A snapshot may replace the source, which the others still need, so that one goes last.
            let snapshot = |position: usize| {
                let slot = p.snapshots.slot(layer, place, position)?;
                Some((position + 1, p.snapshots.conv_slot(layer, p.conv.pool, position, slot)))
            };
            let last = (p.advance != 0).then(|| (place.length, p.conv.pool.slot(formats, place.destination)));
            let targets = (0..place.length).filter_map(snapshot).chain(last);
            let source = p.conv.pool.slot(formats, place.source).start;
            let in_place = targets.clone().rfind(|(_, slot)| slot.start == source);
            for (kept, target) in targets.filter(|(_, slot)| slot.start != source).chain(in_place) {
                p.conv.store(formats, place, kept, target);
            }
        }
    }
}

/// One head's state, as `[key][value]`.
struct State<'a> {
    layer: &'a Layer,
    values: &'a mut [f32],
}

impl State<'_> {
    /// Calls visit(value, its place) for this head in the slot that starts at value `slot` of `pool`.
    fn each_in(&mut self, (pool, slot): (Ptr<u8>, usize), head: usize, visit: impl Fn(&mut f32, Numbers)) {
        let Layer { key, value, keys_innermost, formats, .. } = *self.layer;
        for (index, entry) in self.values.iter_mut().enumerate() {
            let stored = if keys_innermost { index % value * key + index / value } else { index };
            visit(entry, Numbers::new(pool, formats.state, slot + head * key * value + stored));
        }
    }

    /// stateᵀ·vector
    #[inline(always)]
    fn times(&self, vector: &[f32], out: &mut [f32]) {
        out.fill(0.0);
        for (row, entry) in self.values.chunks(out.len()).zip(vector) {
            out.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * entry);
        }
    }

    #[inline(always)]
    fn update(&mut self, record: &[f32]) {
        let ((key, update), alpha) = (record.split_at(self.layer.key), record[record.len() - 1]);
        for (row, entry) in self.values.chunks_mut(self.layer.value).zip(key) {
            row.iter_mut().zip(update).for_each(|(value, change)| *value = alpha * *value + entry * change);
        }
    }

    /// What happens between tokens: the optional clamp of the norm, and rounding to the pool's type.
    fn settle(&mut self) {
        let norm = if self.layer.clamp_norm { dot(self.values, self.values).sqrt() } else { 0.0 };
        if norm > LARGEST_NORM as f32 {
            self.values.iter_mut().for_each(|value| *value *= LARGEST_NORM as f32 / norm);
        }
        if self.layer.formats.state != Precision::F32 {
            self.values.iter_mut().for_each(|value| *value = rounded(*value, self.layer.formats.state));
        }
    }
}

impl Gates {
    /// α and β.
    unsafe fn load(&self, layer: &Layer, form: Form, place: &Place, position: usize, head: usize) -> (f32, f32) {
        // SAFETY: the module's rule.
        let (alpha, beta) = unsafe {
            let both = |precision| [self.a, self.b].map(|view| view.at(precision, place, position, head).get(0));
            if let Some((a_log, bias)) = self.a_log.get(head).zip(self.dt_bias.get(head)) {
                let [a, b] = both(layer.formats.rows());
                ((-a_log.exp() * softplus(a + bias)).exp(), self.beta_scale * sigmoid(b))
            } else {
                let [decay, beta] = both(Precision::F32);
                (if form == Form::Window { decay } else { decay.exp().clamp(0.0, 1.0) }, beta)
            }
        };
        (if self.limit_alpha != 0 { alpha.clamp(LEAST_ALPHA, 1.0 - LEAST_ALPHA) } else { alpha }, beta)
    }
}

/// Its step needs scratch for a head's state.
pub unsafe fn step_heads(layer: &Layer, p: &StepParams, form: Form) {
    // SAFETY: the module's rule. Each head has its own part of every buffer that is written.
    unsafe {
        for place in p.snapshots.places(layer, &p.slots) {
            let place = &place;
            parallel::each_with_scratch(layer.heads, |head, scratch| step_head(layer, p, form, place, head, scratch));
        }
    }
}

unsafe fn step_head(layer: &Layer, p: &StepParams, form: Form, place: &Place, head: usize, scratch: &mut [f32]) {
    let (Layer { key, value, .. }, half) = (*layer, layer.formats.rows());
    let (length, advance) = (if p.flush != 0 { 0 } else { place.length }, p.advance != 0);
    let mut state = State { layer, values: &mut scratch[..key * value] };
    let (slot, records) =
        (|slot| (p.states, slot * p.state_stride as usize), Records::of(layer, p.records, place.source));
    // SAFETY: the module's rule.
    unsafe {
        let store = |state: &mut State, slot| state.each_in(slot, head, |value, stored| stored.set(0, *value));
        let is_marked =
            |_: &Records| !place.fresh && first_value(layer, slot(place.source), head).1.as_slice() == [PENDING_MARK];
        let pending =
            records.filter(is_marked).map_or(0, |records| (records.counts(head).pending as usize).min(layer.window));
        if p.flush != 0 && pending == 0 {
            return;
        }
        match place.fresh {
            true => state.values.fill(0.0),
            false => state.each_in(slot(place.source), head, |value, stored| *value = stored.get(0)),
        }
        if let Some(records) = records {
            if pending > 0 {
                state.values[0] = records.counts(head).first_value;
            }
            for position in 0..pending {
                state.update(records.token(head, position));
                state.settle();
            }
            if pending > 0 && !advance {
                store(&mut state, slot(place.source));
            }
            let counted = Records::of(layer, p.records, place.destination).filter(|_| advance).unwrap_or(records);
            let recorded = if advance { 0 } else { length as u32 };
            *counted.counts(head) = Counts { first: 0, pending: 0, recorded, stamp: p.stamp, first_value: 0.0 };
        }

        let (record, q) = (&mut [0.0; 2 * LARGEST_SIZE + 1][..key + value + 1], &mut [0.0; LARGEST_SIZE][..key]);
        let (o, input) =
            (&mut [0.0; LARGEST_SIZE][..value], if matches!(form, Form::Rule { .. }) { half } else { Precision::F32 });
        for position in 0..length {
            let ((k, u), (alpha, beta)) = (record.split_at_mut(key), p.gates.load(layer, form, place, position, head));
            for (view, vector) in p.qkv.iter().zip([&mut *q, &mut *k]) {
                view.at(input, place, position, head / layer.ratio() * key).read(vector);
                if form == (Form::Rule { normalise: true }) {
                    normalise(vector, 1.0 / INVERSE_L2_EPSILON as f32);
                }
            }
            p.qkv[2].at(input, place, position, head * value).read(&mut u[..value]);
            vectorised(
                #[inline(always)]
                || state.times(k, o),
            );
            u.iter_mut().zip(&*o).for_each(|(v, seen)| *v = beta * (*v - alpha * seen));
            u[value] = alpha;
            vectorised(
                #[inline(always)]
                || {
                    state.update(record);
                    state.times(q, o);
                },
            );
            if form == Form::Window {
                state.settle();
            }
            if let Some(slot) = p.snapshots.slot(layer, place, position) {
                store(&mut state, (p.snapshots.states[position], slot * p.snapshots.state_stride as usize));
            }
            records.filter(|_| !advance).inspect(|records| records.token(head, position).copy_from_slice(record));
            if let Some(update) = p.trace.update(layer.trace_shape(), place.start + position, head) {
                update.copy_from_slice(record);
            }

            o.iter_mut().for_each(|o| *o /= (key as f32).sqrt());
            let had_finite_norm = dot(o, o).is_finite();
            if !p.norm_weight.is_null() {
                let (factor, z) = (inverse_rms(o, p.epsilon), p.z.at(half, place, position, head * value));
                let gate = if layer.sigmoid_gate { sigmoid } else { silu };
                for (index, o) in o.iter_mut().enumerate() {
                    *o *= factor * Numbers::new(p.norm_weight, half, index).get(0) * gate(z.get(index));
                }
            }
            if !(had_finite_norm && o.iter().all(|&o| rounded(o, half).is_finite())) {
                p.slots.report(Fault::NonFinite);
            }
            p.out.at(half, place, position, layer.output_head(head) * value).write(o);
        }
        if advance {
            store(&mut state, slot(place.destination));
        }
    }
}

pub unsafe fn commit_windows(layer: &Layer, p: &CommitParams) {
    let (formats, state_bytes) = (&layer.formats, layer.formats.state.bytes());
    // SAFETY: the module's rule. A snapshot is either the destination itself or apart from it.
    unsafe {
        for place in p.snapshots.places(layer, &p.slots) {
            let place = &place;
            let accepted = p.accepted.get(place.sequence).unwrap_or(0) as usize;
            if accepted == place.length && (p.advanced != 0 || accepted == 0) {
                continue;
            }
            let records = Records::of(layer, p.records, place.destination);
            let (target, channels) = (p.conv.slot(formats, place.destination), layer.channels());
            let inside = (1..=place.length).contains(&accepted);
            let snapshot = (inside && p.replay == 0).then(|| p.snapshots.slot(layer, place, accepted - 1)).flatten();
            let holds_window =
                |counts: &Counts| accepted <= counts.recorded as usize && [0, counts.stamp].contains(&p.stamp);
            let replayed = records.filter(|records| inside && p.replay != 0 && holds_window(records.counts(0)));
            if let Some(records) = replayed {
                let recorded = |channel, position| records.inputs(position).get(channel);
                target.store(p.conv.source(formats, place), channels, accepted, recorded);
            } else if let Some(slot) = snapshot {
                let source = p.snapshots.conv_slot(layer, p.conv, accepted - 1, slot);
                target.store(Some(source), channels, 0, |_, _| unreachable!("no token follows a snapshot"));
                let from =
                    p.snapshots.states[accepted - 1].address() + slot * p.snapshots.state_stride as usize * state_bytes;
                let to = p.states.address() + place.destination * p.state_stride as usize * state_bytes;
                std::ptr::copy(from as *const u8, to as *mut u8, layer.state_values() * state_bytes);
            } else {
                p.slots.report(Fault::BadIndex);
                continue;
            }
            let Some(records) = records else { continue };
            for head in 0..layer.heads {
                let counts = records.counts(head);
                (counts.pending, counts.recorded) = (0, 0);
                if replayed.is_some() {
                    let (value, mark) =
                        first_value(layer, (p.states, place.destination * p.state_stride as usize), head);
                    (counts.pending, counts.first_value) = (accepted as u16, value.get(0));
                    mark.as_mut_slice()[0] = PENDING_MARK;
                }
            }
        }
    }
}
