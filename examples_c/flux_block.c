// Runs one single-stream block of FLUX.1 with random weights, on the GPU if there is one.
//
//   flux_block [--cpu]
#include <math.h>

#include "common.h"

enum { HIDDEN = 3072, MLP = 12288, TEXT = 16, SIDE = 8, LENGTH = TEXT + SIDE * SIDE };

// Text tokens are not turned. Image tokens turn 28 pairs of channels by their row, and 28 by their column.
static float* upload_positions(inlay_device* device) {
    static float table[LENGTH][64][2];
    for (int token = 0; token < LENGTH; ++token) {
        const int pixel = token < TEXT ? 0 : token - TEXT;
        for (int pair = 0; pair < 64; ++pair) {
            const int id = pair < 8 ? 0 : pair < 36 ? pixel / SIDE : pixel % SIDE;
            const double angle = id * pow(10000, -((pair + 20) % 28) / 28.0);
            table[token][pair][0] = (float)cos(angle), table[token][pair][1] = (float)sin(angle);
        }
    }
    return upload(device, table, sizeof table);
}

int main(int argc, char** argv) {
    ssb_config config;
    ssb_config_init(&config, sizeof config);
    config.device = choose_device(argc > 1 && strcmp(argv[1], "--cpu") == 0);
    config.max_tokens = LENGTH;
    inlay_device* device = open_device(config.device);
    const size_t workspace_size = ssb_engine_workspace_size(&config);
    ssb_engine* engine = ssb_engine_create(&config, allocate(device, workspace_size), workspace_size);
    check(engine != NULL);

    ssb_forward_args args;
    ssb_forward_args_init(&args, sizeof args);
    args.modulation_weight = upload_random(device, 3 * HIDDEN * HIDDEN, 2, -0.03f, 0.03f);
    args.modulation_bias = upload_random(device, 3 * HIDDEN, 2, -0.1f, 0.1f);
    args.linear1_weight = upload_random(device, (3 * HIDDEN + MLP) * HIDDEN, 2, -0.03f, 0.03f);
    args.linear1_bias = upload_random(device, 3 * HIDDEN + MLP, 2, -0.1f, 0.1f);
    args.linear2_weight = upload_random(device, HIDDEN * (HIDDEN + MLP), 2, -0.03f, 0.03f);
    args.linear2_bias = upload_random(device, HIDDEN, 2, -0.1f, 0.1f);
    args.query_norm = args.key_norm = upload_random(device, 128, 2, 0.8f, 1.2f);
    args.length = LENGTH;
    args.vec = upload_random(device, HIDDEN, 2, -2, 2);
    args.positions = upload_positions(device);
    // In place, as when a model's blocks run one after another.
    args.x = args.out = upload_random(device, LENGTH * HIDDEN, 2, -2, 2);

    static uint16_t before[LENGTH * HIDDEN], after[LENGTH * HIDDEN];
    check(inlay_copy_to_host(device, before, args.x, sizeof before, NULL) == 0);
    check(ssb_engine_forward(engine, &args, NULL) == 0);
    check(inlay_copy_to_host(device, after, args.out, sizeof after, NULL) == 0);
    double squares = 0;
    for (int i = 0; i < LENGTH * HIDDEN; ++i) squares += pow(from_bf16(after[i]) - from_bf16(before[i]), 2);
    printf("The block changed x by an RMS of %.3f\n", sqrt(squares / (LENGTH * HIDDEN)));

    check(ssb_engine_destroy(engine) == 0 && inlay_device_destroy(device) == 0);
    return 0;
}
