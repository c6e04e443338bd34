// Stands in for NVRTC, and has the real one, at SIMULATED_NVRTC, give PTX in the place of a cubin.
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace {

template <class... Arguments>
int real(const char* name, Arguments... arguments) {
    static void* const library = dlopen(std::getenv("SIMULATED_NVRTC"), RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return real(__func__, major, minor); }
int nvrtcGetNumSupportedArchs(int* count) { return real(__func__, count); }
int nvrtcGetSupportedArchs(int* list) { return real(__func__, list); }
int nvrtcCreateProgram(void** program, char* text, char* name, int headers, char** texts, char** names) {
    return real(__func__, program, text, name, headers, texts, names);
}
int nvrtcDestroyProgram(void** program) { return real(__func__, program); }
int nvrtcGetProgramLogSize(void* program, size_t* size) { return real(__func__, program, size); }
int nvrtcGetProgramLog(void* program, char* log) { return real(__func__, program, log); }
int nvrtcGetPTXSize(void* program, size_t* size) { return real(__func__, program, size); }
int nvrtcGetPTX(void* program, char* text) { return real(__func__, program, text); }
int nvrtcGetCUBINSize(void* program, size_t* size) { return real("nvrtcGetPTXSize", program, size); }
int nvrtcGetCUBIN(void* program, char* text) { return real("nvrtcGetPTX", program, text); }

int nvrtcCompileProgram(void* program, int count, const char** given) {
    const std::string real_target = "-arch=sm_";
    std::vector<std::string> texts(given, given + count);
    std::vector<const char*> options;
    for (std::string& text : texts) {
        if (text.rfind(real_target, 0) == 0) text.replace(0, real_target.size(), "-arch=compute_");
        options.push_back(text.c_str());
    }
    return real(__func__, program, count, options.data());
}
}
