// The scan of ssd_scan/scan.cu as a pipeline (common/chunk_sm90.cuh), in chunks of TOKENS and without a gate.
// A block takes CARRIERS slices of one group, which share B, C and C·Bᵀ. Their number does not change the arithmetic.
//
//   one thread      loads B, C and x, and stores y, which takes the place of x
//   two warps       take turns to make Δ and its sums
//   a warpgroup     makes each slice's mix
//   the carriers    run the three products that involve x or the state
#include "common/chunk_sm90.cuh"
#include "ssd_scan/chunk.cuh"

constexpr int TOKENS = 2 * CHUNK, BLOCKS = HEADS * HEAD / (SLICE * CARRIERS), DECAY_WARPS = 2;
static_assert(THREADS == 128 * (CARRIERS + 2) && STAGES >= DECAY_WARPS, "a warp's turns lie within one ring");

struct alignas(16) Decays {
    // Δ, c·log₂e, exp(c) and exp(c_last − c)·Δ.
    float delta[TOKENS], sum[TOKENS], from_start[2][CHUNK], to_end[2][CHUNK];

    INLINE float whole() const { return from_start[1][CHUNK - 1]; }
};

struct Stage {
    PanelTile<TOKENS, STATE> b, c;
    Decays decays[CARRIERS];
};

struct Shared {
    Stage stages[STAGES];
    // One more, whose y is on its way out.
    PanelTile<CHUNK, SLICE> x[STAGES + 1][CARRIERS][2];
    PanelTile<TOKENS, TOKENS> mix[2][CARRIERS];
    // B, C and the decays are there; mix and x are too; y is.
    Signal<STAGES> loaded, ready, done;

    INLINE PanelTile<CHUNK, SLICE> (&x_of(u32 chunk, int slice))[2] { return x[chunk % (STAGES + 1)][slice]; }
};

enum Views { X, B, C, OUT };

struct Block : Chunks<TOKENS> {
    Shared& shared;
    Segment segment;
    int column;
};

INLINE void move_tiles(const Block& block) {
    Shared& shared = block.shared;
    const int group = block.column / HEAD / GROUP_HEADS * STATE;
    const bool has_output = block.segment.has_output;
    NO_UNROLL for (u32 chunk = 0; chunk < block.count + STAGES; ++chunk) {
        Stage& stage = shared.stages[chunk % STAGES];
        if (chunk >= STAGES) {
            shared.done.wait(chunk - STAGES);
            UNROLL for (int i = 0; i < CARRIERS; ++i) {
                if (has_output)
                    block.store(shared.x_of(chunk - STAGES, i), OUT, chunk - STAGES, block.column + i * SLICE);
            }
            commit_stored_boxes();
        }
        if (chunk >= block.count) continue;
        Barrier &loaded = shared.loaded.of(chunk), &ready = shared.ready.of(chunk);
        loaded.arrive_expecting(sizeof(stage.b) + has_output * sizeof(stage.c));
        UNROLL for (int panel = 0; panel < STATE / 64; ++panel) {
            block.load(stage.b.panels[panel], B, chunk, group + 64 * panel, loaded);
            if (has_output) block.load(stage.c.panels[panel], C, chunk, group + 64 * panel, loaded);
        }
        wait_for_stored_boxes<1>();
        ready.arrive_expecting(sizeof(shared.x[0]));
        UNROLL for (int i = 0; i < CARRIERS; ++i)
            block.load(shared.x_of(chunk, i), X, chunk, block.column + i * SLICE, ready);
    }
    wait_for_stored_boxes<0>();
}

// The warps take a slice each, or else every other chunk.
INLINE void make_decays(const Scan& p, const Block& block, u32 warp) {
    constexpr int STRIDE = DECAY_WARPS / CARRIERS;
    const int lane = lane_id(), slice = warp % CARRIERS;
    const Steps steps(p, block.place, (block.column + slice * SLICE) / HEAD);
    const auto token = [&](u32 chunk, int half) { return block.position(chunk) + half * CHUNK + lane; };
    NO_UNROLL for (u32 chunk = warp / CARRIERS; chunk < block.count; chunk += STRIDE) {
        uint2 bits[2];
        UNROLL for (int half = 0; half < 2; ++half) {
            bits[half] = steps.load(p, min(token(chunk, half), block.end - 1));
            steps.prefetch(min(token(chunk + 2, half), block.end - 1));
        }
        float delta[2], sum[2];
        UNROLL for (int half = 0; half < 2; ++half) {
            delta[half] = token(chunk, half) < block.end ? steps.delta(p, bits[half]) : 0;
            sum[half] = running_sum(LOG2_E * floored(steps.rate * delta[half]));
        }
        sum[1] += __shfl_sync(FULL_WARP, sum[0], CHUNK - 1);
        const float last = __shfl_sync(FULL_WARP, sum[1], CHUNK - 1);
        if (chunk >= STAGES) block.shared.done.wait(chunk - STAGES);
        Decays& decays = block.shared.stages[chunk % STAGES].decays[slice];
        UNROLL for (int half = 0; half < 2; ++half) {
            decays.delta[half * CHUNK + lane] = delta[half];
            decays.sum[half * CHUNK + lane] = sum[half];
            decays.from_start[half][lane] = fast_exp2(sum[half]);
            decays.to_end[half][lane] = binary_decay(sum[half], last) * delta[half];
        }
        block.shared.loaded.arrive(chunk);
    }
}

