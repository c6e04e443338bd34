// Hopper's warpgroup products. Each warp holds one 16-row strip (common/mma.cuh) of the 64-row result.
#pragma once
#include "common/prelude.cuh"

template <int REGISTERS>
INLINE void keep_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// With WIDENS, 8-bit weights reach the tensor cores as f16.
#if MMA_INT8 && !WIDENS
#define WGMMA_SUM(x) "+r"(reinterpret_cast<int&>(x))
#else
#define WGMMA_SUM(x) "+f"(x)
#endif

// Keeps the compiler from moving uses of a strip across the begin or wait beside this call.
template <int COUNT>
INLINE void pin(float (&strip)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : WGMMA_SUM(strip[i])::"memory");
}

INLINE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }

// Named barriers, by which two warpgroups take turns on the tensor cores.
INLINE void wait_for_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
INLINE void give_turn_to(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// A tile as TMA writes it: in panels of at most 64 columns, with the swizzle that matches their width.
template <int ROWS, int COLUMNS>
struct alignas(1024) OperandTile {
    static_assert(COLUMNS == 32 || COLUMNS % 64 == 0, "rows of 64 or 128 bytes");
    static constexpr int PANEL = COLUMNS == 32 ? 32 : 64, PANELS = COLUMNS / PANEL;
    Half panels[PANELS][ROWS][PANEL];

    // Describes the operand that starts at (row, column), where row is a multiple of 8.
    INLINE u64 descriptor(int row, int column) const {
        constexpr u64 SWIZZLE = PANEL == 64 ? 1 : 2, EIGHT_ROWS = 8 * PANEL * sizeof(Half) / 16;
        const u32 offset = ((column / PANEL * ROWS + row) * PANEL + column % PANEL) / 8;
        const u32 start = (shared_address(this) & 0x3ffff) / 16 + offset;
        return SWIZZLE << 62 | EIGHT_ROWS << 32 | (start + (u32(sizeof(panels[0]) / 16) << 16));
    }
};

// clang-format off
#define STRIP_8(d, i) WGMMA_SUM(d[i]), WGMMA_SUM(d[i + 1]), WGMMA_SUM(d[i + 2]), WGMMA_SUM(d[i + 3]), \
                      WGMMA_SUM(d[i + 4]), WGMMA_SUM(d[i + 5]), WGMMA_SUM(d[i + 6]), WGMMA_SUM(d[i + 7])
#define STRIP_16(d, i) STRIP_8(d, i), STRIP_8(d, i + 8)
#define STRIP_32(d, i) STRIP_16(d, i), STRIP_16(d, i + 16)
#define STRIP_64(d, i) STRIP_32(d, i), STRIP_32(d, i + 32)
#define STRIP_96(d, i) STRIP_64(d, i), STRIP_32(d, i + 64)
#define STRIP_112(d, i) STRIP_96(d, i), STRIP_16(d, i + 96)
#define STRIP_128(d, i) STRIP_64(d, i), STRIP_64(d, i + 64)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                          ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                          ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_128 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#if FP8 && !WIDENS
#define WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3"
#define AS_THEY_LIE ", 1, 1;"
#elif MMA_INT8 && !WIDENS
#define WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k32.s32.s8.s8"
#define AS_THEY_LIE ";"
#elif MMA_TF32
#define WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k8.f32.tf32.tf32"
#define AS_THEY_LIE ", 1, 1;"
#else
#define WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." HALF_PTX "." HALF_PTX
#define AS_THEY_LIE ", 1, 1, 0, 0;"
#endif

// d = a·bᵀ (+ d when ADD), with a [64][16] and b [width][16] in shared memory, in the 16-bit elements
// of common/operand_types.cuh.
#define DEFINE_WGMMA(width, count, operands)                                                      \
    template <bool ADD = true>                                                                    \
    INLINE void wgmma(float (&d)[count], u64 a, u64 b) {                                          \
        asm volatile(WGMMA(width) " {" NAMES_##count "}, " operands AS_THEY_LIE                   \
                     : STRIP_##count(d, 0) : "l"(a), "l"(b), "n"(int(ADD)));                      \
    }
DEFINE_WGMMA(64, 32, "%32, %33, %34")
DEFINE_WGMMA(128, 64, "%64, %65, %66")
DEFINE_WGMMA(192, 96, "%96, %97, %98")
DEFINE_WGMMA(224, 112, "%112, %113, %114")
DEFINE_WGMMA(256, 128, "%128, %129, %130")

// d += a·b, with a [64][16] in registers and b [16][width] in shared memory.
#define DEFINE_WGMMA_FROM_REGISTERS(width, count, operands)                                       \
    INLINE void wgmma_from_registers(float (&d)[count], const uint4& a, u64 b) {                  \
        asm volatile(WGMMA(width) " {" NAMES_##count "}, " operands ", 1, 1, 1, 1;"               \
                     : STRIP_##count(d, 0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));     \
    }
DEFINE_WGMMA_FROM_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20")
DEFINE_WGMMA_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68")

// d = a·bᵀ (+ d when ADD), with a [64][16] in registers and b [32][16] in shared memory.
template <bool ADD>
INLINE void wgmma_32_from_registers(float (&d)[16], const uint4& a, u64 b) {
    asm volatile(WGMMA(32) " {" NAMES_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, 0;"
                 : STRIP_16(d, 0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(ADD)));
}
// clang-format on

// d = a·bᵀ (+ d when ADD), with a [64][16] in registers and b [64][16] in shared memory.
template <bool ADD>
INLINE void wgmma_64_from_registers(float (&d)[32], const uint4& a, u64 b) {
    asm volatile(WGMMA(64) " {" NAMES_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
                 : STRIP_32(d, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(ADD)));
}
