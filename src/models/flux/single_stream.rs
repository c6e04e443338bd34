//! The single-stream block of FLUX.1, over the host's weights. One engine therefore serves every block of a model.

use crate::host::Result;
use crate::ops::attention::Heads;
use crate::ops::linear::Modulated;
use crate::ops::linear::lent::{Block, HEAD, HeadNorms, HostMatrix, Joined, LentMatrix};
use crate::ops::{HalfType, Operand, Per, Tensor};
use crate::program::{Argument, Builder, Capacity, Description, Value};

pub const X: Value = Value::of_host("x");
pub const VEC: Value = Value::of_host("vec");
pub const OUT: Value = Value::of_host("out");
pub const NORMS: HeadNorms =
    HeadNorms { gains: [Value::of_host("query norm"), Value::of_host("key norm")], table: Value::of_host("positions") };
pub const MATRICES: [Argument<HostMatrix>; 3] =
    [Argument::new("modulation"), Argument::new("linear1"), Argument::new("linear2")];
/// A call may have the two large matrices made first, by rounding these to FP8.
pub const UNROUNDED: [Argument<HostMatrix>; 2] = [Argument::new("wide linear1"), Argument::new("wide linear2")];
/// A host that attends by itself has the block in two calls. The first writes q, k and v, and the second reads
/// attention's result. The MLP's values and the gate pass from one to the other.
pub const QKV: [Value; 3] = [Value::of_host("q"), Value::of_host("k"), Value::of_host("v")];
pub const ATTENDED: Value = Value::of_host("attended");
pub const MLP: Value = Value::of_host("mlp");
pub const GATE: Value = Value::of_host("gate");

pub const FLUX1: Block = Block {
    hidden: 3072,
    mlp: 12288,
    half: HalfType::Bf16,
    dll_types: false,
    widen_fp8: false,
    inverse_epsilon: 1_000_000,
};

pub struct SingleStream {
    pub block: Block,
    pub capacity: Capacity,
    pub attention_8bit: bool,
}

impl Description for SingleStream {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self, b: &mut Builder) -> Result {
        let (Block { hidden, mlp, half, dll_types, .. }, [modulation, linear1, linear2]) =
            (self.block, self.matrices());
        let rows = |values, per, width| Tensor::dense(values, per, width, Operand::Half(half));
        let [x, vec, out] = [(X, Per::Token), (VEC, Per::Sequence), (OUT, Per::Token)]
            .map(|(values, per)| Tensor::dense(values, per, hidden, Operand::Half(HalfType::Bf16)));
        let heads = Heads { count: hidden / HEAD, size: HEAD, window: None };

        if !dll_types {
            b.round_to_fp8(UNROUNDED[0], linear1);
            b.round_to_fp8(UNROUNDED[1], linear2);
        }
        b.when(
            |call| !call.has(MLP),
            |b| {
                let (shift_scale, joined) =
                    (b.shift_and_scale(vec, modulation, None), b.side_by_side([linear1, linear2]));
                let qkv = b.linear(x, linear1).after_norm(Modulated(shift_scale)).heads_and_gelu(NORMS, &joined);
                if self.attention_8bit {
                    b.attention_8bit(qkv, heads, &joined)
                } else {
                    b.attention(qkv, heads, &joined)
                }
                let gate = b.gate(vec, modulation);
                b.linear(Joined::Own(joined), linear2).gated_add(x, gate, out);
            },
        );
        if dll_types {
            let gate = rows(GATE, Per::Sequence, hidden);
            b.when(
                |call| call.has(QKV[0]),
                |b| {
                    let shift_scale = b.shift_and_scale(vec, modulation, Some(gate));
                    b.linear(x, linear1).after_norm(Modulated(shift_scale)).heads_for_host(NORMS, QKV, MLP);
                },
            );
            let joined =
                Joined::FromHost { attended: rows(ATTENDED, Per::Token, hidden), mlp: rows(MLP, Per::Token, mlp) };
            b.when(|call| call.has(ATTENDED), |b| b.linear(joined, linear2).gated_add(x, gate, out));
        }
        Ok(())
    }
}

impl SingleStream {
    /// As [`MATRICES`] lists them.
    pub fn matrices(&self) -> [LentMatrix; 3] {
        let Block { hidden, mlp, .. } = self.block;
        let shapes = [[3 * hidden, hidden], [3 * hidden + mlp, hidden], [hidden, hidden + mlp]];
        [0, 1, 2].map(|index| LentMatrix { given: MATRICES[index], shape: shapes[index], block: self.block })
    }
}
