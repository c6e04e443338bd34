//! A head in plain f32.

use super::Sequence;
use super::weights::{Layer, add_to};
use crate::mbert::Output;
use crate::mbert::head::{Shortcut, Step};
use crate::ops::linear::matrix::Matrix;

/// Writes the rows of `sequences`, whose token embeddings are `tokens`. Returns whether all are finite.
///
/// # Safety
/// `output.values` must be host memory that nothing else touches, and `weights` must be loaded.
pub unsafe fn run(
    output: &Output,
    weights: &[Vec<Layer>],
    (tokens, hidden): (&[f32], usize),
    sequences: &[Sequence],
    [mut x, mut y]: [&mut [f32]; 2],
) -> bool {
    let Output { head, summary, .. } = *output;
    let rows = head.rows(tokens.len() / hidden, sequences.len());
    if head.is_per_token() {
        x[..tokens.len()].copy_from_slice(tokens);
    } else {
        for (row, sequence) in x.chunks_mut(head.widths[0]).zip(sequences) {
            let own = &tokens[sequence.rows.start * hidden..sequence.rows.end * hidden];
            let parts = row.chunks_mut(hidden).zip(head.poolings_for(summary));
            parts.for_each(|(part, pooling)| pooling.apply(part, own, summary.skip));
        }
    }

    for ((step, layers), widths) in head.steps.iter().zip(weights).zip(head.widths.windows(2)) {
        let (input, out) = (&x[..rows * widths[0]], &mut y[..rows * widths[1]]);
        match step {
            // SAFETY: the caller's promise.
            Step::Dense { activation, shortcut, .. } => unsafe {
                let matrix = Matrix::new(input, [rows, widths[0]], widths[0]);
                layers[0].multiply(out, matrix, false);
                out.iter_mut().for_each(|value| *value = activation.apply(*value));
                match shortcut {
                    Shortcut::None => {}
                    Shortcut::Identity => add_to(out, input),
                    Shortcut::Projected(_) => layers[1].multiply(out, matrix, true),
                }
            },
            // SAFETY: the caller's promise.
            Step::LayerNorm { epsilon, .. } => unsafe { layers[0].normalise(out, input, *epsilon) },
            Step::Normalise => {
                let pairs = out.chunks_mut(widths[0]).zip(input.chunks(widths[0]));
                pairs.for_each(|(out, row)| divide_by_length(out, row, widths[0]));
            }
        }
        std::mem::swap(&mut x, &mut y);
    }

    // SAFETY: the caller's promise.
    let (values, mut results, mut finite) = (unsafe { output.values.as_mut_slice() }, x.chunks(head.width()), true);
    for sequence in sequences {
        let places = if head.is_per_token() { sequence.tokens.clone() } else { sequence.index..sequence.index + 1 };
        for (place, row) in places.zip(&mut results) {
            let out = &mut values[place * summary.dimension..][..summary.dimension];
            if sequence.tokens.is_empty() {
                out.fill(0.0);
            } else {
                divide_by_length(out, row, summary.measured);
            }
            finite &= out.iter().all(|value| value.is_finite());
        }
    }
    finite
}

/// The start of `row`, over the length of its first `measured` values if there are any.
fn divide_by_length(out: &mut [f32], row: &[f32], measured: usize) {
    let length = row[..measured].iter().map(|value| value * value).sum::<f32>().sqrt();
    // An overflowed length must not pass as a row of zeros.
    let divisor = if measured == 0 {
        1.0
    } else if length.is_finite() {
        length.max(1e-12)
    } else {
        f32::NAN
    };
    out.iter_mut().zip(row).for_each(|(out, value)| *out = value / divisor);
}
