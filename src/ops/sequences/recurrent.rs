//! How the operations of a recurrent layer name their rows and their state.

use super::{Slots, View};
use crate::cuda::Ptr;
use crate::ops::Tensor;
use crate::ops::conv::ConvPool;
use crate::program::{Argument, Frame, Home, Memory, NewStep, Value};

/// The views that a call gives, in the order in which its description takes them from [`Rows::of_host`].
pub const HOST_ROWS: Argument<Views> = Argument::new("rows");
pub type Views = smallvec::SmallVec<[View; 8]>;

/// A row for each token.
#[derive(Clone, Copy)]
pub enum Rows {
    Tensor(Tensor),
    /// One of [`HOST_ROWS`].
    Host(usize),
}

impl Rows {
    pub fn of_host<const COUNT: usize>() -> [Self; COUNT] {
        std::array::from_fn(Self::Host)
    }

    /// A tensor's first columns, in parts of these widths.
    pub fn split<const COUNT: usize>(tensor: Tensor, widths: [usize; COUNT]) -> [Self; COUNT] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            Self::Tensor(tensor.columns(end - width..end))
        })
    }

    pub fn view(self, frame: &Frame) -> View {
        match self {
            Self::Tensor(tensor) => View::packed(frame.get(tensor.values), tensor.stride),
            Self::Host(index) => frame.argument(HOST_ROWS)[index],
        }
    }
}

impl Memory for Rows {
    fn homes(&self) -> Vec<Home> {
        match self {
            Self::Tensor(tensor) => tensor.homes(),
            Self::Host(_) => HOST_ROWS.homes(),
        }
    }
}

/// What a layer keeps in each slot. A call leaves null those that it has no use for.
#[derive(Clone, Copy, Default)]
pub struct Pools {
    pub states: Ptr<u8>,
    pub state_stride: i64,
    /// Of tokens that are pending, or that a commit may replay.
    pub records: Ptr<u8>,
    pub conv: ConvPool,
}

/// A call's sequences, and the pools in which a layer keeps their slots.
#[derive(Clone, Copy)]
pub struct State {
    pub slots: Argument<Slots>,
    /// Not used by a layer of a model.
    pub pools: Argument<Pools>,
    pub of_model: Option<ModelState>,
}

/// A whole model checks its sequences once, and keeps all its layers' states in one pool.
#[derive(Clone, Copy)]
pub struct ModelState {
    /// These take the place of the call's `sources` and `has_state`.
    pub slot_ids: Value<i32>,
    pub has_state: Value<u8>,
    /// The layer's parts of the first slot.
    pub states: Value,
    pub conv: Value,
    /// Without their addresses.
    pub pools: Pools,
}

impl State {
    /// That of an engine for one layer.
    pub const OF_HOST: Self = Self { slots: Argument::new("slots"), pools: Argument::new("pools"), of_model: None };

    pub fn slots(self, frame: &Frame) -> Slots {
        let given = *frame.argument(self.slots);
        self.of_model.map_or(given, |model| Slots {
            sources: frame.ptr(model.slot_ids),
            has_state: frame.ptr(model.has_state),
            ..given
        })
    }

    pub fn pools(self, frame: &Frame) -> Pools {
        let Some(ModelState { states, conv, pools, .. }) = self.of_model else { return *frame.argument(self.pools) };
        Pools { states: frame.ptr(states), conv: ConvPool { base: frame.ptr(conv), ..pools.conv }, ..pools }
    }

    pub fn get(self, frame: &Frame) -> (Slots, Pools) {
        (self.slots(frame), self.pools(frame))
    }
}

/// It stands for the sequences, and not for the pools.
impl Memory for State {
    fn homes(&self) -> Vec<Home> {
        let checked = self.of_model.map(|model| [model.slot_ids.cast(), model.has_state]);
        [self.slots.homes(), checked.homes()].concat()
    }
}

impl NewStep<'_> {
    /// Several kernels look up their slots before they wait.
    pub fn updates(self, state: State) -> Self {
        self.reads_early(state).writes(state.pools).writes(state.of_model.map(|model| model.states))
    }
}

/// Why pending tokens are applied to their states.
#[derive(Clone, Copy)]
pub enum Flush {
    /// For the host, which hears of bad slots.
    Asked,
    /// For the next operation, which reads the source slots and reports their faults itself.
    Sources,
}

impl Flush {
    pub fn slots(self, slots: Slots) -> Slots {
        match self {
            Self::Asked => slots,
            Self::Sources => Slots { offsets: Ptr::default(), status: Ptr::default(), tokens: 0, length: 0, ..slots },
        }
    }
}
