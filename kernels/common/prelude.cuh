// What every kernel needs. NVRTC has no headers of its own, so this file stands in for them.
//
// Two includes are written by the library for each kernel (src/cuda/spec.rs): constants.h holds the
// upper-case constants that specialise it, and params.h the parameter structs declared in Rust.
#pragma once
#include "constants.h"

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// A 16-bit float in memory: bf16 when BF16 is set, else f16. Arithmetic on it goes through f32.
struct Half {
    u16 bits;
};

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
#else
#define HALF_PTX "f16"
#endif

constexpr u32 FULL_WARP = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }
INLINE bool is_finite(float x) { return (__float_as_uint(x) & 0x7f800000u) != 0x7f800000u; }

INLINE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the result is the same across the warp.
INLINE int warp_id() { return __shfl_sync(FULL_WARP, threadIdx.x / 32, 0); }

// Rounds two floats into one word, `low` at the lower address. Overflow gives infinity, so it stays visible.
INLINE u32 pack(float low, float high) {
    u32 word;
    asm("cvt.rn." HALF_PTX "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE uint4 pack(const float (&v)[8]) {
    return make_uint4(pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7]));
}

INLINE float2 unpack(u32 word) {
#if BF16
    return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u));
#else
    float2 v;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(v.x), "=f"(v.y)
        : "r"(word));
    return v;
#endif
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
// whatever was written two or more kernels earlier. It must write nothing.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
