// Steps a small Mamba-3 backbone for 1,000 agents in every frame, as one graph. Agents respawn without leaving it.
//
//   m3_agents [--cpu]
#include "mamba3.h"

enum { AGENTS = 1000, SENSES = 24, WIDTH = 128, FRAMES = 20 };

typedef struct {
    m3_engine* engine;
    m3_args args;
} World;

static void think(void* data, void* stream) {
    const World* world = data;
    check(m3_step(world->engine, &world->args, stream) == 0);
}

int main(int argc, char** argv) {
    // A game would name a trained checkpoint in `path` instead.
    m3_shape shape;
    m3_shape_init(&shape, sizeof shape);
    shape.hidden_size = WIDTH, shape.layers = 4, shape.head_size = 16, shape.state_size = 16, shape.input_size = SENSES;
    m3_model_config model_config;
    m3_model_config_init(&model_config, sizeof model_config);
    model_config.device = choose_device(argc > 1 && strcmp(argv[1], "--cpu") == 0), model_config.shape = &shape;
    m3_engine_config config;
    m3_engine_config_init(&config, sizeof config);
    config.max_sequences = AGENTS, config.step_only = 1;
    inlay_device* device = open_device(model_config.device);
    const Loaded loaded = load(device, &model_config, config);

    static uint8_t alive[AGENTS];
    static float first[AGENTS][WIDTH], thoughts[AGENTS][WIDTH];
    uint8_t* has_state = allocate(device, sizeof alive);
    World world = {.engine = loaded.engine};
    m3_args_init(&world.args, sizeof world.args);
    world.args.sequences = world.args.tokens = AGENTS, world.args.has_state = has_state;
    world.args.states = allocate(device, AGENTS * loaded.info.slot_size);
    world.args.features = upload_random(device, AGENTS * SENSES, 4, -1, 1);
    world.args.hidden = allocate(device, sizeof thoughts);
    const Graph graph = capture(device, think, &world);

    for (int frame = 0; frame < FRAMES; ++frame) {
        // All are new in the first frame, and every tenth again in the last.
        for (int agent = 0; agent < AGENTS; ++agent)
            alive[agent] = frame > 0 && (frame < FRAMES - 1 || agent % 10 != 0);
        check(inlay_copy_to_device(device, has_state, alive, sizeof alive, graph.stream) == 0);
        replay(&graph);
        check(inlay_copy_to_host(device, frame ? thoughts : first, world.args.hidden, sizeof first, graph.stream) == 0);
    }
    int fresh = 0;
    for (int agent = 0; agent < AGENTS; ++agent) fresh += memcmp(first[agent], thoughts[agent], sizeof first[0]) == 0;
    printf("After %d frames, %d of %d agents think as they did in their first\n", FRAMES, fresh, AGENTS);
    destroy_graph(&graph);
    unload(&loaded);
    check(inlay_device_destroy(device) == 0);
    return 0;
}
