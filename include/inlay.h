/* Inlay: modern models inside your process, in your GPU memory, on your stream.
 *
 * Calling rules, for every function:
 *
 * - Failure is -1, NULL or a size of 0. inlay_last_error() then says why, and inlay_last_status() gives the
 *   category. A call that is refused for its arguments has changed nothing, and its handles stay usable.
 * - Fill each struct with its init call, passing its sizeof, then set the fields you need. Structs and the strings
 *   they point to are read only during the call. Strings are UTF-8 and end with a NUL.
 * - A pointer must lead to as much memory as its comment says, which nothing else writes while the work runs.
 * - You own all device memory. No engine allocates any.
 * - `stream` is a CUstream (or cudaStream_t) of the engine's context. NULL is the legacy default stream; a host
 *   built for per-thread default streams passes CU_STREAM_PER_THREAD. The CPU ignores it.
 * - Every call leaves the thread's current context as it was. A context that you name, or that is current when the
 *   library takes it, must outlive the handles that use it.
 * - A compute call only enqueues, unless its comment says that it waits. An engine serves one call at a time, and
 *   must outlive its queued work and its graphs.
 * - Destroying NULL succeeds. After the last destroy, the library can be unloaded.
 */

#ifndef INLAY_H
#define INLAY_H

/* Generated from src/abi by `make header`. */

#include <stddef.h>
#include <stdint.h>

// In `fp8_mask`: `mod_w` is e4m3 with one f32 scale on the device. Otherwise it is f16, and its scale is not read.
#define SSB_FP8_MOD_W 1

// The same for `l1w`.
#define SSB_FP8_L1_W 2

// The same for `l2w`. All other bits are ignored.
#define SSB_FP8_L2_W 4

// Grows whenever a function, field or constant is added. Nothing is ever removed or changed.
#define INLAY_ABI_VERSION 1

// Why a call failed, as `inlay_last_status` reports it.
typedef enum inlay_status {
  // The call succeeded.
  INLAY_STATUS_OK = 0,
  // An argument is wrong. The call changed nothing.
  INLAY_STATUS_INVALID_ARGUMENT = 1,
  // A handle is NULL, destroyed or of another type.
  INLAY_STATUS_INVALID_HANDLE = 2,
  // A handle is in use by another call.
  INLAY_STATUS_BUSY = 3,
  // A file is missing, unreadable or malformed.
  INLAY_STATUS_BAD_FILE = 4,
  // The request is well formed, but this library or GPU does not implement it.
  INLAY_STATUS_UNSUPPORTED = 5,
  // There is no usable driver, GPU or NVRTC.
  INLAY_STATUS_UNAVAILABLE = 6,
  // The driver or the kernel compiler reported an error.
  INLAY_STATUS_CUDA = 7,
  // Memory or threads ran out.
  INLAY_STATUS_OUT_OF_MEMORY = 8,
  // A result holds an infinity or a NaN.
  INLAY_STATUS_NON_FINITE = 9,
  // The host's progress callback stopped the call.
  INLAY_STATUS_CANCELLED = 10,
  // A bug in the library.
  INLAY_STATUS_INTERNAL = 11,
} inlay_status;

// The bits that a compute call ORs into its status word. The host clears the word.
typedef enum inlay_fault {
  // An index on the device, such as a token id, was out of range. Its sequence was skipped.
  INLAY_FAULT_BAD_INDEX = 1,
  // A sequence's offsets were out of range, out of order or too far apart. It was skipped.
  INLAY_FAULT_BAD_OFFSET = 2,
  // A result holds an infinity or a NaN.
  INLAY_FAULT_NON_FINITE = 4,
} inlay_fault;

// How much a log message matters.
typedef enum inlay_log_level {
  // The call went on, but slower or with less than was asked.
  INLAY_LOG_LEVEL_WARNING = 1,
  // What was found, compiled or loaded.
  INLAY_LOG_LEVEL_INFO = 2,
} inlay_log_level;

