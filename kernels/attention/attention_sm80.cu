// Portable attention on the scores as they are.
#include "attention/attention_sm80.cuh"

KERNEL(BLOCKS_PER_SM)(const __grid_constant__ AttentionParams p) {
    attend(p, [](float (&)[KEYS / 2], int, int, int) {});
}
