/* Inlay: modern models inside your process, in your GPU memory, on your stream.
 *
 * The constants and callbacks that all share come first. Then each job has a section with its types and calls, whose
 * title starts with ====. Most go the same way: open a model, load it, create an engine on it, and call that.
 *
 *   inlay_        the version, errors, the runtime's settings, and memory for a host without a CUDA toolkit
 *   lm_           language models: chat, tokens, prefill and decode, sampling, slots, speculation
 *   mbert_        ModernBERT: embedding and reranking
 *   flux_         FLUX.1: the transformer, the text encoders, the VAE, a prompt to pixels, blocks on your weights
 *   m3_           Mamba-3: inference, training, the mixer alone
 *   ssb_          FLUX.1's single-stream block, and the Flux DLL's exports
 *   gdn_, ssd_    one layer of Gated DeltaNet or of Mamba-2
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
 * - In C++, each field `slots` is also named `slots_`, for code in which Qt has made a macro of that word.
 * - Destroying NULL succeeds. After the last destroy, the library can be unloaded.
 */

#ifndef INLAY_H
#define INLAY_H

/* Generated from src/abi by `make header`. */

#include <stddef.h>
#include <stdint.h>

#pragma push_macro("slots")
#undef slots

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Grows whenever a function, field or constant is added. Nothing is ever removed or changed.
#define INLAY_ABI_VERSION 2

// Names the layouts of the recurrent and convolution states in a host's pools. Store it with states that you save.
#define INLAY_STATE_FORMAT_VERSION 1

// What `open_file` returns when no file has that path. It has the value of ENOENT and ERROR_FILE_NOT_FOUND.
#define INLAY_FILE_NOT_FOUND 2

// In `fp8_mask`: `mod_w` is e4m3 with one f32 scale on the device. Otherwise it is f16, and its scale is not read.
#define SSB_FP8_MOD_W 1

// The same for `l1w`.
#define SSB_FP8_L1_W 2

// The same for `l2w`. All other bits are ignored.
#define SSB_FP8_L2_W 4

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
  // The host's progress callback or cancel flag stopped the call.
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
  // A sequence's tokens did not fit in what was left of its slot's context. It was skipped.
  INLAY_FAULT_CONTEXT_FULL = 8,
  // A sequence's sampling settings were out of range, or its mask left no token to draw.
  INLAY_FAULT_BAD_SAMPLING = 16,
} inlay_fault;

// The bits that `inlay_diagnose` returns. The CPU device needs none of these.
typedef enum inlay_missing {
  // An NVIDIA driver of version 525 or later.
  INLAY_MISSING_DRIVER = 1,
  // A GPU of compute capability 8.0 or later.
  INLAY_MISSING_GPU = 2,
  // An NVRTC for the driver and every such GPU. Only kernels that are neither shipped nor cached need it.
  INLAY_MISSING_NVRTC = 4,
  // cuBLASLt. Only Mamba-3's training needs it.
  INLAY_MISSING_CUBLASLT = 8,
  // A kernel cache that can be written. Without one, every create compiles what is not in the cache.
  INLAY_MISSING_CACHE = 16,
} inlay_missing;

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
  // F32, with the inputs of matrix products rounded to 10 bits of mantissa. Only on CUDA.
  INLAY_PRECISION_TF32 = 4,
  // Signed bytes, with one scale for each token and for each row of weights. On the CPU, with one for every 16
  // inputs and every 32 weights.
  INLAY_PRECISION_INT8 = 5,
  // e4m3, with scales. ModernBERT has it only on CUDA, from compute capability 8.9 on.
  INLAY_PRECISION_FP8 = 6,
} inlay_precision;

// Receives an `inlay_log_level` and a UTF-8 message that lasts for the callback. It runs on a thread that is inside
// a call to the library, and must not throw.
typedef void (*inlay_log_callback)(void *user, int32_t level, const char *message);

// Opens a file, stores anything that names it in `*file`, and returns 0. To read, it also stores the length in `*size`.
// If `for_writing` is 1, it starts an empty file, best under a temporary name.
//
// `path` is one that you gave, or that with `/` and a name added, or with its last name replaced. Many files are
// optional, so return `INLAY_FILE_NOT_FOUND` for one that is absent, and for a folder. Any other value fails the call,
// and is in its message. Several files may be open at once, and one file several times.
typedef int32_t (*inlay_open_callback)(void *user, const char *path, int32_t for_writing, void **file, uint64_t *size);

// Reads `size` bytes from `offset`, and returns how many it read, or a negative number. They lie within the file and
// are at most 1 MiB, and fewer than all are an error.
typedef int64_t (*inlay_read_callback)(void *user, void *file, uint64_t offset, void *bytes, uint64_t size);

// Ends a file, once for each open that returned 0. `commit` is 1 only for a file that has been written whole: put that
// in the place of any old one, and return 0, or anything else to fail the call. With 0, discard what was written, and
// the result is ignored.
typedef int32_t (*inlay_close_callback)(void *user, void *file, int32_t commit);

// The same for writing. A file is written in order, and then its start once more.
typedef int64_t (*inlay_write_callback)(void *user, void *file, uint64_t offset, const void *bytes, uint64_t size);

// A part of a loop. It never waits for another, never throws, and leaves its thread's floating-point mode as it was.
// It needs 128 KiB of stack.
typedef void (*inlay_task)(void *data, int32_t index);

// Calls `task(data, index)` for each index from 0 to `count - 1`, on any threads and in any order, and returns when
// all those calls have. The library calls it on the thread that is inside your call, and it must return on that
// thread. It must not throw. Calls on several threads may be in it at once.
typedef void (*inlay_parallel_for)(void *user, int32_t count, inlay_task task, void *data);

// Told how much of a call is done. It runs on the calling thread and must not throw. Returning anything but 0 stops the
// call, with `INLAY_STATUS_CANCELLED`.
typedef int32_t (*inlay_progress_callback)(void *user, int64_t done, int64_t total);

// ==== The version, errors, and retiring a handle =====================================================================

// The `INLAY_ABI_VERSION` that the loaded library was built with.
uint32_t inlay_abi_version(void);

// The release, such as "0.2.0". The string is static.
const char *inlay_version(void);

// Why this thread's last call failed, in UTF-8, or NULL if it succeeded. The text lasts until the thread's next
// call, not counting calls for the version or the last error.
const char *inlay_last_error(void);

// The `inlay_status` of this thread's last call.
int32_t inlay_last_status(void);

// Readies a handle of any type for its destroy call, while another thread may still be using it. All other calls on it
// fail from now on, and this waits for one that has it to itself: any on an engine, or a model's load. Once it has
// succeeded, the destroy call is not `INLAY_STATUS_BUSY`. NULL is fine. It fails in a callback of that call.
int32_t inlay_retire(const void *handle);

// ==== The runtime's settings, and what a machine has =================================================================

// The settings of one user of the library. Any number of threads and engines may share it.
typedef struct inlay_runtime inlay_runtime;

typedef struct inlay_runtime_config {
  uint64_t struct_size;
  // The folder for compiled kernels, created on demand; "" for none. Default: NULL, for `INLAY_CACHE_DIR`, else
  // `inlay` in the user's cache folder.
  const char *cache_dir;
  // Folders in which to look for NVRTC and cuBLASLt first, separated as in `PATH`. Default: NULL, for
  // `INLAY_LIBRARY_PATH`.
  const char *library_path;
  // Default: NULL, for no log.
  inlay_log_callback log;
  // Passed to `log`.
  void *log_user;
  // With these three, every file that is read for this runtime comes from you. They must not throw, and must stay
  // valid until the runtime and all that was made with it are destroyed. They run only inside your calls, on the
  // calling thread. A model's weight files are closed when the last of it and its engines and trainers is
  // destroyed. Default: NULL, for the disk.
  inlay_open_callback open_file;
  inlay_read_callback read_file;
  inlay_close_callback close_file;
  // Only saving needs it. Default: NULL.
  inlay_write_callback write_file;
  // Passed to those four.
  void *file_user;
  // 1 lets a model's load call `read_file` from all its threads, several at once and also on one file.
  // Default: 0, with which the calling thread does all the loading.
  int64_t concurrent_reads;
  // With it, loading, tokenising and CPU work run on your threads, and start none. Default: NULL, for workers of
  // the library's own.
  inlay_parallel_for parallel_for;
  // Passed to `parallel_for`.
  void *parallel_for_user;
  // How many tasks it can run at once, up to 1024. A loop has no more than this, nor than a config's
  // `max_threads`. Default: 0, for the number of cores.
  int64_t parallel_for_threads;
  // A folder that the `_precompile` calls have filled, whose kernels go before the cache's and NVRTC. It is only
  // read, and through the file callbacks if there are any. Default: NULL, for none.
  const char *shipped_kernels;
} inlay_runtime_config;

void inlay_runtime_config_init(struct inlay_runtime_config *config, size_t struct_size);

// Copies the settings. Loads nothing and needs no GPU.
struct inlay_runtime *inlay_runtime_create(const struct inlay_runtime_config *config);

// Models and engines made with it keep working, but calls that start afterwards no longer log or use its
// `parallel_for`.
int32_t inlay_runtime_destroy(struct inlay_runtime *runtime);

// Looks for the driver, GPUs, NVRTC, cuBLASLt and the kernel cache, as engines with this runtime would; NULL stands
// for default settings. Returns `inlay_missing` bits, which are 0 when all is there, or -1.
//
// `report` receives a line for each finding, with a remedy for what is missing, cut to `size` bytes with the NUL. 16
// KiB are plenty. The wording may change in any release. The libraries that are found stay loaded; no context is
// created.
int32_t inlay_diagnose(const struct inlay_runtime *runtime, char *report, size_t size);

// The number of NVIDIA GPUs, or -1 when there is no usable driver; the error then says what to install.
int32_t inlay_gpu_count(void);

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

// Fills `info`, whose sizeof is `struct_size`. Creates no context.
int32_t inlay_gpu_get_info(int32_t device_index, struct inlay_gpu_info *info, size_t struct_size);

// ==== Memory and streams for a host without a CUDA toolkit ===========================================================

// Memory and streams for a host without the CUDA toolkit. Engines never use it. Threads may share it.
typedef struct inlay_device inlay_device;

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

// ==== Language models: opening and loading ===========================================================================

// A language model for one device and precision. Once it is loaded, engines on any threads may share it.
typedef struct lm_model lm_model;

