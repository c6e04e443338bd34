// q, k and v and their attention in one kernel, for a batch of at most TILE_M tokens. A cluster takes one head. Each of
// its blocks multiplies all tokens by TILE_N of the head's weights (linear/split_k.cuh); then a warp finishes an octet
// of columns, rotates it by RoPE, and sends it to the first block. There a warp attends with 16 queries of one
// sequence.
//
// Channels stay in the order of the weights' rows. Scores do not depend on it, and the result comes out in lane order.
#include "common/math.cuh"
#include "common/tma.cuh"
#include "linear/folded.cuh"
#include "linear/split_k.cuh"
#include "linear/strip.cuh"

constexpr int WARPS = THREADS / 32, HEAD_OCTETS = HEAD / 8;
static_assert(CLUSTER * TILE_N == 3 * HEAD && WARPS == SPLITS && OCTETS < WARPS && 4 * TILE_M <= THREADS,
              "a warp for each octet, and four lanes for each token");

struct Shared {
    PartialSums partial;
    // q, then k, then v.
    uint4 head[3 * HEAD_OCTETS][TILE_M];
    Tile sequences[TILE_M];
    RowTerms terms[TILE_M];
    int positions[TILE_M];
    Barrier head_arrived;
};

// One sequence's q, k or v. Its last row stands in for those after it, which belong to others and may hold NaN.
struct SequenceRows : Fragments<SequenceRows> {
    u32 first;
    int length;

    INLINE SequenceRows(const Shared& shared, int part, const Tile& sequence)
        : first(shared_address(&shared.head[part * HEAD_OCTETS][sequence.start])), length(sequence.length) {}
    INLINE u32 address(int row, int chunk) const { return first + 16 * (chunk * TILE_M + min(row, length - 1)); }
};

// d[0..8] += a·b, for two octets of columns.
INLINE void multiply_sixteen(float* d, const uint4& a, const uint4& b) {
    MMA("m16n8k16", HALF_PTX, d, a, b.x, b.y);
    MMA("m16n8k16", HALF_PTX, (d + 4), a, b.z, b.w);
}

// For the 16 queries from `query`, in a sequence of at most KEYS tokens.
template <int KEYS>
INLINE void attend(const ShortAttentionParams& s, const Shared& shared, const Tile& sequence, int query, Half* out) {
    const SequenceRows q(shared, 0, sequence), k(shared, 1, sequence), v(shared, 2, sequence);
    float scores[KEYS / 2] = {}, result[HEAD / 2] = {}, factors[2];
    UNROLL for (int step = 0; step < HEAD / 16; ++step) {
        const uint4 left = q.left(query, step);
        UNROLL for (int key = 0; key < KEYS; key += 16) multiply_sixteen(scores + key / 2, left, k.right(key, step));
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        const int row = query + lane_id() / 4 + 8 * half, own = lane_id() % 4 * 2;
        const int low = row - s.window - own, high = min(row + s.window, sequence.length - 1) - own;
        const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * half + i % 2]; };
        float peak = minus_infinity(), total = 0;
        UNROLL for (int i = 0; i < KEYS / 4; ++i) {
            const int offset = i / 2 * 8 + i % 2;
            if (offset < low || offset > high) score(i) = minus_infinity();
            peak = fmaxf(peak, score(i));
        }
        peak = lanes_max<4>(peak);
        UNROLL for (int i = 0; i < KEYS / 4; ++i) total += score(i) = fast_exp2((score(i) - peak) * s.scale_log2);
        factors[half] = __fdividef(1.0f, lanes_sum<4>(total));
    }
    UNROLL for (int key = 0; key < KEYS; key += 16) {
        const float* w = scores + key / 2;
        const uint4 left = {pack(w[0], w[1]), pack(w[2], w[3]), pack(w[4], w[5]), pack(w[6], w[7])};
        UNROLL for (int n = 0; n < HEAD / 16; ++n) multiply_sixteen(result + 8 * n, left, v.right_transposed(key, n));
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        const int row = query + lane_id() / 4 + 8 * half;
        Half* to = out + (sequence.start + row) * HIDDEN + lane_id() % 4 * 8;
        UNROLL for (int group = 0; group < HEAD / 32; ++group) {
            float values[8];
            lane_columns(result, group, half, values);
            UNROLL for (int i = 0; i < 8; ++i) values[i] *= factors[half];
            store_eight_if(row < sequence.length, to + 32 * group, pack(values));
        }
    }
}

// What a warp needs to finish an octet of the head's q, k and v, of which a lane has two adjacent columns.
struct Octet {
    float2 scale, mean_weight, bias;
    float frequency;

