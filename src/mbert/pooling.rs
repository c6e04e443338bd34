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

/// What follows the encoder.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// Never [`Pooling::Checkpoint`].
    pub pooling: Pooling,
    pub normalise: bool,
}

impl Summary {
    /// `tokens` holds rows as long as `out`. No rows give zeros.
    pub fn apply(self, out: &mut [f32], tokens: &[f32]) {
        let length = tokens.len() / out.len();
        let n = length as f32;
        out.fill(0.0);
        for (position, row) in tokens.chunks(out.len()).enumerate() {
            let weight = match self.pooling {
                Pooling::Cls => f32::from(position == 0),
                Pooling::Last => f32::from(position + 1 == length),
                Pooling::Checkpoint | Pooling::Mean => 1.0 / n,
                Pooling::MeanSqrtLength => 1.0 / n.sqrt(),
                Pooling::WeightedMean => (position + 1) as f32 / (0.5 * n * (n + 1.0)),
                Pooling::Max => 1.0,
            };
            for (out, &value) in out.iter_mut().zip(row) {
                *out =
                    if self.pooling == Pooling::Max && position > 0 { out.max(value) } else { *out + weight * value };
            }
        }
        if self.normalise {
            let norm = out.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
            out.iter_mut().for_each(|value| *value /= norm);
        }
    }
}
