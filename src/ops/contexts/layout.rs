//! What a slot holds, and where.

use crate::host::ALIGNMENT;

/// A slot starts with its length in tokens, an i32. With a length of zero, nothing else in it is ever read. The ids of
/// its tokens follow the header, as i32.
pub const HEADER_BYTES: usize = ALIGNMENT;

/// After the ids come each recurrent layer's state and convolution state, any hidden state, and then the KV cache. That
/// is made of tracks, each with one head's keys or values for every position. Whatever lies past the slot's length is
/// garbage.
#[derive(Clone, Copy, Default)]
pub struct SlotLayout {
    /// The most tokens in a slot.
    pub context: usize,
    pub recurrent_layers: usize,
    /// Of one layer, in f32.
    pub state_values: usize,
    /// Of one layer: `[columns][channels]`.
    pub conv_values: usize,
    /// Of the last token's hidden state, in f32, which only a multi-token head needs. That is then the last of the
    /// attention layers, and holds one position less.
    pub hidden_values: usize,
    pub attention_layers: usize,
    pub kv_heads: usize,
    /// The values of one position in a track.
    pub head_size: usize,
    /// Of a value in a track or a convolution state: 4 on the CPU, and 2 on CUDA, in the model's 16-bit type.
    pub value_bytes: usize,
}

impl SlotLayout {
    fn recurrent_bytes(&self) -> [usize; 2] {
        [self.state_values * size_of::<f32>(), self.conv_values * self.value_bytes]
            .map(|bytes| bytes.next_multiple_of(ALIGNMENT))
    }

    /// The offset of a recurrent layer's state. Each kind of layer is counted apart.
    pub fn state(&self, layer: usize) -> usize {
        let ids = (self.context * size_of::<i32>()).next_multiple_of(ALIGNMENT);
        HEADER_BYTES + ids + layer * self.recurrent_bytes().iter().sum::<usize>()
    }

    pub fn conv(&self, layer: usize) -> usize {
        self.state(layer) + self.recurrent_bytes()[0]
    }

    pub fn hidden_state(&self) -> usize {
        self.state(self.recurrent_layers)
    }

    /// From one track to the next. A track has room up to a multiple of 128 positions, so that tiles can be read whole.
    pub fn track_bytes(&self) -> usize {
        self.context.next_multiple_of(128) * self.head_size * self.value_bytes
    }

    /// The offset of an attention layer's cache: a track of keys for each head, then one of values for each.
    pub fn cache(&self, layer: usize) -> usize {
        let hidden_bytes = (self.hidden_values * size_of::<f32>()).next_multiple_of(ALIGNMENT);
        self.hidden_state() + hidden_bytes + layer * 2 * self.kv_heads * self.track_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.cache(self.attention_layers)
    }
}