// Warp WARP's 16 rows of a mix, as far as the diagonal.
template <int WARP>
INLINE void set_rows(PanelTile<TOKENS, TOKENS>& mix, const float (&dots)[TOKENS / 2], const Decays& decays) {
    Operand blocks[WARP + 1];
    UNROLL for (int step = 0; step <= WARP; ++step) {
        const ByColumn delta(decays.delta + 16 * step);
        float v[8];
        apply_decays(v, dots + 8 * step, decays.sum, 16 * WARP, 16 * step);
        UNROLL for (int i = 0; i < 8; ++i) {
            v[i] = step < WARP || Triangle::column(0, i) <= Triangle::row(0, i) ? v[i] * delta[i] : 0;
        }
        blocks[step] = operand(v);
    }
    UNROLL for (int step = 0; step <= WARP; ++step) store_left(mix, 16 * WARP, step, blocks[step]);
}

INLINE void make_mixes(const Block& block, int warp) {
    Shared& shared = block.shared;
    NO_UNROLL for (int step = warp + 1; step < TOKENS / 16; ++step) {
        UNROLL for (int i = 0; i < 2 * CARRIERS; ++i) store_left(shared.mix[i % 2][i / 2], 16 * warp, step, Operand{});
    }
    NO_UNROLL for (u32 chunk = 0; chunk < block.count; ++chunk) {
        const Stage& stage = shared.stages[chunk % STAGES];
        shared.loaded.wait(chunk);
        if (!block.segment.has_output) {
            shared.ready.arrive(chunk);
            continue;
        }
        float dots[TOKENS / 2];
        wgmma_begin();
        wgmma<false>(dots, descriptor(stage.c, 0, 0), descriptor(stage.b, 0, 0));
        UNROLL for (int key = 16; key < STATE; key += 16) {
            wgmma(dots, descriptor(stage.c, 0, key), descriptor(stage.b, 0, key));
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(dots);
        if (chunk >= 2) shared.done.wait(chunk - 2);
        NO_UNROLL for (int slice = 0; slice < CARRIERS; ++slice) {
            PanelTile<TOKENS, TOKENS>& mix = shared.mix[chunk % 2][slice];
            switch (warp) {
                case 0: set_rows<0>(mix, dots, stage.decays[slice]); break;
                case 1: set_rows<1>(mix, dots, stage.decays[slice]); break;
                case 2: set_rows<2>(mix, dots, stage.decays[slice]); break;
                default: set_rows<3>(mix, dots, stage.decays[slice]);
            }
        }
        publish_tiles();
        shared.ready.arrive(chunk);
    }
}

// A warp's channels of a chunk's x.
struct Inputs : LeftStrip<TOKENS> {
    INLINE Inputs(const PanelTile<CHUNK, SLICE> (&tiles)[2], int warp) {
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const uint4 words = tiles[step / 2].right_transposed(step % 2 * 16, warp);
            steps[step] = {words.x, words.z, words.y, words.w};
        }
    }

    INLINE TokenStrip widened(int half) const {
        TokenStrip strip;
        UNROLL for (int i = 0; i < 2; ++i) unpack(steps[2 * half + i], reinterpret_cast<float (&)[8]>(strip.v[8 * i]));
        return strip;
    }

    // The left operand of the state's update.
    INLINE LeftStrip<TOKENS> weighted(const Decays& decays) const {
        LeftStrip<TOKENS> result;
        UNROLL for (int half = 0; half < 2; ++half) {
            TokenStrip strip = widened(half);
            strip.scale(decays.to_end[half]);
            result.steps[2 * half] = operand(strip.v), result.steps[2 * half + 1] = operand(strip.v + 8);
        }
        return result;
    }
};

INLINE void start_update(CarriedState& state, LeftStrip<TOKENS>& weighted, const Stage& stage, int slice) {
    const float decay = stage.decays[slice].whole();
    UNROLL for (int i = 0; i < STATE / 2; ++i) state.v[i] *= decay;
    weighted.start_absorb(state, stage.b);
}

