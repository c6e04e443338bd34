// Loads, stores, atomics and cp.async. Every address but a shared one is the host's own.
#include "machine.hpp"

namespace simulator {
namespace {

bool names_shared(const Instruction& op) {
    return op.has("shared") || op.has("shared::cta") || op.has("shared::cluster");
}

u8* resolve(Warp& warp, int lane, const Operand& place, bool shared, u32 bytes) {
    const u64 address = warp[place][lane] + place.offset;
    require(address % bytes == 0, "misaligned");
    require(shared || address >> 32, "not an address");
    return shared ? warp.cluster->at(address, bytes) : reinterpret_cast<u8*>(address);
}

template <class Word>
Action transfer(const Instruction& op) {
    const bool loads = op.name != "st", shared = names_shared(op);
    const Operand place = op.operands.at(loads), values = op.operands.at(!loads);
    const Operand counter = op.has("async") ? op.operands.at(2) : Operand{};
    const Type type = op.types.at(0);
    const u32 bytes = sizeof(Word) * values.slots.size();
    return [=](Warp& warp, u32 lanes) {
        EACH_LANE(lanes) {
            Word* word = reinterpret_cast<Word*>(resolve(warp, lane, place, shared, bytes));
            for (const Slot slot : values.slots)
                loads ? warp[slot][lane] = type.extended(*word++) : * word++ = warp[slot][lane];
            if (!counter.slots.empty()) complete_bytes(mbarrier_at(*warp.cluster, warp[counter][lane]), bytes);
        }
        return true;
    };
}

Action atomic(const Instruction& op) {
    const bool returns = op.name == "atom", shared = names_shared(op);
    const Type type = op.types.at(0);
    require(!type.is_float(), "a floating-point atomic gives different bits from run to run");
    const auto is_less = [=](u64 a, u64 b) { return type.kind == Type::SIGNED ? i64(a) < i64(b) : a < b; };
    const std::map<std::string, std::function<u64(u64, u64, u64)>> known = {
        {"add", [](u64 old, u64 a, u64) { return old + a; }},
        {"or", [](u64 old, u64 a, u64) { return old | a; }},
        {"and", [](u64 old, u64 a, u64) { return old & a; }},
        {"exch", [](u64, u64 a, u64) { return a; }},
        {"cas", [](u64 old, u64 a, u64 b) { return old == a ? b : old; }},
        {"min", [=](u64 old, u64 a, u64) { return is_less(a, old) ? a : old; }},
        {"max", [=](u64 old, u64 a, u64) { return is_less(old, a) ? a : old; }},
    };
    const auto found =
        std::find_if(known.begin(), known.end(), [&](const auto& entry) { return op.has(entry.first.c_str()); });
    if (found == known.end()) return {};
    return [=, combine = found->second, operands = op.operands](Warp& warp, u32 lanes) {
        EACH_LANE(lanes) {
            u8* place = resolve(warp, lane, operands[returns], shared, type.bytes());
            u64 old = 0;
            std::memcpy(&old, place, type.bytes());
            const u64 next = combine(type.extended(old), type.extended(warp[operands[returns + 1]][lane]),
                                     warp[operands.back()][lane]);
            std::memcpy(place, &next, type.bytes());
            if (returns) warp[operands[0]][lane] = old;
        }
        return true;
    };
}

// The target holds NaN until the copy is awaited.
Action copy(const Instruction& op) {
    const bool commits = op.has("commit_group"), waits = op.has("wait_group"), finishes = op.has("wait_all");
    if (op.has("mbarrier")) return {};
    return [=, operands = op.operands](Warp& warp, u32 lanes) {
        EACH_LANE(lanes) {
            TransferGroups& groups = warp.copies[lane];
            if (commits || waits || finishes) {
                commits ? groups.commit() : finishes ? groups.finish() : groups.wait(warp[operands[0]][lane]);
                continue;
            }
            const u32 bytes = warp[operands[2]][lane], valid = operands.size() > 3 ? warp[operands[3]][lane] : bytes;
            std::array<u8, 16> values = {};
            if (valid)
                std::memcpy(values.data(), resolve(warp, lane, operands[1], false, bytes), std::min(valid, bytes));
            void* target = std::memset(resolve(warp, lane, operands[0], true, bytes), 0xff, bytes);
            groups.open.push_back([=] { std::memcpy(target, values.data(), bytes); });
        }
        return true;
    };
}

}  // namespace

Action memory(const Instruction& op) {
    if (op.name == "ld" || op.name == "ldu" || op.name == "st") {
        const int bytes = op.types.at(0).bytes();
        return (bytes == 1   ? transfer<u8>
                : bytes == 2 ? transfer<uint16_t>
                : bytes == 4 ? transfer<u32>
                             : transfer<u64>)(op);
    }
    if (op.name == "cvta") {
        const int direction = !names_shared(op) ? 0 : op.has("to") ? -1 : 1;
        return [=, to = op.operands.at(0), from = op.operands.at(1)](Warp& warp, u32 lanes) {
            EACH_LANE(lanes)
            warp[to][lane] = warp[from][lane] + from.offset + direction * reinterpret_cast<i64>(warp.cluster->shared);
            return true;
        };
    }
    if (op.name == "atom" || op.name == "red") return atomic(op);
    return op.name == "cp" && !op.has("bulk") ? copy(op) : Action{};
}

}  // namespace simulator
