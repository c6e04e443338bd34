// Prints the likeliest tokens after a prompt, from a Mamba-3 language model. On a GPU each is one replay of a graph.
//
//   m3_generate [--cpu] CHECKPOINT TOKEN_ID...
#include "mamba3.h"

enum { NEW_TOKENS = 32 };

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0, length = argc - 2 - cpu_only;
    if (length < 1) return fprintf(stderr, "usage: m3_generate [--cpu] CHECKPOINT TOKEN_ID...\n"), 2;
    int32_t prompt[length], tokens[NEW_TOKENS];
    for (int i = 0; i < length; ++i) {
        char *text = argv[argc - length + i], *end;
        const long id = strtol(text, &end, 10);
        if (end == text || *end || id != (int32_t)id) return fprintf(stderr, "error: %s is no token id\n", text), 2;
        prompt[i] = id;
    }
    generate(choose_device(cpu_only), argv[1 + cpu_only], prompt, length, 0, tokens, NEW_TOKENS);
    for (int i = 0; i < NEW_TOKENS; ++i) printf("%d%c", tokens[i], i + 1 < NEW_TOKENS ? ' ' : '\n');
    return 0;
}