// Where memory lives and work runs. There is no default and no fallback: zero is refused.
typedef enum inlay_device_kind {
  // Host memory. Streams are ignored, and compute calls return when the work is done.
  INLAY_DEVICE_CPU = 1,
  // An NVIDIA GPU of compute capability 8.0 or later.
  INLAY_DEVICE_CUDA = 2,
} inlay_device_kind;

// The type of the weights and of the inputs of matrix products.
typedef enum inlay_precision {
  // The family's choice for the device.
  INLAY_PRECISION_DEFAULT = 0,
  INLAY_PRECISION_F32 = 1,
  INLAY_PRECISION_F16 = 2,
  INLAY_PRECISION_BF16 = 3,
} inlay_precision;

// How the n token embeddings of a sequence, special tokens and prompt included, become one vector.
typedef enum mbert_pooling {
  // As the checkpoint says; the mean if it does not.
  MBERT_POOLING_CHECKPOINT = 0,
  // The first token.
  MBERT_POOLING_CLS = 1,
  MBERT_POOLING_MEAN = 2,
  // The largest value of each channel.
  MBERT_POOLING_MAX = 3,
  // The sum over the square root of n.
  MBERT_POOLING_MEAN_SQRT_LENGTH = 4,
  // The mean with weights 1 to n.
  MBERT_POOLING_WEIGHTED_MEAN = 5,
  // The last token.
  MBERT_POOLING_LAST = 6,
} mbert_pooling;

// How a weight matrix is stored. The true weight is the stored one times its scale.
typedef enum ssb_weight_format {
  // The config's precision, without a scale.
  SSB_WEIGHT_FORMAT_HALF = 0,
  // e4m3 (the "fn" kind), with one scale.
  SSB_WEIGHT_FORMAT_FP8 = 1,
  // e4m3, with a scale for each output.
  SSB_WEIGHT_FORMAT_FP8_PER_ROW = 2,
} ssb_weight_format;

// Memory and streams for a host without the CUDA toolkit. Engines never use it. Threads may share it.
typedef struct inlay_device inlay_device;

// The settings of one user of the library. Any number of threads and engines may share it.
typedef struct inlay_runtime inlay_runtime;

// Runs a model within fixed capacities. One call at a time.
typedef struct mbert_engine mbert_engine;

// A ModernBERT checkpoint for one device and precision. Once it is loaded, engines on any threads may share it.
typedef struct mbert_model mbert_model;

// Runs single-stream blocks within fixed capacities. It holds no weights, so one serves a whole model. One call at
// a time.
typedef struct ssb_engine ssb_engine;

typedef struct inlay_gpu_info {
  uint64_t struct_size;
  // NUL-terminated, such as "NVIDIA H100 80GB HBM3".
  char name[256];
  uint64_t memory_bytes;
  // The most shared memory that one block may have.
  uint64_t shared_bytes;
  // Such as 90 for 9.0. Inlay needs 80 or more.
  int32_t compute_capability;
  // The newest CUDA that the driver runs, such as 13000 for 13.0.
  int32_t driver_version;
} inlay_gpu_info;

typedef struct inlay_device_config {
  uint64_t struct_size;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the thread's current one, else the primary one.
  void *context;
  // 1 passes over the thread's current context, to reach `device_index` in any case. Default: 0.
  int64_t ignore_current_context;
} inlay_device_config;

typedef struct ssb_config {
  uint64_t struct_size;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the current one, else the primary one.
  void *context;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one call, text and image, over the whole batch; up to 4,194,304. Default: 4,608.
  int64_t max_tokens;
  // The most batch items, up to 65,536. Default: 8.
  int64_t max_batch;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling; never more than there are cores. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
  // An `inlay_precision`, BF16 (the default) or F16: the type of 16-bit weights, biases and norm scales.
  int32_t precision;
  // 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
  int32_t widen_fp8;
  // Up to 64. The hidden size is 128 times this. Default: 24.
  int32_t heads;
  // A multiple of 128, up to 32,768. Default: 12,288.
  int32_t mlp_size;
} ssb_config;

// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until the
// work is done. Weights are `[outputs][inputs]`, as PyTorch stores them, and are read anew by every call. A scale is
// not read when its format is `SSB_WEIGHT_FORMAT_HALF`. Biases and norm scales have the config's precision.
typedef struct ssb_forward_args {
  uint64_t struct_size;
  // At most `max_batch`. Default: 1.
  int64_t batch;
  // Of each item, text tokens first. `batch` times this is at most `max_tokens`.
  int64_t length;
  // bf16 `[batch][length][hidden]`.
  const void *x;
  // bf16 `[batch][hidden]`: the time and guidance embedding, before SiLU.
  const void *vec;
  // `[length][64][2]`, or with `positions_per_item` `[batch][length][64][2]`: the cosine and sine by which each
  // adjacent pair of a head's channels turns.
  const float *positions;
  // Receives bf16 `[batch][length][hidden]`. It may be `x`, and must overlap nothing else.
  void *out;
  // `[3 * hidden][hidden]`: the rows of shift, scale and gate.
  const void *modulation_weight;
  const float *modulation_scale;
  const void *modulation_bias;
  // `[3 * hidden + mlp_size][hidden]`: the rows of q, k, v and the MLP.
  const void *linear1_weight;
  const float *linear1_scale;
  const void *linear1_bias;
  // `[hidden][hidden + mlp_size]`.
  const void *linear2_weight;
  const float *linear2_scale;
  const void *linear2_bias;
  // `[128]`, as is `key_norm`.
  const void *query_norm;
  const void *key_norm;
  // An `ssb_weight_format`, as are the next two. Default: `SSB_WEIGHT_FORMAT_HALF`.
  int32_t modulation_format;
  int32_t linear1_format;
  int32_t linear2_format;
  // 1 or 0. Default: 0.
  int32_t positions_per_item;
} ssb_forward_args;

// Receives an `inlay_log_level` and a UTF-8 message that lasts for the callback. It runs on a thread that is inside
// a call to the library, and must not throw.
typedef void (*inlay_log_callback)(void *user, int32_t level, const char *message);

typedef struct inlay_runtime_config {
  uint64_t struct_size;
  // The folder for compiled kernels, created on demand; "" for none. Default: NULL, for `INLAY_CACHE_DIR`, else
  // `inlay` in the user's cache folder.
  const char *cache_dir;
  // Folders in which to look for NVRTC first, separated as in `PATH`. Default: NULL, for `INLAY_LIBRARY_PATH`.
  const char *library_path;
  // Default: NULL, for no log.
  inlay_log_callback log;
  // Passed to `log`.
  void *log_user;
} inlay_runtime_config;

typedef struct mbert_config {
  uint64_t struct_size;
  // Gives the device, the context and the precision. No default.
  const struct mbert_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one forward pass, up to 16,777,216. Default: 16,384.
  int64_t max_tokens;
  // The most sequences in one forward pass, up to 16,777,216. Default: 1,024.
  int64_t max_sequences;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work, tokenising and compiling; never more than there are cores. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
} mbert_config;

// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
// workspace, and must last until the work is done.
typedef struct mbert_forward_args {
  uint64_t struct_size;
  // `[tokens]`: all sequences one after another, with their special tokens and without padding.
  const int32_t *token_ids;
  // `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A sequence may be empty,
  // and the last may end before `tokens`, so a captured call can be replayed on a smaller batch.
  const int64_t *offsets;
  // At most `max_tokens`.
  int64_t tokens;
  // At most `max_sequences`.
  int64_t sequences;
  // Receives `[tokens][hidden_size]`; aligned to 16, or NULL. Rows of no sequence are left as they were.
  float *token_embeddings;
  // Receives `[sequences][dimension]`; aligned to 16, or NULL. An empty sequence gives zeros.
  float *pooled;
  // One word that gains `inlay_fault` bits, or NULL. A skipped sequence's outputs are left as they were.
  uint32_t *status;
  // An `mbert_pooling`. Default: the checkpoint's.
  int32_t pooling;
  // Whether pooled vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
  int32_t normalize;
} mbert_forward_args;

typedef struct mbert_model_config {
  uint64_t struct_size;
  // A Hugging Face or sentence-transformers folder. No default.
  const char *folder;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
  // `mbert_model_load`, else the primary one.
  void *context;
  // An `inlay_precision`: F32 on the CPU; F16 (the default) or BF16 on CUDA.
  int32_t precision;
  // 0 leaves tokenizer.json unread, for a host that has its own ids. Default: 1.
  int32_t load_tokenizer;
} mbert_model_config;

