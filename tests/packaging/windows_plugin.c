// Loads inlay.dll, compiles kernels into a cache, and unloads it, twice, on a thread that then ends.
//
//   windows_plugin CACHE_FOLDER
#include <inlay.h>
#include <stdio.h>
#include <windows.h>

#define CALL(name) ((__typeof__(&name))(void*)GetProcAddress(library, #name))

static void print_log(void* user, int32_t level, const char* message) {
    (void)user, (void)level;
    puts(message);
}

static DWORD WINAPI load_and_unload(void* cache) {
    for (int round = 0; round < 2; ++round) {
        HMODULE library = LoadLibraryA("inlay.dll");
        if (!library) return 2;
        inlay_runtime_config settings;
        CALL(inlay_runtime_config_init)(&settings, sizeof settings);
        settings.cache_dir = cache, settings.log = print_log;
        inlay_runtime* runtime = CALL(inlay_runtime_create)(&settings);
        ssd_config config;
        CALL(ssd_config_init)(&config, sizeof config);
        config.device = INLAY_DEVICE_CUDA, config.runtime = runtime, config.heads = 2, config.state_size = 16;
        if (CALL(ssd_precompile)(&config, 80) != 0) return fputs(CALL(inlay_last_error)(), stderr), 1;
        CALL(inlay_runtime_destroy)(runtime);
        FreeLibrary(library);
        puts(GetModuleHandleA("inlay.dll") ? "still loaded" : "unloaded");
    }
    return 0;
}

int wmain(int argc, wchar_t** argv) {
    char cache[4096];
    if (argc != 2 || !WideCharToMultiByte(CP_UTF8, 0, argv[1], -1, cache, sizeof cache, NULL, NULL)) return 2;
    HANDLE thread = CreateThread(NULL, 0, load_and_unload, cache, 0, NULL);
    DWORD status = 2;
    WaitForSingleObject(thread, INFINITE);
    GetExitCodeThread(thread, &status);
    return (int)status;
}
