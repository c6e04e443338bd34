// What score.cu and choose.cu share. They draw a language model's next tokens, by the rule of src/ops/sample.
#pragma once
#include "contexts/slot_list.cuh"
#include "sample/draw.cuh"

static_assert(GROUP == 4 * 32, "four tokens for each lane");

// Whether the draw is a race among all tokens, whose heats score.cu can run.
INLINE bool races_all(const Settings& s) { return s.temperature > 0 && s.top_k == 0 && s.top_p == 1 && s.min_p == 0; }
INLINE bool filters(const Settings& s) { return s.temperature > 0 && !races_all(s); }

// A row's slot, its settings, and how many tokens come before its draw: -1 if its slot is not to be read.
INLINE int slot_of(const Draws& p, int row) { return IN_WINDOWS ? p.positions[row].slot : p.slots.ids[row]; }
INLINE Settings settings_of(const Draws& p, u32 row) { return p.settings[IN_WINDOWS ? row / p.window : row]; }
INLINE int length_of(const Draws& p, int row, int slot) {
    return IN_WINDOWS && slot != PADDING ? p.positions[row].past + 1 : length_of(p.slots, slot);
}
