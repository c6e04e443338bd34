// Loads the library, does real work, destroys everything and unloads it, twice. Prints what is left each time.
//
//   plugin_host LIBRARY CHECKPOINT_FOLDER DEVICE_NUMBER
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <dlfcn.h>
#include <inlay.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

static int mapped(const char* name) {
    char line[4096];
    int found = 0;
    FILE* maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) found |= strstr(line, name) != NULL;
    fclose(maps);
    return found;
}

// A joined thread can stay listed for a moment, so this pauses first.
static int threads(void) {
    nanosleep(&(struct timespec){0, 50000000}, NULL);
    int count = 0;
    DIR* tasks = opendir("/proc/self/task");
    for (struct dirent* entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

int main(int argc, char** argv) {
    for (int round = 0; argc == 4 && round < 2; ++round) {
        void* library = dlopen(argv[1], RTLD_NOW);
        const int cuda_at_load = round == 0 && mapped("libcuda");

        inlay_device_config device_config;
        CALL(inlay_device_config_init)(&device_config, sizeof device_config);
        device_config.device = atoi(argv[3]);
        inlay_device* device = CALL(inlay_device_create)(&device_config);
        mbert_model_config model_config;
        CALL(mbert_model_config_init)(&model_config, sizeof model_config);
        model_config.folder = argv[2];
        model_config.device = device_config.device;
        mbert_model* model = CALL(mbert_model_open)(&model_config);
        size_t size = CALL(mbert_model_weights_size)(model);
        CALL(mbert_model_load)(model, CALL(inlay_alloc)(device, size), size, NULL);

        // The driver has threads of its own, so ours are counted as a difference.
        const int before = threads();
        mbert_config config;
        CALL(mbert_config_init)(&config, sizeof config);
        config.model = model, config.max_tokens = 40, config.max_threads = 2;
        size = CALL(mbert_workspace_size)(&config);
        mbert_engine* engine = CALL(mbert_create)(&config, CALL(inlay_alloc)(device, size), size);
        const char* texts[] = {"one text", "and another"};
        float vectors[1024];
        mbert_text_args args;
        CALL(mbert_text_args_init)(&args, sizeof args);
        args.texts = texts, args.count = 2;
        if (CALL(mbert_embed)(engine, &args, vectors, 1024, NULL) != 0) return puts(CALL(inlay_last_error)()), 1;
        const int refused = CALL(mbert_embed)(engine, NULL, vectors, 1024, NULL);
        const int during = threads();
        CALL(mbert_destroy)(engine);
        const int after = threads();
        CALL(mbert_model_destroy)(model), CALL(inlay_device_destroy)(device);
        dlclose(library);
        printf(
            "{\"cuda_at_load\": %d, \"refused\": %d, \"started\": %d, \"left\": %d, \"mapped\": %d, \"value\": %f}\n",
            cuda_at_load, refused, during - before, after - before, mapped("libinlay"), vectors[0]);
    }
    return 0;
}
