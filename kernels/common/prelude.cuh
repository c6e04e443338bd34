// What every kernel needs. NVRTC has no headers of its own, so this file stands in for them.
//
// Two includes are written by the library for each kernel (src/cuda/spec.rs): constants.h holds the
// upper-case constants that specialise it, and params.h the parameter structs declared in Rust.
#pragma once
#include "constants.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// A 16-bit float in memory: bf16 when BF16 is set, else f16. Arithmetic on it goes through f32.
struct Half {
    u16 bits;
};

// A value of a kernel that runs in f32 or in 16 bits (common/real.cuh).
#if REAL_F32
using Real = float;
#else
using Real = Half;
#endif

struct alignas(64) TensorMap {
    u64 opaque[16];
};

#include "params.h"

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(blocks_per_sm) extern "C" __global__ __launch_bounds__(THREADS, blocks_per_sm) void KERNEL_NAME

#if BF16
#define HALF_PTX "bf16"
constexpr bool HALF_IS_BF16 = true;
#else
#define HALF_PTX "f16"
constexpr bool HALF_IS_BF16 = false;
#endif

constexpr u32 FULL_WARP = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }
INLINE bool is_finite(float x) { return (__float_as_uint(x) & 0x7f800000u) != 0x7f800000u; }

// A norm's factor. It is NaN if the squares overflowed, which would otherwise pass as a row of zeros.
INLINE float inverse_root(float squares, float epsilon) { return fmaf(squares, 0.0f, rsqrtf(squares + epsilon)); }

INLINE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the result is the same across the warp.
INLINE int warp_id() { return __shfl_sync(FULL_WARP, threadIdx.x / 32, 0); }

// Rounds two floats into one word, `low` at the lower address. Overflow gives infinity, so it stays visible.
template <bool IS_BF16 = HALF_IS_BF16>
INLINE u32 pack(float low, float high) {
    u32 word;
    if (IS_BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    }
    return word;
}

template <bool IS_BF16 = HALF_IS_BF16>
INLINE uint2 pack(float4 v) {
    return make_uint2(pack<IS_BF16>(v.x, v.y), pack<IS_BF16>(v.z, v.w));
}

template <bool IS_BF16 = HALF_IS_BF16>
INLINE uint4 pack(const float (&v)[8]) {
    return make_uint4(pack<IS_BF16>(v[0], v[1]), pack<IS_BF16>(v[2], v[3]), pack<IS_BF16>(v[4], v[5]),
                      pack<IS_BF16>(v[6], v[7]));
}

// In f16, a finite value beyond the range becomes the largest there is. Any other stays visible, as NaN.
template <bool IS_BF16 = HALF_IS_BF16>
INLINE uint4 pack_saturated(const float (&v)[8]) {
    float bounded[8];
    UNROLL for (int i = 0; i < 8; ++i) {
        bounded[i] = IS_BF16 ? v[i] : fmaf(v[i], 0.0f, fminf(fmaxf(v[i], -65504.0f), 65504.0f));
    }
    return pack<IS_BF16>(bounded);
}

INLINE float2 unpack_f16(u32 word) {
    float2 v;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(v.x), "=f"(v.y)
        : "r"(word));
    return v;
}

template <bool IS_BF16 = HALF_IS_BF16>
INLINE float2 unpack(u32 word) {
    return IS_BF16 ? make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)) : unpack_f16(word);
}

template <bool IS_BF16 = HALF_IS_BF16>
INLINE float4 unpack(uint2 words) {
    const float2 low = unpack<IS_BF16>(words.x), high = unpack<IS_BF16>(words.y);
    return make_float4(low.x, low.y, high.x, high.y);
}

template <bool IS_BF16 = HALF_IS_BF16>
INLINE void unpack(uint4 words, float (&v)[8]) {
    const u32 word[4] = {words.x, words.y, words.z, words.w};
    UNROLL for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack<IS_BF16>(word[i]);
        v[2 * i] = pair.x, v[2 * i + 1] = pair.y;
    }
}

// Four values, aligned to their whole size.
INLINE float4 load_values(const float* from) { return *reinterpret_cast<const float4*>(from); }
INLINE float4 load_values(const Half* from) { return unpack(*reinterpret_cast<const uint2*>(from)); }
INLINE void store_values(Half* to, float4 v) { *reinterpret_cast<uint2*>(to) = pack(v); }

// Sixteen aligned bytes. `load_eight` reads through L2 and so sees what the previous kernel wrote. `load_constant`
// is for what no kernel of this call writes.
INLINE uint4 load_eight(const Half* from) { return __ldcg(reinterpret_cast<const uint4*>(from)); }
INLINE uint4 load_constant(const Half* from) { return __ldg(reinterpret_cast<const uint4*>(from)); }

// Written out, because the compiler sometimes splits a plain 16-byte store into four.
INLINE void store_eight(void* to, uint4 words) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z),
                 "r"(words.w));
}

INLINE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE void spread(float4 low, float4 high, float (&v)[8]) {
    v[0] = low.x, v[1] = low.y, v[2] = low.z, v[3] = low.w, v[4] = high.x, v[5] = high.y, v[6] = high.z, v[7] = high.w;
}

INLINE void load_constant(const float* from, float (&v)[8]) {
    spread(__ldg(reinterpret_cast<const float4*>(from)), __ldg(reinterpret_cast<const float4*>(from + 4)), v);
}

INLINE float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
INLINE float4 operator*(float4 a, float b) { return make_float4(a.x * b, a.y * b, a.z * b, a.w * b); }
INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Reductions over aligned groups of WIDTH lanes. Every lane of a group gets the same bits.
template <int WIDTH>
INLINE float lanes_sum(float x) {
    UNROLL for (int step = 1; step < WIDTH; step *= 2) x += __shfl_xor_sync(FULL_WARP, x, step);
    return x;
}

// The sum of this lane's value and those of all lanes before it.
INLINE float running_sum(float x) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const float earlier = __shfl_up_sync(FULL_WARP, x, step);
        if (lane_id() >= step) x += earlier;
    }
    return x;
}

template <int WIDTH>
INLINE float lanes_max(float x) {
    UNROLL for (int step = 1; step < WIDTH; step *= 2) x = fmaxf(x, __shfl_xor_sync(FULL_WARP, x, step));
    return x;
}

// The block's shared memory as one T. The host requests SHARED_BYTES, which must leave room to align it.
template <class T>
INLINE T& shared_memory() {
    static_assert(sizeof(T) + (alignof(T) > 16 ? alignof(T) : 0) <= SHARED_BYTES, "the launch plan is too small");
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    const u32 slack = alignof(T) > 16 ? -u32(__cvta_generic_to_shared(dynamic_shared)) % alignof(T) : 0;
    return *reinterpret_cast<T*>(dynamic_shared + slack);
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: waits for the kernel before this one, then lets the next one start.
// Since the signal follows the wait, at most two kernels overlap, and code above this call may read
// whatever was written two or more kernels earlier. It must write nothing that the previous kernel uses.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has waited. Three then overlap, so what the next reads before its own wait
// must be older by one more.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Unlike a branch around store_eight, it leaves the work that makes the words free to overlap with other work.
INLINE void store_eight_if(bool wanted, void* to, uint4 words) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(u32(wanted)));
}
