// Makes an image from a prompt with a FLUX.1 pipeline, on the GPU if there is one, and writes it as a BMP file. The
// four parts take turns in one buffer, so the largest sets the memory.
//
//   flux_image [--cpu] FOLDER PROMPT PIXELS FILE.bmp
#include "common.h"

// schnell is made for 4 steps. dev wants about 28.
enum { STEPS = 4, TEXT = 512 };

static flux_text_model* open_encoder(const char* folder, int32_t encoder, int32_t device) {
    flux_text_model_config config;
    flux_text_model_config_init(&config, sizeof config);
    config.path = folder, config.encoder = encoder, config.device = device;
    flux_text_model* model = flux_text_model_open(&config);
    check(model != NULL);
    return model;
}

static flux_model* open_transformer(const char* folder, int32_t device) {
    flux_model_config config;
    flux_model_config_init(&config, sizeof config);
    config.path = folder, config.device = device;
    // In FP8 its blocks fit a card of 12 GB.
    if (device == INLAY_DEVICE_CUDA) config.precision = INLAY_PRECISION_FP8;
    flux_model* model = flux_model_open(&config);
    check(model != NULL);
    return model;
}

static flux_vae_model* open_vae(const char* folder, int32_t device) {
    flux_vae_model_config config;
    flux_vae_model_config_init(&config, sizeof config);
    config.path = folder, config.device = device;
    flux_vae_model* model = flux_vae_model_open(&config);
    check(model != NULL);
    return model;
}

// Any other result would cancel the call.
static int32_t show_progress(void* user, int64_t done, int64_t total) {
    (void)user;
    printf("%d of %d\n", (int)done, (int)total);
    fflush(stdout);
    return 0;
}

// A BMP's rows go upwards, with blue first. At a multiple of 16 pixels they need no padding.
static int write_bmp(const char* path, const uint8_t* pixels, uint32_t side) {
    const uint32_t header[13] = {54 + 3 * side * side, 0, 54, 40, side, side, 1 | 24 << 16};
    FILE* file = open_utf8(path, "wb");
    if (file == NULL) return 0;
    fputs("BM", file);
    for (int byte = 0; byte < 52; ++byte) fputc(header[byte / 4] >> byte % 4 * 8 & 255, file);
    for (size_t row = side; row-- > 0;) {
        for (size_t i = 0; i < 3 * side; ++i) fputc(pixels[3 * side * row + i / 3 * 3 + 2 - i % 3], file);
    }
    const int failed = ferror(file);
    return fclose(file) == 0 && !failed;
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    if (argc != 5 + cpu_only) return fprintf(stderr, "usage: flux_image [--cpu] FOLDER PROMPT PIXELS FILE.bmp\n"), 2;
    const char *folder = argv[argc - 4], *prompt = argv[argc - 3], *output = argv[argc - 1];
    const int64_t side = atoi(argv[argc - 2]);
    const int32_t kind = choose_device(cpu_only);
    inlay_device* device = open_device(kind);

    flux_text_model* clip = open_encoder(folder, FLUX_TEXT_ENCODER_CLIP, kind);
    flux_text_model* t5 = open_encoder(folder, FLUX_TEXT_ENCODER_T5, kind);
    flux_model* transformer = open_transformer(folder, kind);
    flux_vae_model* vae = open_vae(folder, kind);
    flux_pipeline_config config;
    flux_pipeline_config_init(&config, sizeof config);
    config.clip = clip, config.t5 = t5, config.transformer = transformer, config.vae = vae;
    config.max_pixels = side * side, config.max_text_tokens = TEXT, config.max_steps = STEPS, config.load_in_turn = 1;
    const size_t size = flux_pipeline_workspace_size(&config);
    check(size != 0);
    flux_pipeline* pipeline = flux_pipeline_create(&config, allocate(device, size), size);
    check(pipeline != NULL);

    flux_generate_args args;
    flux_generate_args_init(&args, sizeof args);
    args.prompt = prompt, args.width = args.height = side, args.steps = STEPS, args.text_length = TEXT;
    args.progress = show_progress;
    check((args.pixels = malloc(3 * side * side)) != NULL && flux_pipeline_generate(pipeline, &args, NULL) == 0);
    const int is_written = write_bmp(output, args.pixels, (uint32_t)side);
    if (!is_written) perror(output);

    free(args.pixels);
    check(flux_pipeline_destroy(pipeline) == 0 && flux_text_model_destroy(clip) == 0 &&
          flux_text_model_destroy(t5) == 0);
    check(flux_model_destroy(transformer) == 0 && flux_vae_model_destroy(vae) == 0 &&
          inlay_device_destroy(device) == 0);
    return !is_written;
}
