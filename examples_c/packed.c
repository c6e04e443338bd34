// Opens a model from one packed file through callbacks, as a game does from its archive, and embeds a text.
//
//   tar -chf model.tar -C CHECKPOINT_FOLDER .
//   packed [--cpu] model.tar
#include "common.h"

enum { BLOCK = 512, NAME_BYTES = 100, SIZE_AT = 124, TYPE_AT = 156 };
static const char ROOT[] = "res://model";

// Only the calling thread ever runs a callback, so all files can share the archive's one position.
static int read_at(FILE* archive, uint64_t offset, void* bytes, size_t size) {
#ifdef _WIN32
    return _fseeki64(archive, (int64_t)offset, SEEK_SET) == 0 && fread(bytes, 1, size, archive) == size;
#else
    return fseek(archive, (long)offset, SEEK_SET) == 0 && fread(bytes, 1, size, archive) == size;
#endif
}

// A file's handle is where its bytes start. Inlay asks for "res://model/config.json", and tar has "./config.json".
static int32_t open_file(void* archive, const char* path, int32_t for_writing, void** file, uint64_t* size) {
    char header[BLOCK];
    if (for_writing || strncmp(path, ROOT, strlen(ROOT)) != 0) return -1;
    for (uint64_t at = 0; read_at(archive, at, header, BLOCK); at += BLOCK + (*size + BLOCK - 1) / BLOCK * BLOCK) {
        if (header[0] == '\0') return INLAY_FILE_NOT_FOUND;
        *size = strtoull(header + SIZE_AT, NULL, 8);
        *file = (void*)(uintptr_t)(at + BLOCK);
        if (header[TYPE_AT] == '0' && strncmp(header + 1, path + strlen(ROOT), NAME_BYTES - 1) == 0) return 0;
    }
    return -1;  // The archive is cut short, which is more than a missing file.
}

static int64_t read_file(void* archive, void* file, uint64_t offset, void* bytes, uint64_t size) {
    return read_at(archive, (uintptr_t)file + offset, bytes, size) ? (int64_t)size : -1;
}

static int32_t close_file(void* archive, void* file, int32_t commit) {
    (void)archive, (void)file, (void)commit;
    return 0;
}

static int32_t show_progress(void* user, int64_t done, int64_t total) {
    (void)user;
    printf("\rLoading: %d%%%s", (int)(100 * done / total), done == total ? "\n" : "");
    fflush(stdout);
    return 0;  // Anything else would cancel the load.
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    FILE* archive = argc == 2 + cpu_only ? open_utf8(argv[1 + cpu_only], "rb") : NULL;
    if (archive == NULL) {
        fprintf(stderr, "usage: packed [--cpu] TAR_FILE, where that holds a ModernBERT checkpoint\n");
        return 2;
    }
    inlay_runtime_config files;
    inlay_runtime_config_init(&files, sizeof files);
    files.open_file = open_file, files.read_file = read_file, files.close_file = close_file, files.file_user = archive;
    inlay_runtime* runtime = inlay_runtime_create(&files);
    check(runtime != NULL);

    mbert_model_config model_config;
    mbert_model_config_init(&model_config, sizeof model_config);
    model_config.runtime = runtime, model_config.folder = ROOT, model_config.progress = show_progress;
    model_config.device = choose_device(cpu_only);
    inlay_device* device = open_device(model_config.device);
    mbert_model* model = mbert_model_open(&model_config);
    check(model != NULL);
    const size_t weights_size = mbert_model_weights_size(model);
    check(mbert_model_load(model, allocate(device, weights_size), weights_size, NULL) == 0);

    mbert_config config;
    mbert_config_init(&config, sizeof config);
    config.model = model, config.max_tokens = 64;
    const size_t workspace_size = mbert_workspace_size(&config);
    mbert_engine* engine = mbert_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    const char* text = "The Moon causes the tides.";
    float vector[4];
    mbert_text_args args;
    mbert_text_args_init(&args, sizeof args);
    args.texts = &text, args.count = 1, args.dimension = 4;
    check(mbert_embed(engine, &args, vector, 4, NULL) == 0);
    printf("%.5f %.5f %.5f %.5f\n", vector[0], vector[1], vector[2], vector[3]);

    // The model closes its files when it ends, so the archive must outlive it.
    check(mbert_destroy(engine) == 0 && mbert_model_destroy(model) == 0);
    check(inlay_runtime_destroy(runtime) == 0 && inlay_device_destroy(device) == 0);
    return fclose(archive);
}
