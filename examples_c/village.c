// 64 villagers answer a traveller at once, while no frame spends more than a budget of tokens on them. They all start
// from the same description of the village, which is read only once.
//
//   village [--cpu] FOLDER_OR_GGUF [TOKENS_A_FRAME]
#include "common.h"

enum { VILLAGERS = 64, LONGEST_REPLY = 24 };

static const char* const VILLAGE =
    "You live in Saltmere, a fishing village on a cold coast. Last night a storm broke the harbour wall and sank two "
    "boats. The lighthouse has been dark for a week. Answer in one short sentence, as the person that you are.";
static const char* const MOODS[8] = {"weary", "cheerful", "grumpy", "shy", "proud", "worried", "curious", "sleepy"};
static const char* const TRADES[8] = {"baker", "smith", "fisher", "priest", "weaver", "guard", "cook", "sailor"};

static void ask(lm_chat* chat, int villager) {
    char question[128];
    snprintf(question, sizeof question, "Hello, %s %s! How was your night?", MOODS[villager / 8], TRADES[villager % 8]);
    const lm_message messages[] = {{"system", VILLAGE}, {"user", question}};
    lm_prompt prompt;
    lm_prompt_init(&prompt, sizeof prompt);
    prompt.messages = messages, prompt.message_count = 2, prompt.variables = "{\"enable_thinking\": false}";

    const char* const stop = "\n";
    lm_turn turn;
    lm_turn_init(&turn, sizeof turn);
    turn.max_new_tokens = LONGEST_REPLY, turn.stop = &stop, turn.stop_count = 1;
    turn.temperature = 0.7f, turn.min_p = 0.1f, turn.seed = (uint64_t)villager;
    check(lm_chat_begin(chat, villager, &prompt, &turn) == 0);
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    argc -= cpu_only, argv += cpu_only;
    const long budget = argc > 2 ? atol(argv[2]) : 96;
    if (argc < 2 || budget < 1) {
        fprintf(stderr, "usage: village [--cpu] FOLDER_OR_GGUF [TOKENS_A_FRAME]\n");
        return 2;
    }

    lm_model_config model_config;
    lm_model_config_init(&model_config, sizeof model_config);
    model_config.folder = argv[1], model_config.device = choose_device(cpu_only);
    inlay_device* device = open_device(model_config.device);
    lm_model* model = lm_model_open(&model_config);
    void* stream;
    check(model != NULL && inlay_stream_create(device, &stream) == 0);
    const size_t weights_size = lm_model_weights_size(model);
    check(lm_model_load(model, allocate(device, weights_size), weights_size, stream) == 0);

    lm_config config;
    lm_config_init(&config, sizeof config);
    config.model = model, config.max_sequences = VILLAGERS, config.max_context = 256, config.max_tokens = budget;
    const size_t memory_size = lm_chat_memory_size(&config);
    check(memory_size != 0);
    lm_chat* chat = lm_chat_create(&config, allocate(device, memory_size), memory_size);
    check(chat != NULL);
    for (int villager = 0; villager < VILLAGERS; ++villager) ask(chat, villager);

    int has_spoken[VILLAGERS] = {0}, talking = VILLAGERS;
    long frames = 0, busiest = 0, prompt_tokens = 0, reused_tokens = 0;
    for (; talking > 0; ++frames) {
        // Neither the step nor the polls wait for the GPU.
        const long tokens = (long)lm_chat_step(chat, budget, stream);
        check(tokens >= 0);
        busiest = tokens > busiest ? tokens : busiest;
        for (int villager = 0; villager < VILLAGERS; ++villager) {
            lm_reply reply;
            check(lm_chat_poll(chat, villager, &reply, sizeof reply) == 0);
            // A game would add reply.piece to a speech bubble here.
            if (reply.end == LM_END_NOT_YET || has_spoken[villager]) continue;
            printf("Frame %ld, the %s %s: %s\n", frames, MOODS[villager / 8], TRADES[villager % 8], reply.text);
            has_spoken[villager] = 1, --talking;
            prompt_tokens += (long)reply.prompt_tokens, reused_tokens += (long)reply.reused_tokens;
        }
        // This stands in for drawing the frame and presenting it.
        check(inlay_stream_wait(device, stream) == 0);
    }
    printf("%ld frames of at most %ld tokens; %ld of %ld prompt tokens were shared\n", frames, busiest, reused_tokens,
           prompt_tokens);

    check(lm_chat_destroy(chat) == 0 && lm_model_destroy(model) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
