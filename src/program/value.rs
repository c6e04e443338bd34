//! What a description passes between operations: names for memory, which get addresses only during a call.

use crate::host::Buffer;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

/// Where a value lives.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    Nowhere,
    /// The builder's value at this index. It shares its bytes with those that are not alive at the same time.
    Workspace(usize),
    /// Memory that outlasts calls and is known at create, such as loaded weights.
    Lasting {
        address: usize,
        bytes: usize,
    },
    /// What each call gives under this name.
    Host(&'static str),
}

/// Values of `T`, from some point of their home to its end.
pub struct Value<T = u8> {
    pub(super) home: Home,
    pub(super) skipped_bytes: usize,
    element: PhantomData<fn() -> T>,
}

always_copy!(Value);

impl<T> PartialEq for Value<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.home, self.skipped_bytes) == (other.home, other.skipped_bytes)
    }
}

impl<T> Value<T> {
    /// A kernel gets it as a null pointer.
    pub const NONE: Self = Self::at(Home::Nowhere);

    pub(super) const fn at(home: Home) -> Self {
        Self { home, skipped_bytes: 0, element: PhantomData }
    }

    /// A buffer that a call may give. Without one, the value is as [`Self::NONE`].
    pub const fn of_host(name: &'static str) -> Self {
        Self::at(Home::Host(name))
    }

    pub fn is_none(self) -> bool {
        self.home == Home::Nowhere
    }

    pub const fn cast<U>(self) -> Value<U> {
        Value { home: self.home, skipped_bytes: self.skipped_bytes, element: PhantomData }
    }

    /// The same without its first `count` values.
    pub fn skip(self, count: usize) -> Self {
        Self { skipped_bytes: self.skipped_bytes + count * size_of::<T>(), ..self }
    }
}

impl<T> From<Buffer<T>> for Value<T> {
    fn from(buffer: Buffer<T>) -> Self {
        Self::at(Home::Lasting { address: buffer.address, bytes: buffer.bytes().len })
    }
}

/// Anything else that a call may give: sizes, choices, or several buffers that belong together.
pub struct Argument<T> {
    pub(super) name: &'static str,
    kind: PhantomData<fn() -> T>,
}

always_copy!(Argument);

impl<T> Argument<T> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, kind: PhantomData }
    }
}

/// What a step needs of one that is recorded after it, such as the weights to prefetch.
pub type Later<T> = Arc<OnceLock<T>>;
