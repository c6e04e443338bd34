//! The end of the stream in plain f32.

use super::{Output, Pooling};
use crate::host::Fault;
use crate::ops::norm::{self, LayerNorm};
use crate::ops::sequences::{Packed, Sequence, report};
use crate::ops::{Per, Tensor};
use crate::program::{Builder, Frame};

impl Pooling {
    /// `tokens` holds rows as long as `out`, of which the first `skip` are left out. None left gives zeros, except that
    /// CLS then falls back on the first, as sentence-transformers does.
    fn apply(self, out: &mut [f32], tokens: &[f32], skip: usize) {
        let length = tokens.len() / out.len();
        let skip = if self == Self::Cls && skip >= length { 0 } else { skip };
        let n = length.saturating_sub(skip) as f32;
        out.fill(0.0);
        for (position, row) in tokens.chunks(out.len()).enumerate().skip(skip) {
            let weight = match self {
                Self::Cls => f32::from(position == skip),
                Self::Last => f32::from(position + 1 == length),
                Self::Checkpoint | Self::Mean => 1.0 / n,
                Self::MeanSqrtLength => 1.0 / n.sqrt(),
                Self::WeightedMean => (position + 1) as f32 / (0.5 * n * (length + skip + 1) as f32),
                Self::Max => 1.0,
            };
            for (out, &value) in out.iter_mut().zip(row) {
                *out = if self == Self::Max && position > skip { out.max(value) } else { *out + weight * value };
            }
        }
    }
}

/// Has `work` do each good sequence, which it gets with its number. It returns whether its results are finite.
///
/// # Safety
/// The step must read `packed`, on the CPU.
unsafe fn each_sequence(frame: &Frame, packed: Packed, mut work: impl FnMut(usize, &Sequence) -> bool) {
    // SAFETY: the caller's promise, and the frame's for the status word.
    unsafe {
        let good = packed.sequences(frame).as_slice().iter().enumerate().filter(|(_, sequence)| sequence.is_good());
        if good.filter(|&(index, sequence)| !work(index, sequence)).count() > 0 {
            report(frame.ptr(packed.batch.status), Fault::NonFinite as u32);
        }
    }
}

fn rows_of<'a>(values: &'a [f32], width: usize, sequence: &Sequence) -> &'a [f32] {
    &values[sequence.tokens().start * width..sequence.tokens().end * width]
}

pub fn final_norm(b: &mut Builder, h: Tensor, norm: &LayerNorm, packed: Packed) -> Tensor {
    norm::cpu::layer_norm(b, h, norm, h);
    b.step().reads(h).reads(packed).compute(move |frame| {
        // SAFETY: the frame's promise; only the status word is written.
        unsafe {
            let values = h.slice(frame);
            each_sequence(frame, packed, |_, sequence| {
                rows_of(values, h.width, sequence).iter().all(|x| x.is_finite())
            });
        }
    });
    h
}

/// Only the rows of good sequences.
pub fn copy(b: &mut Builder, tokens: Tensor, packed: Packed, out: Tensor) {
    b.step().reads(tokens).reads(packed).writes(out).compute(move |frame| {
        // SAFETY: the frame's promise, for two different values.
        unsafe {
            let (values, rows) = (tokens.slice(frame), out.slice_mut::<f32>(frame));
            each_sequence(frame, packed, |_, sequence| {
                for (token, row) in sequence.tokens().zip(rows_of(values, tokens.width, sequence).chunks(out.width)) {
                    rows[token * out.stride..][..out.width].copy_from_slice(row);
                }
                true
            });
        }
    });
}

pub fn pool(b: &mut Builder, tokens: Tensor, packed: Packed, (poolings, output): (Vec<Pooling>, Output), out: Tensor) {
    b.step().reads(tokens).reads(packed).writes(out).compute(move |frame| {
        let summary = frame.argument(output.summary);
        // SAFETY: the frame's promise, for two different values.
        unsafe {
            let (values, rows) = (tokens.slice(frame), out.slice_mut::<f32>(frame));
            rows.fill(0.0);
            each_sequence(frame, packed, |index, sequence| {
                for (part, &own) in rows[index * out.stride..].chunks_mut(tokens.width).zip(&poolings) {
                    summary.in_place_of(own).apply(part, rows_of(values, tokens.width, sequence), summary.skip);
                }
                true
            });
        }
    });
}

pub fn write_rows(b: &mut Builder, x: Tensor, packed: Packed, output: Output) {
    b.step().reads(x).reads(packed).writes(output.values).compute(move |frame| {
        let summary = frame.argument(output.summary);
        // SAFETY: the frame's promise; the host's buffer is apart from the workspace.
        unsafe {
            let (rows, values) = (x.slice::<f32>(frame), frame.get(output.values).as_mut_slice());
            each_sequence(frame, packed, |index, sequence| {
                let mut finite = true;
                for place in if x.per == Per::Token { sequence.tokens() } else { index..index + 1 } {
                    let (row, out) = (&rows[place * x.stride..], &mut values[place * summary.dimension..]);
                    let length = if summary.measured > 0 { norm::cpu::length(&row[..summary.measured]) } else { 1.0 };
                    for (out, value) in out[..summary.dimension].iter_mut().zip(row) {
                        *out = if sequence.tokens().is_empty() { 0.0 } else { value / length };
                        finite &= out.is_finite();
                    }
                }
                finite
            });
        }
    });
}
