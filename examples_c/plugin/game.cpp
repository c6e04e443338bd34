// A game that loads plugin.cpp, plays a scene, unloads it, and does all that again, as an editor's hot reload would.
//
//   game PLUGIN CHECKPOINT_FOLDER [--cpu]
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>

#include "plugin.h"

static const char* const SCENE[][CHARACTERS] = {
    {"Good morning!", "Good morning!", "Hand over your gold.", "The bridge is down."},
    {"Here is your pay.", "Wolves took the sheep.", "I was only joking.", "We will have to swim."},
    {"Good morning!", "Good morning!", "Good morning!", "Good morning!"},
};

static bool play(const Plugin& plugin, void* self) {
    int waited = 0;
    for (const auto& heard : SCENE) {
        float moods[CHARACTERS][MOODS];
        Frame frame;
        for (; (frame = plugin.frame(self, heard, moods)) == Frame::Loading; ++waited)
            std::this_thread::sleep_for(std::chrono::milliseconds(16));
        if (frame == Frame::Failed) return std::fprintf(stderr, "error: %s\n", plugin.error(self)), false;
        std::printf("Moods:");
        for (const auto& mood : moods) std::printf("  %+.4f %+.4f %+.4f", mood[0], mood[1], mood[2]);
        std::printf("\n");
    }
    std::printf("%d frames were drawn while it loaded\n", waited);
    return true;
}

int main(int argc, char** argv) {
    const bool cpu_only = argc == 4 && std::strcmp(argv[3], "--cpu") == 0;
    if (argc != 3 + cpu_only) return std::fprintf(stderr, "usage: game PLUGIN CHECKPOINT_FOLDER [--cpu]\n"), 2;
    for (int round = 0; round < 2; ++round) {
        void* library = dlopen(argv[1], RTLD_NOW);
        void* entry = library ? dlsym(library, "get_plugin") : nullptr;
        if (!entry) return std::fprintf(stderr, "error: %s\n", dlerror()), 1;
        const Plugin& plugin = *reinterpret_cast<decltype(&get_plugin)>(entry)();
        void* self = plugin.start(argv[2], !cpu_only);
        const bool played = play(plugin, self);
        plugin.stop(self);
        dlclose(library);
        if (!played) return 1;
        std::printf("The plugin is %s\n", dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) ? "STILL LOADED" : "unloaded");
    }
    return 0;
}
