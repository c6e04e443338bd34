// What the Mamba-3 examples share: a loaded model with an engine, and a loop that generates tokens.
#pragma once
#include "graph.h"

typedef struct {
    m3_model* model;
    m3_engine* engine;
    m3_model_info info;
    m3_shape shape;
} Loaded;

static inline Loaded load(inlay_device* device, const m3_model_config* model_config, m3_engine_config config) {
    Loaded loaded;
    config.model = loaded.model = m3_model_open(model_config);
    check(loaded.model != NULL);
    check(m3_model_get_info(loaded.model, &loaded.info, sizeof loaded.info) == 0);
    check(m3_model_get_shape(loaded.model, &loaded.shape, sizeof loaded.shape) == 0);
    const size_t weights_size = m3_model_weights_size(loaded.model);
    check(m3_model_load(loaded.model, allocate(device, weights_size), weights_size, NULL) == 0);
    const size_t workspace_size = m3_engine_workspace_size(&config);
    check(workspace_size != 0);
    loaded.engine = m3_engine_create(&config, allocate(device, workspace_size), workspace_size);
    check(loaded.engine != NULL);
    return loaded;
}

static inline void unload(const Loaded* loaded) {
    check(m3_engine_destroy(loaded->engine) == 0 && m3_model_destroy(loaded->model) == 0);
}

typedef struct {
    m3_engine* engine;
    m3_args step;
    m3_sample_args sample;
} Decoder;

// The step takes the token that the last draw left on the device.
static inline void decode(void* data, void* stream) {
    const Decoder* decoder = data;
    check(m3_step(decoder->engine, &decoder->step, stream) == 0);
    check(m3_sample(decoder->engine, &decoder->sample, stream) == 0);
}

// Fills `tokens` with the `count` that follow a prompt, from the checkpoint at `path`.
static inline void generate(int32_t kind, const char* path, const int32_t* prompt, int length, float temperature,
                            int32_t* tokens, int count) {
    inlay_device* device = open_device(kind);
    m3_model_config model_config;
    m3_model_config_init(&model_config, sizeof model_config);
    model_config.device = kind, model_config.path = path;
    m3_engine_config config;
    m3_engine_config_init(&config, sizeof config);
    config.max_tokens = length, config.max_sequences = 1;
    const Loaded loaded = load(device, &model_config, config);

    Decoder decoder = {.engine = loaded.engine};
    m3_args* args = &decoder.step;
    m3_args_init(args, sizeof *args);
    const uint64_t zero = 0;
    args->sequences = 1, args->tokens = length, args->last_only = 1;
    args->token_ids = upload(device, prompt, length * sizeof *prompt);
    args->states = allocate(device, loaded.info.slot_size);
    args->has_state = upload(device, &zero, 1), args->status = upload(device, &zero, 4);
    args->logits = allocate(device, (loaded.shape.logits_size + 1) * sizeof(float));
    check(m3_prefill(loaded.engine, args, NULL) == 0);

    m3_sample_args* sample = &decoder.sample;
    m3_sample_args_init(sample, sizeof *sample);
    sample->sequences = 1, sample->logits = args->logits, sample->temperature = temperature, sample->top_k = 40;
    sample->seeds = upload(device, &zero, 8), sample->token_ids = allocate(device, 4), sample->status = args->status;
    check(m3_sample(loaded.engine, sample, NULL) == 0 && inlay_stream_wait(device, NULL) == 0);

    args->tokens = 1, args->token_ids = sample->token_ids, args->has_state = NULL;
    const Graph graph = capture(device, decode, &decoder);
    for (int i = 0; i < count; ++i) {
        if (i > 0) replay(&graph);
        check(inlay_copy_to_host(device, &tokens[i], sample->token_ids, 4, graph.stream) == 0);
    }
    uint32_t faults;
    check(inlay_copy_to_host(device, &faults, args->status, 4, graph.stream) == 0);
    if (faults) {
        fprintf(stderr, "error: %s\n",
                faults & INLAY_FAULT_NON_FINITE ? "the logits are not finite" : "a token id is outside the vocabulary");
        exit(1);
    }
    destroy_graph(&graph);
    unload(&loaded);
    check(inlay_device_destroy(device) == 0);
}