typedef struct mbert_model_info {
  uint64_t struct_size;
  // The width of a token embedding.
  int32_t hidden_size;
  // The width of a pooled vector.
  int32_t dimension;
  int32_t vocabulary_size;
  // The longest sequence that the encoder takes.
  int32_t max_positions;
  // Where the checkpoint cuts texts, special tokens included.
  int32_t max_length;
  // The checkpoint's `mbert_pooling`.
  int32_t pooling;
  // 1 if the checkpoint scales its vectors to unit length.
  int32_t normalize;
  // The `inlay_precision` in use.
  int32_t precision;
} mbert_model_info;

// Told after each batch how many of the texts are done. It runs on the calling thread and must not throw.
// Returning anything but 0 stops the call, with `INLAY_STATUS_CANCELLED`.
typedef int32_t (*inlay_progress_callback)(void *user, int64_t done, int64_t total);

// All pointers are to host memory.
typedef struct mbert_text_args {
  uint64_t struct_size;
  // `[count]` texts in UTF-8. An empty one is valid.
  const char *const *texts;
  // `[count]` lengths in bytes. Default: NULL, for NUL-terminated texts.
  const uint64_t *lengths;
  // Any number up to INT32_MAX, whatever the engine's capacity.
  int64_t count;
  // Put before each text. Default: NULL, for `prompt_name`.
  const char *prompt;
  // One of the checkpoint's prompts; "query" and "document" always exist. Default: NULL, for its default, if any.
  const char *prompt_name;
  // Texts are cut to this many tokens, special tokens included. Default: -1, for the checkpoint's `max_length` or
  // the engine's `max_tokens`, whichever is less.
  int64_t max_length;
  // For `mbert_embed`: an `mbert_pooling`. Default: the checkpoint's.
  int32_t pooling;
  // For `mbert_embed`: whether vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
  int32_t normalize;
  // For `mbert_embed`. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`.
  void *progress_user;
} mbert_text_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The number of NVIDIA GPUs, or -1 when there is no usable driver; the error then says what to install.
int32_t inlay_gpu_count(void);

// Fills `info`, whose sizeof is `struct_size`. Creates no context.
int32_t inlay_gpu_get_info(int32_t device_index, struct inlay_gpu_info *info, size_t struct_size);

void inlay_device_config_init(struct inlay_device_config *config, size_t struct_size);

struct inlay_device *inlay_device_create(const struct inlay_device_config *config);

// Also frees the memory and streams that are left, so destroy the models and engines that use them first.
int32_t inlay_device_destroy(struct inlay_device *device);

// The device's `CUcontext`, to name in other configs. NULL on the CPU, and on failure.
void *inlay_device_context(const struct inlay_device *device);

// `size` bytes (1 or more) of the device's memory, aligned to 256 and not cleared.
void *inlay_alloc(struct inlay_device *device, size_t size);

// Frees memory from `inlay_alloc`. NULL is fine; any other pointer that this device does not hold is an error.
int32_t inlay_free(struct inlay_device *device, void *memory);

// Copies `size` bytes from host to device memory, after the stream's earlier work. Waits.
int32_t inlay_copy_to_device(struct inlay_device *device, void *target, const void *source, size_t size, void *stream);

// Copies `size` bytes from device to host memory, after the stream's earlier work. Waits.
int32_t inlay_copy_to_host(struct inlay_device *device, void *target, const void *source, size_t size, void *stream);

// Sets `*stream` to a new `CUstream` that does not synchronise with the default stream, or to NULL on the CPU.
int32_t inlay_stream_create(struct inlay_device *device, void **stream);

// Waits until the stream's work is done.
int32_t inlay_stream_wait(struct inlay_device *device, void *stream);

// Destroys a stream from `inlay_stream_create`. NULL is fine.
int32_t inlay_stream_destroy(struct inlay_device *device, void *stream);

void ssb_config_init(struct ssb_config *config, size_t struct_size);

