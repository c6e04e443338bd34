// Runs a grid, one cluster at a time. Clusters and warps take turns in a seeded order, and a warp runs as far ahead as
// it can, so that a missing barrier is likely to show.
#include <cstdio>
#include <numeric>
#include <random>

#include "machine.hpp"
#include "simulator.hpp"

namespace simulator {
namespace {

constexpr int LARGEST_CLUSTER = 8, LONGEST_TURN = 20000;

// The path that is furthest behind goes first, which brings diverged lanes together again.
void merge(std::vector<Path>& paths) {
    std::sort(paths.begin(), paths.end(), [](Path first, Path second) { return first.next < second.next; });
    for (size_t index = paths.size(); index-- > 0;) {
        if (index > 0 && paths[index - 1].next == paths[index].next) {
            paths[index - 1].lanes |= std::exchange(paths[index].lanes, 0);
        }
        if (!paths[index].lanes) paths.erase(paths.begin() + index);
    }
}

void end_lanes(Warp& warp, u32 lanes) {
    EACH_LANE(lanes) warp.copies[lane].finish(), warp.bulk_stores[lane].finish();
    warp.running &= ~lanes;
    if (!warp.running) warp.products.finish(), leave_meetings(warp);
}

// Returns false if the path is waiting.
bool step(const Kernel& kernel, Warp& warp, Path& path) {
    const Instruction& op = kernel.code.at(path.next);
    u32 lanes = path.lanes;
    if (op.collective && lanes != warp.running) return false;
    if (!op.guard.slots.empty()) {
        const Lanes& guard = warp[op.guard];
        EACH_LANE(path.lanes) lanes ^= u32((guard[lane] & 1) == op.guard.negated) << lane;
    }
    try {
        if (lanes && op.action && !op.action(warp, lanes)) return false;
    } catch (const std::exception& fault) {
        throw std::runtime_error("warp " + std::to_string(warp.index) + " at " + op.text + ": " + fault.what());
    }
    ++path.next;
    if (lanes && !op.action) {
        path.lanes &= ~lanes;
        op.name == "bra" ? warp.paths.push_back({op.target, lanes}) : end_lanes(warp, lanes);
    }
    if (warp.paths.size() > 1 || !warp.running) merge(warp.paths);
    return true;
}

bool take_turn(const Kernel& kernel, Warp& warp) {
    int steps = 0;
    for (size_t path = 0; path < warp.paths.size() && steps < LONGEST_TURN;) {
        step(kernel, warp, warp.paths[path]) ? (++steps, path = 0) : ++path;
    }
    return steps > 0;
}

void start(const Kernel& kernel, const Grid& grid, u32 block_index, Warp& warp) {
    const u32 first_thread = 32 * warp.index, rank = warp.block->rank;
    warp.running = low_bits(~0u, std::min(grid.threads - first_thread, 32u));
    warp.paths = {{0, warp.running}}, warp.awaited = warp.awaited_by_cluster = 0;
    warp.registers.resize(kernel.registers), warp.constants = &kernel.constants;
    warp.local.assign(32 * kernel.local_bytes, 0xff);
    ++warp.block->running_warps, ++warp.cluster->running_warps;
    // The value in lane 0, and the step from lane to lane.
    const std::map<std::string, std::array<u64, 2>> known = {
        {"%tid.x", {first_thread, 1}},
        {"%laneid", {0, 1}},
        {"%ntid.x", {grid.threads}},
        {"%ctaid.x", {block_index % grid.blocks[0]}},
        {"%ctaid.y", {block_index / grid.blocks[0]}},
        {"%nctaid.x", {grid.blocks[0]}},
        {"%nctaid.y", {grid.blocks[1]}},
        {"%cluster_ctarank", {rank}},
        {".shared", {rank << RANK_SHIFT | SHARED_START}},
        {".local", {reinterpret_cast<u64>(warp.local.data()), kernel.local_bytes}},
        {"_", {}},
    };
    for (const auto& [name, slot] : kernel.special) {
        require(known.count(name), (name + " is not simulated").c_str());
        EACH_LANE(~0u) warp[slot][lane] = known.at(name)[0] + lane * known.at(name)[1];
    }
}

void run_cluster(const Kernel& kernel, const Grid& grid, u32 first_block, std::mt19937& chance) {
    alignas(1024) static u8 shared[LARGEST_CLUSTER << RANK_SHIFT];
    static std::deque<Warp> warps;
    const u32 each = (grid.threads + 31) / 32;
    Cluster cluster = {shared, grid.shared_bytes, grid.cluster};
    std::vector<Block> blocks(grid.cluster);
    std::vector<Warp*> order;
    warps.resize(std::max<size_t>(warps.size(), grid.cluster * each));
    for (u32 rank = 0; rank < grid.cluster; ++rank) {
        blocks[rank].rank = rank;
        std::memset(cluster.at(rank << RANK_SHIFT | SHARED_START, 0), 0xff, grid.shared_bytes);
        for (u32 index = 0; index < each; ++index) {
            Warp& warp = *order.emplace_back(&warps[rank * each + index]);
            warp.cluster = &cluster, warp.block = &blocks[rank], warp.index = index;
            start(kernel, grid, first_block + rank, warp);
        }
    }
    try {
        // A warp may arrive at a barrier without getting past it, so only a second idle round is a deadlock.
        for (int idle_rounds = 0; cluster.running_warps > 0;) {
            std::shuffle(order.begin(), order.end(), chance);
            ++idle_rounds;
            for (Warp* warp : order) idle_rounds *= !take_turn(kernel, *warp);
            if (idle_rounds < 2) continue;
            std::string places = "deadlock";
            for (const Warp* warp : order) {
                for (const Path& path : warp->paths)
                    places += "\n  warp " + std::to_string(warp->index) + " at " + kernel.code[path.next].text;
            }
            throw std::runtime_error(places);
        }
    } catch (const std::exception& fault) {
        warps.clear();
        throw std::runtime_error("block " + std::to_string(first_block) + ", " + fault.what());
    }
}

void run(const Kernel& kernel, const Grid& grid) {
    static std::mt19937 chance;
    require(grid.cluster <= LARGEST_CLUSTER && grid.blocks[0] % grid.cluster == 0, "no such clusters");
    std::vector<u32> clusters(grid.blocks[0] / grid.cluster * grid.blocks[1]);
    std::iota(clusters.begin(), clusters.end(), 0);
    std::shuffle(clusters.begin(), clusters.end(), chance);
    for (const u32 index : clusters) run_cluster(kernel, grid, index * grid.cluster, chance);
}

}  // namespace

std::shared_ptr<Kernel> load(const char* ptx) try { return parse(ptx); } catch (const std::exception& fault) {
    return std::fprintf(stderr, "%s\n", fault.what()), nullptr;
}

std::function<bool()> prepare_launch(std::shared_ptr<Kernel> kernel, Grid grid, void** arguments) {
    std::vector<std::string> values;
    for (const auto& [_, size] : kernel->parameters) values.emplace_back(static_cast<char*>(*arguments++), size);
    return [=] {
        for (size_t index = 0; index < values.size(); ++index)
            std::copy(values[index].begin(), values[index].end(), kernel->parameters[index].first);
        try {
            return run(*kernel, grid), true;
        } catch (const std::exception& fault) {
            return std::fprintf(stderr, "%s: %s\n", kernel->name.c_str(), fault.what()), false;
        }
    };
}

}  // namespace simulator
