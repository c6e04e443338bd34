//! Checks of what the recurrent families' calls have in common: sequences, slots, strided rows and state pools.

use super::convert::{self, optional_buffer};
use crate::cuda::params::Ptr;
use crate::host::error::{Result, in_range};
use crate::host::memory::{Buffer, Uses};
use crate::host::precision::Precision;
use crate::ops::conv::ConvPool;
use crate::ops::sequences::recurrent::{HOST_ROWS, Pools, State};
use crate::ops::sequences::slots::{Formats, Slots, View};
use crate::program::{Call, Engine};
use std::ffi::c_void;

pub(super) const MOST_TOKENS: usize = 1 << 24;
pub(super) const MOST_SEQUENCES: usize = 1 << 14;
const MOST_SLOTS: usize = 1 << 24;
const LONGEST_STRIDE: usize = 1 << 36;
/// The value of a stride or count that stands for its dense or implied default.
pub(super) const IMPLIED: i64 = -1;

/// An argument with its name, from `named!`.
pub type Named<T> = (&'static str, T);

/// The fields that both families' configs have, as `Formats`.
macro_rules! formats {
    ($config:ident) => {{
        let conv_width = in_range("config.conv_width", $config.conv_width, 2, $crate::ops::conv::LONGEST_CONV)?;
        $crate::ops::sequences::slots::Formats {
            half: convert::half_type($config.precision)?,
            state: $crate::abi::pools::state_precision($config.state_precision)?,
            conv_width,
            conv_columns: conv_width - 1
                + usize::from(convert::flag("config.conv_keeps_width", $config.conv_keeps_width)?),
            conv_state_is_f32: convert::flag("config.conv_state_f32", $config.conv_state_f32)?,
            write_interval: in_range(
                "config.write_interval",
                $config.write_interval,
                1,
                $crate::ops::sequences::slots::LONGEST_WRITE_INTERVAL,
            )?,
            padding: $config.padding_slot,
            capacity: $crate::program::Capacity {
                tokens: in_range("config.max_tokens", $config.max_tokens, 1, $crate::abi::pools::MOST_TOKENS)?,
                sequences: in_range(
                    "config.max_sequences",
                    $config.max_sequences,
                    1,
                    $crate::abi::pools::MOST_SEQUENCES,
                )?,
            },
        }
    }};
}

/// The fields of a call's arguments that describe its sequences, as a `Sequences`.
macro_rules! sequences {
    ($args:ident) => {
        $crate::abi::pools::Sequences {
            count: $args.sequences,
            tokens: $args.tokens,
            offsets: $args.offsets,
            slots: $args.slots,
            destination_slots: $args.destination_slots,
            has_state: $args.has_state,
            slot_count: $args.slot_count,
            status: $args.status,
        }
    };
}

/// The fields that describe the convolution's pool.
macro_rules! conv_pool {
    ($call:ident, $args:ident, $channels:expr) => {{
        let pool = $call.conv_layout($channels, $args.conv_channel_stride, $args.conv_column_stride)?;
        let (slots, stride) = ($call.slots.slot_count as usize, ("args.conv_slot_stride", $args.conv_slot_stride));
        let (base, slot_stride) =
            $call.conv_slots(&pool, $channels, ("args.conv_states", $args.conv_states), stride, slots)?;
        $crate::ops::conv::ConvPool { base, slot_stride, ..pool.including(base, slot_stride) }
    }};
}

pub fn state_precision(value: i32) -> Result<Precision> {
    let precision = convert::precision("config.state_precision", value, &[])?;
    Ok(if precision == Precision::Default { Precision::F32 } else { precision })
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
}

impl Sequences {
    /// No sequence may be longer than `longest`, which has the name of what limits it.
    pub fn check(
        &self,
        uses: &mut Uses,
        [max_tokens, max_sequences]: [usize; 2],
        padding: i32,
        longest: Named<usize>,
    ) -> Result<Slots> {
        let count = in_range("args.sequences, which config.max_sequences bounds,", self.count, 0, max_sequences)?;
        let tokens = in_range("args.tokens, which config.max_tokens bounds,", self.tokens, 0, max_tokens)?;
        let length = if self.offsets.is_null() { tokens / count.max(1) } else { tokens.min(longest.1) };
        ensure!(
            !self.offsets.is_null() || length * count == tokens,
            InvalidArgument,
            "args.tokens is {tokens}, which {count} sequences cannot share equally; give args.offsets"
        );
        ensure!(
            length <= longest.1,
            InvalidArgument,
            "the sequences have {length} tokens each; {} allows {}",
            longest.0,
            longest.1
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
            offsets: uses.optional("args.offsets", self.offsets, count + 1, 4)?,
            sources: uses.optional("args.slots", self.slots, count, 4)?,
            destinations: uses.optional("args.destination_slots", self.destination_slots, count, 4)?,
            has_state: uses.optional("args.has_state", self.has_state, count, 1)?,
            status: uses.optional_output("args.status", self.status, 1, 4)?,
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
        Ok(Self { tokens: 0, offsets: std::ptr::null(), has_state: std::ptr::null(), ..self })
    }

    /// Only the slots that they start from.
    pub fn for_flush(self) -> Self {
        let (offsets, has_state) = (std::ptr::null(), std::ptr::null());
        Self { tokens: 0, offsets, destination_slots: offsets, has_state, ..self }
    }

    /// Each with the same length and the slot of its own number.
    pub fn plain(count: i64, tokens: i64, status: *mut u32) -> Self {
        let (offsets, has_state) = (std::ptr::null(), std::ptr::null());
        Self {
            count,
            tokens,
            offsets,
            slots: offsets,
            destination_slots: offsets,
            has_state,
            slot_count: IMPLIED,
            status,
        }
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
        let (stride, step) = (
            if stride == IMPLIED { dense } else { in_range(name, stride, least, LONGEST_STRIDE)? },
            self.alignment / self.value_bytes,
        );
        ensure!(stride.is_multiple_of(step), InvalidArgument, "{name} is {stride}; it must be a multiple of {step}");
        Ok(stride)
    }
}

/// One call's checked sequences, and the buffers seen so far.
pub struct Checked<'a> {
    pub uses: Uses,
    pub slots: Slots,
    pub pools: Pools,
    /// In the order of the engine's description.
    pub rows: Vec<View>,
    formats: &'a Formats,
}

impl<'a> Checked<'a> {
    pub fn new(mut uses: Uses, formats: &'a Formats, given: Sequences, longest: Named<usize>) -> Result<Self> {
        let most = [formats.capacity.tokens, formats.capacity.sequences];
        let slots = given.check(&mut uses, most, formats.padding, longest)?;
        Ok(Self { uses, slots, pools: Pools::default(), rows: Vec::new(), formats })
    }

    /// A call of these sizes.
    pub fn call<'b>(&self) -> Call<'b> {
        Call::new(self.slots.tokens as usize, self.slots.sequences as usize)
    }

    /// Runs `call` on these sequences, pools and rows.
    ///
    /// # Safety
    /// `call` must give the rest of what its verb needs, in buffers that `uses` has checked, and the calling rules hold.
    pub unsafe fn run<D>(&self, engine: &Engine<D>, call: Call, stream: *mut c_void) -> Result {
        let State { slots, pools } = State::OF_HOST;
        let call = call.with(slots, &self.slots).with(pools, &self.pools).with(HOST_ROWS, &self.rows);
        // SAFETY: the caller's promise. `new` has held the sizes to the capacity.
        unsafe { engine.run(&call, &self.uses, convert::stream(stream)) }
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
        let bytes = convert::buffer::<u8>(name, values.cast(), extent * row.value_bytes, row.alignment)?;
        let bytes = if written { self.uses.write(name, bytes) } else { self.uses.read(name, bytes) };
        Ok(View { base: bytes.into(), token_stride: token_stride as i64, ..view })
    }

    /// A pool of `slots` slots that each span `row`, and its stride.
    ///
    /// Hosts interleave their pools and take snapshots into them, so pools may overlap each other, as inputs may.
    pub fn pool(
        &mut self,
        row: Row,
        (name, values): Named<*mut c_void>,
        stride: Named<i64>,
        slots: usize,
    ) -> Result<(Ptr<u8>, i64)> {
        let stride = row.stride(stride, row.width, row.width)?;
        let extent = slots.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(row.width));
        Ok((
            self.uses.input::<u8>(name, values, extent.saturating_mul(row.value_bytes), row.alignment)?.into(),
            stride as i64,
        ))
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
        self.pools.records = self.uses.optional("args.records", records.cast(), bytes, 16)?;
        Ok(())
    }

    /// One slot of recurrent state.
    pub fn state(&self, values: usize) -> Row {
        Row { width: values, value_bytes: self.formats.state.bytes(), alignment: 16 }
    }

    /// The layout within a slot of convolution state.
    pub fn conv_layout(&self, channels: usize, channel_stride: i64, column_stride: i64) -> Result<ConvPool> {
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
        Ok(ConvPool {
            channel_stride: channel_stride as i64,
            column_stride: column_stride as i64,
            columns: columns as i32,
            is_f32: self.formats.conv_state_is_f32.into(),
            is_packed: (!self.formats.conv_state_is_f32 && channel_stride == 1 && column_stride % 4 == 0).into(),
            ..ConvPool::default()
        })
    }

    pub fn conv_slots(
        &mut self,
        layout: &ConvPool,
        channels: usize,
        values: Named<*mut c_void>,
        stride: Named<i64>,
        slots: usize,
    ) -> Result<(Ptr<u8>, i64)> {
        let last = (channels as i64 - 1) * layout.channel_stride + i64::from(layout.columns - 1) * layout.column_stride;
        self.pool(Row::scalars(last as usize + 1, if layout.is_f32 != 0 { 4 } else { 2 }), values, stride, slots)
    }
}

impl Uses {
    /// An input that may be NULL.
    pub fn if_given<T>(
        &mut self,
        name: &'static str,
        values: *const T,
        len: usize,
        alignment: usize,
    ) -> Result<Option<Buffer<T>>> {
        Ok(optional_buffer(name, values, len, alignment)?.map(|buffer| self.read(name, buffer)))
    }

    /// The same for a kernel's parameters.
    pub fn optional<T>(
        &mut self,
        name: &'static str,
        values: *const T,
        len: usize,
        alignment: usize,
    ) -> Result<Ptr<T>> {
        self.if_given(name, values, len, alignment).map(Ptr::from)
    }

    /// An output that may be NULL.
    pub fn optional_output<T>(
        &mut self,
        name: &'static str,
        values: *mut T,
        len: usize,
        alignment: usize,
    ) -> Result<Ptr<T>> {
        Ok(optional_buffer(name, values, len, alignment)?.map(|buffer| self.write(name, buffer)).into())
    }
}
