// Walks one sequence's chunks (delta_rule/chunk.cuh) for SLICE values of one head. Each of the first warps carries 16
// of them (common/chunk.cuh), while COPIERS more threads keep a ring of STAGES chunks filled. `out` may be v.
#include "delta_rule/chunk.cuh"

constexpr int CARRIERS = 2 * SLICE, COPIERS = THREADS - CARRIERS;

struct Stage {
    // k, then q.
    PanelTile<CHUNK, KEY> keys[2];
    PanelTile<CHUNK, SLICE> v;
    Factors factors;
};

KERNEL(KEY <= 128 ? 2 : 1)(const __grid_constant__ ScanParams p) {
    Stage(&stages)[STAGES] = shared_memory<Stage[STAGES]>();
    const int column = blockIdx.x % (HEADS * VALUE / SLICE) * SLICE, head = column / VALUE, warp = warp_id();
    const Place place = locate(p.carried.slots, blockIdx.x / (HEADS * VALUE / SLICE));
    wait_for_previous_kernel();
    if (!place.live) return report(p.carried.slots, threadIdx.x == 0 ? place.fault : 0);
    const int chunks = ceil_div(place.length, CHUNK);
    const auto next_chunk = [] { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); };

    if (warp >= CARRIERS / 32) {
        const u32 thread = threadIdx.x - CARRIERS;
        const Half* values = at(p.v, place, 0, column);
        NO_UNROLL for (int index = 0; index < chunks + STAGES - 1; ++index) {
            if (index >= STAGES - 1) wait_for_chunks<STAGES - 2>(), next_chunk();
            if (index < chunks) {
                Stage& stage = stages[index % STAGES];
                const Prepared& prepared = prepared_chunk(p.prepared, place, index * CHUNK);
                stage.keys[0].copy_from<COPIERS>(thread, prepared.k[head / RATIO][0], KEY, CHUNK);
                stage.keys[1].copy_from<COPIERS>(thread, prepared.q[head / RATIO][0], KEY, CHUNK);
                stage.v.copy_from<COPIERS>(thread, values + index * CHUNK * p.v.token_stride, p.v.token_stride,
                                           place.length - index * CHUNK);
                for (int byte = 16 * thread; byte < sizeof(Factors); byte += 16 * COPIERS) {
                    start_copy(shared_address(&stage.factors) + byte,
                               reinterpret_cast<const u8*>(&prepared.factors[head]) + byte);
                }
            }
            commit_copies();
        }
        if (thread == 0) clear_records(p.carried, place, column);
        return;
    }

    CarriedState state;
    state.load(p.carried, place, column + 16 * warp);
    Half* out = at(p.out, place, 0, column);
    NO_UNROLL for (int index = 0; index < chunks; ++index) {
        Stage& stage = stages[index % STAGES];
        const Factors& factors = stage.factors;
        next_chunk();
        TokenStrip reads[2], &seen = reads[0], &o = reads[1], v;
        state.read(reads, stage.keys);
        v.load(stage.v, warp);
        seen.scale(factors.from_start), o.scale(factors.from_start);
        UNROLL for (int i = 0; i < CHUNK / 2; ++i) v.v[i] -= seen.v[i];
        TokenStrip u = solved(v, factors.solve.blocks[0][lane_id()], factors.solve);
        o.add(u, factors.mix);
        u.scale(factors.to_end);
        state.absorb(factors.from_start[CHUNK - 1], u, stage.keys[0], [&] {
            UNROLL for (int i = 0; i < CHUNK / 2; ++i) o.v[i] *= rsqrtf(KEY);
            o.transpose(stage.v, warp, [&](int token, int channel, uint4 words) {
                const int position = index * CHUNK + token;
                if (position < place.length) store_eight(out + position * p.out.token_stride + channel, words);
            });
        });
    }
    state.store(p.carried, place, column + 16 * warp);
}
