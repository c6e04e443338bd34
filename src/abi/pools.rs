//! Checks of what the recurrent families' calls have in common: sequences, slots, strided rows and state pools.

use super::buffers::{Pointer, buffer};
use super::convert::Named;
use crate::cuda::{Ptr, Stream};
use crate::host::{Result, Uses, in_range};
use crate::ops::conv::ConvPool;
use crate::ops::sequences::{Formats, HOST_ROWS, Pools, Slots, State, View, Views};
use crate::program::{Call, Capacity, Engine};
use std::ffi::c_void;
use std::ptr::null;

const MOST_TOKENS: usize = 1 << 24;
const MOST_SEQUENCES: usize = 1 << 14;
pub(super) const MOST_SLOTS: usize = 1 << 24;
const LONGEST_STRIDE: usize = 1 << 36;
/// The value of a stride or count that stands for its dense or implied default.
pub(super) const IMPLIED: i64 = -1;

/// A `c_struct!` that starts as the configs of Gated DeltaNet and Mamba-2 do.
macro_rules! layer_config {
    ($(#[$doc:meta])* struct $name:ident filled by $init:ident($argument:ident) { $($own:tt)* }) => {
        c_struct! {
            $(#[$doc])*
            struct $name filled by $init($argument) {
                /// An `inlay_device_kind`. No default.
                device: i32,
                /// The GPU whose primary context is used when there is no other. Default: 0.
                device_index: i32,
                /// A `CUcontext`. Default: NULL, for the current one, else the primary one.
                context: *mut c_void,
                /// Default: NULL, for default settings.
                runtime: *const inlay_runtime,
                /// The most tokens in one call, up to 16,777,216. Default: 8,192.
                max_tokens: i64 = 8192,
                /// The most sequences in one call, up to 16,384. Default: 64.
                max_sequences: i64 = 64,
                /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
                max_shared_bytes: i64 = i64::MAX,
                /// The most threads for CPU work and compiling, counting the caller's. Default: 16.
                max_threads: i32 = 16,
                /// 1 stays within what every supported GPU has. Default: 0.
                portable: i32,
                /// An `inlay_precision`, BF16 (the default) or F16: the type of every buffer that a comment calls
                /// 16-bit.
                precision: i32,
                /// An `inlay_precision`: the type of the recurrent states. Default: F32.
                state_precision: i32,
                /// From 2 to 8. Default: 4.
                conv_width: i32 = 4,
                /// 1 keeps `conv_width` columns of convolution state, as transformers does. Default: 0, for one fewer.
                conv_keeps_width: i32,
                /// 1 keeps the convolution state in f32. Default: 0, for 16 bits, which loses nothing.
                conv_state_f32: i32,
                /// The slot that marks a sequence as padding, of which nothing is read or written. Default: -1.
                padding_slot: i32 = -1,
                $($own)*
            }
        }

        fn formats(config: &$name) -> Result<Formats> {
            let conv_width = in_range("config.conv_width", config.conv_width, 2, LONGEST_CONV)?;
            let state = convert::precision(named!(config.state_precision), &[])?;
            Ok(Formats {
                half: convert::half_type(config.precision)?,
                is_wide: false,
                state: if state == Precision::Default { Precision::F32 } else { state },
                conv_width,
                conv_columns: conv_width - 1 + usize::from(flag(named!(config.conv_keeps_width))?),
                conv_state_is_f32: flag(named!(config.conv_state_f32))?,
                write_interval: in_range("config.write_interval", config.write_interval, 1, LONGEST_WRITE_INTERVAL)?,
                padding: config.padding_slot,
                capacity: capacity(config.max_tokens, config.max_sequences)?,
            })
        }
    };
}

/// A `c_struct!` that starts with a call's sequences.
macro_rules! sequence_args {
    ($(#[$doc:meta])* struct $name:ident filled by $init:ident($argument:ident) { $($own:tt)* }) => {
        c_struct! {
            $(#[$doc])*
            struct $name filled by $init($argument) {
                /// At most `max_sequences`.
                sequences: i64,
                /// The rows of each buffer; at most `max_tokens`.
                tokens: i64,
                /// `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
                /// Default: NULL, for sequences that share the rows equally.
                offsets: *const i32,
                /// `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
                slots: *const i32,
                /// `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
                /// call. Default: NULL, for `slots`.
                destination_slots: *const i32,
                /// `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
                has_state: *const u8,
                /// How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
                /// NULL.
                slot_count: i64 = IMPLIED,
                /// One word that gains `inlay_fault` bits, or NULL.
                status: *mut u32,
                $($own)*
            }
        }

        impl $name {
            fn sequences(&self) -> Sequences {
                let &Self { tokens, offsets, slots, destination_slots, has_state, slot_count, status, .. } = self;
                let plain = Sequences::plain(self.sequences, tokens, status);
                Sequences { offsets, slots, destination_slots, has_state, slot_count, ..plain }
            }
        }
    };
}

/// Has a [`Checked`] take the fields that describe the convolution's pool.
macro_rules! conv_pool {
    ($checked:ident, $args:ident, $channels:expr) => {{
        let strides = [$args.conv_slot_stride, $args.conv_channel_stride, $args.conv_column_stride];
        $checked.conv_states($channels, $args.conv_states, strides)?
    }};
}

pub fn capacity(tokens: i64, sequences: i64) -> Result<Capacity> {
    Ok(Capacity {
        tokens: in_range("config.max_tokens", tokens, 1, MOST_TOKENS)?,
        sequences: in_range("config.max_sequences", sequences, 1, MOST_SEQUENCES)?,
    })
}

pub struct Sequences {
    pub count: i64,
    pub tokens: i64,
    pub offsets: *const i32,
    pub slots: *const i32,
    pub destination_slots: *const i32,
    pub has_state: *const u8,
    pub slot_count: i64,
    pub status: *mut u32,
    /// The most tokens of one, with the name of what limits them.
    pub longest: Named<usize>,
}

impl Sequences {
    pub fn check(&self, uses: &mut Uses, most: Capacity, padding: i32) -> Result<Slots> {
        let (limit, longest) = self.longest;
        let count = in_range("args.sequences, which config.max_sequences bounds,", self.count, 0, most.sequences)?;
        let tokens = in_range("args.tokens, which config.max_tokens bounds,", self.tokens, 0, most.tokens)?;
        let length = if self.offsets.is_null() { tokens / count.max(1) } else { tokens.min(longest) };
        ensure!(
            !self.offsets.is_null() || length * count == tokens,
            InvalidArgument,
            "args.tokens is {tokens}, which {count} sequences cannot share equally; give args.offsets"
        );
        ensure!(
            length <= longest,
            InvalidArgument,
            "the sequences have {length} tokens each; {limit} allows {longest}"
        );
        let implied = self.slot_count == IMPLIED;
        ensure!(
            !implied || (self.slots.is_null() && self.destination_slots.is_null()),
            InvalidArgument,
            "args.slot_count is not set, but slots are given; set it to the number of slots in the pools"
        );
        let least = if self.slots.is_null() { count } else { 1 };
        let slot_count = if implied { count } else { in_range("args.slot_count", self.slot_count, least, MOST_SLOTS)? };
        Ok(Slots {
            offsets: uses.optional_input(("args.offsets", self.offsets), count + 1, 4)?.into(),
            sources: uses.optional_input(("args.slots", self.slots), count, 4)?.into(),
            destinations: uses.optional_input(("args.destination_slots", self.destination_slots), count, 4)?.into(),
            has_state: uses.optional_input(("args.has_state", self.has_state), count, 1)?.into(),
            status: uses.optional_output(("args.status", self.status), 1, 4)?.into(),
            sequences: count as i32,
            tokens: tokens as i32,
            length: length as i32,
            slot_count: slot_count as i32,
            padding,
        })
    }

    /// Only their slots, for a reset or, with destinations, a copy.
    pub fn for_copy(self, from_zeros: bool) -> Result<Self> {
        ensure!(
            from_zeros == self.destination_slots.is_null(),
            InvalidArgument,
            "a copy needs args.destination_slots, and a reset takes none"
        );
        Ok(Self { tokens: 0, offsets: null(), has_state: null(), ..self })
    }

    /// Only the slots that they start from.
    pub fn for_flush(self) -> Self {
        Self { tokens: 0, offsets: null(), destination_slots: null(), has_state: null(), ..self }
    }

    /// Each with the same length and the slot of its own number.
    pub fn plain(count: i64, tokens: i64, status: *mut u32) -> Self {
        let ([offsets, slots, destination_slots], has_state, longest) = ([null(); 3], null(), ("", usize::MAX));
        Self { count, tokens, offsets, slots, destination_slots, has_state, slot_count: IMPLIED, status, longest }
    }
}

/// A token's values in one buffer.
#[derive(Clone, Copy)]
pub struct Row {
    pub width: usize,
    pub value_bytes: usize,
    /// In bytes, of the buffer and of its strides.
    pub alignment: usize,
}

impl Row {
    /// 16-bit values that kernels move eight at a time.
    pub fn halves(width: usize) -> Self {
        Self { width, value_bytes: 2, alignment: 16 }
    }

    /// Values that kernels take one by one.
    pub fn scalars(width: usize, value_bytes: usize) -> Self {
        Self { width, value_bytes, alignment: value_bytes }
    }

    /// A stride of at least `least` values, by default `dense`.
    fn stride(self, (name, stride): Named<i64>, least: usize, dense: usize) -> Result<usize> {
        let stride = if stride == IMPLIED { dense } else { in_range(name, stride, least, LONGEST_STRIDE)? };
        let step = self.alignment / self.value_bytes;
        ensure!(stride.is_multiple_of(step), InvalidArgument, "{name} is {stride}; it must be a multiple of {step}");
        Ok(stride)
    }
}

/// Its start, and the values between its slots.
type Pool = (Ptr<u8>, i64);

/// One call's checked sequences, and the buffers seen so far.
pub struct Checked {
    pub uses: Uses,
    pub slots: Slots,
    pub pools: Pools,
    /// In the order of the engine's description.
    pub rows: Views,
    formats: Formats,
}

impl Checked {
    pub fn new(mut uses: Uses, formats: Formats, given: Sequences) -> Result<Self> {
        let slots = given.check(&mut uses, formats.capacity, formats.padding)?;
        Ok(Self { uses, slots, pools: Pools::default(), rows: Views::new(), formats })
    }

    /// A call of these sizes.
    pub fn call<'a>(&self) -> Call<'a> {
        Call::new(self.slots.tokens as usize, self.slots.sequences as usize)
    }

    /// Runs `call` on these sequences, pools and rows.
    ///
    /// # Safety
    /// `call` must give the rest of what its verb needs, in buffers that `uses` has checked, and the calling rules hold.
    pub unsafe fn run<D>(&self, engine: &Engine<D>, call: Call, stream: Stream) -> Result {
        let State { slots, pools, .. } = State::OF_HOST;
        let call = call.with(slots, &self.slots).with(pools, &self.pools).with(HOST_ROWS, &self.rows);
        // SAFETY: the caller's promise. `new` has held the sizes to the capacity.
        unsafe { engine.run(&call, &self.uses, stream) }
    }

    /// Rows of sequences that lie one after another.
    pub fn input(&mut self, row: Row, values: Named<*const c_void>, stride: Named<i64>) -> Result<View> {
        self.view(row, values, [stride, ("", IMPLIED)], false)
    }

    pub fn output(&mut self, row: Row, (name, values): Named<*mut c_void>, stride: Named<i64>) -> Result<View> {
        self.view(row, (name, values), [stride, ("", IMPLIED)], true)
    }

    /// Rows with the given strides between tokens and between sequences.
    pub fn view(
        &mut self,
        row: Row,
        (name, values): Named<*const c_void>,
        [tokens, sequences]: [Named<i64>; 2],
        written: bool,
    ) -> Result<View> {
        let (count, length) = (self.slots.sequences as usize, self.slots.length as usize);
        let token_stride = row.stride(tokens, row.width, row.width)?;
        let span = |rows: usize, stride: usize| rows.checked_sub(1).map_or(0, |last| last * stride + row.width);
        let (mut view, mut extent) = (View::default(), span(self.slots.tokens as usize, token_stride));
        if sequences.1 == IMPLIED {
            view.start_stride = token_stride as i64;
        } else {
            let (stride_name, stride) = (sequences.0, row.stride(sequences, if written { row.width } else { 0 }, 0)?);
            ensure!(
                self.slots.offsets.is_null(),
                InvalidArgument,
                "{stride_name} is set, but so is args.offsets; give one"
            );
            let apart = count <= 1
                || length <= 1
                || stride >= span(length, token_stride)
                || token_stride >= span(count, stride);
            ensure!(
                apart || !written,
                InvalidArgument,
                "{stride_name} is {stride}, so the rows of {name} overlap; make it larger"
            );
            view.sequence_stride = stride as i64;
            extent = if extent == 0 { 0 } else { (count - 1) * stride + span(length, token_stride) };
        }
        let bytes = buffer::<u8>((name, values), extent * row.value_bytes, row.alignment)?;
        let bytes = if written { self.uses.write(name, bytes) } else { self.uses.read(name, bytes) };
        Ok(View { base: bytes.into(), token_stride: token_stride as i64, ..view })
    }

    /// A pool of `slots` slots that each span `row`.
    ///
    /// Hosts interleave their pools and take snapshots into them, so pools may overlap each other, as inputs may.
    pub fn pool(&mut self, row: Row, values: Named<impl Pointer>, stride: Named<i64>, slots: usize) -> Result<Pool> {
        let stride = row.stride(stride, row.width, row.width)?;
        let extent = slots.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(row.width));
        Ok((self.uses.input(values, extent.saturating_mul(row.value_bytes), row.alignment)?.into(), stride as i64))
    }

    /// Takes the pool of recurrent states, with `values` in each slot.
    pub fn states(&mut self, values: usize, states: Named<*mut c_void>, stride: Named<i64>) -> Result {
        (self.pools.states, self.pools.state_stride) =
            self.pool(self.state(values), states, stride, self.slots.slot_count as usize)?;
        Ok(())
    }

    /// Takes the pool's records, of `slot_bytes` for each slot. They may be NULL unless the config relies on them.
    pub fn records(&mut self, records: *mut c_void, slot_bytes: usize, size_query: &str) -> Result {
        let (interval, bytes) = (self.formats.write_interval, self.slots.slot_count as usize * slot_bytes);
        ensure!(
            interval == 1 || bytes == 0 || !records.is_null(),
            InvalidArgument,
            "args.records is NULL, but config.write_interval is {interval}; give each slot {size_query} bytes"
        );
        self.pools.records = self.uses.optional_input(("args.records", records), bytes, 16)?.into();
        Ok(())
    }

    /// One slot of recurrent state.
    pub fn state(&self, values: usize) -> Row {
        Row { width: values, value_bytes: self.formats.state.bytes(), alignment: 16 }
    }

    /// Takes the pool of convolution states, with the strides between its slots, channels and columns.
    pub fn conv_states(&mut self, channels: usize, values: *mut c_void, strides: [i64; 3]) -> Result {
        let [slot_stride, channel_stride, column_stride] = strides;
        let (columns, any) = (self.formats.conv_columns, Row::scalars(1, 2));
        let channel_stride =
            any.stride(("args.conv_channel_stride", channel_stride), 1, if column_stride == 1 { columns } else { 1 })?;
        let column_stride =
            any.stride(("args.conv_column_stride", column_stride), 1, if channel_stride == 1 { channels } else { 1 })?;
        ensure!(
            channel_stride > (columns - 1) * column_stride || column_stride > (channels - 1) * channel_stride,
            InvalidArgument,
            "args.conv_channel_stride is {channel_stride} and args.conv_column_stride {column_stride}, so {channels} \
             channels of {columns} columns overlap; make one of them larger"
        );
        self.pools.conv = ConvPool {
            channel_stride: channel_stride as i64,
            column_stride: column_stride as i64,
            columns: columns as i32,
            is_f32: self.formats.conv_state_is_f32.into(),
            is_packed: (!self.formats.conv_state_is_f32 && channel_stride == 1 && column_stride % 4 == 0).into(),
            ..ConvPool::default()
        };
        let (values, stride) = (("args.conv_states", values), ("args.conv_slot_stride", slot_stride));
        (self.pools.conv.base, self.pools.conv.slot_stride) =
            self.conv_slots(channels, values, stride, self.slots.slot_count as usize)?;
        Ok(())
    }

    /// Another pool with that layout.
    pub fn conv_slots(
        &mut self,
        channels: usize,
        values: Named<*mut c_void>,
        stride: Named<i64>,
        slots: usize,
    ) -> Result<Pool> {
        let layout = self.pools.conv;
        let last = (channels as i64 - 1) * layout.channel_stride + i64::from(layout.columns - 1) * layout.column_stride;
        let slot = Row::scalars(last as usize + 1, if layout.is_f32 != 0 { 4 } else { 2 });
        self.pool(slot, values, stride, slots)
            .inspect(|&(base, stride)| self.pools.conv = layout.including(base, stride))
    }
}
