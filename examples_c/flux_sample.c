// Samples a latent with a FLUX.1 transformer, on the GPU if there is one. Random values stand in for the noise and for
// the text encoders' results.
//
//   flux_sample [--cpu] CHECKPOINT PIXELS
#include <math.h>

#include "common.h"

enum { STEPS = 4, TEXT = 256 };

typedef struct {
    flux_model_info info;
    flux_engine* engine;
    void *weights, *workspace;
    size_t modulations_size;
} Part;

static Part load(inlay_device* device, const flux_model_config* opening, int64_t tokens) {
    Part part;
    flux_model* model = flux_model_open(opening);
    check(model != NULL && flux_model_get_info(model, &part.info, sizeof part.info) == 0);
    const size_t weights_size = flux_model_weights_size(model);
    check(flux_model_load(model, part.weights = allocate(device, weights_size), weights_size, NULL) == 0);

    flux_config config;
    flux_config_init(&config, sizeof config);
    config.model = model, config.max_image_tokens = tokens, config.max_text_tokens = TEXT;
    const size_t workspace_size = flux_engine_workspace_size(&config);
    check(workspace_size != 0);
    part.engine = flux_engine_create(&config, part.workspace = allocate(device, workspace_size), workspace_size);
    check(part.engine != NULL);
    part.modulations_size = flux_engine_modulations_size(&config);
    check(flux_model_destroy(model) == 0);
    return part;
}

static void unload(inlay_device* device, Part part) {
    check(inlay_stream_wait(device, NULL) == 0 && flux_engine_destroy(part.engine) == 0);
    check(inlay_free(device, part.weights) == 0 && inlay_free(device, part.workspace) == 0);
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    if (argc != 3 + cpu_only) return fprintf(stderr, "usage: flux_sample [--cpu] CHECKPOINT PIXELS\n"), 2;
    const int64_t side = atoi(argv[argc - 1]) / 16 * 2, tokens = side * side / 4;
    flux_model_config opening;
    flux_model_config_init(&opening, sizeof opening);
    opening.path = argv[argc - 2];
    opening.device = choose_device(cpu_only);
    inlay_device* device = open_device(opening.device);

    // The whole schedule's modulations come first, so that their weights are gone before the blocks' arrive.
    opening.parts = FLUX_PARTS_MODULATIONS;
    Part part = load(device, &opening, tokens);
    float sigmas[STEPS + 1];
    check(flux_schedule(STEPS, part.info.has_guidance ? tokens : 0, sigmas) == 0);
    flux_modulate_args schedule;
    flux_modulate_args_init(&schedule, sizeof schedule);
    schedule.steps = STEPS, schedule.sigmas = sigmas;
    schedule.pooled = upload_random(device, part.info.pooled_size, 4, -1, 1);
    schedule.out = allocate(device, STEPS * part.modulations_size);
    check(flux_engine_modulate(part.engine, &schedule, NULL) == 0);
    unload(device, part);

    opening.parts = FLUX_PARTS_BLOCKS;
    part = load(device, &opening, tokens);
    const size_t count = tokens * part.info.output_size;
    flux_step_args args;
    flux_step_args_init(&args, sizeof args);
    args.height = args.width = side, args.text_length = TEXT;
    args.text = upload_random(device, TEXT * part.info.text_size, 4, -1, 1);
    args.latent = args.out = upload_random(device, count, 4, -1.73f, 1.73f);
    args.steps = STEPS, args.sigmas = sigmas, args.modulations = schedule.out;
    check(flux_engine_sample(part.engine, &args, NULL) == 0);

    float* latent = malloc(count * sizeof *latent);
    check(latent != NULL && inlay_copy_to_host(device, latent, args.out, count * sizeof *latent, NULL) == 0);
    double squares = 0;
    for (size_t i = 0; i < count; ++i) squares += latent[i] * latent[i];
    printf("The latent has an RMS of %.3f\n", sqrt(squares / count));
    free(latent);
    unload(device, part);
    check(inlay_device_destroy(device) == 0);
    return 0;
}