// The bytes that `ssb_engine_create` needs, or 0 for a bad config. Needs no GPU.
size_t ssb_engine_workspace_size(const struct ssb_config *config);

// Puts the kernels that `ssb_engine_create` would need on a GPU of this compute capability into the runtime's cache.
// Needs NVRTC but no GPU.
int32_t ssb_engine_precompile(const struct ssb_config *config, int32_t compute_capability);

// `workspace` is scratch memory of the device, aligned to 256.
struct ssb_engine *ssb_engine_create(const struct ssb_config *config, void *workspace, size_t workspace_size);

void ssb_forward_args_init(struct ssb_forward_args *args, size_t struct_size);

// Runs one block. On CUDA it only enqueues, so it can be captured in a graph.
int32_t ssb_engine_forward(struct ssb_engine *engine, const struct ssb_forward_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t ssb_engine_destroy(struct ssb_engine *engine);

// The first of the Flux DLL's seven functions, which run on CUDA in the thread's current context, else GPU 0's
// primary one. Their buffers are dense device memory aligned to 16, and f16 unless a comment says otherwise.
//
// Gives the bytes that `ssb_create` needs, or 0 unless both sizes are positive, `batch` is at most 65,536 and their
// product at most 4,194,304. Needs no GPU. Success leaves the last error in place.
size_t ssb_workspace_size(int batch, int seq_len);

// An engine for exactly this size. It holds no weights, and its workspace is scratch.
void *ssb_create(int batch, int seq_len, void *workspace_buf, size_t workspace_buf_size);

int ssb_destroy(void *engine);

// The block up to attention, for B = `batch` and S = `seq_len`.
//
// Reads `d_x` (bf16 `[B][S][3072]`), `d_vec` (`[B][3072]`, before SiLU), `d_pe` (`[S][64][2]`: cos and sin), `mod_w`
// (`[9216][3072]`), `l1w` (`[21504][3072]`), their biases, and the norm scales `qns` and `kns` (`[128]`).
// Writes `d_q`, `d_k` and `d_v` (`[B][24][S][128]`; q and k normed and turned), `d_mlp` (`[B][S][12288]`, before
// GELU) and `d_gate` (`[B][3072]`). Values beyond f16's range saturate.
int ssb_prepare(void *engine,
                const void *d_x,
                const void *d_vec,
                const void *d_pe,
                const void *mod_w,
                const float *mod_w_scale,
                const void *mod_b,
                const void *l1w,
                const float *l1w_scale,
                const void *l1b,
                const void *qns,
                const void *kns,
                int fp8_mask,
                void *d_q,
                void *d_k,
                void *d_v,
                void *d_mlp,
                void *d_gate,
                void *stream_handle);

// The block after attention: z = [`d_attn` | GELU(`d_mlp`)] times the transpose of `l2w` (`[3072][15360]`), where
// `d_attn` is `[B][S][3072]`. What `d_mlp` holds afterwards is unspecified.
//
// With `SSB_FP8_L2_W`, `d_out` receives z alone, in bf16, and `d_x`, `d_gate` and `l2b` are not read. Without it,
// `d_x` is read as f16, and `d_out` receives x + gate * (z + bias) in f16. `d_out` may be `d_attn` or `d_x`.
int ssb_finish(void *engine,
               const void *d_x,
               const void *d_attn,
               void *d_mlp,
               const void *d_gate,
               void *d_out,
               const void *l2w,
               const float *l2w_scale,
               const void *l2b,
               int fp8_mask,
               void *stream_handle);

// The whole block, with the buffers of `ssb_prepare` and `ssb_finish`. `d_x` is bf16. `d_out`, which may be `d_x`,
// receives the finished block: in bf16 with `SSB_FP8_L2_W`, else in f16.
int ssb_forward(void *engine,
                const void *d_x,
                const void *d_vec,
                void *d_out,
                const void *d_pe,
                const void *mod_w,
                const float *mod_w_scale,
                const void *mod_b,
                const void *l1w,
                const float *l1w_scale,
                const void *l1b,
                const void *l2w,
                const float *l2w_scale,
                const void *l2b,
                const void *qns,
                const void *kns,
                int fp8_mask,
                void *stream_handle);

// The same as `inlay_last_error`.
const char *ssb_last_error(void);

// The `INLAY_ABI_VERSION` that the loaded library was built with.
uint32_t inlay_abi_version(void);

// The release, such as "0.1.0". The string is static.
const char *inlay_version(void);

// Why this thread's last call failed, in UTF-8, or NULL if it succeeded. The text lasts until the thread's next
// call, not counting calls for the version or the last error.
const char *inlay_last_error(void);

// The `inlay_status` of this thread's last call.
int32_t inlay_last_status(void);

void inlay_runtime_config_init(struct inlay_runtime_config *config, size_t struct_size);

// Copies the settings. Loads nothing and needs no GPU.
struct inlay_runtime *inlay_runtime_create(const struct inlay_runtime_config *config);

// Engines made with it keep working, but calls that start afterwards no longer log.
int32_t inlay_runtime_destroy(struct inlay_runtime *runtime);

void mbert_config_init(struct mbert_config *config, size_t struct_size);

// The bytes that `mbert_create` needs, or 0 for a bad config. Needs no GPU, and the model need not be loaded.
size_t mbert_workspace_size(const struct mbert_config *config);

// Puts the kernels that `mbert_create` would need on a GPU of this compute capability (such as 89) into the
// runtime's cache. Needs NVRTC but no GPU, and the model need not be loaded.
int32_t mbert_precompile(const struct mbert_config *config, int32_t compute_capability);

// Starts the engine's threads and, on CUDA, compiles or loads its kernels. The model must be loaded.
//
// `workspace` is memory of the model's device, aligned to 256. It is scratch: it may hold anything before a call,
// so engines on one stream can share it.
struct mbert_engine *mbert_create(const struct mbert_config *config, void *workspace, size_t workspace_size);

void mbert_forward_args_init(struct mbert_forward_args *args, size_t struct_size);

// Embeds packed token ids. On CUDA it only enqueues, so it can be captured in a graph.
int32_t mbert_forward(struct mbert_engine *engine, const struct mbert_forward_args *args, void *stream);

// Ends the engine's threads and unloads its kernels. Its queued work must be done and its graphs gone.
int32_t mbert_destroy(struct mbert_engine *engine);

// The same as `inlay_last_error`.
const char *mbert_last_error(void);

void mbert_model_config_init(struct mbert_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU.
struct mbert_model *mbert_model_open(const struct mbert_model_config *config);

// Fills `info`, whose sizeof is `struct_size`.
int32_t mbert_model_get_info(const struct mbert_model *model, struct mbert_model_info *info, size_t struct_size);

// The bytes that `mbert_model_load` needs, or 0 on failure.
size_t mbert_model_weights_size(const struct mbert_model *model);

// Reads the weights into `weights`, once for each model. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine on this
// model has finished. Its layout is private and may change in any release, so do not store it.
int32_t mbert_model_load(struct mbert_model *model, void *weights, size_t weights_size, void *stream);

// Engines on the model keep working, as long as its weight buffer lasts.
int32_t mbert_model_destroy(struct mbert_model *model);

void mbert_text_args_init(struct mbert_text_args *args, size_t struct_size);

// Turns texts into one vector each, in order, in as many batches as the engine's capacity needs. Waits.
//
// `vectors` is host memory for `capacity` floats, and receives `[count][dimension]`. If the call is cancelled or a
// batch fails, the rows of the batches before are filled.
int32_t mbert_embed(struct mbert_engine *engine,
                    const struct mbert_text_args *args,
                    float *vectors,
                    size_t capacity,
                    void *stream);

// Turns texts into the `token_ids` and `offsets` of `mbert_forward`, in host memory. Returns the number of ids, or -1.
//
// `token_ids` has room for `capacity` ids, and `offsets` for `count + 1` values. With both NULL, it only counts.
int64_t mbert_tokenize(struct mbert_engine *engine,
                       const struct mbert_text_args *args,
                       int32_t *token_ids,
                       size_t capacity,
                       int64_t *offsets);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* INLAY_H */