INLINE void carry(const Scan& p, const Block& block, CarriedState& state, int slice, int warp) {
    Shared& shared = block.shared;
    const int channel = block.column + slice * SLICE + 16 * warp + lane_id() / 4;
    const float skip[2] = {skip_weight(p, channel), skip_weight(p, channel + 8)};
    NO_UNROLL for (u32 chunk = 0; chunk < block.count; ++chunk) {
        Stage& stage = shared.stages[chunk % STAGES];
        const Decays& decays = stage.decays[slice];
        TokenStrip y[2];
        LeftStrip<STATE> entering;
        entering.round(state.v);
        shared.ready.wait(chunk);
        entering.start_dots(joined(y), stage.c);
        Inputs x(shared.x_of(chunk, slice), warp);
        LeftStrip<TOKENS> weighted = x.weighted(decays);
        start_update(state, weighted, stage, slice);

        wgmma_wait<1>();
        pin(joined(y)), entering.pin(), x.pin();
        UNROLL for (int half = 0; half < 2; ++half) {
            const TokenStrip strip = x.widened(half);
            y[half].scale(decays.from_start[half]);
            UNROLL for (int i = 0; i < CHUNK / 2; ++i) y[half].v[i] = fmaf(skip[i / 2 % 2], strip.v[i], y[half].v[i]);
        }
        x.start_dots<true>(joined(y), shared.mix[chunk % 2][slice]);

        wgmma_wait<0>();
        pin(state.v), weighted.pin();
        pin(joined(y)), x.pin();
        UNROLL for (int half = 0; half < 2; ++half) y[half].store(shared.x_of(chunk, slice)[half], warp);
        publish_tiles();
        shared.done.arrive(chunk);
    }
}

// The same for a segment without output. Returns its decay.
INLINE float summarise(const Block& block, CarriedState& state, int slice, int warp) {
    float decay = 1;
    NO_UNROLL for (u32 chunk = 0; chunk < block.count; ++chunk) {
        const Stage& stage = block.shared.stages[chunk % STAGES];
        block.shared.ready.wait(chunk);
        decay *= stage.decays[slice].whole();
        LeftStrip<TOKENS> weighted = Inputs(block.shared.x_of(chunk, slice), warp).weighted(stage.decays[slice]);
        start_update(state, weighted, stage, slice);
        wgmma_wait<0>();
        pin(state.v), weighted.pin();
        block.shared.done.arrive(chunk);
    }
    return decay;
}

KERNEL(1)(const __grid_constant__ PipelineParams p) {
    Shared& shared = shared_memory<Shared>();
    const int warpgroup = warp_id() / 4, warp = warp_id() % 4;
    if (threadIdx.x == 0) {
        shared.loaded.init(1 + 32 * CARRIERS), shared.ready.init(128 + 1), shared.done.init(128 * CARRIERS);
        publish_tiles();
    }
    if (threadIdx.x == 32) prefetch_maps(p.views);
    __syncthreads();
    wait_for_previous_kernel();
    const Scan& scan = p.pass.scan;
    const u32 segments = SEGMENTS == 1 ? 1 : p.pass.segments;
    const Place place = locate(scan.slots, blockIdx.x / BLOCKS / segments);
    if (!place.live) return report(scan.slots, threadIdx.x == 0 ? place.fault : 0);
    const Segment segment(place, SEGMENTS == 1 ? 0 : blockIdx.x / BLOCKS % segments + !p.is_first, p.is_first, TOKENS);
    if (segment.is_idle) return;
    const int column = blockIdx.x % BLOCKS * SLICE * CARRIERS;
    const Block block{{p.views, place, segment.first, segment.end}, shared, segment, column};
    if (warpgroup < CARRIERS) {
        take_registers<CARRIERS == 1 ? 232 : 200>();
        const int channel = column + warpgroup * SLICE + 16 * warp;
        CarriedState state;
        float decay = 1;
        state.begin(p.pass, place, segment, channel);
        if (segment.has_output) {
            carry(scan, block, state, warpgroup, warp);
        } else {
            decay = summarise(block, state, warpgroup, warp);
        }
        state.end(p.pass, place, segment, channel, decay);
    } else if (warpgroup == CARRIERS) {
        keep_registers<CARRIERS == 1 ? 136 : 72>();
        make_mixes(block, warp);
    } else {
        keep_registers<CARRIERS == 1 ? 136 : 40>();
        if (warp < DECAY_WARPS) {
            make_decays(scan, block, warp);
        } else if (warp == DECAY_WARPS && is_elected()) {
            move_tiles(block);
        }
    }
}
