// A host from before most fields existed. Each of its structs ends early, against a page that cannot be read or
// written. It prints the embedding of a text.
//
//   short_structs CHECKPOINT_FOLDER DEVICE_NUMBER TEXT
#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "../../examples_c/common.h"

static void* before_a_guard_page(size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return pages + page - size;
}

// Declares `name`, a `type` as it was before it had the field `lacking`.
#define SHORT(type, name, lacking)                             \
    type* name = before_a_guard_page(offsetof(type, lacking)); \
    type##_init(name, offsetof(type, lacking))

// Sizes follow from the fields that are cut off, so they are equal only if those take their defaults.
#define CHECK_SAME_SIZE(type, query, lacking, ...)                                           \
    do {                                                                                     \
        type whole, *config = &whole;                                                        \
        type##_init(config, sizeof whole);                                                   \
        __VA_ARGS__;                                                                         \
        SHORT(type, cut, lacking);                                                           \
        config = cut;                                                                        \
        __VA_ARGS__;                                                                         \
        check(query(cut) != 0);                                                              \
        if (query(cut) != query(&whole)) return fputs(#type " lost a default\n", stderr), 1; \
    } while (0)

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    const int32_t kind = atoi(argv[2]);

    SHORT(inlay_runtime_config, runtime_config, cache_dir);
    inlay_runtime* runtime = inlay_runtime_create(runtime_config);
    SHORT(inlay_device_config, device_config, context);
    device_config->device = kind;
    inlay_device* device = inlay_device_create(device_config);
    check(runtime != NULL && device != NULL);

    SHORT(mbert_model_config, model_config, context);
    model_config->folder = argv[1], model_config->device = kind;
    mbert_model* model = mbert_model_open(model_config);
    const size_t info_size = offsetof(mbert_model_info, vocabulary_size);
    mbert_model_info* info = before_a_guard_page(info_size);
    check(model != NULL && mbert_model_get_info(model, info, info_size) == 0);
    const size_t weights_size = mbert_model_weights_size(model);
    check(mbert_model_load(model, allocate(device, weights_size), weights_size, NULL) == 0);

    SHORT(mbert_config, engine_config, max_tokens);
    engine_config->model = model, engine_config->runtime = runtime;
    const size_t workspace_size = mbert_workspace_size(engine_config);
    mbert_engine* engine = mbert_create(engine_config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    SHORT(mbert_text_args, args, prompt);
    args->texts = (const char* const*)argv + 3, args->count = 1;
    float vector[info->dimension];
    check(mbert_embed(engine, args, vector, (size_t)info->dimension, NULL) == 0);
    for (int i = 0; i < info->dimension; ++i) printf("%.9g\n", vector[i]);

    CHECK_SAME_SIZE(mbert_config, mbert_workspace_size, runtime, config->model = model);
    CHECK_SAME_SIZE(ssb_config, ssb_engine_workspace_size, context, config->device = kind);
    CHECK_SAME_SIZE(ssd_config, ssd_workspace_size, state_size, config->device = kind, config->heads = 4);
    CHECK_SAME_SIZE(gdn_verify_config, gdn_verify_workspace_size, key_size, config->device = kind,
                    config->key_heads = config->value_heads = 2);

    check(mbert_destroy(engine) == 0 && mbert_model_destroy(model) == 0);
    check(inlay_device_destroy(device) == 0 && inlay_runtime_destroy(runtime) == 0);
    return 0;
}
