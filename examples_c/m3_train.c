// Trains a tiny Mamba-3 model on the bytes of a text file, saves it, and samples from it. On a GPU a step is one graph.
//
//   m3_train [--cpu] TEXT OUT.safetensors
#include "mamba3.h"

enum { STEPS = 400, SEQUENCES = 8, LENGTH = 64, TOKENS = SEQUENCES * LENGTH, PROMPT = 16, SAMPLED = 200 };

typedef struct {
    m3_trainer* trainer;
    m3_forward_args forward;
    m3_backward_args backward;
    m3_update_args update;
} Step;

static void take_step(void* data, void* stream) {
    const Step* step = data;
    check(m3_trainer_forward(step->trainer, &step->forward, stream) == 0);
    check(m3_trainer_backward(step->trainer, &step->backward, stream) == 0);
    check(m3_trainer_update(step->trainer, &step->update, stream) == 0);
}

static m3_trainer* create_trainer(inlay_device* device, int32_t kind) {
    m3_shape shape;
    m3_shape_init(&shape, sizeof shape);
    shape.hidden_size = 64, shape.layers = 2, shape.head_size = 32, shape.state_size = 16;
    shape.vocabulary_size = shape.logits_size = 256;
    m3_model_config model_config;
    m3_model_config_init(&model_config, sizeof model_config);
    model_config.device = kind, model_config.shape = &shape;
    m3_model* model = m3_model_open(&model_config);
    check(model != NULL);

    m3_trainer_config config;
    m3_trainer_config_init(&config, sizeof config);
    config.model = model, config.max_tokens = TOKENS, config.max_sequences = SEQUENCES, config.max_gradient_norm = 1;
    config.parameters = allocate(device, config.parameters_size = m3_trainer_parameters_size(&config));
    config.gradients = allocate(device, config.gradients_size = m3_trainer_gradients_size(&config));
    config.activations = allocate(device, config.activations_size = m3_trainer_activations_size(&config));
    const size_t workspace_size = m3_trainer_workspace_size(&config);
    m3_trainer* trainer = m3_trainer_create(&config, allocate(device, workspace_size), workspace_size);
    check(trainer != NULL && m3_trainer_initialize(trainer, NULL) == 0 && m3_model_destroy(model) == 0);
    return trainer;
}

int main(int argc, char** argv) {
    use_utf8(&argc, &argv);
    const int cpu_only = argc > 1 && strcmp(argv[1], "--cpu") == 0;
    if (argc != 3 + cpu_only) return fprintf(stderr, "usage: m3_train [--cpu] TEXT OUT.safetensors\n"), 2;
    const char *text_path = argv[argc - 2], *out = argv[argc - 1];
    FILE* file = open_utf8(text_path, "rb");
    if (!file) return perror(text_path), 1;
    // More than these steps can look at.
    static uint8_t text[16 << 20];
    const size_t size = fread(text, 1, sizeof text, file);
    fclose(file);
    if (size <= LENGTH) return fprintf(stderr, "error: %s must have more than %d bytes\n", text_path, LENGTH), 1;

    const int32_t kind = choose_device(cpu_only);
    inlay_device* device = open_device(kind);
    struct Batch {
        int32_t inputs[TOKENS], targets[TOKENS];
        float rate;
    } batch, *on_device = allocate(device, sizeof batch);
    Step step = {.trainer = create_trainer(device, kind)};
    m3_forward_args_init(&step.forward, sizeof step.forward);
    m3_backward_args_init(&step.backward, sizeof step.backward);
    m3_update_args_init(&step.update, sizeof step.update);
    step.forward.sequences = SEQUENCES, step.forward.tokens = TOKENS, step.forward.token_ids = on_device->inputs;
    step.backward.target_ids = on_device->targets, step.update.learning_rate = &on_device->rate;
    const Graph graph = capture(device, take_step, &step);

    for (int index = 0; index < STEPS; ++index) {
        for (int first = 0; first < TOKENS; first += LENGTH) {
            const uint8_t* window = text + next_random() % (size - LENGTH);
            for (int i = 0; i < LENGTH; ++i)
                batch.inputs[first + i] = window[i], batch.targets[first + i] = window[i + 1];
        }
        batch.rate = 0.01f * (STEPS - index) / STEPS;
        check(inlay_copy_to_device(device, on_device, &batch, sizeof batch, graph.stream) == 0);
        replay(&graph);
        if (index % 50 != 0 && index != STEPS - 1) continue;
        m3_trainer_report report;
        check(m3_trainer_get_report(step.trainer, &report, sizeof report, graph.stream) == 0);
        printf("Step %3d: loss %.3f\n", (int)report.steps, report.loss);
        fflush(stdout);
    }
    check(m3_trainer_save(step.trainer, out, 0, graph.stream) == 0);
    destroy_graph(&graph);
    check(m3_trainer_destroy(step.trainer) == 0);

    int32_t tokens[PROMPT + SAMPLED];
    for (int i = 0; i < PROMPT; ++i) tokens[i] = text[i];
    generate(kind, out, tokens, PROMPT, 0.5f, tokens + PROMPT, SAMPLED);
    // The model may write anything, and a terminal should not get control codes.
    for (int i = 0; i < PROMPT + SAMPLED; ++i)
        putchar(tokens[i] == '\n' || (tokens[i] >= ' ' && tokens[i] < 127) ? tokens[i] : '?');
    putchar('\n');
    check(inlay_device_destroy(device) == 0);
    return 0;
}
