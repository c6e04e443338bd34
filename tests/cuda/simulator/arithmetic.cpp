// Instructions by which each lane makes a value from its own. Approximate functions are computed exactly.
#include "machine.hpp"

namespace simulator {
namespace {

// result = function(a, b, c, d), on registers' bits.
template <class Function>
Action lanewise(const Instruction& op, Function function) {
    std::array<Slot, 5> slots;
    for (size_t index = 0; index < 5; ++index) slots[index] = op.operands.at(std::min(index, op.operands.size() - 1));
    return [=](Warp& warp, u32 lanes) {
        const Lanes &a = warp[slots[1]], &b = warp[slots[2]], &c = warp[slots[3]], &d = warp[slots[4]];
        Lanes results, &target = warp[slots[0]];
        for (int lane = 0; lane < 32; ++lane) results[lane] = function(a[lane], b[lane], c[lane], d[lane]);
        if (lanes == ~0u) return target = results, true;
        EACH_LANE(lanes) target[lane] = results[lane];
        return true;
    };
}

// Toward zero ('z'), down ('m'), up ('p'), or else to the nearest.
float rounded(double exact, char mode) {
    const float nearest = exact;
    const bool down = mode == 'm' || (mode == 'z' && exact > 0), up = mode == 'p' || (mode == 'z' && exact < 0);
    return (down && nearest > exact) || (up && nearest < exact)
               ? std::nextafter(nearest, float(down ? -INFINITY : INFINITY))
               : nearest;
}

char rounding_of(const Instruction& op) {
    for (const std::string& modifier : op.modifiers) {
        if (modifier[0] == 'r' && modifier.size() <= 3) return modifier[1];
    }
    return 'n';
}

template <class Function>
Action floats(const Instruction& op, Function function) {
    const Type type = op.types.at(0);
    const char mode = rounding_of(op);
    const bool saturates = op.has("sat"), flushes = op.has("ftz");
    if (type.kind == Type::F32 && mode == 'n' && !saturates) {
        return lanewise(op, [=](u64 a, u64 b, u64 c, u64) {
            const float result = function(value_of<float>(a), value_of<float>(b), value_of<float>(c));
            return result != result ? 0x7fffffff : bits_of(flushes && std::abs(result) < 0x1p-126f ? 0.0f : result);
        });
    }
    return lanewise(op, [=](u64 a, u64 b, u64 c, u64) {
        u64 word = 0;
        for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
            double result = function(type.decoded(a >> shift), type.decoded(b >> shift), type.decoded(c >> shift));
            if (saturates) result = result > 0 ? std::min(result, 1.0) : 0;
            word |= type.encoded(type.kind == Type::F32 ? rounded(result, mode) : result) << shift;
        }
        return word;
    });
}

#define FLOATS(called, result) \
    if (op.name == called)     \
    return floats(op, [=](auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) { return result; })

Action on_floats(const Instruction& op) {
    const bool keeps_nan = op.has("NaN");
    require(!op.has("xorsign") && (!op.has("relu") || op.name == "fma"), "not simulated");
    if (op.has("relu")) FLOATS("fma", std::fma(a, b, c) <= 0 ? 0 : std::fma(a, b, c));
    FLOATS("add", a + b);
    FLOATS("sub", a - b);
    FLOATS("mul", a * b);
    FLOATS("div", a / b);
    FLOATS("fma", std::fma(a, b, c));
    FLOATS("neg", -a);
    FLOATS("abs", std::abs(a));
    FLOATS("min", keeps_nan && std::isunordered(a, b) ? a + b : a < b || b != b ? a : b);
    FLOATS("max", keeps_nan && std::isunordered(a, b) ? a + b : a > b || b != b ? a : b);
    FLOATS("copysign", std::copysign(b, a));
    FLOATS("rcp", 1 / a);
    FLOATS("sqrt", std::sqrt(a));
    FLOATS("rsqrt", 1 / std::sqrt(a));
    FLOATS("ex2", std::exp2(a));
    FLOATS("lg2", std::log2(a));
    FLOATS("sin", std::sin(a));
    FLOATS("cos", std::cos(a));
    FLOATS("tanh", std::tanh(a));
    return {};
}

u64 permuted(u64 low, u64 high, u64 selectors) {
    const u64 bytes = u32(low) | high << 32;
    u64 word = 0;
    for (int index = 0; index < 4; ++index, selectors >>= 4) {
        const u8 byte = bytes >> 8 * (selectors & 7);
        word |= u64(selectors & 8 ? byte / 128 * 255 : byte) << 8 * index;
    }
    return word;
}

u64 by_table(u64 a, u64 b, u64 c, u64 table) {
    u64 word = 0;
    for (int row = 0; row < 8; ++row)
        word |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return word;
}

u64 reversed(u64 word, int bits) { return bits ? (word & 1) << (bits - 1) | reversed(word >> 1, bits - 1) : 0; }

// `a` and `b` are extended by the instruction's type, and `shift` is b as a count.
#define INTEGERS(condition, result)                                                                         \
    if (condition)                                                                                          \
    return lanewise(op, [=](u64 first, u64 second, [[maybe_unused]] u64 c, [[maybe_unused]] u64 d) -> u64 { \
        [[maybe_unused]] const u64 a = type.extended(first), b = type.extended(second);                     \
        [[maybe_unused]] const u32 shift = second;                                                          \
        return result;                                                                                      \
    })

Action on_integers(const Instruction& op) {
    using Wide = __int128;
    const Type type = op.types.at(0);
    const std::string& name = op.name;
    const bool is_signed = type.kind == Type::SIGNED, clamps = op.has("clamp"), as_shift = op.has("shiftamt");
    const int bits = type.bits;
    const auto wide = [=](u64 value) { return is_signed ? Wide(i64(value)) : Wide(value); };
    require(!op.has("sat") && !op.has("cc"), "not simulated");
    if (type.count == 2) {
        require(is_signed && (name == "add" || name == "min"), "not simulated");
        return lanewise(op, [adds = name == "add"](u64 a, u64 b, u64, u64) {
            const auto one = [=](short x, short y) -> u64 { return (adds ? x + y : std::min(x, y)) & 0xffff; };
            return one(a, b) | one(a >> 16, b >> 16) << 16;
        });
    }
    INTEGERS(name == "add", a + b);
    INTEGERS(name == "sub", a - b);
    INTEGERS(name == "mul" && op.has("hi"), static_cast<unsigned __int128>(wide(a)) * wide(b) >> bits);
    INTEGERS(name == "mul", a * b);
    INTEGERS(name == "mad" && !op.has("hi"), a * b + c);
    INTEGERS(name == "div", b ? wide(a) / wide(b) : -1);
    INTEGERS(name == "rem", b ? wide(a) % wide(b) : -1);
    INTEGERS(name == "neg", -a);
    INTEGERS(name == "abs", i64(a) < 0 ? -a : a);
    INTEGERS(name == "min", wide(a) < wide(b) ? a : b);
    INTEGERS(name == "max", wide(a) > wide(b) ? a : b);
    INTEGERS(name == "and", a & b);
    INTEGERS(name == "or", a | b);
    INTEGERS(name == "xor", a ^ b);
    INTEGERS(name == "not", ~a);
    INTEGERS(name == "lop3", by_table(a, b, c, d));
    INTEGERS(name == "shl", shift < 64 ? a << shift : 0);
    INTEGERS(name == "shr", wide(a) >> std::min(shift, 64u));
    INTEGERS(name == "shf" && op.has("l"), (a | b << 32) << (clamps ? std::min(u32(c), 32u) : c % 32) >> 32);
    INTEGERS(name == "shf", (a | b << 32) >> (clamps ? std::min(u32(c), 32u) : c % 32));
    INTEGERS(name == "bfe", u8(c) ? (Type{type.kind, std::min<int>(u8(c), 64)}.extended(wide(a) >> shift % 128)) : 0);
    INTEGERS(name == "bfi", b ^ ((b ^ a << c % 64) & low_bits(~u64{0}, u8(d)) << c % 64));
    INTEGERS(name == "prmt" && op.modifiers.size() == 1, permuted(a, b, c));
    INTEGERS(name == "popc", __builtin_popcountll(a));
    INTEGERS(name == "clz", a ? __builtin_clzll(a) - (64 - bits) : bits);
    INTEGERS(name == "brev", reversed(a, bits));
    INTEGERS(name == "bfind" && !is_signed, !a         ? -1
                                            : as_shift ? __builtin_clzll(a) - (64 - bits)
                                                       : 63 - __builtin_clzll(a));
    return {};
}

Action comparison(const Instruction& op) {
    // The outcomes that hold: less (1), equal (2), greater (4) and unordered (8).
    static const std::map<std::string, int> relations = {
        {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9},
        {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"lo", 1}, {"ls", 3},  {"hi", 4},  {"hs", 6}};
    require(op.operands.size() == 3 && op.operands[0].slots.size() == 1, "not simulated");
    const int holding = relations.at(op.modifiers.at(0));
    const Type type = op.types.at(0);
    const auto holds = [=](auto a, auto b) { return (holding & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0; };
    return lanewise(op, [=](u64 a, u64 b, u64, u64) {
        if (type.is_float()) return holds(type.decoded(a), type.decoded(b));
        return type.kind == Type::SIGNED ? holds(type.extended(a), type.extended(b))
                                         : holds(u64(type.extended(a)), u64(type.extended(b)));
    });
}

Action conversion(const Instruction& op) {
    const Type to = op.types.at(0), from = op.types.at(1);
    const char mode = rounding_of(op);
    const bool saturates = op.has("sat"), to_whole = op.has("rni") || op.has("rzi") || op.has("rmi") || op.has("rpi");
    const double largest = !op.has("satfinite") ? INFINITY : to.kind == Type::F16 ? 65504 : 0x1.fep127;
    const bool relu = op.has("relu");
    require(mode == 'n' || to_whole || to.kind == Type::F32, "not simulated");
    if (op.has("pack")) {
        return lanewise(op, [=](u64 a, u64 b, u64 c, u64) {
            const auto one = [&](u64 word) { return low_bits(to.saturated(from.extended(word)), to.bits); };
            return one(b) | one(a) << to.bits | c << 2 * to.bits;
        });
    }
    if (!to.is_float() && !from.is_float()) {
        return lanewise(op, [=](u64 a, u64, u64, u64) {
            return to.extended(saturates ? to.saturated(from.extended(a)) : from.extended(a));
        });
    }
    const auto one = [=](u64 word) {
        double value = from.decoded(word);
        if (to_whole)
            value = mode == 'z'   ? std::trunc(value)
                    : mode == 'm' ? std::floor(value)
                    : mode == 'p' ? std::ceil(value)
                                  : std::nearbyint(value);
        if (!to.is_float()) return to.saturated(value);
        if (relu && value <= 0) value = 0;
        value = !saturates ? std::clamp(value, -largest, largest) : value > 0 ? std::min(value, 1.0) : 0;
        return to.encoded(to.kind == Type::F32 ? rounded(value, mode) : value);
    };
    return lanewise(op, [=](u64 a, u64 b, u64, u64) {
        return to.count == 1     ? one(a)
               : from.count == 1 ? one(b) | one(a) << to.bits
                                 : one(a) | one(a >> from.bits) << to.bits;
    });
}

// It may split a register into a list, or join one.
Action move(const Instruction& op) {
    const Operand to = op.operands.at(0), from = op.operands.at(1);
    const int to_bits = op.types.at(0).bits / to.slots.size(), from_bits = op.types[0].bits / from.slots.size();
    if (to_bits == from_bits) return lanewise(op, [offset = from.offset](u64 a, u64, u64, u64) { return a + offset; });
    return [=](Warp& warp, u32 lanes) {
        EACH_LANE(lanes) {
            u64 word = 0;
            for (size_t index = 0; index < from.slots.size(); ++index)
                word |= low_bits(warp[from.slots[index]][lane], from_bits) << index * from_bits;
            for (size_t index = 0; index < to.slots.size(); ++index)
                warp[to.slots[index]][lane] = word >> index * to_bits;
        }
        return true;
    };
}

}  // namespace

Action arithmetic(const Instruction& op) {
    if (op.types.empty() || op.operands.size() < 2) return {};
    if (op.name == "mov") return move(op);
    if (op.name == "cvt") return conversion(op);
    if (op.name == "setp") return comparison(op);
    if (op.name == "selp") return lanewise(op, [](u64 a, u64 b, u64 c, u64) { return c & 1 ? a : b; });
    if (op.name == "mapa")
        return lanewise(op,
                        [](u64 a, u64 rank, u64, u64) { return low_bits(a, RANK_SHIFT) | u32(rank) << RANK_SHIFT; });
    return op.types[0].is_float() ? on_floats(op) : on_integers(op);
}

}  // namespace simulator