typedef struct lm_model_config {
  uint64_t struct_size;
  // A Hugging Face folder or a GGUF file of Qwen3.5, a dense Granite 4.0-H, Mamba-2 or Llama. Any part of a split
  // GGUF file stands for all. No default.
  const char *folder;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
  // `lm_model_load`, else the primary one.
  void *context;
  // An `inlay_precision`: quantised matrices stay as the file has them in each, and INT8 quantises the others to
  // Q8_0 as they load. On the CPU, F32 keeps a product's input exact and BF16 rounds it. INT8 and the default
  // round it to 8 bits where the matrix is quantised. On CUDA, F16 or BF16 is the type of the activations and
  // of plain matrices. INT8 and the default take F16 if the embedding table is stored in that, and else BF16.
  int32_t precision;
  // 0 leaves the tokenizer and the chat template unread, for a host that has its own ids. A GGUF file that has no
  // tokenizer opens either way. Default: 1.
  int32_t load_tokenizer;
  // The most threads that `lm_model_load` uses, counting the caller's. Default: 16.
  int64_t max_threads;
  // 1 also loads Qwen3.5's multi-token head, for `lm_draft`, and refuses a checkpoint that has none. -1 loads it if
  // there is one. Slots then hold its cache too, which every call keeps up. Default: 0.
  int64_t multi_token_head;
  // Gives the files. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `lm_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} lm_model_config;

void lm_model_config_init(struct lm_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU.
struct lm_model *lm_model_open(const struct lm_model_config *config);

typedef struct lm_model_info {
  uint64_t struct_size;
  // The width of a row of logits. It may be padded beyond the tokenizer's ids.
  int32_t vocabulary_size;
  // The width of a hidden state.
  int32_t hidden_size;
  // The most that `max_context` can be.
  int32_t max_positions;
  // The `inlay_precision` in use. The CPU's default gives INT8 if any matrix is quantised, and else F32.
  int32_t precision;
  // How many of the ids the tokenizer has, or 0 without one.
  int32_t tokenizer_size;
  // 1 if a prompt can be messages.
  int32_t has_chat_template;
  // 1 if the model loads one.
  int32_t has_multi_token_head;
  int32_t reserved;
} lm_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t lm_model_get_info(const struct lm_model *model, struct lm_model_info *info, size_t struct_size);

// The bytes that `lm_model_load` needs, or 0 on failure.
size_t lm_model_weights_size(const struct lm_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t lm_model_load(struct lm_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t lm_model_destroy(struct lm_model *model);

// ==== Language models: chat, from text to text =======================================================================

typedef struct lm_config {
  uint64_t struct_size;
  // Gives the device, the context and the precision. No default.
  const struct lm_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one prefill, up to 1,048,576. A longer prompt goes in pieces. Default: 2,048.
  int64_t max_tokens;
  // The most sequences in one call, up to 4,096. Default: 64.
  int64_t max_sequences;
  // The most tokens in a slot, up to the model's `max_positions`. Default: -1, for 4,096 or that.
  int64_t max_context;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
  // The longest window of `lm_verify`, which is one more than the most drafts: up to 16. Default: 1, for an
  // engine without that call, its kernels and its part of the workspace.
  int64_t max_window;
} lm_config;

void lm_config_init(struct lm_config *config, size_t struct_size);

// The bytes that `lm_chat_create` needs, or 0 for a bad config. Needs no GPU, and no loaded weights.
size_t lm_chat_memory_size(const struct lm_config *config);

// Conversations with one model, numbered from 0, and an engine of their own. One call at a time.
typedef struct lm_chat lm_chat;

// Makes `max_sequences` conversations of up to `max_context` tokens each, as `lm_create` makes an engine. The model
// must be loaded. `memory` is memory of its device, aligned to 256. It may hold anything now, and is the chat's alone
// until it is destroyed.
struct lm_chat *lm_chat_create(const struct lm_config *config, void *memory, size_t memory_size);

// How one reply is drawn, and where it ends. Pointers are to host memory.
typedef struct lm_turn {
  uint64_t struct_size;
  // 0 only reads the prompt, for later turns to reuse. Default: -1, for as many as the context holds.
  int64_t max_new_tokens;
  // With the same seed, the same prompt gets the same reply. Default: 0.
  uint64_t seed;
  // These five are as in `lm_sampling`. Default for each: -1, for that of `lm_model_get_sampling`.
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  // Is subtracted once from the logit of each token of the reply so far. Default: 0.
  float presence_penalty;
  // `[stop_count]`: at most 256 strings of 1 to 1,024 bytes. The reply ends before the first that it completes.
  const char *const *stop;
  int64_t stop_count;
  // `[(vocabulary_size + 31) / 32]`: token t may be drawn if bit t % 32 of word t / 32 is set.
  // Default: NULL, for all.
  const uint32_t *allowed;
  // 1 goes on past the model's end tokens. Default: 0.
  int32_t ignore_end_tokens;
  // 0 reads the whole prompt afresh, so that not even its rounding depends on earlier turns. Default: 1.
  int32_t reuse;
  // The most drafts that a step verifies, below the config's `max_window`. They come from the multi-token head if
  // that is loaded, and else from the text so far. They change no token. Default: -1, for `max_window` - 1.
  int64_t drafts;
} lm_turn;

void lm_turn_init(struct lm_turn *turn, size_t struct_size);

// These lie in an array, so they have no `struct_size`. For messages with other fields, see `messages_json`.
typedef struct lm_message {
  // Such as "system", "user" or "assistant".
  const char *role;
  const char *content;
} lm_message;

// What a model is to go on from: exactly one of `messages`, `messages_json`, `text` and `token_ids`, in host
// memory, of at most 16 MiB. Whatever messages and variables hold stays text, and never becomes a control token.
typedef struct lm_prompt {
  uint64_t struct_size;
  // `[message_count]`: the whole conversation so far, for the checkpoint's chat template.
  const struct lm_message *messages;
  int64_t message_count;
  // The same as a JSON list of objects, which may also hold tool calls and lists of parts.
  const char *messages_json;
  // A JSON object of further variables for the template, such as {"enable_thinking": false}, `tools` or
  // `documents`. Default: NULL.
  const char *variables;
  // Plain text, for the model to continue.
  const char *text;
  // Default: -1, for a text that ends with a NUL.
  int64_t text_bytes;
  // `[token_count]`, taken as they are.
  const int32_t *token_ids;
  int64_t token_count;
  // For messages: 1 (the default) ends the prompt with the opening of the assistant's turn.
  int32_t add_generation_prompt;
  // For `text`: 1 (the default) adds what the tokenizer puts around a text, such as a start token.
  int32_t add_special_tokens;
  // For `text`: 1 lets it spell control tokens, such as `<|im_end|>`. Never set it for a user's text. Default: 0.
  int32_t parse_control_tokens;
  // Must be 0.
  int32_t reserved;
} lm_prompt;

void lm_prompt_init(struct lm_prompt *prompt, size_t struct_size);

// Asks for a reply to `prompt`, which holds the whole conversation so far. Steps will read only the part of it that
// neither this conversation nor another has read. `turn` may be NULL, for the defaults.
//
// It tokenises, but does not wait for the device. It fails and changes nothing if the last reply has not ended, if the
// template refuses the messages, or if the prompt leaves no room in the context.
int32_t lm_chat_begin(struct lm_chat *chat,
                      int32_t conversation,
                      const struct lm_prompt *prompt,
                      const struct lm_turn *turn);

// Advances the conversations by at most `budget` tokens, and at most the greater of the config's `max_tokens` and
// `max_sequences`: one for each reply, then prompts, and the rest for drafts. Returns how many it took, or -1. That is
// 0 if there is nothing to do, or while the step before is still running. On CUDA it only enqueues, but cannot be
// captured.
int64_t lm_chat_step(struct lm_chat *chat, int64_t budget, void *stream);

// Why a reply has ended.
typedef enum lm_end {
  // It goes on.
  LM_END_NOT_YET = 0,
  // The model drew one of its end tokens.
  LM_END_TOKEN = 1,
  // The text came to a stop string, which is left out.
  LM_END_STOP_STRING = 2,
  // It has `max_new_tokens` tokens.
  LM_END_LIMIT = 3,
  // The prompt and the reply fill `max_context`.
  LM_END_CONTEXT_FULL = 4,
  // `lm_chat_cancel` ended it.
  LM_END_CANCELLED = 5,
  // There is no reply: the conversation has had no turn since it was created or loaded.
  LM_END_NO_TURN = 6,
} lm_end;

// A reply so far. Its pointers last until the conversation's next poll, wait, turn or load.
typedef struct lm_reply {
  uint64_t struct_size;
  // What has come since the last poll, in whole UTF-8 characters and with a NUL after it. It may be empty.
  // Text that could be the start of a stop string comes only once it is known not to be.
  const char *piece;
  int64_t piece_bytes;
  // All the pieces so far, with a NUL after them: the content of the assistant's message in the next turn.
  const char *text;
  int64_t text_bytes;
  // `[token_count]`: all that were drawn, with any that ended the reply.
  const int32_t *token_ids;
  int64_t token_count;
  // The length of the prompt, and how much of that did not have to be read again.
  int64_t prompt_tokens;
  int64_t reused_tokens;
  // How many drafts were verified, and how many of `token_ids` were among those.
  int64_t drafted_tokens;
  int64_t accepted_tokens;
  // An `lm_end`: 0 while the reply goes on.
  int32_t end;
  int32_t reserved;
} lm_reply;

// Fills `reply`, whose sizeof is `struct_size`, with what the finished steps have drawn. Never waits. It fails if the
// turn has, as when the model overflows; the conversation can then begin another.
int32_t lm_chat_poll(struct lm_chat *chat, int32_t conversation, struct lm_reply *reply, size_t struct_size);

// For a program without a frame loop: steps until this conversation has a new token or its reply has ended, and then
// polls it. Waits for the stream.
int32_t lm_chat_wait(struct lm_chat *chat,
                     int32_t conversation,
                     struct lm_reply *reply,
                     size_t struct_size,
                     void *stream);

// Ends the conversation's reply at once, if it has one that goes on. The work done so far stays of use. Never waits.
int32_t lm_chat_cancel(struct lm_chat *chat, int32_t conversation);

// Writes the work of a conversation whose reply has ended, as `lm_slot_save` does, to host memory with room for
// `capacity` bytes. Returns how many it has written, or 0. With NULL for `bytes`, it only counts them. The messages
// are yours to save. Waits for the stream.
size_t lm_chat_save(struct lm_chat *chat, int32_t conversation, void *bytes, size_t capacity, void *stream);

// Gives a conversation the work in `size` bytes from `lm_chat_save` or `lm_slot_save`, for its next turn to reuse. It
// fails and changes nothing where `lm_slot_load` would, or if the last reply has not ended. Waits for the stream.
int32_t lm_chat_load(struct lm_chat *chat, int32_t conversation, const void *bytes, size_t size, void *stream);

// Waits for a step that is still running.
int32_t lm_chat_destroy(struct lm_chat *chat);

// ==== Language models: the tokenizer and the checkpoint's settings ===================================================

// Returns how many tokens end a reply, or -1: all that the checkpoint's configs and its tokenizer name.
// Unless `token_ids` is NULL, it is host memory with room for `capacity` ids, and receives them all.
int64_t lm_model_end_tokens(const struct lm_model *model, int32_t *token_ids, size_t capacity);

// How one sequence's token is drawn. The order is: repetition penalty, presence penalty, the call's mask, temperature,
// top-k, top-p, min-p. Each filter keeps ties.
//
// These lie in an array on the device, so they have no `struct_size`, and no init call. For plain greedy decoding,
// `top_p` and `repetition_penalty` are 1, and all else is 0.
typedef struct lm_sampling {
  // Any number. A draw's noise depends only on this and on the slot's length.
  uint64_t seed;
  // Divides the logits: from 1e-6 to 1000. 0 takes the first of the likeliest tokens.
  float temperature;
  // Keeps so many of the likeliest tokens. 0 keeps all.
  int32_t top_k;
  // Keeps the fewest of those that hold this share of their probability: above 0, up to 1.
  float top_p;
  // Keeps those whose probability is at least this share of the likeliest one's: from 0 to 1.
  float min_p;
  // Is subtracted once from the logit of each id in the slot from position `reply_start` on: from -1e6 to 1e6.
  float presence_penalty;
  // Divides the logit of each id in the slot, or multiplies it if it is negative: from 1e-6 to 1e6.
  float repetition_penalty;
  // 0 or more, such as the length of the prompt.
  int32_t reply_start;
  // Must be 0.
  int32_t reserved;
} lm_sampling;

// Fills `sampling`, in host memory, as generation_config.json or the GGUF file says. That is greedy unless the first
// sets `do_sample`, or the second a temperature.
int32_t lm_model_get_sampling(const struct lm_model *model, struct lm_sampling *sampling);

// Returns how many ids a prompt has, or -1. Unless `token_ids` is NULL, it is host memory with room for `capacity` ids,
// and receives them all. Needs no loaded weights. Messages are rendered on a thread of its own, which it joins.
int64_t lm_tokenize(const struct lm_model *model, const struct lm_prompt *prompt, int32_t *token_ids, size_t capacity);

// Returns how many bytes the text of `count` ids has, or -1. Unless `text` is NULL, it has room for `capacity` bytes,
// and receives them all and a NUL. Bytes that are no UTF-8 become U+FFFD. Special tokens are left out, unless
// `keep_special_tokens` is 1. Needs no loaded weights.
int64_t lm_detokenize(const struct lm_model *model,
                      const int32_t *token_ids,
                      int64_t count,
                      int32_t keep_special_tokens,
                      char *text,
                      size_t capacity);

// ==== Language models: prefill, decode, sampling and slots ===========================================================

// The bytes that `lm_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t lm_workspace_size(const struct lm_config *config);

// The bytes of one slot, a multiple of 256, or 0 for a bad config. Needs no GPU. Engines share slots if they
// have the same model and `max_context`. The layout is private: store a slot with `lm_slot_save`.
size_t lm_slot_size(const struct lm_config *config);

// Puts the kernels that `lm_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t lm_precompile(const struct lm_config *config, int32_t compute_capability);

// Runs a language model within fixed capacities. One call at a time.
typedef struct lm_engine lm_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct lm_engine *lm_create(const struct lm_config *config, void *workspace, size_t workspace_size);

// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
// workspace, and must last until the work is done.
//
// A sequence is skipped, with a bit in `status` and its slot as it was, if it has a bad id, slot or offset, if
// another names its slot too, or if its tokens do not fit in its slot. Its results are NaN, as are those of
// padding, and of rows that belong to no sequence.
typedef struct lm_forward_args {
  uint64_t struct_size;
  // `slot_count` slots of `lm_slot_size` bytes, aligned to 256. A slot must be reset before its first use.
#ifdef __cplusplus
  union { void *slots, *slots_; };
#else
  void *slots;
#endif
  int64_t slot_count;
  // `[sequences]`: each one's slot, or -1 for padding. So a captured call can be replayed on a smaller batch.
  const int32_t *slot_ids;
  // `[tokens]` in a prefill, and `[sequences]` in a decode.
  const int32_t *token_ids;
  // Only for a prefill. `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A
  // sequence may be empty, and the last may end before `tokens`.
  const int32_t *offsets;
  // Only for a prefill. At most `max_tokens`.
  int64_t tokens;
  // At most `max_sequences`.
  int64_t sequences;
  // Receives `[sequences][vocabulary_size]`, after each sequence's last token; aligned to 16, or NULL.
  float *logits;
  // Receives a row of logits for each of `token_ids`; aligned to 16, or NULL.
  float *token_logits;
  // Receives `hidden_size` values for each of `token_ids`, after the last norm; aligned to 16, or NULL.
  float *hidden_states;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
} lm_forward_args;

void lm_forward_args_init(struct lm_forward_args *args, size_t struct_size);

// Appends any number of tokens to each sequence. On CUDA it only enqueues, so it can be captured in a graph.
int32_t lm_prefill(struct lm_engine *engine, const struct lm_forward_args *args, void *stream);

// The same for one token each, which is faster.
int32_t lm_decode(struct lm_engine *engine, const struct lm_forward_args *args, void *stream);

// Pointers are to dense memory of the engine's device that lasts until the work is done.
typedef struct lm_sample_args {
  uint64_t struct_size;
  // As in `lm_forward_args`. The slots give each sequence's tokens so far, and are left unchanged.
#ifdef __cplusplus
  union { void *slots, *slots_; };
#else
  void *slots;
#endif
  int64_t slot_count;
  // `[sequences]`. -1 is padding, which gets the token -1 without a fault.
  const int32_t *slot_ids;
  // At most `max_sequences`.
  int64_t sequences;
  // `[sequences][vocabulary_size]`, left unchanged. Minus infinity rules a token out.
  const float *logits;
  // `[sequences]`.
  const struct lm_sampling *sampling;
  // `[sequences][(vocabulary_size + 31) / 32]`: token t may be drawn if bit t % 32 of word t / 32 is set.
  // Default: NULL, for all.
  const uint32_t *allowed;
  // Receives `[sequences]`. An id that the model's tokenizer lacks is never drawn.
  int32_t *token_ids;
  // One word that gains `inlay_fault` bits, or NULL. A sequence with a bad slot, bad settings, a NaN or plus
  // infinity among its logits, or no token left to draw gets the token -1.
  uint32_t *status;
} lm_sample_args;

void lm_sample_args_init(struct lm_sample_args *args, size_t struct_size);

// Draws each sequence's next token. On CUDA it only enqueues, so with `lm_decode` it makes a graph that feeds
// itself.
int32_t lm_sample(struct lm_engine *engine, const struct lm_sample_args *args, void *stream);

// Pointers are to memory of the engine's device that lasts until the work is done.
typedef struct lm_slots_args {
  uint64_t struct_size;
  // As in `lm_forward_args`.
#ifdef __cplusplus
  union { void *slots, *slots_; };
#else
  void *slots;
#endif
  int64_t slot_count;
  // `[sequences]`: the slots to empty, or to copy to. -1 is padding.
  const int32_t *slot_ids;
  // At most `max_sequences`.
  int64_t sequences;
  // `[sequences]`: the slots to copy from, which may repeat. NULL for `lm_reset`.
  const int32_t *source_ids;
  // One word that gains `inlay_fault` bits, or NULL. A bad slot is skipped.
  uint32_t *status;
} lm_slots_args;

void lm_slots_args_init(struct lm_slots_args *args, size_t struct_size);

// Makes slots empty, whatever they hold. On CUDA it only enqueues.
int32_t lm_reset(struct lm_engine *engine, const struct lm_slots_args *args, void *stream);

// Copies what is in use of each source to its slot. A slot that the call names once more, in either array, is
// not written, and counts as bad. On CUDA it only enqueues.
int32_t lm_copy(struct lm_engine *engine, const struct lm_slots_args *args, void *stream);

// Returns how many tokens `slot` holds, or -1. `slot` is the address of one slot in a pool. Unless `token_ids` is NULL,
// it is host memory with room for `capacity` ids, and receives them all. Waits for the stream.
int32_t lm_slot_tokens(struct lm_engine *engine, const void *slot, int32_t *token_ids, size_t capacity, void *stream);

// The bytes that `lm_slot_save` writes for a slot with so many tokens, or 0 on failure. It grows with them.
size_t lm_slot_saved_size(struct lm_engine *engine, int64_t tokens);

// Writes what is in use of `slot` to host memory with room for `size` bytes. Returns how many it has written, or 0.
// Any later release loads them for the same checkpoint, on any device and in any precision. Only a checkpoint that INT8
// has quantised counts as other weights. Waits for the stream.
size_t lm_slot_save(struct lm_engine *engine, const void *slot, void *bytes, size_t size, void *stream);

// Fills `slot` from the `size` bytes that `lm_slot_save` wrote. If those are damaged, come from other weights or hold
// more than `max_context` tokens, it fails and leaves the slot as it was. Waits for the stream.
int32_t lm_slot_load(struct lm_engine *engine, void *slot, const void *bytes, size_t size, void *stream);

// Its queued work must be done and its graphs gone.
int32_t lm_destroy(struct lm_engine *engine);

// The same as `inlay_last_error`.
const char *lm_last_error(void);

// ==== Language models: speculation ===================================================================================

// Pointers are to dense memory of the engine's device that lasts until the work is done. Those that
// `lm_verify_args` has too can be the same.
typedef struct lm_draft_args {
  uint64_t struct_size;
  // As in `lm_forward_args`. Each slot goes on as it would have without this call.
#ifdef __cplusplus
  union { void *slots, *slots_; };
#else
  void *slots;
#endif
  int64_t slot_count;
  // `[sequences]`. -1 is padding.
  const int32_t *slot_ids;
  // At most `max_sequences`. With `window`, it may make at most 64 rows.
  int64_t sequences;
  // One more than the drafts of each sequence: from 2 to `max_window`.
  int64_t window;
  // `[sequences]`: each one's last drawn token, which is not in its slot yet. With -1 it gets no drafts.
  const int32_t *token_ids;
  // Receives `[sequences][window - 1]`, with -1 where there is no guess, or no room in the slot.
  int32_t *drafts;
  // Only for the head. Receives `[sequences][window - 1][vocabulary_size]`, NaN where it has not run; or NULL.
  float *logits;
  // One word that gains `inlay_fault` bits, or NULL. A sequence with a bad slot or id, or with a slot that another
  // names too, gets no drafts.
  uint32_t *status;
  // 1 takes the likeliest tokens of the multi-token head, which must be loaded. 0 takes what followed the longest
  // earlier match of the text's last 2 to 32 tokens, or the latest of those. Default: -1, for the head if it is loaded.
  int64_t from_head;
} lm_draft_args;

void lm_draft_args_init(struct lm_draft_args *args, size_t struct_size);

// Guesses each sequence's next tokens. On CUDA it only enqueues, so with `lm_verify` it makes a graph that feeds
// itself.
int32_t lm_draft(struct lm_engine *engine, const struct lm_draft_args *args, void *stream);

// A sequence's window is its last drawn token and then its drafts. It is cut where the slot would pass
// `max_context` or its entry of `max_lengths`. Pointers are to dense memory of the engine's device that lasts
// until the work is done, and the buffers must not overlap.
//
// A sequence is skipped, with a bit in `status` and its slot as it was, if it has a bad id or slot, if another
// names its slot too, or if its slot is full. A position that cannot be drawn gives its bit too, and the sequence
// stops before it. What goes wrong after a rejected draft is not reported.
typedef struct lm_verify_args {
  uint64_t struct_size;
  // As in `lm_forward_args`.
#ifdef __cplusplus
  union { void *slots, *slots_; };
#else
  void *slots;
#endif
  int64_t slot_count;
  // `[sequences]`. -1 is padding.
  const int32_t *slot_ids;
  // At most `max_sequences`. With `window`, it may make at most 64 rows.
  int64_t sequences;
  // One more than the most drafts of a sequence: from 1 to `max_window`. Default: 1.
  int64_t window;
  // `[sequences]`: each one's last drawn token, which is not yet in its slot, or -1 to leave it out. Receives
  // the last token that it emits, or -1 if that is one of its `end_ids`.
  int32_t *token_ids;
  // `[sequences][window - 1]`: guesses at the tokens that follow. -1 ends a sequence's.
  const int32_t *drafts;
  // `[sequences]`.
  const struct lm_sampling *sampling;
  // `[sequences][window][(vocabulary_size + 31) / 32]`: as in `lm_sample_args`, for each position; or NULL.
  const uint32_t *allowed;
  // `[sequences]`: a slot grows to at most so many tokens, and then emits none. Default: NULL, for no limit.
  const int32_t *max_lengths;
  // `[sequences][end_count]`, where -1 is padding: a sequence stops once it has emitted one of its own.
  const int32_t *end_ids;
  // At most 256. Default: 0.
  int64_t end_count;
  // Receives `[sequences][window]`: the new tokens, and then -1.
  int32_t *emitted;
  // Receives `[sequences]`: how many each has emitted, and so how many tokens its slot has gained.
  int32_t *counts;
  // Receives `[sequences][window][vocabulary_size]`, with NaN past a window's end; aligned to 16, or NULL.
  float *token_logits;
  // The same for `hidden_size` values after the last norm.
  float *hidden_states;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
} lm_verify_args;

void lm_verify_args_init(struct lm_verify_args *args, size_t struct_size);

// Does for each sequence what `lm_decode` and `lm_sample` would do in turn, with the same bits, for as long as
// they would draw its drafts, and once more. On CUDA it only enqueues, and its graph feeds itself.
int32_t lm_verify(struct lm_engine *engine, const struct lm_verify_args *args, void *stream);

// ==== ModernBERT: embedding and reranking ============================================================================

// A ModernBERT checkpoint for one device and precision. Once it is loaded, engines on any threads may share it.
typedef struct mbert_model mbert_model;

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
  // An `inlay_precision`: F32, the default, BF16 or INT8 on the CPU; any on CUDA, where the default is F16.
  int32_t precision;
  // 0 leaves tokenizer.json unread, for a host that has its own ids. Default: 1.
  int32_t load_tokenizer;
  // The most threads that `mbert_model_load` uses, counting the caller's. Default: 16.
  int64_t max_threads;
  // Gives the files. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `mbert_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} mbert_model_config;

void mbert_model_config_init(struct mbert_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU.
struct mbert_model *mbert_model_open(const struct mbert_model_config *config);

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

typedef struct mbert_model_info {
  uint64_t struct_size;
  // The width of a token embedding.
  int32_t hidden_size;
  // The width of a pooled vector, unless a call cuts it. 0 for a reranker that gives none.
  int32_t dimension;
  int32_t vocabulary_size;
  // The longest sequence that the encoder takes.
  int32_t max_positions;
  // Where the checkpoint cuts texts, special tokens included.
  int32_t max_length;
  // The checkpoint's `mbert_pooling`, or 0 if it joins several.
  int32_t pooling;
  // 1 if the checkpoint scales its vectors to unit length.
  int32_t normalize;
  // The `inlay_precision` in use.
  int32_t precision;
  // The most that a call's `dimension` can be: the width before the checkpoint's own cut.
  int32_t max_dimension;
  // 0 if pooling leaves out a prompt's tokens.
  int32_t include_prompt;
  // How many logits the classifier gives, or 0 if there is none. Most rerankers give one.
  int32_t labels;
  // 1 if it gives them for each token, and not for each sequence.
  int32_t classifies_tokens;
} mbert_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t mbert_model_get_info(const struct mbert_model *model, struct mbert_model_info *info, size_t struct_size);

// The name of one of the classifier's labels, or NULL on failure. It lasts as long as the handle.
const char *mbert_model_label(const struct mbert_model *model, int32_t index);

// The bytes that `mbert_model_load` needs, or 0 on failure.
size_t mbert_model_weights_size(const struct mbert_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t mbert_model_load(struct mbert_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t mbert_model_destroy(struct mbert_model *model);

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
  // The most threads for CPU work, tokenising and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
} mbert_config;

void mbert_config_init(struct mbert_config *config, size_t struct_size);

// The bytes that `mbert_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t mbert_workspace_size(const struct mbert_config *config);

// Puts the kernels that `mbert_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t mbert_precompile(const struct mbert_config *config, int32_t compute_capability);

// Runs a model within fixed capacities. One call at a time.
typedef struct mbert_engine mbert_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct mbert_engine *mbert_create(const struct mbert_config *config, void *workspace, size_t workspace_size);

// All pointers are to memory of the model's device. The buffers must not overlap each other, the weights or the
// workspace, and must last until the work is done.
typedef struct mbert_forward_args {
  uint64_t struct_size;
  // `[tokens]`: all sequences one after another, with their special tokens and without padding.
  const int32_t *token_ids;
  // `[sequences + 1]`, rising: sequence s is tokens `offsets[s]` up to `offsets[s + 1]`. A sequence may be
  // empty, and the last may end before `tokens`, so a captured call can be replayed on a smaller batch.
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
  // Receives a classifier's or a reranker's logits: `[sequences][labels]`, or `[tokens][labels]` if it
  // classifies tokens; aligned to 4, or NULL. The options above and `dimension` do not affect them.
  float *logits;
  // Keeps only this many values of each pooled vector, for a Matryoshka model. With `normalize` at 1, what is
  // kept gets unit length. Default: -1, for the checkpoint's `dimension`.
  int32_t dimension;
  // How many tokens at the start of each sequence are a prompt, with the special token before it. Pooling leaves
  // them out if the checkpoint says so. Default: 0.
  int32_t prompt_tokens;
} mbert_forward_args;

void mbert_forward_args_init(struct mbert_forward_args *args, size_t struct_size);

// Embeds or classifies packed token ids. On CUDA it only enqueues, so it can be captured in a graph.
int32_t mbert_forward(struct mbert_engine *engine, const struct mbert_forward_args *args, void *stream);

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
  // One of the checkpoint's prompts. "query" and "document" always exist, and the latter also finds one called
  // "passage" or "corpus". Default: NULL, for its default, if any.
  const char *prompt_name;
  // Texts are cut to this many tokens, special tokens included. Default: -1, for the checkpoint's `max_length`
  // or the engine's `max_tokens`, whichever is less.
  int64_t max_length;
  // For `mbert_embed`: an `mbert_pooling`. Default: the checkpoint's.
  int32_t pooling;
  // For `mbert_embed`: whether vectors get unit length: 1, 0, or -1 (the default) for the checkpoint's choice.
  int32_t normalize;
  // For `mbert_embed` and `mbert_score`: told after each batch how many of the texts are done. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`.
  void *progress_user;
  // `[count]` texts that each make a pair with their entry of `texts`: for a reranker, the documents to those
  // queries. The longer of the two is cut first. Default: NULL, for single texts.
  const char *const *second_texts;
  // As `lengths`, for `second_texts`.
  const uint64_t *second_lengths;
  // For `mbert_tokenize`: receives `[ids][2]`, where in its text each token starts and ends, in bytes. Both are
  // 0 for special tokens and a prompt's. It has room for `capacity` tokens. Default: NULL.
  int64_t *token_spans;
  // For `mbert_embed`: as in `mbert_forward_args`. Default: -1, for the checkpoint's `dimension`.
  int32_t dimension;
  // For `mbert_score`: 1 gives the logits as they are. Default: 0, for the checkpoint's activation.
  int32_t raw_logits;
  // A flag that any thread may set. Once it is not 0, the call stops with `INLAY_STATUS_CANCELLED`: within a
  // batch on the CPU, and after the running one on CUDA. Default: NULL.
  const int32_t *cancel;
  // Receives how many texts or pairs lost tokens to `max_length`, if the call succeeds. Default: NULL.
  int64_t *cut_count;
} mbert_text_args;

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

// Reranks pairs of texts, or classifies texts or their tokens, as `mbert_embed` embeds them. Waits.
//
// `scores` is host memory for `capacity` floats. It receives `[count][labels]`, or if the checkpoint classifies
// tokens, `[ids][labels]` for the ids of `mbert_tokenize`. Logits go through the activation that the checkpoint
// names, or else through a sigmoid if there is one for each text.
int32_t mbert_score(struct mbert_engine *engine,
                    const struct mbert_text_args *args,
                    float *scores,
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

// Its queued work must be done and its graphs gone.
int32_t mbert_destroy(struct mbert_engine *engine);

// The same as `inlay_last_error`.
const char *mbert_last_error(void);

// ==== FLUX.1: the transformer and its sampler ========================================================================

// A FLUX.1 transformer for one device and precision. Once it is loaded, engines on any threads may share it.
typedef struct flux_model flux_model;

// Which of a FLUX checkpoint's weights a model holds.
typedef enum flux_parts {
  FLUX_PARTS_ALL = 0,
  // What a step needs once it has its modulations.
  FLUX_PARTS_BLOCKS = 1,
  // What makes the modulations, which is 27% of the weights.
  FLUX_PARTS_MODULATIONS = 2,
} flux_parts;

typedef struct flux_model_config {
  uint64_t struct_size;
  // A safetensors or GGUF file, an index of shards, or diffusers' folder of the transformer or of its pipeline.
  // No default.
  const char *path;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
  // `flux_model_load`, else the primary one.
  void *context;
  // An `inlay_precision`: BF16, F16, FP8, or on the CPU F32. FP8 quantises the matrices of blocks and modulations
  // as they load, with a scale for each row. In the others, GGUF's quantised matrices stay so. The default is F32
  // on the CPU. On CUDA it is FP8 if the file has the blocks in e4m3, and else BF16.
  int32_t precision;
  // A `flux_parts`. Default: all.
  int32_t parts;
  // `[lora_count]` safetensors files, which loading merges into the weights. Read during `flux_model_open`.
  const char *const *lora_paths;
  // `[lora_count]`, from -1000 to 1000. Default: NULL, for 1 each.
  const float *lora_strengths;
  // Up to 64. Default: 0.
  int32_t lora_count;
  // 1 passes over a LoRA's keys for the text encoders, which the host applies or does without. Default: 0, which
  // refuses a file that has any.
  int32_t skip_text_encoder_loras;
  // The most threads that `flux_model_load` uses, counting the caller's. Default: 16.
  int64_t max_threads;
  // Gives the files. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `flux_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} flux_model_config;

void flux_model_config_init(struct flux_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
// engines are destroyed.
struct flux_model *flux_model_open(const struct flux_model_config *config);

typedef struct flux_model_info {
  uint64_t struct_size;
  // 128 for each head.
  int32_t hidden_size;
  int32_t mlp_size;
  int32_t double_blocks;
  int32_t single_blocks;
  // The values of an image token as it enters: 64, or 128 for Canny and Depth, or 384 for Fill.
  int32_t input_size;
  // The same as it leaves.
  int32_t output_size;
  // The width of T5's output.
  int32_t text_size;
  // The width of CLIP's pooled vector.
  int32_t pooled_size;
  // 0 for schnell, which ignores the guidance value.
  int32_t has_guidance;
  // The `inlay_precision` in use.
  int32_t precision;
  // How many of the checkpoint's matrices the LoRAs change, with q, k and v as one.
  int64_t merged_matrices;
} flux_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t flux_model_get_info(const struct flux_model *model, struct flux_model_info *info, size_t struct_size);

// The bytes that `flux_model_load` needs, or 0 on failure.
size_t flux_model_weights_size(const struct flux_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t flux_model_load(struct flux_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t flux_model_destroy(struct flux_model *model);

typedef struct flux_config {
  uint64_t struct_size;
  // Gives the device, the context and the precision. No default.
  const struct flux_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens of an image and its reference together, up to 1,048,576. A token is 2 x 2 pixels of a
  // latent, or 16 x 16 of a picture. Default: 4,096.
  int64_t max_image_tokens;
  // Up to 1,048,576. Default: 512.
  int64_t max_text_tokens;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
  // 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
  int32_t widen_fp8;
  // 1 computes attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
  int32_t attention_8bit;
} flux_config;

void flux_config_init(struct flux_config *config, size_t struct_size);

// The bytes that `flux_engine_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t flux_engine_workspace_size(const struct flux_config *config);

// The bytes of one step's modulations, or 0 for a bad config. Needs no GPU.
size_t flux_engine_modulations_size(const struct flux_config *config);

// Puts the kernels that `flux_engine_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t flux_engine_precompile(const struct flux_config *config, int32_t compute_capability);

// Runs a FLUX.1 transformer within fixed capacities. One call at a time.
typedef struct flux_engine flux_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct flux_engine *flux_engine_create(const struct flux_config *config, void *workspace, size_t workspace_size);

// For a host that holds a checkpoint's tensors itself: names those of single-stream block `index`, and refuses what
// `flux_model_open` would refuse of that block.
//
// `header` is the JSON of a safetensors header, which needs no offsets. Its `__metadata__` also has the text of each
// `.comfy_quant` tensor, under that name. `found` has 8,192 bytes, and receives JSON with a NUL: a list
// of the modulation, linear1, linear2 and the norms of q and k, each a list of the parts to stack. A part has the names
// `weight`, `bias` and `scale`, `fp8` if it may be multiplied so, and `copies`: a fused weight and bias that must agree.
int32_t flux_find_single_block(const char *header,
                               int32_t index,
                               char *found);

// Writes the `steps + 1` noise levels of FLUX's schedule, from 1 down to 0, to host memory. `image_tokens` shifts
// them, and leaves out any reference. For schnell, whose levels are evenly spaced, pass 0.
int32_t flux_schedule(int64_t steps, int64_t image_tokens, float *sigmas);

// Pointers are to memory of the model's device, aligned to 16, except `sigmas`.
typedef struct flux_modulate_args {
  uint64_t struct_size;
  // Up to 10,000. Default: 1.
  int64_t steps;
  // `[steps]` in host memory, read during the call: each step's noise level, from 0 to 1.
  const float *sigmas;
  // `[pooled_size]`: CLIP's pooled vector.
  const float *pooled;
  // NULL, or `[steps][hidden_size]`: the host's own sum of the three embeddings, before SiLU. `sigmas`,
  // `pooled` and `guidance` are then not read.
  const float *vec;
  // Receives `flux_engine_modulations_size` bytes for each step. They suit any engine on the same checkpoint
  // and LoRAs, on either device.
  float *out;
  // From -1,000 to 1,000. A model without guidance ignores it. Default: 3.5.
  double guidance;
} flux_modulate_args;

void flux_modulate_args_init(struct flux_modulate_args *args, size_t struct_size);

// Computes every block's shifts, scales and gates for some steps.
int32_t flux_engine_modulate(struct flux_engine *engine, const struct flux_modulate_args *args, void *stream);

// Pointers are to dense memory of the model's device, aligned to 16, unless a field says otherwise. A latent has
// `output_size / 4` channels, which is 16.
typedef struct flux_step_args {
  uint64_t struct_size;
  // Of the latent: even, and an eighth of the picture's.
  int64_t height;
  int64_t width;
  // From 1 to `max_text_tokens`.
  int64_t text_length;
  // `[channels][height][width]`
  const float *latent;
  // `[(input_size - output_size) / 4][height][width]`, for the models that have such channels. Fill's are the
  // masked image's latent and then the mask's 64.
  const float *condition;
  // NULL, or Kontext's reference image: `[channels][reference_height][reference_width]`.
  const float *reference;
  int64_t reference_height;
  int64_t reference_width;
  // `[text_length][text_size]`: T5's output.
  const float *text;
  // What `flux_engine_modulate` has made for this step, or for all `steps` of `flux_engine_sample`.
  const float *modulations;
  // NULL, or a host array with a pointer for each double-stream block. Each is NULL, or a ControlNet's residual
  // to add after that block: `[height * width / 4][hidden_size]`, bf16 on CUDA and f32 on the CPU.
  const void *const *double_residuals;
  // The same for the single-stream blocks.
  const void *const *single_residuals;
  // Receives a latent. It may be `latent` or `base`, and must overlap nothing else.
  float *out;
  // Only for `flux_engine_step`: a latent, or NULL for zeros.
  const float *base;
  // Only for `flux_engine_step`. Default: 1.
  double factor;
  // Only for `flux_engine_sample`. Up to 10,000.
  int64_t steps;
  // Only for `flux_engine_sample`. `[steps + 1]` in host memory, read during the call.
  const float *sigmas;
} flux_step_args;

void flux_step_args_init(struct flux_step_args *args, size_t struct_size);

// Runs the whole transformer once: `out = base + factor * velocity`. On CUDA it only enqueues, so it can be
// captured in a graph.
int32_t flux_engine_step(struct flux_engine *engine, const struct flux_step_args *args, void *stream);

// Runs `steps` Euler steps from `latent` into `out`: each adds the velocity times the change in sigma.
int32_t flux_engine_sample(struct flux_engine *engine, const struct flux_step_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t flux_engine_destroy(struct flux_engine *engine);

// ==== FLUX.1: the text encoders ======================================================================================

// CLIP's text model or T5's encoder, for one device and precision. Once it is loaded, engines on any threads may
// share it.
typedef struct flux_text_model flux_text_model;

// One of FLUX.1's two text encoders.
typedef enum flux_text_encoder {
  // CLIP-L's text model, which gives the pooled vector.
  FLUX_TEXT_ENCODER_CLIP = 1,
  // T5's encoder, which gives the text's tokens.
  FLUX_TEXT_ENCODER_T5 = 2,
} flux_text_encoder;

typedef struct flux_text_model_config {
  uint64_t struct_size;
  // diffusers' folder of the encoder or of its pipeline, a safetensors file, an index of shards, or for T5 a
  // GGUF file. No default.
  const char *path;
  // The folder of the tokenizer or of a pipeline. Default: NULL, for the one that goes with the folder at
  // `path`. A single file has none.
  const char *tokenizer_path;
  // A `flux_text_encoder`. No default.
  int32_t encoder;
  // 0 reads no tokenizer, for a host that has the ids. Default: 1.
  int32_t load_tokenizer;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
  // `flux_text_model_load`, else the primary one.
  void *context;
  // An `inlay_precision`: F32 on the CPU, and on CUDA BF16 or FP8. FP8 holds the matrices in e4m3, and multiplies
  // in BF16. In the others, GGUF's quantised matrices stay so. The default on CUDA is FP8 if the file is in
  // e4m3, and else BF16.
  int32_t precision;
  // The most threads that `flux_text_model_load` uses, counting the caller's. Default: 16.
  int32_t max_threads;
  // Gives the files, and is told of texts that are cut. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `flux_text_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} flux_text_model_config;

void flux_text_model_config_init(struct flux_text_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
// engines are destroyed.
struct flux_text_model *flux_text_model_open(const struct flux_text_model_config *config);

typedef struct flux_text_model_info {
  uint64_t struct_size;
  int32_t hidden_size;
  int32_t layers;
  int32_t vocabulary_size;
  // The length to which diffusers cuts and pads a prompt: 77 for CLIP-L, and 512 for T5.
  int32_t usual_length;
  // The most tokens that it can take.
  int32_t max_length;
  // The `inlay_precision` in use.
  int32_t precision;
} flux_text_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t flux_text_model_get_info(const struct flux_text_model *model,
                                 struct flux_text_model_info *info,
                                 size_t struct_size);

// The bytes that `flux_text_model_load` needs, or 0 on failure.
size_t flux_text_model_weights_size(const struct flux_text_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t flux_text_model_load(struct flux_text_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t flux_text_model_destroy(struct flux_text_model *model);

typedef struct flux_text_config {
  uint64_t struct_size;
  // Gives the device, the context and the precision. No default.
  const struct flux_text_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // Up to the model's `max_length`. Default: -1, for its `usual_length`.
  int64_t max_tokens;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
} flux_text_config;

void flux_text_config_init(struct flux_text_config *config, size_t struct_size);

// The bytes that `flux_text_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t flux_text_workspace_size(const struct flux_text_config *config);

// Puts the kernels that `flux_text_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t flux_text_precompile(const struct flux_text_config *config, int32_t compute_capability);

// Runs a text encoder on one text at a time.
typedef struct flux_text_engine flux_text_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct flux_text_engine *flux_text_create(const struct flux_text_config *config,
                                          void *workspace,
                                          size_t workspace_size);

// Writes exactly `length` ids to host memory: the text's, cut if it has more, and then padding. Returns how many are
// not padding, or -1. Needs no GPU, and no loaded weights.
int64_t flux_text_tokenize(const struct flux_text_model *model, const char *text, int32_t *token_ids, int64_t length);

// Pointers are to dense memory of the model's device.
typedef struct flux_text_args {
  uint64_t struct_size;
  // From 1 to `max_tokens`, with any padding. T5 attends to that too, so it changes the image.
  int64_t tokens;
  // `[tokens]`. One that is outside the vocabulary makes all results NaN, and sets `INLAY_FAULT_BAD_INDEX`.
  const int32_t *token_ids;
  // Receives `[tokens][hidden_size]`, aligned to 16. T5's are the `text` of `flux_step_args`. With CLIP it may
  // be NULL.
  float *hidden_states;
  // NULL, or with CLIP it receives `[hidden_size]`, aligned to 16: the `pooled` of `flux_modulate_args`.
  float *pooled;
  // NULL, or a status word.
  uint32_t *status;
} flux_text_args;

void flux_text_args_init(struct flux_text_args *args, size_t struct_size);

// Encodes one text. On CUDA it only enqueues, so it can be captured in a graph.
int32_t flux_text_forward(struct flux_text_engine *engine, const struct flux_text_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t flux_text_destroy(struct flux_text_engine *engine);

// ==== FLUX.1: the VAE ================================================================================================

// The decoder of FLUX.1's VAE for one device: in f32 on the CPU, and in bf16 on CUDA. Once it is loaded, engines on
// any threads may share it.
typedef struct flux_vae_model flux_vae_model;

typedef struct flux_vae_model_config {
  uint64_t struct_size;
  // A safetensors file such as ae.safetensors, or diffusers' folder of the VAE or of its pipeline. Without
  // diffusers' config, the latent's factors are FLUX.1's. No default.
  const char *path;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine on them. Default: NULL, for the one that is current in
  // `flux_vae_model_load`, else the primary one.
  void *context;
  // The most threads that `flux_vae_model_load` uses, counting the caller's. Default: 16.
  int64_t max_threads;
  // Gives the files. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `flux_vae_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} flux_vae_model_config;

void flux_vae_model_config_init(struct flux_vae_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU. The files stay open until the model and its
// engines are destroyed.
struct flux_vae_model *flux_vae_model_open(const struct flux_vae_model_config *config);

typedef struct flux_vae_model_info {
  uint64_t struct_size;
  // 16 in FLUX.1.
  int32_t latent_channels;
  // A picture's sides over its latent's: 8 in FLUX.1.
  int32_t scale;
  // `flux_vae_forward` starts from `latent / scaling_factor + shift_factor`.
  float scaling_factor;
  float shift_factor;
} flux_vae_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t flux_vae_model_get_info(const struct flux_vae_model *model,
                                struct flux_vae_model_info *info,
                                size_t struct_size);

// The bytes that `flux_vae_model_load` needs, or 0 on failure.
size_t flux_vae_model_weights_size(const struct flux_vae_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t flux_vae_model_load(struct flux_vae_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t flux_vae_model_destroy(struct flux_vae_model *model);

typedef struct flux_vae_config {
  uint64_t struct_size;
  // Gives the device and the context. No default.
  const struct flux_vae_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most that a latent's height times its width may be, up to 1,048,576. Default: 16,384, for a picture of
  // 1024 x 1024.
  int64_t max_latent_pixels;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
} flux_vae_config;

void flux_vae_config_init(struct flux_vae_config *config, size_t struct_size);

// The bytes that `flux_vae_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t flux_vae_workspace_size(const struct flux_vae_config *config);

// Puts the kernels that `flux_vae_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t flux_vae_precompile(const struct flux_vae_config *config, int32_t compute_capability);

// Decodes latents up to a fixed size. One call at a time.
typedef struct flux_vae_engine flux_vae_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct flux_vae_engine *flux_vae_create(const struct flux_vae_config *config, void *workspace, size_t workspace_size);

// Pointers are to dense memory of the model's device, aligned to their elements, except `cancel`.
typedef struct flux_vae_args {
  uint64_t struct_size;
  // Of the latent.
  int64_t height;
  int64_t width;
  // `[latent_channels][height][width]`, as `flux_engine_sample` leaves it.
  const float *latent;
  // Receives `[scale * height][scale * width][3]`: red, green and blue from 0 to 255, with the top row first.
  // It may be NULL if `values` is not.
  uint8_t *pixels;
  // NULL, or receives the same before it is clamped and rounded. -1 is black, and 1 is white.
  float *values;
  // NULL, or a status word. It gets `INLAY_FAULT_NON_FINITE`.
  uint32_t *status;
  // NULL, or a flag in host memory. While it is not 0, the call fails with `INLAY_STATUS_CANCELLED`. On the CPU
  // another thread may set it to stop a call that has begun, whose results are then garbage.
  const int32_t *cancel;
} flux_vae_args;

void flux_vae_args_init(struct flux_vae_args *args, size_t struct_size);

// Decodes one latent, whole and without tiles. On CUDA it only enqueues, so it can be captured in a graph.
int32_t flux_vae_forward(struct flux_vae_engine *engine, const struct flux_vae_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t flux_vae_destroy(struct flux_vae_engine *engine);

// ==== FLUX.1: from a prompt to pixels, with the models above =========================================================

// The four models are for one device. They have no defaults, and may be destroyed once the pipeline is created.
typedef struct flux_pipeline_config {
  uint64_t struct_size;
  // With its tokenizer.
  const struct flux_text_model *clip;
  // With its tokenizer.
  const struct flux_text_model *t5;
  // With all its parts.
  const struct flux_model *transformer;
  const struct flux_vae_model *vae;
  // diffusers' scheduler_config.json, or the folder of the scheduler or of its pipeline. Default: NULL, for
  // that of the pipeline in whose folder the transformer was opened. Without one, the schedule is dev's if the
  // transformer has guidance, and else schnell's.
  const char *scheduler_path;
  // Gives the scheduler's file. Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most that an image's width times its height may be, from 256 to 8192 x 8192. Default: 1024 x 1024.
  int64_t max_pixels;
  // Of T5, up to 8,192. Default: 512.
  int64_t max_text_tokens;
  // Up to 10,000. Each takes 4 MB of the workspace. Default: 50.
  int64_t max_steps;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
  // 1 computes the transformer's attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
  int32_t attention_8bit;
  // With 1 the models are only opened, and each call loads them from their files into the workspace, one after
  // the other, in the transformer's context. Default: 0, for models that you have loaded.
  int32_t load_in_turn;
} flux_pipeline_config;

void flux_pipeline_config_init(struct flux_pipeline_config *config, size_t struct_size);

// The bytes that `flux_pipeline_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t flux_pipeline_workspace_size(const struct flux_pipeline_config *config);

// Puts the kernels that `flux_pipeline_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t flux_pipeline_precompile(const struct flux_pipeline_config *config, int32_t compute_capability);

// Makes images with FLUX.1's four models. One call at a time.
typedef struct flux_pipeline flux_pipeline;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The models must be loaded, unless `load_in_turn` is set.
struct flux_pipeline *flux_pipeline_create(const struct flux_pipeline_config *config,
                                           void *workspace,
                                           size_t workspace_size);

// Pointers are to host memory, except `device_pixels`.
typedef struct flux_generate_args {
  uint64_t struct_size;
  // It may be empty. Each encoder takes as many of its tokens as fit.
  const char *prompt;
  // Another prompt for T5. Default: NULL, which like an empty one stands for `prompt`.
  const char *t5_prompt;
  // Multiples of 16. Default: 1,024 each.
  int64_t width;
  int64_t height;
  // From 1 to `max_steps`. schnell is made for 4. Default: 28.
  int64_t steps;
  // The tokens to which T5's prompt is cut and padded, up to `max_text_tokens`. Default: 512.
  int64_t text_length;
  // From -1,000 to 1,000. A model without guidance ignores it. Default: 3.5.
  double guidance;
  // Gives the same noise on every device, but not PyTorch's. Default: 0.
  uint64_t seed;
  // NULL, or standard normal noise in place of the seed's: `[latent_channels][height / scale][width / scale]`
  // by `flux_vae_model_info`, which is `[16][height / 8][width / 8]`.
  const float *noise;
  // Receives `[height][width][3]`: red, green and blue, with the top row first. A call that fails leaves it.
  uint8_t *pixels;
  // The same in memory of the device, where a call that fails while it decodes leaves garbage. Give one of the two.
  uint8_t *device_pixels;
  // Is told at the start, after the text, after each step and at the end, of `steps + 2` in all. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`.
  void *progress_user;
  // NULL, or a flag that any thread may set. While it is not 0, the call stops with `INLAY_STATUS_CANCELLED`:
  // at once while it loads or on the CPU, and on CUDA after the current step.
  const int32_t *cancel;
} flux_generate_args;

void flux_generate_args_init(struct flux_generate_args *args, size_t struct_size);

// Makes one image. Waits for the stream, so it cannot be captured.
int32_t flux_pipeline_generate(struct flux_pipeline *pipeline, const struct flux_generate_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t flux_pipeline_destroy(struct flux_pipeline *pipeline);

// ==== FLUX.1: blocks on your weights =================================================================================

typedef struct flux_blocks_config {
  uint64_t struct_size;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the current one, else the primary one.
  void *context;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one item of a batch, text and image; up to 1,048,576. Default: 4,608.
  int64_t max_tokens;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 uses only the kernels that run on every supported GPU. Default: 0.
  int32_t portable;
  // An `inlay_precision`, BF16 (the default), F16, or on the CPU F32: the type of weights that are not FP8, of
  // biases and of norm scales.
  int32_t precision;
  // 1 multiplies FP8 values by widening them, as GPUs before sm_89 must. It implies `portable`. Default: 0.
  int32_t widen_fp8;
  // Up to 64. The hidden size is 128 times this. Default: 24.
  int32_t heads;
  // A multiple of 128, up to 32,768. Default: 12,288.
  int32_t mlp_size;
  // 1 computes attention in 8 bits on CUDA, which is faster and less exact. Default: 0.
  int64_t attention_8bit;
} flux_blocks_config;

void flux_blocks_config_init(struct flux_blocks_config *config, size_t struct_size);

// The bytes that `flux_blocks_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t flux_blocks_workspace_size(const struct flux_blocks_config *config);

// Puts the kernels that `flux_blocks_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t flux_blocks_precompile(const struct flux_blocks_config *config, int32_t compute_capability);

// Runs double-stream and single-stream blocks. It holds no weights, so one serves a whole model. One call at a
// time.
typedef struct flux_blocks flux_blocks;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
struct flux_blocks *flux_blocks_create(const struct flux_blocks_config *config, void *workspace, size_t workspace_size);

// How a weight matrix is stored. The true weight is the stored one times its scale.
typedef enum ssb_weight_format {
  // The config's precision, without a scale.
  SSB_WEIGHT_FORMAT_HALF = 0,
  // e4m3 (the "fn" kind), with one scale.
  SSB_WEIGHT_FORMAT_FP8 = 1,
  // e4m3, with a scale for each output.
  SSB_WEIGHT_FORMAT_FP8_PER_ROW = 2,
} ssb_weight_format;

// A linear layer that the host lends for one call. In one call, all are in FP8 or none is.
typedef struct flux_linear {
  // `[outputs][inputs]`, as PyTorch stores it.
  const void *weight;
  // NULL, or for a layer that makes q, k and v, the rows of k and of v apart. `weight` then has only those of q.
  const void *key_weight;
  const void *value_weight;
  // With those two, the rest of a single-stream block's `linear1`.
  const void *mlp_weight;
  // Read only in FP8: one, or `[outputs]`.
  const float *scale;
  // `[outputs]`
  const void *bias;
  // An `ssb_weight_format`.
  int64_t format;
} flux_linear;

// The text's or the image's part of a double-stream block.
typedef struct flux_stream {
  // At least 1.
  int64_t length;
  // `[batch][length][hidden]`: bf16 on CUDA, and f32 on the CPU.
  const void *x;
  // Receives the same. It may be `x`, and must overlap nothing else.
  void *out;
  // `[batch][6][hidden]`: shift, scale and gate for attention, and then for the MLP.
  const float *modulation;
  // `[128]`, as is `key_norm`.
  const void *query_norm;
  const void *key_norm;
  // `[3 * hidden][hidden]`
  struct flux_linear qkv;
  // `[hidden][hidden]`
  struct flux_linear projection;
  // `[mlp_size][hidden]`
  struct flux_linear mlp_in;
  // `[hidden][mlp_size]`
  struct flux_linear mlp_out;
} flux_stream;

// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until
// the work is done. The two lengths together are at most `max_tokens`.
typedef struct flux_double_args {
  uint64_t struct_size;
  // Up to 65,536. The items run one after another. Default: 1.
  int64_t batch;
  // `[tokens][64][2]`, or with `positions_per_item` `[batch][tokens][64][2]`: the cosine and sine by which each
  // adjacent pair of a head's channels rotates. The text's tokens come first.
  const float *positions;
  // 1 or 0. Default: 0.
  int64_t positions_per_item;
  struct flux_stream text;
  struct flux_stream image;
} flux_double_args;

void flux_double_args_init(struct flux_double_args *args, size_t struct_size);

// Runs one double-stream block. On CUDA it only enqueues, so it can be captured in a graph.
int32_t flux_blocks_double(struct flux_blocks *blocks, const struct flux_double_args *args, void *stream);

// Fields are as those of `flux_double_args` and `flux_stream`.
typedef struct flux_single_args {
  uint64_t struct_size;
  int64_t batch;
  int64_t length;
  const void *x;
  void *out;
  // `[batch][3][hidden]`: shift, scale and gate.
  const float *modulation;
  const float *positions;
  int64_t positions_per_item;
  const void *query_norm;
  const void *key_norm;
  // `[3 * hidden + mlp_size][hidden]`: the rows of q, k, v and the MLP.
  struct flux_linear linear1;
  // `[hidden][hidden + mlp_size]`
  struct flux_linear linear2;
} flux_single_args;

void flux_single_args_init(struct flux_single_args *args, size_t struct_size);

// The same for a single-stream block.
int32_t flux_blocks_single(struct flux_blocks *blocks, const struct flux_single_args *args, void *stream);

// Pointers are as those of `flux_double_args`.
typedef struct flux_blocks_modulate_args {
  uint64_t struct_size;
  // Up to 65,536. Default: 1.
  int64_t batch;
  // bf16 `[batch][hidden]`, on either device: the time and guidance embedding, before SiLU.
  const void *vec;
  // Receives `[batch][6][hidden]`, as `flux_stream.modulation` takes it.
  float *out;
  // `[6 * hidden][hidden]`
  struct flux_linear matrix;
} flux_blocks_modulate_args;

void flux_blocks_modulate_args_init(struct flux_blocks_modulate_args *args, size_t struct_size);

// Makes the modulation of one stream of a double-stream block, SiLU(vec)·Wᵀ + b, for a host that cannot
// multiply by a matrix in FP8. It only enqueues too.
int32_t flux_blocks_modulate(struct flux_blocks *blocks, const struct flux_blocks_modulate_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t flux_blocks_destroy(struct flux_blocks *blocks);

// ==== Mamba-3: models and saved states ===============================================================================

// A Mamba-3 SISO model for one device and precision. Once it is loaded, engines on any threads may share it.
typedef struct m3_model m3_model;

// The function that makes the size of A from its raw value. No official checkpoint says which it has.
typedef enum m3_activation {
  // 1 + v from zero up, and 1 / (1 - v) below: the authors' since June 2026, and mamba-rs's.
  M3_ACTIVATION_HEAVY_TAIL = 1,
  // As in mamba-ssm 2.3.2 and flash-linear-attention.
  M3_ACTIVATION_SOFTPLUS = 2,
} m3_activation;

// The defaults are the authors'. There are `heads` = inner_size / head_size, and `angles` = state_size *
// rope_fraction / 2, rounded down.
typedef struct m3_shape {
  uint64_t struct_size;
  // d_model: a multiple of 8, up to 8,192. No default.
  int32_t hidden_size;
  // Up to 1,024. Default: 1.
  int32_t layers;
  // expand * d_model: a multiple of head_size * groups, up to 32,768. Default: -1, for twice `hidden_size`.
  int32_t inner_size;
  // headdim: a multiple of 8, up to 128. Default: 64.
  int32_t head_size;
  // d_state: even, from 8 to 256. Default: 128.
  int32_t state_size;
  // Default: 1.
  int32_t groups;
  // 0.5 (the default) or 1.
  float rope_fraction;
  // An `m3_activation`. Default: HEAVY_TAIL.
  int32_t a_activation;
  // The least size of A. Default: 1e-4.
  float a_floor;
  // 1 normalises each head before its gate. Default: 0.
  int32_t output_norm;
  // The width of each layer's MLP: a multiple of 8, up to 65,536. Default: 0, for none.
  int32_t mlp_size;
  // The rows of the token embedding, up to 1,048,576. Default: 0, for a model that takes features.
  int32_t vocabulary_size;
  // The width of the features that a projection takes, up to 65,536. Default: 0, for `hidden_size` and no
  // projection.
  int32_t input_size;
  // The width of the head, up to 1,048,576. Default: 0, for none.
  int32_t logits_size;
  // 1 makes the head the embedding. Default: 0.
  int32_t tie_embeddings;
  // Of the residual's norms, and of those within a mixer. Default: 1e-5.
  float norm_epsilon;
  float mixer_epsilon;
  // Must be 0.
  int32_t reserved;
} m3_shape;

void m3_shape_init(struct m3_shape *shape, size_t struct_size);

// Give either `path` or `shape`.
typedef struct m3_model_config {
  uint64_t struct_size;
  // A folder with the authors' config.json and a model.safetensors, or a file from mamba-rs or
  // `m3_trainer_save`.
  const char *path;
  // A new model, with the authors' initial values.
  const struct m3_shape *shape;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // The `CUcontext` of the weights and of every engine and trainer on them. Default: NULL, for the one that is
  // current in `m3_model_load` or `m3_trainer_create`, else the primary one.
  void *context;
  // An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
  int32_t precision;
  // With `path`, an `m3_activation`. Default: 0, for the file's if it has one, else HEAVY_TAIL.
  int32_t a_activation;
  // With `shape`, what the initial values come from. They are the same on every device. Default: 0.
  uint64_t seed;
  // With `shape`, each head's first time step is log-uniform between the first two, and at least the third.
  // Default: 0.001, 0.1 and 0.0001.
  double dt_min;
  double dt_max;
  double dt_init_floor;
  // The most threads that `m3_model_load` uses, counting the caller's. Default: 16.
  int64_t max_threads;
  // Gives the files. Default: NULL, for the disk.
  const struct inlay_runtime *runtime;
  // `m3_model_load` tells it of its work, in bytes, about every 20 ms and at the end. Default: NULL.
  inlay_progress_callback progress;
  // Passed to `progress`. Both must last until the model is loaded.
  void *progress_user;
  // A flag in host memory that lasts as long. While it is not 0, opening and loading stop with
  // `INLAY_STATUS_CANCELLED`. Any thread may set it. Default: NULL.
  const int32_t *cancel;
} m3_model_config;

void m3_model_config_init(struct m3_model_config *config, size_t struct_size);

// Reads and checks everything but the weights' values. Needs no GPU.
struct m3_model *m3_model_open(const struct m3_model_config *config);

typedef struct m3_model_info {
  uint64_t struct_size;
  // The bytes of one sequence's state: a slot.
  uint64_t slot_size;
  // The bytes that `m3_state_save` writes.
  uint64_t saved_state_size;
  // The values in a trainer's flat weights and gradients, padding included.
  int64_t flat_values;
  // How many tensors `m3_model_get_tensor` knows.
  int32_t tensors;
  // The `inlay_precision` in use.
  int32_t precision;
} m3_model_info;

// Fills `info`, whose sizeof is `struct_size`.
int32_t m3_model_get_info(const struct m3_model *model, struct m3_model_info *info, size_t struct_size);

// Fills `shape`, whose sizeof is `struct_size`.
int32_t m3_model_get_shape(const struct m3_model *model, struct m3_shape *shape, size_t struct_size);

// Where a parameter is in a trainer's flat weights and gradients. The places may change in any release.
typedef struct m3_tensor_info {
  uint64_t struct_size;
  // As in an official checkpoint.
  char name[96];
  // Its first `rank` entries are used.
  int64_t shape[3];
  int64_t rank;
  // In values: of its first, and between the rows of a matrix. Anything else is dense.
  int64_t offset;
  int64_t row_stride;
} m3_tensor_info;

// Fills `info`, whose sizeof is `struct_size`, for one of the model's `tensors`.
int32_t m3_model_get_tensor(const struct m3_model *model,
                            int32_t index,
                            struct m3_tensor_info *info,
                            size_t struct_size);

// The bytes that `m3_model_load` needs, or 0 on failure.
size_t m3_model_weights_size(const struct m3_model *model);

// Puts the weights into `weights`, once for each model, as its engines need. Waits for the stream.
//
// `weights` is memory of the model's device, aligned to 256. It must stay unchanged until the last engine
// on this model has finished. Its layout is private and may change in any release, so do not store it.
int32_t m3_model_load(struct m3_model *model, void *weights, size_t weights_size, void *stream);

// What was made from the model keeps working, as long as its weight buffer lasts.
int32_t m3_model_destroy(struct m3_model *model);

// Writes the state in `slot`, memory of a loaded model's device, to `saved_state_size` bytes of host memory. Any later
// release loads them into the same weights, on any device and in any precision. Waits for the stream.
int32_t m3_state_save(const struct m3_model *model, const float *slot, void *bytes, size_t size, void *stream);

// Fills `slot` from the `size` bytes that `m3_state_save` wrote, in this release or an earlier one. A damaged state,
// or one of another shape or of other weights, is refused. Waits for the stream.
int32_t m3_state_load(const struct m3_model *model, float *slot, const void *bytes, size_t size, void *stream);

// The same, but it also takes the state of other weights of the same shape. That makes sense only if they differ
// little, as in a learner whose agents carry on through its updates.
int32_t m3_state_load_any_weights(const struct m3_model *model,
                                  float *slot,
                                  const void *bytes,
                                  size_t size,
                                  void *stream);

// ==== Mamba-3: inference =============================================================================================

// The device and the precision are the model's.
typedef struct m3_engine_config {
  uint64_t struct_size;
  // No default.
  const struct m3_model *model;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one call, up to 16,777,216. Default: 8,192.
  int64_t max_tokens;
  // The most sequences in one call, up to 16,384. Default: 64.
  int64_t max_sequences;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 stays within what every supported GPU has. Default: 0.
  int32_t portable;
  // The slot that marks a sequence as padding, which is skipped in silence. Default: -1.
  int32_t padding_slot;
  // 1 leaves out burn-in and prefill, and takes `max_sequences` for `max_tokens`. There is then less to compile.
  // Default: 0.
  int32_t step_only;
} m3_engine_config;

void m3_engine_config_init(struct m3_engine_config *config, size_t struct_size);

// The bytes that `m3_engine_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t m3_engine_workspace_size(const struct m3_engine_config *config);

// Puts the kernels that `m3_engine_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t m3_engine_precompile(const struct m3_engine_config *config, int32_t compute_capability);

// Runs a loaded `m3_model` on states of the host's. One call at a time.
typedef struct m3_engine m3_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// The model must be loaded.
struct m3_engine *m3_engine_create(const struct m3_engine_config *config, void *workspace, size_t workspace_size);

// Pointers are to dense memory of the engine's device that lasts until the work is done. `states`, `features`,
// `hidden` and `logits` are aligned to 16 bytes.
//
// A sequence with a bad slot, offset or token id is skipped: its slots stay as they were, and its outputs are
// zeros, as are those of rows outside every sequence.
typedef struct m3_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // The rows of each buffer; at most `max_tokens`.
  int64_t tokens;
  // `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
  // Default: NULL, for sequences that share the rows equally.
  const int32_t *offsets;
  // `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
  // call. Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
  const uint8_t *has_state;
  // How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
  // NULL.
  int64_t slot_count;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // `slot_count` slots of the model's `slot_size` bytes. All zeros is a new sequence.
  float *states;
  // `[tokens]`, for a model with a vocabulary.
  const int32_t *token_ids;
  // `[tokens][input_size]` for any other, or `[tokens][hidden_size]` if it has no projection.
  const float *features;
  // Receives `[rows][hidden_size]`, after the final norm, or NULL.
  float *hidden;
  // Receives `[rows][logits_size]`, or NULL.
  float *logits;
  // 1 makes `rows` the sequences, and gives each one's last token. Default: 0, for `tokens`.
  int64_t last_only;
} m3_args;

void m3_args_init(struct m3_args *args, size_t struct_size);

// Runs one token of each sequence, so `tokens` is `sequences` and `offsets` is NULL. On CUDA it only enqueues.
int32_t m3_step(struct m3_engine *engine, const struct m3_args *args, void *stream);

// Runs sequences of any length token by token, with the step's arithmetic. On CUDA it only enqueues.
int32_t m3_burn_in(struct m3_engine *engine, const struct m3_args *args, void *stream);

// Runs sequences of any length. On CUDA it works in chunks on the tensor cores, and only enqueues.
int32_t m3_prefill(struct m3_engine *engine, const struct m3_args *args, void *stream);

// Pointers are to memory of the engine's device that lasts until the work is done.
typedef struct m3_state_args {
  uint64_t struct_size;
  // How many slots to reset or copy; at most `max_sequences`.
  int64_t count;
  // `[count]`: the slots to reset, or to copy from. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[count]`: the slots to copy to, none of which another copy of the call may read or write.
  // Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // How many slots each pool has. Default: -1, for `count`, which needs both arrays of slots to be NULL.
  int64_t slot_count;
  // As in `m3_args`.
  float *states;
  // The pool to copy to. Default: NULL, for `states`.
  float *destination_states;
  // One word that gains `inlay_fault` bits, or NULL. A slot out of range is skipped.
  uint32_t *status;
} m3_state_args;

void m3_state_args_init(struct m3_state_args *args, size_t struct_size);

// Makes slots those of new sequences. On CUDA it only enqueues.
int32_t m3_state_reset(struct m3_engine *engine, const struct m3_state_args *args, void *stream);

// Copies slots within a pool or to another. On CUDA it only enqueues.
int32_t m3_state_copy(struct m3_engine *engine, const struct m3_state_args *args, void *stream);

// Logits are divided by the temperature. `top_k` then keeps the likeliest tokens, and `top_p` the fewest of those
// that hold that share of their probability; both keep ties. Pointers are to memory of the engine's device.
typedef struct m3_sample_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // `[sequences][logits_size]`. Minus infinity rules a token out.
  const float *logits;
  // `[sequences]`: any numbers, which each call moves on, so that a graph draws anew at every replay. Only a
  // temperature above 0 needs them.
  uint64_t *seeds;
  // Receives `[sequences]`. A row with a NaN, or whose greatest logit is infinite, gets -1, which a step skips.
  int32_t *token_ids;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // Default: 0, for the first of the likeliest tokens.
  float temperature;
  // Above 0, up to 1. Default: 1.
  float top_p;
  // Default: 0, for all tokens.
  int64_t top_k;
} m3_sample_args;

void m3_sample_args_init(struct m3_sample_args *args, size_t struct_size);

// Draws each sequence's next token. On CUDA it only enqueues, so with `m3_step` it makes a graph that feeds
// itself.
int32_t m3_sample(struct m3_engine *engine, const struct m3_sample_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t m3_engine_destroy(struct m3_engine *engine);

// The same as `inlay_last_error`.
const char *m3_last_error(void);

// ==== Mamba-3: training ==============================================================================================

// Which parameters have no weight decay.
typedef enum m3_no_decay {
  // All decay, as in mamba-rs.
  M3_NO_DECAY_NOTHING = 0,
  // dt_bias and D, as the authors have it.
  M3_NO_DECAY_DT_BIAS_AND_D = 1,
  // Those, and all norms' weights and all biases.
  M3_NO_DECAY_ALL_VECTORS = 2,
} m3_no_decay;

// A bit for each field of `m3_trainer_config` that is saved with the optimiser's state.
typedef enum m3_setting {
  M3_SETTING_LEARNING_RATE = 1,
  M3_SETTING_BETA1 = 2,
  M3_SETTING_BETA2 = 4,
  M3_SETTING_EPSILON = 8,
  M3_SETTING_WEIGHT_DECAY = 16,
  M3_SETTING_MAX_GRADIENT_NORM = 32,
  M3_SETTING_GROWTH_INTERVAL = 64,
  M3_SETTING_NO_DECAY = 128,
} m3_setting;

// The device and the precision are the model's. The three buffers are memory of that device, aligned to 256, which
// lasts as long as the trainer. The size queries do not need them.
typedef struct m3_trainer_config {
  uint64_t struct_size;
  // Gives the shape and the first weights. It need not be loaded. No default.
  const struct m3_model *model;
  // Also gives the files for saving and resuming. Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // These five are as in `m3_engine_config`.
  int64_t max_tokens;
  int64_t max_sequences;
  int64_t max_shared_bytes;
  int32_t max_threads;
  int32_t portable;
  // The weights and the optimiser's state. It starts with the model's `flat_values` in f32, which the host may
  // read.
  void *parameters;
  uint64_t parameters_size;
  // `flat_values` gradients, times the loss scale. Between backward and update the host may read and change
  // them, as an all-reduce does. The padding between tensors must stay zero.
  float *gradients;
  uint64_t gradients_size;
  // What forward keeps for backward.
  void *activations;
  uint64_t activations_size;
  // Default: 0.001. An update can name another on the device.
  double learning_rate;
  // Default: 0.9, 0.999 and 1e-8.
  double beta1;
  double beta2;
  double epsilon;
  // Default: 0.01.
  double weight_decay;
  // Gradients with a larger global norm are scaled down to it. Default: infinity.
  double max_gradient_norm;
  // In F16 the loss scale starts here, halves at each skipped step, and doubles after `growth_interval` others
  // in a row. Other precisions have a scale of 1. Default: 65,536 and 2,000.
  double initial_loss_scale;
  int32_t growth_interval;
  // An `m3_no_decay`. Default: DT_BIAS_AND_D.
  int32_t no_decay;
  // `m3_trainer_resume` takes each `m3_setting` from its file, unless this config has another value than the
  // default, or has that setting's bit here. Default: 0.
  int64_t given_settings;
} m3_trainer_config;

void m3_trainer_config_init(struct m3_trainer_config *config, size_t struct_size);

// The bytes that `m3_trainer_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t m3_trainer_workspace_size(const struct m3_trainer_config *config);

// This and the next two give the bytes of the config's buffers, or 0 for a bad config. They need no GPU.
size_t m3_trainer_parameters_size(const struct m3_trainer_config *config);

size_t m3_trainer_gradients_size(const struct m3_trainer_config *config);

size_t m3_trainer_activations_size(const struct m3_trainer_config *config);

// Puts the kernels that `m3_trainer_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t m3_trainer_precompile(const struct m3_trainer_config *config, int32_t compute_capability);

// Trains a model with AdamW. One call at a time.
typedef struct m3_trainer m3_trainer;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
// Then call `m3_trainer_initialize` or `m3_trainer_resume`.
struct m3_trainer *m3_trainer_create(const struct m3_trainer_config *config, void *workspace, size_t workspace_size);

// Starts from the model's weights, with a new optimiser and zero gradients. Waits for the stream.
int32_t m3_trainer_initialize(struct m3_trainer *trainer, void *stream);

// Puts the trainer's weights in the place of a loaded model's, as if that had been loaded from a file saved now. Its
// engines and their graphs use them from then on. None of those may be at work meanwhile, except ahead in
// `model_stream`. Waits for both streams.
//
// The model has the trainer's shape, and any device and precision. `stream` is of the trainer's device and
// `model_stream` of the model's; they may be the same. Weights that are not finite or beyond the precision's range
// change nothing. `m3_trainer_initialize` still takes a model's weights from its file or seed.
int32_t m3_trainer_copy_weights(struct m3_trainer *trainer, struct m3_model *model, void *stream, void *model_stream);

// Replaces the config's `learning_rate`, also in graphs and in the files that are saved afterwards. Waits for the
// stream.
int32_t m3_trainer_set_learning_rate(struct m3_trainer *trainer, double learning_rate, void *stream);

// Goes on from a file of `m3_trainer_save`, with zero gradients and the saved settings (see `given_settings`), to the
// same bits as if it had never stopped. A file that is damaged or of another shape changes nothing. Waits for the
// stream.
int32_t m3_trainer_resume(struct m3_trainer *trainer, const char *path, void *stream);

// Writes the weights, and unless `weights_only` is 1 the optimiser's state and settings, to a safetensors file that
// `m3_model_open` takes too. Waits for the stream.
//
// Whatever happens on the disk, `path` has either its old file or the whole new one. A symbolic link is followed, an
// old file's permissions are kept, and anything but a regular file is refused.
int32_t m3_trainer_save(struct m3_trainer *trainer, const char *path, int32_t weights_only, void *stream);

// Pointers are to dense memory of the trainer's device that lasts until the work is done. Floats are aligned to 16
// bytes.
typedef struct m3_forward_args {
  uint64_t struct_size;
  // These seven are as in `m3_args`. A sequence's slot is its number.
  int64_t sequences;
  int64_t tokens;
  const int32_t *offsets;
  const uint8_t *has_state;
  uint32_t *status;
  const int32_t *token_ids;
  const float *features;
  // `sequences` slots, which must stay as they are until backward is done. Default: NULL, for zero states.
  const float *initial_states;
  // Receives `sequences` slots, or NULL.
  float *final_states;
  // Receives `[tokens][width]`, or NULL. `width` is `logits_size` for a model with a head, else `hidden_size`.
  float *outputs;
} m3_forward_args;

void m3_forward_args_init(struct m3_forward_args *args, size_t struct_size);

// Runs a batch and keeps its activations. On CUDA it only enqueues.
int32_t m3_trainer_forward(struct m3_trainer *trainer, const struct m3_forward_args *args, void *stream);

// Sizes are those of the last forward, and pointers as in `m3_forward_args`. Rows outside the sequences count for
// nothing. In F16, the gradients that backward writes, and `final_state_gradients`, are times the loss scale.
typedef struct m3_backward_args {
  uint64_t struct_size;
  // Give exactly one of these three. `[tokens]`, for the mean cross-entropy of the outputs.
  const int32_t *target_ids;
  // `[tokens][width]`, for their mean squared error.
  const float *target_values;
  // `[tokens][width]`: the gradient of the outputs, for a loss of the host's.
  const float *output_gradient;
  // Receives the mean loss, without `scale`, or NULL. It is 0 for the host's own loss, and NaN for a faulty
  // batch.
  float *loss;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // Receives the gradient of the features, or NULL.
  float *feature_gradient;
  // `sequences` slots. Default: NULL, for zeros.
  const float *final_state_gradients;
  // Receives the same for the state that each sequence started from, or NULL.
  float *initial_state_gradients;
  // Multiplies the outputs' gradient, such as by 1 over the number of ranks or of accumulated batches. Default:
  // 1.
  double scale;
  // The target id of tokens that do not count. Default: -100.
  int32_t ignore_index;
  // 1 adds to the gradients that are there. Default: 0.
  int32_t accumulate;
} m3_backward_args;

void m3_backward_args_init(struct m3_backward_args *args, size_t struct_size);

// Finds the gradients of the last forward. On CUDA it only enqueues.
//
// A batch with a bad target, token id or offset sets a status bit and puts a NaN among the gradients, so that
// the next update is skipped, on every rank of an all-reduce. `m3_trainer_get_report` then names the fault.
int32_t m3_trainer_backward(struct m3_trainer *trainer, const struct m3_backward_args *args, void *stream);

typedef struct m3_update_args {
  uint64_t struct_size;
  // One value on the device, so that a graph can follow a schedule. It is not saved. Default: NULL, for the
  // trainer's.
  const float *learning_rate;
  // One word on the device that gains INLAY_FAULT_NON_FINITE if the step is skipped, or NULL.
  uint32_t *status;
} m3_update_args;

void m3_update_args_init(struct m3_update_args *args, size_t struct_size);

// Takes one step of AdamW. If a gradient or the learning rate is not finite, or that is negative, the step is
// skipped: the weights, the moments and the step count stay as they were. On CUDA it only enqueues.
int32_t m3_trainer_update(struct m3_trainer *trainer, const struct m3_update_args *args, void *stream);

typedef struct m3_trainer_report {
  uint64_t struct_size;
  // The updates that were made, and those that were skipped.
  int64_t steps;
  int64_t skipped_steps;
  // Of the last backward.
  float loss;
  // Of the last update: the gradients' global norm before clipping, and 1 if it was made.
  float gradient_norm;
  int32_t applied;
  // That of the next backward.
  float loss_scale;
  // That of an update which names none: the config's, or that of the file which was resumed.
  double learning_rate;
} m3_trainer_report;

// Waits for the stream, and fills `report`, whose sizeof is `struct_size`. If a batch since the last such call had a
// fault, it then fails, once, with a message that names the fault.
int32_t m3_trainer_get_report(struct m3_trainer *trainer,
                              struct m3_trainer_report *report,
                              size_t struct_size,
                              void *stream);

// Its queued work must be done and its graphs gone.
int32_t m3_trainer_destroy(struct m3_trainer *trainer);

// ==== Mamba-3: the mixer alone =======================================================================================

typedef struct m3_mixer_config {
  uint64_t struct_size;
  // Its fields for layers, MLPs, inputs and the head are not used. No default.
  const struct m3_shape *shape;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the current one, else the primary one.
  void *context;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // These six are as in `m3_engine_config`.
  int64_t max_tokens;
  int64_t max_sequences;
  int64_t max_shared_bytes;
  int32_t max_threads;
  int32_t portable;
  int32_t padding_slot;
  // An `inlay_precision`: F32 on the CPU; BF16 (the default), F16, F32 or TF32 on CUDA.
  int32_t precision;
  // 1 allows `m3_mixer_backward`, for which the workspace is much larger, and CUDA needs cuBLASLt. Default: 0.
  int64_t backward;
} m3_mixer_config;

void m3_mixer_config_init(struct m3_mixer_config *config, size_t struct_size);

// The bytes that a prefill of `tokens`, at most `max_tokens`, keeps for backward, or 0 on failure.
size_t m3_mixer_activations_size(const struct m3_mixer_config *config, int64_t tokens);

// The bytes that `m3_mixer_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t m3_mixer_workspace_size(const struct m3_mixer_config *config);

// The bytes of one sequence's state, or 0 for a bad config.
size_t m3_mixer_slot_size(const struct m3_mixer_config *config);

// Puts the kernels that `m3_mixer_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t m3_mixer_precompile(const struct m3_mixer_config *config, int32_t compute_capability);

// Runs mixers of one shape, both projections included. It holds no weights, so one serves a whole model. One call
// at a time.
typedef struct m3_mixer m3_mixer;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
struct m3_mixer *m3_mixer_create(const struct m3_mixer_config *config, void *workspace, size_t workspace_size);

// One mixer's parameters as the authors' layer has them, or their gradients: dense, in memory of the device, and
// aligned to 16 bytes. The two matrices have the config's precision, and their gradients are f32 by default.
typedef struct m3_mixer_weights {
  uint64_t struct_size;
  // `[2 * inner_size + 2 * groups * state_size + 3 * heads + angles][hidden_size]`.
  void *in_proj;
  // `[hidden_size][inner_size]`.
  void *out_proj;
  // `[heads]` each.
  float *dt_bias;
  float *d;
  // `[state_size]` each.
  float *b_norm;
  float *c_norm;
  // `[heads][state_size]` each.
  float *b_bias;
  float *c_bias;
  // `[inner_size]` with `output_norm`, else NULL.
  float *norm;
} m3_mixer_weights;

void m3_mixer_weights_init(struct m3_mixer_weights *weights, size_t struct_size);

// Pointers are to dense memory of the device that lasts until the work is done, aligned to 16 bytes. Rows of
// `hidden_size` have the config's precision.
typedef struct m3_mixer_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // The rows of each buffer; at most `max_tokens`.
  int64_t tokens;
  // `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
  // Default: NULL, for sequences that share the rows equally.
  const int32_t *offsets;
  // `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
  // call. Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
  const uint8_t *has_state;
  // How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
  // NULL.
  int64_t slot_count;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // In host memory. What it points to is only read.
  const struct m3_mixer_weights *weights;
  // `[tokens][hidden_size]`. For backward it must be finite, outside the sequences too, as must
  // `output_gradient`.
  const void *input;
  // Receives `[tokens][hidden_size]`. Backward does not use it.
  void *output;
  // `slot_count` slots of `m3_mixer_slot_size` bytes. Default: NULL, for zero states.
  const float *initial_states;
  // The pool that receives the new states. Without `activations` it may be `initial_states`. Backward does not
  // use it. Default: NULL, for none.
  float *final_states;
  // `m3_mixer_activations_size` bytes, aligned to 256, in which prefill keeps what backward needs. Default:
  // NULL.
  void *activations;
  uint64_t activations_size;
  // The rest is for backward, which takes all else as its prefill had it. `[tokens][hidden_size]`.
  const void *output_gradient;
  // Receives `[tokens][hidden_size]`, or NULL.
  void *input_gradient;
  // In host memory. What it points to is added to.
  const struct m3_mixer_weights *weight_gradients;
  // A slot for each sequence, in their order. Default: NULL, for zeros.
  const float *final_state_gradients;
  // Receives the same for the state that each sequence started from, or NULL.
  float *initial_state_gradients;
  // With 1, the gradients of `in_proj` and `out_proj` have the config's precision, and are overwritten. That
  // spares a host that wants them so a clear and a conversion. Default: 0.
  int64_t replace_matrix_gradients;
} m3_mixer_args;

void m3_mixer_args_init(struct m3_mixer_args *args, size_t struct_size);

// As `m3_step`.
int32_t m3_mixer_step(struct m3_mixer *mixer, const struct m3_mixer_args *args, void *stream);

// As `m3_burn_in`.
int32_t m3_mixer_burn_in(struct m3_mixer *mixer, const struct m3_mixer_args *args, void *stream);

// As `m3_prefill`.
int32_t m3_mixer_prefill(struct m3_mixer *mixer, const struct m3_mixer_args *args, void *stream);

// The gradients of a prefill that kept its `activations`. On CUDA it only enqueues.
int32_t m3_mixer_backward(struct m3_mixer *mixer, const struct m3_mixer_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t m3_mixer_destroy(struct m3_mixer *mixer);

// ==== FLUX.1's single-stream block ===================================================================================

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
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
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
  // 1 computes attention in 8 bits on CUDA, whatever the weights' formats, which is faster and less exact. The
  // CPU computes it in f32 either way. Default: 0.
  int64_t attention_8bit;
} ssb_config;

void ssb_config_init(struct ssb_config *config, size_t struct_size);

// The bytes that `ssb_engine_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t ssb_engine_workspace_size(const struct ssb_config *config);

// The bytes of `ssb_forward_args.fp8_scratch`, or 0 for a bad config. Needs no GPU.
size_t ssb_engine_fp8_scratch_size(const struct ssb_config *config);

// Puts the kernels that `ssb_engine_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t ssb_engine_precompile(const struct ssb_config *config, int32_t compute_capability);

// Runs single-stream blocks within fixed capacities. It holds no weights, so one serves a whole model. One call at
// a time.
typedef struct ssb_engine ssb_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
struct ssb_engine *ssb_engine_create(const struct ssb_config *config, void *workspace, size_t workspace_size);

// All pointers are to dense memory of the engine's device, aligned to 16 (a single scale to 4), that lasts until
// the work is done. Weights are `[outputs][inputs]`, as PyTorch stores them, and are read anew by every call. A
// scale is not read when its format is `SSB_WEIGHT_FORMAT_HALF`. Biases and norm scales have the config's
// precision.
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
  // adjacent pair of a head's channels rotates.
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
  // For a host that keeps the first product's weights as four matrices, as diffusers does: those of k and v,
  // each `[hidden][hidden]`, and of the MLP, `[mlp_size][hidden]`. `linear1_weight` is then q's alone. Give all
  // three or none (the default).
  const void *key_weight;
  const void *value_weight;
  const void *mlp_weight;
  // `ssb_engine_fp8_scratch_size` bytes, aligned to 256. With them, `linear1` and `linear2` run in FP8 even if
  // their weights are 16-bit: each call first rounds those, with a scale for each row. Default: NULL.
  void *fp8_scratch;
} ssb_forward_args;

void ssb_forward_args_init(struct ssb_forward_args *args, size_t struct_size);

// Runs one block. On CUDA it only enqueues, so it can be captured in a graph.
int32_t ssb_engine_forward(struct ssb_engine *engine, const struct ssb_forward_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t ssb_engine_destroy(struct ssb_engine *engine);

// ==== The Flux DLL's exports =========================================================================================

// The first of the Flux DLL's seven functions, which run on CUDA in the thread's current context, else GPU 0's
// primary one. Their buffers are dense device memory aligned to 16, and f16 unless a comment says otherwise.
//
// Gives the bytes that `ssb_create` needs, or 0 unless both sizes are positive, `batch` is at most 65,536 and their
// product at most 4,194,304. Needs no GPU. Success leaves the last error in place.
size_t ssb_workspace_size(int batch, int seq_len);

// Not one of the DLL's: puts the kernels that `ssb_create` would need on a GPU of this compute capability into the
// runtime's cache, which `ssb_create` then finds through `INLAY_CACHE_DIR`. Needs NVRTC but no GPU.
int32_t ssb_precompile(const struct inlay_runtime *runtime, int batch, int seq_len, int32_t compute_capability);

// An engine for exactly this size. It holds no weights, and its workspace is scratch.
void *ssb_create(int batch, int seq_len, void *workspace_buf, size_t workspace_buf_size);

// Not one of the DLL's: `ssb_create` with a runtime's cache, shipped kernels and log. NULL gives default settings.
void *ssb_create_with_runtime(const struct inlay_runtime *runtime,
                              int batch,
                              int seq_len,
                              void *workspace_buf,
                              size_t workspace_buf_size);

// The block up to attention, for B = `batch` and S = `seq_len`.
//
// Reads `d_x` (bf16 `[B][S][3072]`), `d_vec` (`[B][3072]`, before SiLU), `d_pe` (`[S][64][2]`: cos and sin), `mod_w`
// (`[9216][3072]`), `l1w` (`[21504][3072]`), their biases, and the norm scales `qns` and `kns` (`[128]`).
// Writes `d_q`, `d_k` and `d_v` (`[B][24][S][128]`; q and k normed and rotated), `d_mlp` (`[B][S][12288]`, before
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

// Its queued work must be done and its graphs gone.
int ssb_destroy(void *engine);

// The same as `inlay_last_error`.
const char *ssb_last_error(void);

// ==== One layer of Gated DeltaNet ====================================================================================

// The convolution has `channels` = 2 * key_heads * key_size + value_heads * value_size: q, then k, then v.
typedef struct gdn_verify_config {
  uint64_t struct_size;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the current one, else the primary one.
  void *context;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one call, up to 16,777,216. Default: 8,192.
  int64_t max_tokens;
  // The most sequences in one call, up to 16,384. Default: 64.
  int64_t max_sequences;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 stays within what every supported GPU has. Default: 0.
  int32_t portable;
  // An `inlay_precision`, BF16 (the default) or F16: the type of every buffer that a comment calls
  // 16-bit.
  int32_t precision;
  // An `inlay_precision`: the type of the recurrent states. Default: F32.
  int32_t state_precision;
  // From 2 to 8. Default: 4.
  int32_t conv_width;
  // 1 keeps `conv_width` columns of convolution state, as transformers does. Default: 0, for one fewer.
  int32_t conv_keeps_width;
  // 1 keeps the convolution state in f32. Default: 0, for 16 bits, which loses nothing.
  int32_t conv_state_f32;
  // The slot that marks a sequence as padding, of which nothing is read or written. Default: -1.
  int32_t padding_slot;
  // Up to 256. No default.
  int32_t key_heads;
  // A multiple of `key_heads`, up to 256. Value head h uses key head h / (value_heads / key_heads). No default.
  int32_t value_heads;
  // Multiples of 32 up to 256, whose product is at most 32,768. Default: 128 each.
  int32_t key_size;
  int32_t value_size;
  // The most tokens of one sequence in a verify, up to 16. Default: 4.
  int32_t max_window;
  // 1 lays a head's state out as `[value_size][key_size]`, as vLLM and SGLang do. Default: 0, for
  // `[key_size][value_size]`, as transformers does.
  int32_t keys_innermost;
  // 1 takes Qwen3-Next's projections, which are interleaved by key head. Default: 0.
  int32_t interleaved;
  // 1 gates the output by sigmoid(z). Default: 0, for SiLU(z).
  int32_t sigmoid_gate;
  // 1 keeps the decay from 1e-6 to 1 - 1e-6. Default: 0.
  int32_t limit_alpha;
  // 1 scales a head's state down to a Frobenius norm of 1,000 after any token that takes it higher. Such an
  // engine cannot prefill. Default: 0.
  int32_t clamp_norm;
  // Multiplies sigmoid(b), up to 2. Default: 1.
  float beta_scale;
  // Of the gated norm. Default: 1e-6.
  float norm_epsilon;
  // From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode and deferred replay, and
  // keeps those in between pending in `records`, which every call then needs. It changes no bit of any result.
  // Default: 1.
  int64_t write_interval;
} gdn_verify_config;

void gdn_verify_config_init(struct gdn_verify_config *config, size_t struct_size);

// The bytes that `gdn_verify_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t gdn_verify_workspace_size(const struct gdn_verify_config *config);

// The bytes of one slot's replay records, or 0 for a bad config. Needs no GPU.
size_t gdn_verify_records_size(const struct gdn_verify_config *config);

// Puts the kernels that `gdn_verify_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t gdn_verify_precompile(const struct gdn_verify_config *config, int32_t compute_capability);

// Runs Gated DeltaNet layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
typedef struct gdn_verify_engine gdn_verify_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
struct gdn_verify_engine *gdn_verify_create(const struct gdn_verify_config *config,
                                            void *workspace,
                                            size_t workspace_size);

// The arguments of all calls on a whole layer, each of which reads those that it needs.
//
// Pointers are to memory of the engine's device that lasts until the work is done. Strides count values, and -1,
// their default, means dense. Buffers of states and 16-bit buffers, and their strides, are aligned to 16 bytes,
// unless a comment says otherwise. A skipped sequence's rows and slots are left as they were.
typedef struct gdn_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // The rows of each buffer; at most `max_tokens`.
  int64_t tokens;
  // `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
  // Default: NULL, for sequences that share the rows equally.
  const int32_t *offsets;
  // `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
  // call. Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
  const uint8_t *has_state;
  // How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
  // NULL.
  int64_t slot_count;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // `[slot_count][value_heads]` heads' states.
  void *states;
  int64_t state_stride;
  // Each channel's last raw inputs, oldest first: `[slot_count][columns][channels]` with the default strides.
  // A `conv_column_stride` of 1 gives `[slot_count][channels][columns]`. Needs only its type's alignment.
  void *conv_states;
  int64_t conv_slot_stride;
  int64_t conv_channel_stride;
  int64_t conv_column_stride;
  // `slot_count` times `gdn_verify_records_size` bytes, or NULL if neither replay nor `write_interval` is used.
  // They must be zero at first, unless the slot starts with `has_state` at 0. While tokens are pending in them,
  // the first value of each head's state is a NaN that stands for those, so overwriting the state ends them.
  void *records;
  // 16-bit `[tokens][channels]`. When interleaved, the whole of in_proj_qkvz's output.
  const void *qkv;
  int64_t qkv_stride;
  // 16-bit `[tokens][value_heads * value_size]`. Not read when interleaved.
  const void *z;
  int64_t z_stride;
  // 16-bit `[tokens][value_heads]`, aligned to 2. Not read when interleaved.
  const void *a;
  int64_t a_stride;
  // The same. When interleaved, the whole of in_proj_ba's output.
  const void *b;
  int64_t b_stride;
  // Receives 16-bit `[tokens][value_heads * value_size]`. It must overlap nothing else.
  void *out;
  int64_t out_stride;
  // 16-bit `[channels][conv_width]`.
  const void *conv_weight;
  // `[value_heads]`, as is `dt_bias`.
  const float *a_log;
  const float *dt_bias;
  // 16-bit `[value_size]`.
  const void *norm_weight;
  // For each position of a window, a pool for the states after it; NULL, in both arrays, skips that position.
  // They may be `states` and `conv_states` themselves. A slot is laid out as in those.
  void *state_snapshots[16];
  void *conv_snapshots[16];
  int64_t state_snapshot_stride;
  int64_t conv_snapshot_stride;
  // `[sequences][max_window]`: each snapshot's slot in its pool, or `padding_slot` to skip it. Default: NULL,
  // for the sequence's number.
  const int32_t *snapshot_slots;
  // How many slots each of those pools has. Read only with `snapshot_slots`. Default: -1, for `slot_count`.
  int64_t snapshot_slot_count;
  // For `gdn_commit`: `[sequences]`, how many tokens of each window to keep, from 1 to its length (0 if empty).
  const int32_t *accepted;
  // 1 makes `gdn_verify` keep the whole window at once, so that its last position needs no snapshot. Default: 0.
  int32_t advance;
  // 1 leaves a commit by replay pending, for the slot's later calls to apply. Default: 0.
  int32_t defer;
  // Tells a window from a later one of the same slot, whose records replace its own. Give each verify a number
  // up to UINT32_MAX, and its commit the same. Default: 0, which tells them apart by the address of `qkv`.
  int64_t window_id;
} gdn_args;

void gdn_args_init(struct gdn_args *args, size_t struct_size);

// Runs a window of up to `max_window` tokens of each sequence, and stores snapshots and records where they are
// given. Outputs, snapshots and whatever is then committed have the bits that `gdn_decode` gives token by
// token.
//
// Unless `advance` is set, the states stay before the window. On CUDA this only enqueues, as do all `gdn_`
// calls.
int32_t gdn_verify(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// Makes both states those after each window's `accepted` tokens. Pass the arguments of the verify: its
// snapshots are used if it had any, else its records. A count that is out of range or whose snapshot was
// skipped changes nothing of that sequence and sets `INLAY_FAULT_BAD_INDEX`. So does a commit by replay of a
// window that was committed before, or whose slot another call has verified, moved on, reset or copied to
// since.
int32_t gdn_commit(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// Applies the pending tokens of `slots`, so that `states` is current. Call it before you read or save a slot
// yourself. Reads only the slots, `status`, `states` and `records`.
int32_t gdn_flush(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// Makes the `sequences` entries of `slots` those of new sequences, without a window or a pending commit. Reads
// only the slots, `status`, both pools and `records`.
int32_t gdn_state_reset(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// The same, but it copies `slots`, with all their committed tokens, to `destination_slots`, none of which
// another copy of the call may read or write.
int32_t gdn_state_copy(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// Runs one token of each sequence, and keeps it.
int32_t gdn_decode(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// Runs sequences of any length, and keeps them. On CUDA it works in chunks on the tensor cores, so it agrees
// with decoding only to rounding, and v and the state must stay within f16's range.
int32_t gdn_prefill(struct gdn_verify_engine *engine, const struct gdn_args *args, void *stream);

// The rules of `gdn_args` hold.
typedef struct gdn_delta_rule_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // The rows of each buffer; at most `max_tokens`.
  int64_t tokens;
  // `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
  // Default: NULL, for sequences that share the rows equally.
  const int32_t *offsets;
  // `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
  // call. Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
  const uint8_t *has_state;
  // How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
  // NULL.
  int64_t slot_count;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // As in `gdn_args`. Pending tokens must have been flushed.
  void *states;
  int64_t state_stride;
  // 16-bit `[tokens][key_heads * key_size]`, as is `k`.
  const void *q;
  int64_t q_stride;
  const void *k;
  int64_t k_stride;
  // 16-bit `[tokens][value_heads * value_size]`, as is `out`.
  const void *v;
  int64_t v_stride;
  // f32 `[tokens][value_heads]`, aligned to 4: the logarithm of the decay, at most 0.
  const void *g;
  int64_t g_stride;
  // The same: beta, after its sigmoid.
  const void *beta;
  int64_t beta_stride;
  void *out;
  int64_t out_stride;
  // 1 gives each head of q and k unit length first. Default: 0.
  int64_t normalize;
} gdn_delta_rule_args;

void gdn_delta_rule_args_init(struct gdn_delta_rule_args *args, size_t struct_size);

// The middle of `gdn_prefill`, without the convolution, gates and norm.
int32_t gdn_delta_rule(struct gdn_verify_engine *engine, const struct gdn_delta_rule_args *args, void *stream);

// The convolution and L2 norms for one sequence's window. Strides count values, and -1, their default, means
// dense. Every buffer needs only its type's alignment. The config gives the sizes.
typedef struct gdn_verify_fused_conv_kn_args {
  uint64_t struct_size;
  // From 1 to 16.
  int64_t num_tokens;
  // `[channels][conv_width]`: the last inputs, oldest first. Updated in place.
  float *conv_state;
  // 16-bit `[num_tokens][channels]`: q, k and v.
  const void *new_input;
  int64_t input_stride;
  // 16-bit `[channels][conv_width]`.
  const void *weight;
  // Receives `[num_tokens][channels]`. q is not yet divided by the root of `key_size`.
  void *output;
  int64_t output_stride;
  // Receives `conv_state` after each position, or is NULL.
  float *conv_state_inter;
  int64_t inter_stride;
  // Default: 1e-6.
  float l2_eps;
  // 1, the default, for an f32 `output`; 0 for a 16-bit one.
  int32_t output_f32;
} gdn_verify_fused_conv_kn_args;

void gdn_verify_fused_conv_kn_args_init(struct gdn_verify_fused_conv_kn_args *args, size_t struct_size);

// The first half of a verify, for a host that keeps its convolution state in f32.
int32_t gdn_verify_fused_conv_kn(struct gdn_verify_engine *engine,
                                 const struct gdn_verify_fused_conv_kn_args *args,
                                 void *stream);

// The delta rule and gated norm for one token of each sequence. Strides count values between sequences, and -1,
// their default, means dense. States are aligned to 16 bytes, 16-bit buffers to 8 and the others to 4.
typedef struct gdn_decode_norm_snap_args {
  uint64_t struct_size;
  // At most `max_sequences` and `max_tokens`.
  int64_t batch_size;
  // `[batch_size][value_heads]` heads' states, in the config's type and layout. Updated in place.
  void *h_state;
  // f32 `[batch_size][key_heads * key_size]`, already normalised, as is `key`.
  const void *query;
  const void *key;
  int64_t qk_stride;
  // f32 `[batch_size][value_heads * value_size]`.
  const void *value;
  int64_t v_stride;
  // f32 `[batch_size][value_heads]`: the decay itself, and beta after its sigmoid.
  const void *gate;
  const void *beta;
  int64_t gb_stride;
  // 16-bit `[batch_size][value_heads * value_size]`, as is `output`.
  const void *z_gate;
  int64_t z_stride;
  // 16-bit `[value_size]`.
  const void *norm_weight;
  void *output;
  int64_t out_stride;
  // Receives the same bits as `h_state`, or is NULL.
  void *h_inter;
  int64_t h_inter_seq_stride;
} gdn_decode_norm_snap_args;

void gdn_decode_norm_snap_args_init(struct gdn_decode_norm_snap_args *args, size_t struct_size);

// The second half of a decode. After `gdn_verify_fused_conv_kn`, one call for each position makes a verify.
int32_t gdn_decode_norm_snap(struct gdn_verify_engine *engine,
                             const struct gdn_decode_norm_snap_args *args,
                             void *stream);

// Its queued work must be done and its graphs gone.
int32_t gdn_verify_destroy(struct gdn_verify_engine *engine);

// The same as `inlay_last_error`.
const char *gdn_verify_last_error(void);

// ==== One layer of Mamba-2 ===========================================================================================

// The convolution has `channels` = heads * head_size + 2 * groups * state_size: x, then B, then C.
typedef struct ssd_config {
  uint64_t struct_size;
  // An `inlay_device_kind`. No default.
  int32_t device;
  // The GPU whose primary context is used when there is no other. Default: 0.
  int32_t device_index;
  // A `CUcontext`. Default: NULL, for the current one, else the primary one.
  void *context;
  // Default: NULL, for default settings.
  const struct inlay_runtime *runtime;
  // The most tokens in one call, up to 16,777,216. Default: 8,192.
  int64_t max_tokens;
  // The most sequences in one call, up to 16,384. Default: 64.
  int64_t max_sequences;
  // The most shared memory that a kernel may use. Default: INT64_MAX, for the GPU's own limit.
  int64_t max_shared_bytes;
  // The most threads for CPU work and compiling, counting the caller's. Default: 16.
  int32_t max_threads;
  // 1 stays within what every supported GPU has. Default: 0.
  int32_t portable;
  // An `inlay_precision`, BF16 (the default) or F16: the type of every buffer that a comment calls
  // 16-bit.
  int32_t precision;
  // An `inlay_precision`: the type of the recurrent states. Default: F32.
  int32_t state_precision;
  // From 2 to 8. Default: 4.
  int32_t conv_width;
  // 1 keeps `conv_width` columns of convolution state, as transformers does. Default: 0, for one fewer.
  int32_t conv_keeps_width;
  // 1 keeps the convolution state in f32. Default: 0, for 16 bits, which loses nothing.
  int32_t conv_state_f32;
  // The slot that marks a sequence as padding, of which nothing is read or written. Default: -1.
  int32_t padding_slot;
  // A multiple of `groups`. Times `head_size`, at most 32,768. No default.
  int32_t heads;
  // A multiple of 16, up to 256. Default: 64.
  int32_t head_size;
  // A multiple of 16, up to 256. Default: 128.
  int32_t state_size;
  // Head h reads B and C of group h / (heads / groups). Default: 1.
  int32_t groups;
  // How many equal runs of heads the norm treats apart. Default: -1, for `groups`.
  int32_t norm_groups;
  // 1 gates by z after the norm. Default: 0, for before it.
  int32_t gate_after_norm;
  // Default: 1e-5.
  double norm_epsilon;
  // From 1 to 16. Above 1, CUDA writes a state only once in this many tokens of decode, and keeps those in
  // between pending in `records`, which every call then needs. It changes no bit of any result. Default: 1.
  int64_t write_interval;
} ssd_config;

void ssd_config_init(struct ssd_config *config, size_t struct_size);

// The bytes that `ssd_create` needs, or 0 for a bad config.
// Needs no GPU, and no loaded weights.
size_t ssd_workspace_size(const struct ssd_config *config);

// The bytes of one slot's records, or 0 for a bad config. Needs no GPU.
size_t ssd_records_size(const struct ssd_config *config);

// Puts the kernels that `ssd_create` would need into the runtime's cache.
// They serve a GPU of this compute capability, such as 89, and later ones.
// Needs NVRTC, but no GPU and no loaded weights.
int32_t ssd_precompile(const struct ssd_config *config, int32_t compute_capability);

// Runs Mamba-2 layers of one shape. It holds no weights, so one serves a whole model. One call at a time.
typedef struct ssd_engine ssd_engine;

// Starts any threads and, on CUDA, compiles or loads kernels. `workspace` is memory of the device, aligned
// to 256. It is scratch: it may hold anything before a call, so engines on one stream can share it.
struct ssd_engine *ssd_create(const struct ssd_config *config, void *workspace, size_t workspace_size);

// The scan alone, or with `conv_weight` and `norm_weight` everything between a layer's projections.
//
// Pointers are to memory of the engine's device that lasts until the work is done. Strides count values, and -1,
// their default, means dense. `states` and 16-bit buffers, and their strides, are aligned to 16 bytes, unless a
// comment says otherwise. A `_stride` is between tokens. A `_sequence_stride` is between sequences' first tokens,
// as time-major batches need; it cannot go with `offsets`. A skipped sequence's rows and slots are left as they
// were.
typedef struct ssd_args {
  uint64_t struct_size;
  // At most `max_sequences`.
  int64_t sequences;
  // The rows of each buffer; at most `max_tokens`.
  int64_t tokens;
  // `[sequences + 1]`, rising: sequence s is rows `offsets[s]` up to `offsets[s + 1]`, and may be empty.
  // Default: NULL, for sequences that share the rows equally.
  const int32_t *offsets;
  // `[sequences]`: where each one's states are. Default: NULL, for 0, 1, 2 and so on.
#ifdef __cplusplus
  union { const int32_t *slots, *slots_; };
#else
  const int32_t *slots;
#endif
  // `[sequences]`: where its new states go. A slot that is written must belong to one sequence of the
  // call. Default: NULL, for `slots`.
  const int32_t *destination_slots;
  // `[sequences]`: 0 starts from zero states, whatever the slot holds. Default: NULL, for all 1.
  const uint8_t *has_state;
  // How many slots the pools have. Default: -1, for `sequences`, which needs both arrays of slots to be
  // NULL.
  int64_t slot_count;
  // One word that gains `inlay_fault` bits, or NULL.
  uint32_t *status;
  // `[slot_count][heads][head_size][state_size]`.
  void *states;
  int64_t state_stride;
  // Each channel's last raw inputs, oldest first: `[slot_count][columns][channels]` with the default strides.
  // A `conv_column_stride` of 1 gives `[slot_count][channels][columns]`. Needs only its type's alignment.
  void *conv_states;
  int64_t conv_slot_stride;
  int64_t conv_channel_stride;
  int64_t conv_column_stride;
  // 16-bit `[tokens][heads * head_size]`.
  const void *x;
  int64_t x_stride;
  int64_t x_sequence_stride;
  // 16-bit `[tokens][groups * state_size]`.
  const void *b;
  int64_t b_stride;
  int64_t b_sequence_stride;
  // The same.
  const void *c;
  int64_t c_stride;
  int64_t c_sequence_stride;
  // `[tokens][heads]`, 16-bit unless `dt_f32` is set. Needs only its type's alignment.
  const void *dt;
  int64_t dt_stride;
  int64_t dt_sequence_stride;
  // As `x`: the result is gated by SiLU(z). Default: NULL, for no gate.
  const void *z;
  int64_t z_stride;
  int64_t z_sequence_stride;
  // Receives 16-bit `[tokens][heads * head_size]`. It must overlap nothing else.
  void *out;
  int64_t out_stride;
  int64_t out_sequence_stride;
  // `[heads]`: A_log, or with `a_is_log` at 0, A itself, which must not be positive.
  const float *a;
  // `[heads]`, or NULL.
  const float *dt_bias;
  // `[heads]`, or with `d_per_channel` `[heads][head_size]`, or NULL.
  const float *d;
  // 16-bit `[channels][conv_width]`. Default: NULL, for no convolution and no `conv_states`.
  const void *conv_weight;
  // 16-bit `[channels]`, or NULL.
  const void *conv_bias;
  // 16-bit `[heads * head_size]`. Default: NULL, for no norm.
  const void *norm_weight;
  // The time step is clamped to these, in prefill and decode alike. Default: 0 and infinity.
  float dt_min;
  float dt_max;
  // Whether softplus follows the bias. Default: 1.
  int32_t dt_softplus;
  // Default: 0.
  int32_t dt_f32;
  // Default: 1.
  int32_t a_is_log;
  // Default: 0.
  int32_t d_per_channel;
  // `slot_count` times `ssd_records_size` bytes, which must be zero at first, or NULL if `write_interval` is 1.
  // While tokens are pending in them, the first value of each head's state is a NaN that stands for those, so
  // overwriting the state ends them.
  void *records;
} ssd_args;

void ssd_args_init(struct ssd_args *args, size_t struct_size);

// Runs sequences of any length. On CUDA it works in chunks on the tensor cores, and only enqueues.
int32_t ssd_prefill(struct ssd_engine *engine, const struct ssd_args *args, void *stream);

// Runs one token of each sequence, so `tokens` is `sequences` and `offsets` is NULL. On CUDA it only enqueues.
int32_t ssd_decode(struct ssd_engine *engine, const struct ssd_args *args, void *stream);

// Applies the pending tokens of `slots`, so that `states` is current. Call it before you read or save a slot
// yourself. Reads only the slots, `status`, `states` and `records`. On CUDA it only enqueues.
int32_t ssd_flush(struct ssd_engine *engine, const struct ssd_args *args, void *stream);

// Makes the `sequences` entries of `slots` those of new sequences. Reads only the slots, `status`, `records`
// and the pools, of which `conv_states` may be NULL. On CUDA it only enqueues.
int32_t ssd_state_reset(struct ssd_engine *engine, const struct ssd_args *args, void *stream);

// The same, but it copies `slots`, with their pending tokens, to `destination_slots`, none of which another
// copy of the call may read or write.
int32_t ssd_state_copy(struct ssd_engine *engine, const struct ssd_args *args, void *stream);

// Its queued work must be done and its graphs gone.
int32_t ssd_destroy(struct ssd_engine *engine);

// The same as `inlay_last_error`.
const char *ssd_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#pragma pop_macro("slots")

#endif  /* INLAY_H */
