//! From a sequence's token embeddings to one vector.

/// How the n token embeddings of a sequence, special tokens and prompt included, become one vector.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// As the checkpoint says; the mean if it does not.
    Checkpoint = 0,
    /// The first token.
    Cls = 1,
    Mean = 2,
    /// The largest value of each channel.
    Max = 3,
    /// The sum over the square root of n.
    MeanSqrtLength = 4,
    /// The mean with weights 1 to n.
    WeightedMean = 5,
    /// The last token.
    Last = 6,
}

impl Pooling {
    /// `tokens` holds rows as long as `out`, of which the first `skip` are left out. None left gives zeros, except that
    /// CLS then falls back on the first, as sentence-transformers does.
    pub fn apply(self, out: &mut [f32], tokens: &[f32], skip: usize) {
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
