// PTX's types, and their values as the bits of a register.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <string>

namespace simulator {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

template <class T>
T value_of(u64 bits) {
    T value;
    return std::memcpy(&value, &bits, sizeof(T)), value;
}

template <class T>
u64 bits_of(T value) {
    u64 bits = 0;
    return std::memcpy(&bits, &value, sizeof(T)), bits;
}

inline u64 low_bits(u64 word, int count) { return count >= 64 ? word : word & ((u64{1} << count) - 1); }

struct Type {
    enum Kind { UNSIGNED, SIGNED, F64, F32, TF32, F16, BF16, E4M3 } kind;
    int bits;
    // How many values share a register.
    int count = 1;

    static const Type* named(const std::string& name) {
        static const auto all = [] {
            std::map<std::string, Type> types = {
                {"pred", {UNSIGNED, 1}},  {"f64", {F64, 64}},         {"f32", {F32, 32}},
                {"tf32", {TF32, 32}},     {"f16", {F16, 16}},         {"f16x2", {F16, 16, 2}},
                {"bf16", {BF16, 16}},     {"bf16x2", {BF16, 16, 2}},  {"e4m3", {E4M3, 8}},
                {"e4m3x2", {E4M3, 8, 2}}, {"s16x2", {SIGNED, 16, 2}},
            };
            for (const int bits : {8, 16, 32, 64}) {
                types["b" + std::to_string(bits)] = types["u" + std::to_string(bits)] = {UNSIGNED, bits};
                types["s" + std::to_string(bits)] = {SIGNED, bits};
            }
            return types;
        }();
        const auto found = all.find(name);
        return found == all.end() ? nullptr : &found->second;
    }

    bool is_float() const { return kind > SIGNED; }
    int bytes() const { return bits * count / 8; }

    i64 extended(u64 word) const {
        const int unused = 64 - bits;
        return kind == SIGNED ? i64(word << unused) >> unused : word << unused >> unused;
    }

    template <class Number>
    u64 saturated(Number value) const {
        const long double range = std::ldexp(1.0L, bits - (kind == SIGNED)), least = kind == SIGNED ? -range : 0;
        const long double bounded = value != value ? 0 : std::clamp<long double>(value, least, range - 1);
        return kind == SIGNED ? u64(i64(bounded)) : u64(bounded);
    }

    // Of the low bits of `word`.
    double decoded(u64 word) const {
        switch (kind) {
            case F64: return value_of<double>(word);
            case F32: return value_of<float>(word);
            case TF32: return value_of<float>(word & ~0x1fff);
            case BF16: return value_of<float>(word << 16);
            case F16: return value_of<_Float16>(word);
            case E4M3:
                return (word & 0x7f) == 0x7f ? NAN
                                             : 256.0 * value_of<_Float16>((word & 0x80) << 8 | (word & 0x7f) << 7);
            case SIGNED: return extended(word);
            default: return u64(extended(word));
        }
    }

    // To the nearest float of this type. Only e4m3 saturates.
    u64 encoded(double value) const {
        if (kind == F64) return bits_of(value);
        if (value != value) return low_bits(~u64{0}, bits - 1);
        const u64 word = bits_of(float(value));
        switch (kind) {
            case TF32: return (word + 0x1000) & ~0x1fff;
            case BF16: return (word + 0x7fff + (word >> 16 & 1)) >> 16;
            case F16: return bits_of(_Float16(value));
            case E4M3: {
                const double magnitude = std::min(std::abs(value), 448.0);
                const int exponent = std::ilogb(std::max(magnitude, 0x1p-6));
                return word >> 31 << 7 |
                       (8 * (exponent + 6) + int(std::nearbyint(std::ldexp(magnitude, 3 - exponent))));
            }
            default: return word;
        }
    }
};

}  // namespace simulator
