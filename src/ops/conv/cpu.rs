//! The causal convolution and its state, under the rule of sequences/cpu.rs for pointers.

use super::{ConvPool, Convolution};
use crate::cuda::Ptr;
use crate::host::Precision;
use crate::ops::math::silu;
use crate::ops::sequences::{Formats, Numbers, Place};

pub const LONGEST_CONV: usize = 8;

/// One slot of a pool.
#[derive(Clone, Copy)]
pub struct ConvSlot {
    pub start: Numbers,
    layout: ConvPool,
}

impl ConvPool {
    pub fn slot(self, formats: &Formats, slot: usize) -> ConvSlot {
        let precision = if self.is_f32 != 0 { Precision::F32 } else { formats.rows() };
        ConvSlot { start: Numbers::new(self.base, precision, slot * self.slot_stride as usize), layout: self }
    }

    /// `None` for a sequence that starts from zeros.
    pub fn source(self, formats: &Formats, place: &Place) -> Option<ConvSlot> {
        (!place.fresh).then(|| self.slot(formats, place.source))
    }
}

impl ConvSlot {
    /// Where a channel's input is, so many tokens `before` the next.
    fn index(&self, channel: usize, before: usize) -> usize {
        let ConvPool { channel_stride, column_stride, columns, .. } = self.layout;
        channel * channel_stride as usize + (columns as usize - before) * column_stride as usize
    }

    /// Writes the state that follows `source`, which may be this slot, after `kept` tokens. `own` gives their inputs by
    /// channel and position.
    pub unsafe fn store(&self, source: Option<Self>, channels: usize, kept: usize, own: impl Fn(usize, usize) -> f32) {
        for channel in 0..channels {
            let own = |position| own(channel, position);
            for before in (1..=self.layout.columns as usize).rev() {
                // SAFETY: the module's rule. Values only move to earlier columns, so each is read before it is lost.
                unsafe { self.start.set(self.index(channel, before), input(source, channel, [kept, before], own)) };
            }
        }
    }
}

/// A channel's input so many tokens `before` position `at`. That may lie before the sequence, in `source`.
unsafe fn input(source: Option<ConvSlot>, channel: usize, [at, before]: [usize; 2], own: impl Fn(usize) -> f32) -> f32 {
    // SAFETY: the module's rule.
    let stored = |slot: ConvSlot| unsafe { slot.start.get(slot.index(channel, before - at)) };
    if before <= at { own(at - before) } else { source.map_or(0.0, stored) }
}

impl Convolution {
    /// A channel's raw input.
    pub unsafe fn own(&self, formats: &Formats, place: &Place, channel: usize, position: usize) -> f32 {
        let part = self.firsts.iter().rposition(|&first| first as usize <= channel).unwrap_or(0);
        // SAFETY: the module's rule.
        unsafe { self.inputs[part].at(formats.rows(), place, position, channel - self.firsts[part] as usize).get(0) }
    }

    /// One token's results, for the channels from `first` on.
    pub unsafe fn apply(&self, formats: &Formats, place: &Place, position: usize, first: usize, out: &mut [f32]) {
        let (half, width, source) = (formats.rows(), formats.conv_width, self.pool.source(formats, place));
        for (channel, out) in (first..).zip(out) {
            // SAFETY: the module's rule.
            unsafe {
                let bias = if self.bias.is_null() { 0.0 } else { Numbers::new(self.bias, half, channel).get(0) };
                let own = |at| self.own(formats, place, channel, at);
                let taps = Numbers::new(self.weight, half, channel * width);
                let term = |tap| taps.get(tap) * input(source, channel, [position, width - 1 - tap], own);
                *out = silu(bias + (0..width).map(term).sum::<f32>());
            }
        }
    }

    /// Copies a sequence's raw inputs to its rows of a trace.
    pub unsafe fn trace(&self, formats: &Formats, place: &Place, inputs: Ptr<u8>) {
        let channels = self.channels as usize;
        for position in 0..place.length {
            let row = Numbers::new(inputs, formats.rows(), (place.start + position) * channels);
            // SAFETY: the module's rule.
            (0..channels).for_each(|channel| unsafe { row.set(channel, self.own(formats, place, channel, position)) });
        }
    }

    /// Writes the whole state after the first `kept` tokens.
    pub unsafe fn store(&self, formats: &Formats, place: &Place, kept: usize, target: ConvSlot) {
        let (source, channels) = (self.pool.source(formats, place), self.channels as usize);
        // SAFETY: the module's rule.
        unsafe { target.store(source, channels, kept, |channel, at| self.own(formats, place, channel, at)) };
    }
}
