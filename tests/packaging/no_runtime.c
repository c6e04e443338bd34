// A Windows program without a C runtime, so that MSVC's kind of linker needs nothing but inlay.lib. Exits with 42.
#include <inlay.h>

int start(void) {
    inlay_device_config config;
    inlay_device_config_init(&config, sizeof config);
    if (inlay_device_create(&config) || inlay_last_status() != INLAY_STATUS_INVALID_ARGUMENT) return 1;
    config.device = INLAY_DEVICE_CPU;
    inlay_device* device = inlay_device_create(&config);
    return inlay_alloc(device, 256) && inlay_device_destroy(device) == 0 ? 42 : 2;
}
