// The tensor cores, and the instructions that move their fragments. Sums are rounded as those of f32 are.
#include "machine.hpp"

namespace simulator {
namespace {

// [k][row or column]
using Values = float[32][256];

// Calls visit(row, k, value) for an operand in registers, of 8 rows or of 16.
template <class Visit>
void each_in_fragment(Warp& warp, const Operand& fragment, Type type, int rows, Visit visit) {
    const int each = 32 / type.bits, halves = rows / 8;
    for (size_t index = 0; index < fragment.slots.size(); ++index) {
        EACH_LANE(~0u) {
            const u64 word = warp[fragment.slots[index]][lane];
            for (int i = 0; i < each; ++i)
                visit(index % halves * 8 + lane / 4, (index / halves * 4 + lane % 4) * each + i,
                      type.decoded(word >> i * type.bits));
        }
    }
}

// sums = a·b, or with `before` that plus it.
void multiply(Warp& warp, const Operand& sums, const Operand* before, Type type, const Values& a, const Values& b,
              int depth) {
    const int width = 2 * sums.slots.size();
    for (int row = 0; row < 16; ++row) {
        float product[256];
        std::fill_n(product, width, 0);
        for (int k = 0; k < depth; ++k) {
            for (int column = 0; column < width; ++column) product[column] += a[k][row] * b[k][column];
        }
        for (int column = 0; column < width; ++column) {
            const int index = column / 8 * 4 + row / 8 * 2 + column % 2, lane = row % 8 * 4 + column / 2 % 4;
            const u64 start = before ? warp[before->slots[index]][lane] : 0;
            warp[sums.slots[index]][lane] =
                type.is_float() ? bits_of(value_of<float>(start) + product[column]) : start + i64(product[column]);
        }
    }
}

Action warp_product(const Instruction& op) {
    require(op.types.at(0).bits == 32 && op.operands.at(0).slots.size() == 4, "not simulated");
    return [operands = op.operands, types = op.types](Warp& warp, u32) {
        static Values a, b;
        each_in_fragment(warp, operands[1], types[1], 16, [](int row, int k, float value) { a[k][row] = value; });
        each_in_fragment(warp, operands[2], types[2], 8, [](int column, int k, float value) { b[k][column] = value; });
        return multiply(warp, operands[0], &operands[3], types[0], a, b,
                        operands[2].slots.size() * 128 / types[2].bits),
               true;
    };
}

// The part of shared memory that a descriptor names, in chunks of 16 bytes.
struct SharedOperand {
    struct Chunk {
        const u8* place;
        std::array<u8, 16> bytes;
    };
    std::vector<Chunk> chunks;

    void read(Warp& warp, u64 descriptor, Type type, bool transposed, int first_row, int rows, Values& values) {
        const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
                  stride = (descriptor >> 32 & 0x3fff) << 4;
        const u32 width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16, size = type.bytes(), each = 16 / size;
        require(!transposed || (size == 2 && width > 16), "only swizzled 16-bit operands are transposed");
        for (u32 row = first_row; row < u32(first_row + rows); row += transposed ? each : 1) {
            for (u32 k = 0; k < 2 * each; k += transposed ? 1 : each) {
                const u32 line = transposed ? k : row, byte = (transposed ? row : k) * size;
                const u32 address =
                    start + line / 8 * stride + line % 8 * width + byte / width * leading + byte % width;
                Chunk& chunk = chunks.emplace_back();
                chunk.place = warp.cluster->at(warp.block->rank << RANK_SHIFT | swizzled(address, width), 16);
                std::memcpy(chunk.bytes.data(), chunk.place, 16);
                for (u32 i = 0; i < each; ++i) {
                    const u64 word = reinterpret_cast<const u32*>(chunk.place)[i * size / 4] >> i * type.bits % 32;
                    values[k + i * !transposed][row - first_row + i * transposed] = type.decoded(word);
                }
            }
        }
    }

    void operator()() const {
        for (const Chunk& chunk : chunks)
            require(!std::memcmp(chunk.place, chunk.bytes.data(), 16), "an operand changed while its product ran");
    }
};

// Each warp makes its own strip at once. The wait checks that shared memory still holds the operands.
Action warpgroup_product(const Instruction& op) {
    const std::vector<Operand> operands = op.operands;
    if (op.has("fence")) return [](Warp&, u32) { return true; };
    if (op.has("commit_group")) return [](Warp& warp, u32) { return warp.products.commit(), true; };
    if (op.has("wait_group")) return [=](Warp& warp, u32) { return warp.products.wait(warp[operands[0]][0]), true; };
    require(op.types.at(0).bits == 32, "not simulated");
    const bool from_registers = operands.at(1).slots.size() > 1, may_transpose = op.types.at(1).bits == 16;
    return [=, types = op.types](Warp& warp, u32) {
        static Values a, b;
        SharedOperand shared;
        const auto is_set = [&](size_t index) { return warp[operands.at(index)][0] & 1; };
        require(!types[0].is_float() || (warp[operands[4]][0] == 1 && warp[operands[5]][0] == 1),
                "negation is not simulated");
        if (from_registers) {
            each_in_fragment(warp, operands[1], types[1], 16, [](int row, int k, float value) { a[k][row] = value; });
        } else {
            shared.read(warp, warp[operands[1]][0], types[1], may_transpose && is_set(6), warp.index % 4 * 16, 16, a);
        }
        shared.read(warp, warp[operands[2]][0], types[2], may_transpose && is_set(operands.size() - 1), 0,
                    2 * operands[0].slots.size(), b);
        multiply(warp, operands[0], is_set(3) ? &operands[0] : nullptr, types[0], a, b, 256 / types[2].bits);
        return warp.products.open.push_back(std::move(shared)), true;
    };
}

// ldmatrix and stmatrix
Action move_matrices(const Instruction& op) {
    const bool loads = op.name == "ldmatrix", transposes = op.has("trans");
    return [=, place = op.operands.at(loads), fragments = op.operands.at(!loads)](Warp& warp, u32) {
        const Lanes addresses = warp[place];
        for (size_t row = 0; row < 8 * fragments.slots.size(); ++row) {
            require((addresses[row] + place.offset) % 16 == 0, "misaligned");
            u8* values = warp.cluster->at(addresses[row] + place.offset, 16);
            for (int column = 0; column < 8; ++column) {
                const int index = transposes ? 8 * column + row % 8 : row % 8 * 8 + column;
                u8* held = reinterpret_cast<u8*>(&warp[fragments.slots[row / 8]][index / 2]) + index % 2 * 2;
                loads ? std::memcpy(held, values + 2 * column, 2) : std::memcpy(values + 2 * column, held, 2);
            }
        }
        return true;
    };
}

Action transpose(const Instruction& op) {
    return [to = op.operands.at(0), from = op.operands.at(1)](Warp& warp, u32) {
        const Lanes words = warp[from];
        const auto at = [&](int row, int column) {
            return low_bits(words[4 * row + column / 2] >> column % 2 * 16, 16);
        };
        EACH_LANE(~0u) warp[to][lane] = at(lane % 4 * 2, lane / 4) | at(lane % 4 * 2 + 1, lane / 4) << 16;
        return true;
    };
}

}  // namespace

Action matrix(const Instruction& op) {
    if (op.name == "mma") return warp_product(op);
    if (op.name == "wgmma") return warpgroup_product(op);
    if (op.name == "ldmatrix" || op.name == "stmatrix") return move_matrices(op);
    return op.name == "movmatrix" ? transpose(op) : Action{};
}

}  // namespace simulator
