// Creates an engine with the Flux DLL's calls, on a stand-in driver that takes any address for a workspace.
#include <inlay.h>
#include <stdio.h>

int main(void) {
    void* engine = ssb_create(1, 4608, (void*)4096, ssb_workspace_size(1, 4608));
    if (!engine) return fputs(ssb_last_error(), stderr), 1;
    return ssb_destroy(engine);
}
