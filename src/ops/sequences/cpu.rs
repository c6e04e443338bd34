//! Sequences, views and pools in host memory, by the rules of kernels/sequences/slots.cuh.
//!
//! Every function here needs the pointers that it is given to lead to host memory of the size that the call states.

use super::{Slots, View, spans};
use crate::cuda::Ptr;
use crate::host::{Fault, Precision};
use half::{bf16, f16};
use std::sync::atomic::{AtomicU32, Ordering};

/// A sequence that is neither padding nor faulty.
#[derive(Clone, Copy)]
pub struct Place {
    pub sequence: usize,
    pub start: usize,
    pub length: usize,
    pub source: usize,
    pub destination: usize,
    /// Whether it starts from a zero state instead of its source slot's.
    pub fresh: bool,
}

impl Slots {
    /// Reports the faulty sequences as it passes them, and leaves them out.
    pub unsafe fn places(&self) -> impl Iterator<Item = Place> {
        // SAFETY: the module's rule.
        unsafe { self.locate() }.flatten()
    }

    /// Each sequence's place, or its fault, which is reported. Padding has neither.
    pub unsafe fn locate(&self) -> impl Iterator<Item = Result<Place, Option<Fault>>> {
        // SAFETY: the module's rule.
        unsafe {
            let offset = move |sequence: i32| self.offsets.get(sequence as usize).unwrap_or(sequence * self.length);
            let offsets = (0..=self.sequences).map(offset);
            let refuse = move |fault| {
                self.report(fault);
                Err(Some(fault))
            };
            let place = move |(sequence, span): (usize, Option<std::ops::Range<usize>>)| {
                let Some(span) = span else { return refuse(Fault::BadOffset) };
                let (fresh, given) = (self.has_state.get(sequence) == Some(0), self.sources.get(sequence));
                let named = self.destinations.get(sequence).or(given);
                if named == Some(self.padding) || (!fresh && given == Some(self.padding)) {
                    return Err(None);
                }
                let destination = named.unwrap_or(sequence as i32);
                let source = if fresh { destination } else { given.unwrap_or(sequence as i32) };
                if ![source, destination].iter().all(|slot| (0..self.slot_count).contains(slot)) {
                    return refuse(Fault::BadIndex);
                }
                let (source, destination) = (source as usize, destination as usize);
                Ok(Place { sequence, start: span.start, length: span.len(), source, destination, fresh })
            };
            spans(offsets, self.tokens as usize, self.length as usize).enumerate().map(place)
        }
    }

    pub unsafe fn report(&self, fault: Fault) {
        // SAFETY: the module's rule.
        unsafe { report(self.status, fault as u32) }
    }
}

/// Sets bits of a status word, unless it is null.
pub unsafe fn report(status: Ptr<u32>, faults: u32) {
    if !status.is_null() {
        // SAFETY: the module's rule. Several threads may report at once, and all do so through here.
        unsafe { AtomicU32::from_ptr(status.address() as *mut u32) }.fetch_or(faults, Ordering::Relaxed);
    }
}

/// The nearest value of a precision.
pub fn rounded(value: f32, precision: Precision) -> f32 {
    match precision {
        Precision::F16 => f16::from_f32(value).to_f32(),
        Precision::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// Floats of some precision, from an address on.
#[derive(Clone, Copy, PartialEq)]
pub struct Numbers {
    address: usize,
    precision: Precision,
}

impl Numbers {
    /// From value `index` of a buffer.
    pub fn new<T>(base: Ptr<T>, precision: Precision, index: usize) -> Self {
        Self { address: base.address() + index * precision.bytes(), precision }
    }

    pub unsafe fn get(self, index: usize) -> f32 {
        let address = self.address + index * self.precision.bytes();
        // SAFETY: the module's rule.
        unsafe {
            match self.precision {
                Precision::F16 => (address as *const f16).read().to_f32(),
                Precision::Bf16 => (address as *const bf16).read().to_f32(),
                _ => (address as *const f32).read(),
            }
        }
    }

    pub unsafe fn set(self, index: usize, value: f32) {
        let address = self.address + index * self.precision.bytes();
        // SAFETY: the module's rule.
        unsafe {
            match self.precision {
                Precision::F16 => (address as *mut f16).write(f16::from_f32(value)),
                Precision::Bf16 => (address as *mut bf16).write(bf16::from_f32(value)),
                _ => (address as *mut f32).write(value),
            }
        }
    }

    pub unsafe fn read(self, values: &mut [f32]) {
        // SAFETY: the module's rule.
        values.iter_mut().enumerate().for_each(|(index, value)| *value = unsafe { self.get(index) });
    }

    pub unsafe fn write(self, values: &[f32]) {
        // SAFETY: the module's rule.
        values.iter().enumerate().for_each(|(index, &value)| unsafe { self.set(index, value) });
    }
}

impl View {
    /// A token's values from `column` to the end of its run.
    pub fn at(&self, precision: Precision, place: &Place, position: usize, column: usize) -> Numbers {
        let strides = [self.start_stride, self.sequence_stride, self.token_stride].map(|stride| stride as usize);
        let row = place.start * strides[0] + place.sequence * strides[1] + position * strides[2];
        let gaps = column.checked_div(self.run as usize).unwrap_or(0) * self.gap as usize;
        Numbers::new(self.base, precision, row + column + gaps)
    }
}
