//! `mbert_`: the engine and its forward pass.

use super::model::mbert_model;
use crate::abi::convert;
use crate::abi::handles;
use crate::abi::inlay::library::inlay_runtime;
use crate::cuda::Stream;
use crate::host::{Result, in_range};
use crate::jobs::modernbert::{Engine, Settings};
use crate::models::modernbert::{Head, OFFSETS, OUTPUTS, STATUS, TOKEN_EMBEDDINGS, TOKEN_IDS, Task};
use crate::ops::pool::{Pooling, Summary};
use crate::program::{Call, Capacity};

/// The most tokens, and the most sequences, of an engine.
const LARGEST_CAPACITY: usize = 1 << 24;

handle! {
    /// Runs a model within fixed capacities. One call at a time.
    mbert_engine(engine) = Engine
}

c_struct! {
    struct mbert_config filled by mbert_config_init(config) {
        /// Gives the device, the context and the precision. No default.
        model: *const mbert_model,
        /// Default: NULL, for default settings.
        runtime: *const inlay_runtime,
        /// The most tokens in one forward pass, up to 16,777,216. Default: 16,384.
        max_tokens: i64 = 16384,
        /// The most sequences in one forward pass, up to 16,777,216. Default: 1,024.
        max_sequences: i64 = 1024,
        /// The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
        max_shared_bytes: i64 = i64::MAX,
        /// The most threads for CPU work, tokenising and compiling, counting the caller's. Default: 16.
        max_threads: i32 = 16,
        /// 1 uses only the kernels that run on every supported GPU. Default: 0.
        portable: i32,
    }
}

c_struct! {
    /// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
    /// workspace, and must last until the work is done.
    struct mbert_forward_args filled by mbert_forward_args_init(args) {
        /// `[tokens]`: all sequences one after another, with their special tokens and without padding.
        token_ids: *const i32,
        /// `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A sequence may be
        /// empty, and the last may end before `tokens`, so a captured call can be replayed on a smaller batch.
        offsets: *const i64,
        /// At most `max_tokens`.
        tokens: i64,
        /// At most `max_sequences`.
        sequences: i64,
        /// Receives `[tokens][hidden_size]`; aligned to 16, or NULL. Rows of no sequence are left as they were.
        token_embeddings: *mut f32,
        /// Receives `[sequences][dimension]`; aligned to 16, or NULL. An empty sequence gives zeros.
        pooled: *mut f32,
        /// One word that gains `inlay_fault` bits, or NULL. A skipped sequence's outputs are left as they were.
        status: *mut u32,
        /// An `mbert_pooling`. Default: the checkpoint's.
        pooling: i32,
        /// Whether pooled vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
        normalize: i32 = -1,
        /// Receives a classifier's or a reranker's logits: `[sequences][labels]`, or `[tokens][labels]` if it
        /// classifies tokens; aligned to 4, or NULL. The options above and `dimension` do not affect them.
        logits: *mut f32,
        /// Keeps only this many values of each pooled vector, for a Matryoshka model. With `normalize` at 1, what is
        /// kept gets unit length. Default: -1, for the checkpoint's `dimension`.
        dimension: i32 = -1,
        /// How many tokens at the start of each sequence are a prompt, with the special token before it. Pooling leaves
        /// them out if the checkpoint says so. Default: 0.
        prompt_tokens: i32,
    }
}

fn settings(config: &mbert_config) -> Result<Settings> {
    let model = handles::share("config.model", config.model)?;
    Ok(Settings {
        placement: placement!(config on model),
        model,
        capacity: Capacity {
            tokens: in_range("config.max_tokens", config.max_tokens, 1, LARGEST_CAPACITY)?,
            sequences: in_range("config.max_sequences", config.max_sequences, 1, LARGEST_CAPACITY)?,
        },
    })
}

/// A call's `pooling`, `normalize` and `dimension` fields.
pub fn summary(head: &Head, pooling: i32, normalize: i32, dimension: i32) -> Result<Summary> {
    use Pooling::{Checkpoint, Cls, Last, Max, Mean, MeanSqrtLength, WeightedMean};
    let options = [Checkpoint, Cls, Mean, Max, MeanSqrtLength, WeightedMean, Last];
    let pooling = convert::choice(("args.pooling", pooling), &options, |option| option as i32)?;
    ensure!((-1..=1).contains(&normalize), InvalidArgument, "args.normalize is {normalize}; it must be -1, 0 or 1");
    head.summary(pooling, (normalize != -1).then_some(normalize == 1), (dimension != -1).then_some(dimension))
}

unsafe fn forward(engine: &Engine, args: &mbert_forward_args, stream: Stream) -> Result {
    let Settings { model, capacity, .. } = &engine.settings;
    let tokens = in_range("args.tokens, which config.max_tokens bounds,", args.tokens, 0, capacity.tokens)?;
    let sequences =
        in_range("args.sequences, which config.max_sequences bounds,", args.sequences, 0, capacity.sequences)?;
    let (hidden, max_length) = (model.architecture.hidden, model.architecture.max_length);
    let prompt_tokens = in_range("args.prompt_tokens", args.prompt_tokens, 0, max_length)?;
    let vectors = model.head(Task::Embed).ok().map(|head| summary(head, args.pooling, args.normalize, args.dimension));
    let mut summaries = [vectors.transpose()?, None];
    if sequences == 0 {
        return Ok(());
    }
    ensure!(
        !args.token_embeddings.is_null() || !args.pooled.is_null() || !args.logits.is_null(),
        InvalidArgument,
        "args.token_embeddings and args.pooled are both NULL, as is args.logits; give at least one"
    );

    let mut uses = engine.program.uses();
    let mut call = Call::new(tokens, sequences)
        .with_buffer(TOKEN_IDS, uses.input(named!(args.token_ids), tokens, 4)?)
        .with_buffer(OFFSETS, uses.input(named!(args.offsets), sequences + 1, 8)?)
        .with_buffer(STATUS, uses.optional_output(named!(args.status), 1, 4)?)
        .with_buffer(TOKEN_EMBEDDINGS, uses.optional_output(named!(args.token_embeddings), tokens * hidden, 16)?);
    let outputs = [(Task::Embed, named!(args.pooled), 16), (Task::Score, named!(args.logits), 4)];
    for ((task, given, alignment), summary) in outputs.into_iter().zip(&mut summaries) {
        if !given.1.is_null() {
            let (head, output) = (model.head(task)?, OUTPUTS[task as usize]);
            let summary = summary.get_or_insert(head.as_saved());
            summary.skip = if head.pools_prompt { 0 } else { prompt_tokens };
            let values = uses.output(given, head.rows(tokens, sequences) * summary.dimension, alignment)?;
            call = call.with_buffer(output.values, values).with(output.summary, &*summary);
        }
    }
    // SAFETY: the caller's promise; counts and alignments were checked.
    unsafe { engine.program.run(&call, &uses, stream) }
}

engine_exports! {
    mbert_engine(engine) from mbert_config {
        workspace_size: mbert_workspace_size,
        precompile: mbert_precompile,
        /// The model must be loaded.
        create: mbert_create,
        destroy: mbert_destroy,
        last_error: mbert_last_error,
    }
}

compute_exports! {
    mbert_engine(engine) with mbert_forward_args {
        /// Embeds or classifies packed token ids. On CUDA it only enqueues, so it can be captured in a graph.
        mbert_forward: forward,
    }
}
