//! One call: what the host gives, and how a step finds it.

use super::layout::Place;
use super::{Argument, Home, Value};
use crate::cuda::Ptr;
use crate::host::{Buffer, Cancel};
use smallvec::SmallVec;
use std::any::Any;
use std::ops::Deref;

/// The sizes, buffers and arguments of a call, under the names that its description has for them.
pub struct Call<'a> {
    pub tokens: usize,
    pub sequences: usize,
    pub(super) cancel: Cancel,
    /// No call has so many that this allocates.
    buffers: SmallVec<[(Home, Buffer<u8>); 32]>,
    arguments: [Option<(&'static str, &'a (dyn Any + Sync))>; 16],
}

impl<'a> Call<'a> {
    pub fn new(tokens: usize, sequences: usize) -> Self {
        Self { tokens, sequences, cancel: Cancel::default(), buffers: SmallVec::new(), arguments: [None; _] }
    }

    pub fn with_buffer<T>(mut self, value: Value<T>, buffer: impl Into<Option<Buffer<T>>>) -> Self {
        self.buffers.extend(buffer.into().map(|buffer| (value.home, buffer.bytes())));
        self
    }

    pub fn with<T: Any + Sync>(mut self, argument: Argument<T>, given: impl Into<Option<&'a T>>) -> Self {
        let free = self.arguments.iter_mut().find(|place| place.is_none()).expect("a call has few arguments");
        *free = given.into().map(|given| (argument.name, given as _));
        self
    }

    /// On the CPU it stops within a task's time, and leaves garbage in all that it writes.
    pub fn until(self, cancel: Cancel) -> Self {
        Self { cancel, ..self }
    }

    pub fn has<T>(&self, value: Value<T>) -> bool {
        self.host_buffer(value.home).is_some()
    }

    pub fn optional<T: Any>(&self, argument: Argument<T>) -> Option<&'a T> {
        let &(_, given) = self.arguments.iter().flatten().find(|(name, _)| *name == argument.name)?;
        Some((given as &dyn Any).downcast_ref().expect("two arguments do not share a name"))
    }

    pub fn argument<T: Any>(&self, argument: Argument<T>) -> &'a T {
        self.optional(argument).unwrap_or_else(|| panic!("the call gives no {}", argument.name))
    }

    fn host_buffer(&self, home: Home) -> Option<Buffer<u8>> {
        self.buffers.iter().find(|(given, _)| *given == home).map(|&(_, buffer)| buffer)
    }
}

/// A call as one step sees it.
///
/// Only [`super::Engine::run`] makes one. So its buffers are aligned memory of the step's device that lasts until the
/// work is done, its sizes are within the capacity, and values with different homes overlap only where both are read
/// or the call is documented to work in place. Steps base their `unsafe` on that.
pub struct Frame<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) workspace: Buffer<u8>,
    pub(super) places: &'a [Place],
    pub(super) step: usize,
}

impl<'a> Deref for Frame<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        self.call
    }
}

impl Frame<'_> {
    /// Empty and at address zero for a value that is not there.
    pub fn get<T>(&self, value: Value<T>) -> Buffer<T> {
        let whole = match value.home {
            Home::Nowhere => None,
            Home::Workspace(index) => {
                let place = &self.places[index];
                assert!(place.steps.contains(&self.step), "a step uses a value that it has not declared");
                Some(self.workspace.part(place.bytes.start, place.bytes.len()))
            }
            Home::Lasting { address, bytes } => Some(Buffer::new(address, bytes)),
            Home::Host(_) => self.call.host_buffer(value.home),
        };
        whole.map_or(Buffer::new(0, 0), |whole| {
            let skipped = value.skipped_bytes.min(whole.len);
            whole.part(skipped, whole.len - skipped).cast()
        })
    }

    /// The same for a kernel's parameters.
    pub fn ptr<T>(&self, value: Value<T>) -> Ptr<T> {
        self.get(value).into()
    }
}
