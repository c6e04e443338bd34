// Hopper's TMA, and the barriers that pass its tiles from a producer to consumers.
#pragma once
#include "common/prelude.cuh"

struct Barrier {
    u64 state;

    INLINE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives at this barrier's twin in block `rank` of the cluster.
    INLINE void arrive_at(u32 rank) {
        asm volatile(
            "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
            "r"(rank)
            : "memory");
    }

    INLINE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    INLINE void wait(u32 parity) {
        asm volatile(
            "{ .reg .pred done;\n"
            "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "@!done bra retry; }" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

// A ring of SLOTS buffers. Both sides count its uses from zero; use n lives in slot n % SLOTS.
template <int SLOTS>
struct Ring {
    Barrier full[SLOTS], empty[SLOTS];

    INLINE void init(u32 consumer_arrivals, u32 producer_arrivals = 1) {
        UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
            full[slot].init(producer_arrivals);
            empty[slot].init(consumer_arrivals);
        }
        asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
    }

    INLINE void wait_empty(u32 use) { empty[use % SLOTS].wait((use / SLOTS & 1) ^ 1); }
    INLINE void wait_full(u32 use) { full[use % SLOTS].wait(use / SLOTS & 1); }

    // The producer claims a slot for `bytes` of copies, which must complete on the returned barrier.
    INLINE Barrier& claim(u32 use, u32 bytes) {
        wait_empty(use);
        full[use % SLOTS].arrive_expecting(bytes);
        return full[use % SLOTS];
    }

    // A consumer warp gives a slot back to the producers of all BLOCKS blocks that fill it.
    template <int BLOCKS = 1>
    INLINE void release(u32 use) {
        if (lane_id() >= BLOCKS) return;
        if (BLOCKS == 1) {
            empty[use % SLOTS].arrive();
        } else {
            empty[use % SLOTS].arrive_at(lane_id());
        }
    }
};

INLINE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// A cluster barrier that publishes only the initialisation of Barriers, and so need not wait for other memory traffic.
INLINE void meet_cluster() {
    asm volatile(
        "fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait."
        "aligned;" ::
            : "memory");
}

// Stores to the twin of `target` in block `rank` of the cluster, and counts the bytes on the twin of `done`.
INLINE void send_to_block(u32 rank, float4& target, float4 v, Barrier& done) {
    asm volatile(
        "{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %6; mapa.shared::cluster.u32 counter, %1, %6;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%2, %3, %4, %5}, [counter]; }" ::"r"(
            shared_address(&target)),
        "r"(shared_address(&done)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(rank)
        : "memory");
}

// A multiple of 16 aligned bytes. It does nothing on older GPUs.
INLINE void prefetch_to_l2(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the map's box at (row, column) to the same place in each of the cluster's first BLOCKS blocks.
template <int BLOCKS = 1>
INLINE void load_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    if (BLOCKS == 1) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
                "r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done))
            : "memory");
    } else {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
            "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(u16((1 << BLOCKS) - 1))
            : "memory");
    }
}

// The same for 32 rows from a multiple of 32, which arrive in lane order. The map comes from TensorMap::lane_order.
template <int BLOCKS>
INLINE void load_lane_ordered_box(void* target, const TensorMap& map, int row, int column, Barrier& done) {
    if (BLOCKS == 1) {
        asm volatile(
            "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, 0, 0, 0, %3}], [%4];" ::"r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(row / 32), "r"(shared_address(&done))
            : "memory");
    } else {
        asm volatile(
            "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
            "[%0], [%1, {%2, 0, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(row / 32), "r"(shared_address(&done)), "h"(u16((1 << BLOCKS) - 1))
            : "memory");
    }
}

// Copies `rows` rows (1 to BOX_ROWS) from (row, column) and fills the rest of the box with zeros.
// The map comes from TensorMap::ragged in src/cuda/tensor_map.rs, which explains the coordinates.
template <int BOX_ROWS, int BLOCKS = 1>
INLINE void load_ragged_box(void* target, const TensorMap& map, int row, int rows, int column, Barrier& done) {
    if (BLOCKS == 1) {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
            "[%5];" ::"r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(BOX_ROWS - rows), "r"(row + rows), "r"(shared_address(&done))
            : "memory");
    } else {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
            "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
            "l"(&map), "r"(column), "r"(BOX_ROWS - rows), "r"(row + rows), "r"(shared_address(&done)),
            "h"(u16((1 << BLOCKS) - 1))
            : "memory");
    }
}

// Copies a box between shared memory and a map of four axes, the innermost first.
INLINE void load_box_4d(void* target, const TensorMap& map, int4 at, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&done))
        : "memory");
}

INLINE void store_box_4d(const void* source, const TensorMap& map, int4 at) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                     shared_address(source)),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                 : "memory");
}

INLINE void commit_stored_boxes() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING groups of boxes that this thread stored have left shared memory.
template <int PENDING>
INLINE void wait_for_stored_boxes() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The same as the other send_to_block, for one word.
INLINE void send_to_block(u32 rank, u32& target, u32 word, Barrier& done) {
    asm volatile(
        "{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 counter, %1, %3;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [counter]; }" ::"r"(
            shared_address(&target)),
        "r"(shared_address(&done)), "r"(word), "r"(rank)
        : "memory");
}

// Copies a multiple of 16 aligned bytes.
INLINE void load_bytes(void* target, const void* source, u32 bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(target)),
                 "l"(source), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}
