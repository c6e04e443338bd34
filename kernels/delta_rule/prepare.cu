// Normalises one chunk's q and k for one key head, and makes the factors (delta_rule/chunk.cuh) of its value heads.
//
// Γ is a similarity transform, so the two diagonal blocks are inverted without it and no decay is ever divided by. That
// is forward substitution in f32, a column in each lane, which stays accurate when keys repeat.
#include "delta_rule/chunk.cuh"

constexpr int WARPS = 4, EIGHTS = KEY / 32;
static_assert(THREADS == 32 * WARPS, "four threads for each token");

struct Scratch {
    PanelTile<CHUNK, KEY> q, k;
    float key_dots[CHUNK][CHUNK + 4], query_dots[3][8][32];
    float inverse[WARPS][CHUNK][CHUNK + 8];
};

INLINE void normalise(const uint4 (&words)[EIGHTS], bool wanted, PanelTile<CHUNK, KEY>& tile, Half (&out)[CHUNK][KEY]) {
    float v[EIGHTS][8], squares = 0;
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        unpack<IO_BF16>(words[i], v[i]);
        UNROLL for (int j = 0; j < 8; ++j) squares = fmaf(v[i][j], v[i][j], squares);
    }
    const float factor = wanted ? inverse_root(lanes_sum<4>(squares), L2_EPSILON) : 1;
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
        UNROLL for (int j = 0; j < 8; ++j) v[i][j] *= factor;
        const int token = threadIdx.x / 4, chunk = 4 * i + threadIdx.x % 4;
        store_eight(&out[token][8 * chunk], tile.chunk(token, chunk) = pack(v[i]));
    }
}

KERNEL(KEY <= 128 ? 5 : 1)(const __grid_constant__ PrepareParams p) {
    wait_for_previous_kernel();
    const int key_head = blockIdx.x % KEY_HEADS, warp = warp_id(), lane = lane_id();
    const Piece piece = locate_piece(p.slots, p.pieces, blockIdx.x / KEY_HEADS);
    if (!piece.live || piece.count == 0) return;
    Scratch& scratch = shared_memory<Scratch>();
    Prepared& prepared = prepared_chunk(p.prepared, piece, piece.first);

    uint4 words[2][EIGHTS];
    UNROLL for (int part = 0; part < 2; ++part) {
        const Half* row = at(p.qk[part], piece, piece.first + threadIdx.x / 4, key_head * KEY + threadIdx.x % 4 * 8);
        UNROLL for (int i = 0; i < EIGHTS; ++i) words[part][i] =
            threadIdx.x / 4 < piece.count ? load_eight(row + 32 * i) : uint4{};
    }
    const auto gates_of = [&](int member) {
        if (member >= RATIO || lane >= piece.count) return float2{};
        return HeadGates(p.gates, piece, key_head * RATIO + member).load(piece.first + lane);
    };
    float2 gates = gates_of(warp);
    normalise(words[0], p.normalise, scratch.q, prepared.q[key_head]);
    normalise(words[1], p.normalise, scratch.k, prepared.k[key_head]);
    __syncthreads();

    if (warp < 3) {
        float keys[8], queries[8];
        Triangle::dots(keys, warp, scratch.k, scratch.k), Triangle::dots(queries, warp, scratch.q, scratch.k);
        UNROLL for (int i = 0; i < 8; ++i) {
            scratch.key_dots[Triangle::row(warp, i)][Triangle::column(warp, i)] = keys[i];
            scratch.query_dots[warp][i][lane] = queries[i];
        }
    }
    __syncthreads();

    NO_UNROLL for (int member = warp; member < RATIO; member += WARPS, gates = gates_of(member)) {
        const float sum = running_sum(gates.x), beta = gates.y;
        const auto of_token = [](float value, int token) { return __shfl_sync(FULL_WARP, value, token); };
        float column[CHUNK];
        __syncwarp();
        UNROLL for (int t = 0; t < CHUNK; ++t) {
            float sums[2] = {};
            UNROLL for (int s = t / 16 * 16; s < t; s += 4) {
                const float4 four = *reinterpret_cast<const float4*>(&scratch.key_dots[t][s]);
                const float dots[4] = {four.x, four.y, four.z, four.w};
                UNROLL for (int i = 0; i < 4 && s + i < t; ++i) sums[i % 2] = fmaf(dots[i], column[s + i], sums[i % 2]);
            }
            column[t] = fmaf(-of_token(beta, t), sums[0] + sums[1], t == lane ? beta : 0);
            scratch.inverse[warp][t][lane] = column[t];
        }
        __syncwarp();

        Factors& factors = prepared.factors[key_head * RATIO + member];
        factors.from_start[lane] = expf(sum);
        factors.to_end[lane] = decay_between(sum, of_token(sum, CHUNK - 1));
        UNROLL for (int block = 0; block < 3; ++block) {
            float decay[8];
            UNROLL for (int i = 0; i < 8; ++i) decay[i] =
                decay_between(of_token(sum, Triangle::column(block, i)), of_token(sum, Triangle::row(block, i)));
            factors.solve.set(block, [&](int i, int t, int s) {
                return decay[i] * (block == 1 ? -scratch.key_dots[t][s] : scratch.inverse[warp][t][s]);
            });
            factors.mix.set(block, [&](int i, int, int) { return decay[i] * scratch.query_dots[block][i][lane]; });
        }
    }
}
