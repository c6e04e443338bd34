// What the game sees of its plugin. It knows nothing of Inlay or CUDA.
#pragma once

enum { CHARACTERS = 4, MOODS = 3 };

enum class Frame { Loading, Done, Failed };

struct Plugin {
    // Returns at once. The models load on another thread.
    void* (*start)(const char* checkpoint, bool on_gpu);
    // Each character hears a line, and gets new moods.
    Frame (*frame)(void* self, const char* const heard[CHARACTERS], float moods[CHARACTERS][MOODS]);
    // Why the last frame failed.
    const char* (*error)(void* self);
    // Afterwards the plugin can be unloaded.
    void (*stop)(void* self);
};

extern "C" __attribute__((visibility("default"))) const Plugin* get_plugin();
