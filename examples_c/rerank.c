// Scores documents for a query with a reranker, on the GPU if there is one.
//
//   rerank [--cpu] CHECKPOINT_FOLDER QUERY DOCUMENT...
#include "common.h"

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    argc -= cpu_only, argv += cpu_only;
    if (argc < 4) {
        fprintf(stderr, "usage: rerank [--cpu] CHECKPOINT_FOLDER QUERY DOCUMENT...\n");
        return 2;
    }
    const size_t count = (size_t)argc - 3;

    mbert_model_config model_config;
    mbert_model_config_init(&model_config, sizeof model_config);
    model_config.folder = argv[1];
    model_config.device = choose_device(cpu_only);
    inlay_device* device = open_device(model_config.device);
    mbert_model* model = mbert_model_open(&model_config);
    mbert_model_info info;
    // Asking for a label fails, with the reason, if the checkpoint gives no scores.
    check(model != NULL && mbert_model_get_info(model, &info, sizeof info) == 0 && mbert_model_label(model, 0) != NULL);
    const size_t weights_size = mbert_model_weights_size(model), labels = (size_t)info.labels;
    check(mbert_model_load(model, allocate(device, weights_size), weights_size, NULL) == 0);

    mbert_config config;
    mbert_config_init(&config, sizeof config);
    config.model = model;
    const size_t workspace_size = mbert_workspace_size(&config);
    mbert_engine* engine = mbert_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    // Pair i is (texts[i], second_texts[i]).
    const char** queries = malloc(count * sizeof *queries);
    float* scores = malloc(count * labels * sizeof *scores);
    check(queries != NULL && scores != NULL);
    for (size_t i = 0; i < count; ++i) queries[i] = argv[2];
    mbert_text_args args;
    mbert_text_args_init(&args, sizeof args);
    args.texts = queries, args.second_texts = (const char* const*)argv + 3, args.count = (int64_t)count;
    check(mbert_score(engine, &args, scores, count * labels, NULL) == 0);

    for (size_t i = 0; i < count; ++i) {
        for (size_t label = 0; label < labels; ++label) printf("%.4f ", scores[i * labels + label]);
        printf(" %s\n", args.second_texts[i]);
    }

    free(scores), free(queries);
    check(mbert_destroy(engine) == 0 && mbert_model_destroy(model) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
