// Speculative decoding through one Gated DeltaNet layer: draft, verify, commit. Then the same tokens are decoded one
// by one, and every output and the final state must have the same bits.
//
//   gdn_speculate [--cpu]
#include "common.h"

enum { KEY_HEADS = 2, HEADS = 6, HEAD_SIZE = 128, WINDOW = 4, TOKENS = 50 };
enum {
    VALUES = HEADS * HEAD_SIZE,
    CHANNELS = 2 * KEY_HEADS * HEAD_SIZE + VALUES,
    STATE = HEADS * HEAD_SIZE * HEAD_SIZE
};
// A token's projections: q, k and v, then z, a and b, and padding to a multiple of 8.
enum { ROW = CHANNELS + VALUES + 16 };

static void set_inputs(gdn_args* args, const uint16_t* rows, int tokens) {
    args->tokens = tokens;
    args->qkv = rows, args->z = rows + CHANNELS, args->a = rows + CHANNELS + VALUES, args->b = rows + ROW - 8;
    args->qkv_stride = args->z_stride = args->a_stride = args->b_stride = ROW;
}

static void* zeros(inlay_device* device, size_t size) { return upload_random(device, size / 2, 2, 0, 0); }

int main(int argc, char** argv) {
    gdn_verify_config config;
    gdn_verify_config_init(&config, sizeof config);
    config.device = choose_device(argc > 1 && strcmp(argv[1], "--cpu") == 0);
    config.key_heads = KEY_HEADS, config.value_heads = HEADS;
    config.max_window = config.max_tokens = WINDOW, config.max_sequences = 1;
    inlay_device* device = open_device(config.device);
    const size_t workspace_size = gdn_verify_workspace_size(&config);
    gdn_verify_engine* engine = gdn_verify_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    gdn_args plain;
    gdn_args_init(&plain, sizeof plain);
    plain.sequences = 1;
    plain.conv_weight = upload_random(device, CHANNELS * 4, 2, -1, 1);
    plain.norm_weight = upload_random(device, HEAD_SIZE, 2, 0.5f, 1.5f);
    plain.a_log = upload_random(device, HEADS, 4, -1, 1), plain.dt_bias = upload_random(device, HEADS, 4, -5, -2);
    plain.out = allocate(device, WINDOW * VALUES * 2);
    plain.states = zeros(device, STATE * 4), plain.conv_states = zeros(device, CHANNELS * 3 * 2);
    gdn_args speculative = plain;
    speculative.states = zeros(device, STATE * 4), speculative.conv_states = zeros(device, CHANNELS * 3 * 2);
    speculative.records = zeros(device, gdn_verify_records_size(&config));
    int32_t* accepted = allocate(device, sizeof *accepted);
    speculative.accepted = accepted, speculative.defer = 1;

    static uint16_t text[TOKENS][ROW], kept[TOKENS][VALUES], decoded[TOKENS][VALUES];
    const uint16_t* truth = upload_random(device, TOKENS * ROW, 2, -2, 2);
    check(inlay_copy_to_host(device, text, truth, sizeof text, NULL) == 0);
    uint16_t* window = upload_random(device, WINDOW * ROW, 2, -2, 2);
    int steps = 0;
    for (int done = 0; done < TOKENS; ++steps) {
        // The draft has this many tokens right, and the rest of the window is wrong. A real host learns the count
        // after the verify, from the model's logits, and can leave it on the device.
        int32_t right = 1 + next_random() % WINDOW;
        if (right > TOKENS - done) right = TOKENS - done;
        check(inlay_copy_to_device(device, window, text[done], right * sizeof text[0], NULL) == 0);
        set_inputs(&speculative, window, WINDOW);
        check(gdn_verify(engine, &speculative, NULL) == 0);
        check(inlay_copy_to_device(device, accepted, &right, sizeof right, NULL) == 0);
        check(gdn_commit(engine, &speculative, NULL) == 0);
        check(inlay_copy_to_host(device, kept[done], speculative.out, right * sizeof kept[0], NULL) == 0);
        done += right;
    }
    check(gdn_flush(engine, &speculative, NULL) == 0);

    for (int token = 0; token < TOKENS; ++token) {
        set_inputs(&plain, truth + token * ROW, 1);
        check(gdn_decode(engine, &plain, NULL) == 0);
        check(inlay_copy_to_host(device, decoded[token], plain.out, sizeof decoded[0], NULL) == 0);
    }
    static float states[2][STATE];
    check(inlay_copy_to_host(device, states[0], plain.states, sizeof states[0], NULL) == 0);
    check(inlay_copy_to_host(device, states[1], speculative.states, sizeof states[1], NULL) == 0);
    const int same = memcmp(kept, decoded, sizeof kept) == 0 && memcmp(states[0], states[1], sizeof states[0]) == 0;
    printf("%d tokens in %d steps: the bits %s those of plain decoding\n", TOKENS, steps, same ? "are" : "are NOT");

    check(gdn_verify_destroy(engine) == 0 && inlay_device_destroy(device) == 0);
    return !same;
}
