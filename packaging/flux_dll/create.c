// Takes the place of the library's ssb_create, and gives it the kernels of a tar archive that is linked in.
#include <inlay.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define READ_ONLY ".section .rdata, \"dr\""
#else
#define READ_ONLY ".section .rodata"
#endif
__asm__(READ_ONLY "\nkernel_archive: .incbin \"kernels.tar\"\n.text");
extern const char kernel_archive[];

// Each file is a block that starts with its name, and then its bytes in whole blocks. An empty name ends the archive.
enum { BLOCK = 512, SIZE_FIELD = 124 };

static int32_t open_kernel(void* user, const char* path, int32_t for_writing, void** file, uint64_t* size) {
    (void)user, (void)for_writing;
    for (const char* header = kernel_archive; *header; header += BLOCK + (*size + BLOCK - 1) / BLOCK * BLOCK) {
        *size = strtoull(header + SIZE_FIELD, NULL, 8);
        if (strcmp(header, path) == 0) return *file = (void*)(header + BLOCK), 0;
    }
    return INLAY_FILE_NOT_FOUND;
}

static int64_t read_kernel(void* user, void* file, uint64_t offset, void* bytes, uint64_t size) {
    (void)user;
    memcpy(bytes, (const char*)file + offset, size);
    return (int64_t)size;
}

static int32_t close_kernel(void* user, void* file, int32_t commit) {
    (void)user, (void)file, (void)commit;
    return 0;
}

// All engines share it for good, since destroying it after a failed create would erase the error.
static inlay_runtime* shared_runtime(void) {
    static _Atomic(inlay_runtime*) shared;
    inlay_runtime* known = atomic_load(&shared);
    if (known) return known;
    inlay_runtime_config config;
    inlay_runtime_config_init(&config, sizeof config);
    config.cache_dir = "", config.shipped_kernels = "kernels";
    config.open_file = open_kernel, config.read_file = read_kernel, config.close_file = close_kernel;
    inlay_runtime* made = inlay_runtime_create(&config);
    if (atomic_compare_exchange_strong(&shared, &known, made)) return made;
    inlay_runtime_destroy(made);
    return known;
}

void* ssb_create(int batch, int seq_len, void* workspace_buf, size_t workspace_buf_size) {
    const inlay_runtime* runtime = shared_runtime();
    return runtime ? ssb_create_with_runtime(runtime, batch, seq_len, workspace_buf, workspace_buf_size) : NULL;
}
