// Ranks passages by how well they answer a query, on the GPU if there is one.
//
//   rank [--cpu] CHECKPOINT_FOLDER [QUERY [PASSAGE...]]
#include "common.h"

static const char* const SAMPLES[] = {
    "Why does the sea rise and fall twice a day?",
    "Sourdough rises because wild yeast ferments the sugars in flour.",
    "A graphics processor runs thousands of threads at once.",
    "The Moon's gravity pulls the oceans into two bulges, which causes the tides.",
    "Glaciers carve U-shaped valleys as they creep downhill.",
};

typedef struct {
    float score;
    const char* text;
} Hit;

static int by_falling_score(const void* a, const void* b) {
    const float first = ((const Hit*)a)->score, second = ((const Hit*)b)->score;
    return (first < second) - (first > second);
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    argc -= cpu_only, argv += cpu_only;
    if (argc < 2) {
        fprintf(stderr, "usage: rank [--cpu] CHECKPOINT_FOLDER [QUERY [PASSAGE...]]\n");
        return 2;
    }
    const char* query = argc > 2 ? argv[2] : SAMPLES[0];
    const char* const* passages = argc > 3 ? (const char* const*)argv + 3 : SAMPLES + 1;
    const size_t count = argc > 3 ? (size_t)argc - 3 : sizeof SAMPLES / sizeof *SAMPLES - 1;

    mbert_model_config model_config;
    mbert_model_config_init(&model_config, sizeof model_config);
    model_config.folder = argv[1];
    model_config.device = choose_device(cpu_only);
    inlay_device* device = open_device(model_config.device);
    mbert_model* model = mbert_model_open(&model_config);
    mbert_model_info info;
    check(model != NULL && mbert_model_get_info(model, &info, sizeof info) == 0);
    const size_t weights_size = mbert_model_weights_size(model), width = (size_t)info.dimension;
    check(mbert_model_load(model, allocate(device, weights_size), weights_size, NULL) == 0);

    mbert_config config;
    mbert_config_init(&config, sizeof config);
    config.model = model;
    const size_t workspace_size = mbert_workspace_size(&config);
    mbert_engine* engine = mbert_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    // Row 0 is the query's. With unit vectors, the dot product is the cosine.
    float* vectors = malloc((count + 1) * width * sizeof *vectors);
    Hit* hits = calloc(count, sizeof *hits);
    check(vectors != NULL && hits != NULL);
    mbert_text_args args;
    mbert_text_args_init(&args, sizeof args);
    args.normalize = 1;
    args.texts = &query, args.count = 1, args.prompt_name = "query";
    check(mbert_embed(engine, &args, vectors, width, NULL) == 0);
    args.texts = passages, args.count = (int64_t)count, args.prompt_name = "document";
    check(mbert_embed(engine, &args, vectors + width, count * width, NULL) == 0);

    for (size_t i = 0; i < count; ++i) {
        hits[i].text = passages[i];
        for (size_t c = 0; c < width; ++c) hits[i].score += vectors[c] * vectors[(i + 1) * width + c];
    }
    qsort(hits, count, sizeof *hits, by_falling_score);
    printf("Query: %s\n", query);
    for (size_t i = 0; i < count; ++i) printf("%.3f  %s\n", hits[i].score, hits[i].text);

    free(hits), free(vectors);
    check(mbert_destroy(engine) == 0 && mbert_model_destroy(model) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
