// Chats in a terminal until its input ends, on the GPU if there is one:  chat [--cpu] FOLDER_OR_GGUF
#include "common.h"

enum { MOST_MESSAGES = 1024 };

static lm_message message(const char* role, const char* content) {
    char* copy = malloc(strlen(content) + 1);
    check(copy != NULL);
    return (lm_message){role, strcpy(copy, content)};
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    if (argc != 2 + cpu_only) return fprintf(stderr, "usage: chat [--cpu] FOLDER_OR_GGUF\n"), 2;

    lm_model_config model_config;
    lm_model_config_init(&model_config, sizeof model_config);
    model_config.folder = argv[argc - 1], model_config.device = choose_device(cpu_only);
    inlay_device* device = open_device(model_config.device);
    lm_model* model = lm_model_open(&model_config);
    check(model != NULL);
    const size_t weights_size = lm_model_weights_size(model);
    check(lm_model_load(model, allocate(device, weights_size), weights_size, NULL) == 0);

    lm_config config;
    lm_config_init(&config, sizeof config);
    config.model = model, config.max_sequences = 1;
    const size_t memory_size = lm_chat_memory_size(&config);
    lm_chat* chat = lm_chat_create(&config, allocate(device, memory_size), memory_size);
    check(chat != NULL);

    // Each turn passes the whole conversation. Only what is new in it is read.
    static lm_message messages[MOST_MESSAGES];
    static char line[1 << 16];
    lm_prompt prompt;
    lm_prompt_init(&prompt, sizeof prompt);
    prompt.messages = messages;
    while (prompt.message_count < MOST_MESSAGES && printf("> ") && !fflush(stdout) && fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\r\n")] = '\0';
        messages[prompt.message_count++] = message("user", line);
        check(lm_chat_begin(chat, 0, &prompt, NULL) == 0);
        lm_reply reply;
        do {
            check(lm_chat_wait(chat, 0, &reply, sizeof reply, NULL) == 0);
            fputs(reply.piece, stdout), fflush(stdout);
        } while (reply.end == LM_END_NOT_YET);
        puts(reply.end == LM_END_CONTEXT_FULL ? " [the context is full]" : "");
        messages[prompt.message_count++] = message("assistant", reply.text);
    }

    while (prompt.message_count > 0) free((void*)messages[--prompt.message_count].content);
    check(lm_chat_destroy(chat) == 0 && lm_model_destroy(model) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