    static INLINE int weight_row(int head, int index) {
        return index / HEAD_OCTETS * HIDDEN + head * HEAD + index % HEAD_OCTETS * 8;
    }

    INLINE void prepare(const LinearParams& p, int head, int octet) {
        const int column = lane_order(weight_row(head, octet) + lane_id() % 4 * 2);
        const auto load = [&](const float* from) { return __ldcg(reinterpret_cast<const float2*>(from + column)); };
        if (EIGHT_BIT) scale = load(p.scales), mean_weight = load(p.mean_weights);
        if (BIASES) bias = load(p.bias);
        frequency = column < 2 * HIDDEN ? p.frequencies[column % HEAD / 2] : 0;
    }

    INLINE u32 finish(const Shared& shared, int row, float2 sums) const {
        const RowTerms terms = shared.terms[row];
        const float a = terms.value<MIXED>(sums.x, scale.x, mean_weight.x, bias.x);
        const float b = terms.value<MIXED>(sums.y, scale.y, mean_weight.y, bias.y);
        const float2 t = cos_sin(__fmul_rn(shared.positions[row], frequency));
        return pack(a * t.x - b * t.y, b * t.x + a * t.y);
    }
};

// Finishes an octet in the first COUNT strips, and sends it to the cluster's first block.
template <int COUNT>
INLINE void send_strips(Shared& shared, const Octet& octet, int own, uint4 (&target)[TILE_M]) {
    u32 pairs[2 * COUNT];
    UNROLL for (int strip = 0; strip < COUNT; ++strip) {
        const float4 sums = shared.partial.total(strip, own);
        pairs[2 * strip] = octet.finish(shared, 16 * strip + lane_id() / 4, {sums.x, sums.y});
        pairs[2 * strip + 1] = octet.finish(shared, 16 * strip + lane_id() / 4 + 8, {sums.z, sums.w});
    }
    UNROLL for (int i = 0; i < 2 * COUNT; ++i) {
        send_to_block(0, reinterpret_cast<u32*>(&target[8 * i])[lane_id()], pairs[i], shared.head_arrived);
    }
}

KERNEL(1)(const __grid_constant__ ShortAttentionParams s, const __grid_constant__ LinearParams p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_id(), head = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER;
    const int strips = ceil_div(s.tokens, 16), token = threadIdx.x / 4;
    Octet octet;
    PartialMoments moments;
    int position = 0;
    int4 sequence = {};
    const auto weight_row = [&](int own) { return Octet::weight_row(head, rank * OCTETS + own); };
    const auto prepare = [&] {
        if (threadIdx.x == 0) {
            shared.head_arrived.init(1);
            shared.head_arrived.arrive_expecting(strips * sizeof(shared.head) / STRIPS);
        }
        // The work list is two kernels old, or more.
        if (threadIdx.x < s.tile_bound) sequence = __ldcg(reinterpret_cast<const int4*>(s.tiles + threadIdx.x));
        if (warp < OCTETS) octet.prepare(p, head, rank * OCTETS + warp);
        __syncwarp();
        meet_cluster();
    };
    const auto begin = [&] {
        moments = PartialMoments(p, token, token < s.tokens);
        if (token < s.tokens) position = __ldcg(p.positions + token);
    };
    shared.partial.multiply(warp, s.input, s.tokens, s.weights, weight_row, prepare, begin);
    const RowTerms terms = moments.added().terms(p, EIGHT_BIT ? LARGEST_QUANTISED : 1);
    if (token < TILE_M && lane_id() % 4 == 0) shared.terms[token] = terms, shared.positions[token] = position;
    if (threadIdx.x < TILE_M) shared.sequences[threadIdx.x] = {sequence.x, sequence.y, sequence.z, sequence.w};
    __syncthreads();

    if (warp < OCTETS) {
        static_assert(STRIPS == 3, "a case for each number of strips");
        auto& target = shared.head[rank * OCTETS + warp];
        if (strips == 1) send_strips<1>(shared, octet, warp, target);
        if (strips == 2) send_strips<2>(shared, octet, warp, target);
        if (strips == 3) send_strips<3>(shared, octet, warp, target);
    }
    if (rank != 0) return;

    NO_UNROLL for (int job = warp; job < strips * s.tile_bound; job += WARPS) {
        const Tile own = shared.sequences[job % s.tile_bound];
        const int query = job / s.tile_bound * 16;
        if (query >= own.length) continue;
        shared.head_arrived.wait(0);
        if (own.length <= 32) {
            attend<32>(s, shared, own, query, p.out + head * HEAD);
        } else {
            attend<TILE_M>(s, shared, own, query, p.out + head * HEAD);
        }
    }
    // The block must outlast what is sent to it.
    shared.head_arrived.wait(0);
}
