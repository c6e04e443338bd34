// One Mamba-2 layer between its projections: prefills a prompt, decodes on from it, and compares that with one pass.
//
//   ssd_generate [--cpu]
#include <math.h>

#include "common.h"

// The shape of mamba2-130m. A row of its input projection is z, x, B, C and dt.
enum { HEADS = 24, WIDTH = HEADS * 64, STATE = 128, CHANNELS = WIDTH + 2 * STATE, ROW = WIDTH + CHANNELS + HEADS };
enum { PROMPT = 100, TOKENS = 120 };

static void set_rows(ssd_args* args, const uint16_t* projected, uint16_t* out, int first, int tokens) {
    const uint16_t* row = projected + first * ROW;
    args->z = row, args->x = row + WIDTH, args->b = row + 2 * WIDTH, args->c = row + 2 * WIDTH + STATE;
    args->dt = row + WIDTH + CHANNELS;
    args->z_stride = args->x_stride = args->b_stride = args->c_stride = args->dt_stride = ROW;
    args->out = out + first * WIDTH, args->tokens = tokens;
}

int main(int argc, char** argv) {
    ssd_config config;
    ssd_config_init(&config, sizeof config);
    config.device = choose_device(argc > 1 && strcmp(argv[1], "--cpu") == 0);
    config.heads = HEADS, config.max_tokens = TOKENS;
    inlay_device* device = open_device(config.device);
    const size_t workspace_size = ssd_workspace_size(&config);
    ssd_engine* engine = ssd_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    ssd_args args;
    ssd_args_init(&args, sizeof args);
    args.sequences = 1;
    args.a = upload_random(device, HEADS, 4, 0, 2), args.dt_bias = upload_random(device, HEADS, 4, -5, -2);
    args.d = upload_random(device, HEADS, 4, 0, 1);
    args.conv_weight = upload_random(device, CHANNELS * 4, 2, -1, 1);
    args.conv_bias = upload_random(device, CHANNELS, 2, -1, 1);
    args.norm_weight = upload_random(device, WIDTH, 2, 0.5f, 1.5f);
    args.states = allocate(device, WIDTH * STATE * 4), args.conv_states = allocate(device, CHANNELS * 3 * 2);

    static uint16_t results[2][TOKENS * WIDTH];
    const uint16_t* projected = upload_random(device, TOKENS * ROW, 2, -2, 2);
    const uint8_t* no = upload(device, "", 1);
    uint16_t* out = allocate(device, sizeof results[0]);
    for (int pass = 0; pass < 2; ++pass) {
        const int prefilled = pass == 0 ? PROMPT : TOKENS;
        args.has_state = no;  // a new sequence, whatever its slot holds
        set_rows(&args, projected, out, 0, prefilled);
        check(ssd_prefill(engine, &args, NULL) == 0);
        args.has_state = NULL;
        for (int token = prefilled; token < TOKENS; ++token) {
            set_rows(&args, projected, out, token, 1);
            check(ssd_decode(engine, &args, NULL) == 0);
        }
        check(inlay_copy_to_host(device, results[pass], out, sizeof results[pass], NULL) == 0);
    }

    double difference = 0, size = 0;
    for (int i = PROMPT * WIDTH; i < TOKENS * WIDTH; ++i) {
        difference += pow(from_bf16(results[0][i]) - from_bf16(results[1][i]), 2),
            size += pow(from_bf16(results[1][i]), 2);
    }
    printf("The decoded tokens differ from one pass by %.4f\n", sqrt(difference / size));
    check(ssd_destroy(engine) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
