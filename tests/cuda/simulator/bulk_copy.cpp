// TMA. A load's target holds NaN until its barrier is awaited, and a store reads shared memory when its group is.
#include "machine.hpp"
#include "simulator.hpp"

namespace simulator {
namespace {

// Sixteen bytes, of which `valid` exist in global memory.
struct Chunk {
    u32 shared;
    u8* global;
    u32 valid;
    bool rounds_to_tf32 = false;
};

std::vector<Chunk> chunks_of_box(const TensorMap& map, const std::vector<i64>& corner, u32 shared) {
    require(corner.size() == map.rank && shared % 128 == 0, "a wrong rank, or a misaligned box");
    require(corner[0] * map.element_bytes % 16 == 0, "a misaligned corner");
    u32 count = map.element_bytes;
    for (u32 axis = 0; axis < map.rank; ++axis) count *= map.box[axis];
    std::vector<Chunk> chunks;
    for (u32 byte = 0; byte < count; byte += 16) {
        Chunk chunk = {swizzled(shared + byte, map.swizzle_bytes), map.base, 16, map.rounds_to_tf32};
        for (u32 axis = 0, rest = byte / map.element_bytes; axis < map.rank; rest /= map.box[axis++]) {
            const i64 index = corner[axis] + rest % map.box[axis];
            chunk.global += index * map.strides[axis];
            if (index < 0 || index >= map.sizes[axis]) chunk.valid = 0;
            if (axis == 0) chunk.valid = std::min<u64>(chunk.valid, (map.sizes[0] - index) * map.element_bytes);
        }
        chunks.push_back(chunk);
    }
    return chunks;
}

std::vector<Chunk> chunks_of_run(u8* global, u32 shared, u32 bytes) {
    require((reinterpret_cast<u64>(global) | shared | bytes) % 16 == 0, "misaligned");
    std::vector<Chunk> chunks;
    for (u32 byte = 0; byte < bytes; byte += 16) chunks.push_back({shared + byte, global + byte, 16});
    return chunks;
}

void load_chunk(u8* target, const Chunk& chunk) {
    u32 words[4] = {};
    std::memcpy(words, chunk.global, chunk.valid);
    for (u32& word : words) {
        const bool is_finite = (word & 0x7f800000) != 0x7f800000;
        if (chunk.rounds_to_tf32 && is_finite) word = (word + 0xfff + (word >> 13 & 1)) & ~0x1fffu;
    }
    std::memcpy(target, words, 16);
}

void add_chunk(const Chunk& chunk, const u8* source) {
    float sums[4], terms[4];
    std::memcpy(sums, chunk.global, chunk.valid);
    std::memcpy(terms, source, 16);
    for (u32 i = 0; i < chunk.valid / 4; ++i) sums[i] += terms[i];
    std::memcpy(chunk.global, sums, chunk.valid);
}

// `moved` leads from the block that the addresses name to the one that gets the values.
void start_load(Cluster& cluster, const std::vector<Chunk>& chunks, u32 barrier, u32 moved) {
    for (const Chunk& chunk : chunks) std::memset(cluster.at(chunk.shared + moved, 16), 0xff, 16);
    Mbarrier& done = mbarrier_at(cluster, barrier + moved);
    done.transfers.push_back([=, &cluster, &done] {
        for (const Chunk& chunk : chunks) load_chunk(cluster.at(chunk.shared + moved, 16), chunk);
        complete_bytes(done, 16 * chunks.size());
    });
}

}  // namespace

Action bulk_copy(const Instruction& op) {
    // The only reduction is the sum of f32 through a map.
    const bool adds = op.has("reduce");
    if (op.name != "cp" || !op.has("bulk") || (adds && !(op.has("add") && op.has("tensor")))) return {};
    if (op.has("prefetch")) return [](Warp&, u32) { return true; };
    const std::vector<Operand> operands = op.operands;
    if (op.has("commit_group") || op.has("wait_group")) {
        return [=](Warp& warp, u32 lanes) {
            EACH_LANE(lanes)
            operands.empty() ? warp.bulk_stores[lane].commit() : warp.bulk_stores[lane].wait(warp[operands[0]][lane]);
            return true;
        };
    }
    if (!op.has("global")) return {};
    const bool stores = op.has("bulk_group"), tiled = op.has("tensor"), multicasts = op.has("multicast::cluster");
    return [=](Warp& warp, u32 lanes) {
        Cluster& cluster = *warp.cluster;
        EACH_LANE(lanes) {
            const auto value = [&](int index) { return warp[operands.at(index)][lane] + operands[index].offset; };
            u8* global = reinterpret_cast<u8*>(value(!stores));
            std::vector<i64> corner;
            for (size_t axis = 1; axis < operands[!stores].slots.size(); ++axis)
                corner.push_back(int32_t(warp[operands[!stores].slots[axis]][lane]));
            const auto chunks = tiled ? chunks_of_box(*reinterpret_cast<TensorMap*>(global), corner, value(stores))
                                      : chunks_of_run(global, value(stores), value(2));
            if (stores) {
                warp.bulk_stores[lane].open.push_back([=, &cluster] {
                    for (const Chunk& chunk : chunks) {
                        const u8* source = cluster.at(chunk.shared, 16);
                        adds ? add_chunk(chunk, source) : void(std::memcpy(chunk.global, source, chunk.valid));
                    }
                });
                continue;
            }
            const u32 barrier = value(tiled ? 2 : 3), named = barrier >> RANK_SHIFT;
            const u32 ranks = multicasts ? uint16_t(value(tiled ? 3 : 4)) : 1 << named;
            for (u32 rank = 0; ranks >> rank; ++rank) {
                if (ranks >> rank & 1) start_load(cluster, chunks, barrier, (rank - named) << RANK_SHIFT);
            }
        }
        return true;
    };
}

}  // namespace simulator
