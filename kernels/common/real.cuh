// Values of a kernel that runs in f32 (REAL_F32) or in 16 bits. Arithmetic is in f32 either way.
#pragma once
#include "common/prelude.cuh"

#if REAL_F32
using Pair = float2;
// Eight values.
struct alignas(16) Operand {
    Pair x, y, z, w;
};

INLINE Pair round_pair(float low, float high) { return make_float2(low, high); }
INLINE float2 values_of(Pair pair) { return pair; }
INLINE float value_of(Real value) { return value; }
INLINE Real round_one(float value) { return value; }
#else
using Pair = u32;
using Operand = uint4;

INLINE Pair round_pair(float low, float high) { return pack(low, high); }
INLINE float2 values_of(Pair pair) { return unpack(pair); }
INLINE float value_of(Real value) { return unpack(value.bits).x; }
INLINE Real round_one(float value) { return {u16(pack(value, 0.0f))}; }
#endif

INLINE Operand round_eight(const float* v) {
    return {round_pair(v[0], v[1]), round_pair(v[2], v[3]), round_pair(v[4], v[5]), round_pair(v[6], v[7])};
}

INLINE void values_of(const Operand& eight, float* v) {
    const Pair pairs[4] = {eight.x, eight.y, eight.z, eight.w};
    UNROLL for (int i = 0; i < 4; ++i) v[2 * i] = values_of(pairs[i]).x, v[2 * i + 1] = values_of(pairs[i]).y;
}

// Values in any memory, aligned to their size or to 16 bytes.
INLINE float2 read_pair(const Real* from) { return values_of(*reinterpret_cast<const Pair*>(from)); }
INLINE void write_pair(Real* to, float low, float high) { *reinterpret_cast<Pair*>(to) = round_pair(low, high); }

INLINE void read_eight(const Half* from, float (&v)[8]) { unpack(*reinterpret_cast<const uint4*>(from), v); }
INLINE void read_eight(const float* from, float (&v)[8]) {
    spread(*reinterpret_cast<const float4*>(from), *reinterpret_cast<const float4*>(from + 4), v);
}

INLINE void write_eight(Half* to, const float (&v)[8]) { *reinterpret_cast<uint4*>(to) = pack(v); }
INLINE void write_eight(float* to, const float (&v)[8]) {
    reinterpret_cast<float4*>(to)[0] = make_float4(v[0], v[1], v[2], v[3]);
    reinterpret_cast<float4*>(to)[1] = make_float4(v[4], v[5], v[6], v[7]);
}
