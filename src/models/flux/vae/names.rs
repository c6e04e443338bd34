//! What the two naming schemes call the modules under `decoder.`, where they differ.

pub struct Names {
    pub middle: [&'static str; 2],
    pub attention: &'static str,
    pub attention_norm: &'static str,
    /// q, k, v and the output's.
    pub projections: [&'static str; 4],
    /// 4 where those are convolutions of 1 × 1.
    pub projection_axes: usize,
    stages: &'static str,
    counts_stages_down: bool,
    pub blocks: &'static str,
    pub shortcut: &'static str,
    pub upsampler: &'static str,
    pub last_norm: &'static str,
}

pub const BFL: Names = Names {
    middle: ["mid.block_1", "mid.block_2"],
    attention: "mid.attn_1",
    attention_norm: "norm",
    projections: ["q", "k", "v", "proj_out"],
    projection_axes: 4,
    stages: "up",
    counts_stages_down: true,
    blocks: "block",
    shortcut: "nin_shortcut",
    upsampler: "upsample.conv",
    last_norm: "norm_out",
};

pub const DIFFUSERS: Names = Names {
    middle: ["mid_block.resnets.0", "mid_block.resnets.1"],
    attention: "mid_block.attentions.0",
    attention_norm: "group_norm",
    projections: ["to_q", "to_k", "to_v", "to_out.0"],
    projection_axes: 2,
    stages: "up_blocks",
    counts_stages_down: false,
    blocks: "resnets",
    shortcut: "conv_shortcut",
    upsampler: "upsamplers.0.conv",
    last_norm: "conv_norm_out",
};

impl Names {
    /// `index` is its place in running order, among `count`.
    pub fn stage(&self, index: usize, count: usize) -> String {
        format!("{}.{}", self.stages, if self.counts_stages_down { count - 1 - index } else { index })
    }
}
