// From the text of a module with one kernel, as NVRTC writes it, to instructions.
#include <sstream>

#include "machine.hpp"

namespace simulator {
namespace {

std::vector<std::string> tokens_of(const char* text) {
    std::vector<std::string> tokens;
    const auto in_word = [](const char* at) {
        return std::isalnum(*at) || (*at && std::strchr("_.%$-", *at)) ||
               (*at == ':' && (at[1] == ':' || at[-1] == ':'));
    };
    while (*text) {
        const char* end = text;
        if (text[0] == '/' && text[1] == '/') {
            text += std::strcspn(text, "\n");
            continue;
        }
        while (in_word(end)) ++end;
        end += end == text;
        if (!std::isspace(*text)) tokens.emplace_back(text, end);
        text = end;
    }
    return tokens;
}

u64 number(const std::string& token) {
    const bool is_float = token.size() > 2 && token[0] == '0' && std::strchr("fFdD", token[1]);
    return is_float ? std::stoull(token.substr(2), nullptr, 16) : std::stoull(token, nullptr, 0);
}

class Parser {
   public:
    explicit Parser(const char* ptx) : tokens(tokens_of(ptx)) {}

    std::shared_ptr<Kernel> module() {
        while (at < tokens.size()) {
            const std::string token = take();
            require(token != ".func", "a call that was not inlined");
            if (token == ".entry") kernel->name = take();
            if (token == ".param" || token == ".shared" || token == ".global" || token == ".const") variable(token);
            if (token == "{") scope();
        }
        require(branches.empty(), "a branch without a label");
        return kernel;
    }

   private:
    std::vector<std::string> tokens;
    size_t at = 0;
    std::shared_ptr<Kernel> kernel = std::make_shared<Kernel>();
    std::vector<std::map<std::string, Slot>> scopes = {{}};
    std::map<u64, Slot> constants;
    std::vector<std::pair<size_t, std::string>> branches;

    const std::string& take() { return tokens.at(at++); }
    bool skip(const char* token) { return tokens.at(at) == token && ++at; }

    Slot constant(u64 value) {
        const auto [entry, is_new] = constants.try_emplace(value, ~Slot(constants.size()));
        if (is_new) kernel->constants.emplace_back().fill(value);
        return entry->second;
    }

    Slot special(const std::string& name) {
        const auto [entry, is_new] = kernel->special.try_emplace(name, kernel->registers);
        return kernel->registers += is_new, entry->second;
    }

    void variable(const std::string& space) {
        size_t element = 1;
        while (tokens.at(at)[0] == '.' || std::isdigit(tokens[at][0])) {
            if (const Type* type = Type::named(take().substr(1))) element = type->bytes();
        }
        Slot& slot = scopes.back()[take()];
        size_t bytes = element;
        if (skip("[")) bytes = skip("]") ? 0 : element * number(tokens[(at += 2) - 2]);
        if (space == ".shared" || space == ".local") {
            require(space == ".local" || bytes == 0, "static shared memory");
            kernel->local_bytes += (bytes + 15) / 16 * 16;
            slot = special(space);
            return;
        }
        u8* place = kernel->variables.emplace_back().bytes;
        require(bytes <= sizeof(Kernel::Variable), "too large a variable");
        slot = constant(reinterpret_cast<u64>(place));
        if (space == ".param") kernel->parameters.emplace_back(place, bytes);
        for (bool more = skip("=") && skip("{"); more; more = take() == ",", place += element) {
            const u64 value = number(take());
            std::memcpy(place, &value, element);
        }
    }

    void registers() {
        take();
        do {
            const std::string name = take();
            const int count = skip("<") ? number(tokens[(at += 2) - 2]) : 0;
            if (count == 0) scopes.back()[name] = kernel->registers++;
            for (int index = 0; index < count; ++index)
                scopes.back()[name + std::to_string(index)] = kernel->registers++;
        } while (skip(","));
    }

    Slot value() {
        const std::string& token = take();
        if (std::isdigit(token[0]) || token[0] == '-') return constant(number(token));
        if (token == "WARP_SZ") return constant(32);
        for (auto names = scopes.rbegin(); names != scopes.rend(); ++names) {
            if (const auto found = names->find(token); found != names->end()) return found->second;
        }
        return special(token);
    }

    Operand operand() {
        Operand result;
        result.negated = skip("!");
        int depth = 0;
        do {
            depth += skip("["), depth += skip("{");
            result.slots.push_back(value());
            if (skip("+")) result.offset = number(take());
            depth -= depth > 0 && skip("}"), depth -= skip("]");
        } while ((depth > 0 && skip(",")) || skip("|"));
        return result;
    }

    void instruction() {
        Instruction op;
        const size_t start = at;
        if (skip("@")) op.guard = operand();
        std::istringstream parts(take());
        std::getline(parts, op.name, '.');
        for (std::string part; std::getline(parts, part, '.'); op.modifiers.push_back(part)) {
            if (const Type* type = Type::named(part)) op.types.push_back(*type);
        }
        if (op.name == "bra") branches.emplace_back(kernel->code.size(), take());
        while (!skip(";")) op.operands.push_back(operand()), skip(",");
        for (size_t index = start; index + 1 < at && op.text.size() < 200; ++index) op.text += tokens[index] + " ";
        op.collective = op.has("sync") || op.has("aligned") || op.name == "bar" || op.name == "barrier";
        try {
            for (const auto kind : {arithmetic, memory, bulk_copy, matrix, synchronisation}) {
                if (!op.action) op.action = kind(op);
            }
            require(op.action || op.name == "bra" || op.name == "ret" || op.name == "exit", "not simulated");
        } catch (const std::exception& fault) {
            throw std::runtime_error(op.text + ": " + fault.what());
        }
        kernel->code.push_back(std::move(op));
    }

    void scope() {
        std::map<std::string, size_t> labels;
        const size_t outer_branches = branches.size();
        scopes.emplace_back();
        while (!skip("}")) {
            if (skip("{")) {
                scope();
            } else if (skip(".reg")) {
                registers();
            } else if (tokens[at] == ".local" || tokens[at] == ".shared") {
                variable(take());
            } else if (skip(".pragma")) {
                while (take() != ";") continue;
            } else if (tokens.at(at + 1) == ":" && tokens[at] != ";") {
                labels[take()] = kernel->code.size(), take();
            } else if (!skip(";")) {
                instruction();
            }
        }
        scopes.pop_back();
        const auto is_resolved = [&](const auto& branch) {
            return labels.count(branch.second) && (kernel->code[branch.first].target = labels[branch.second], true);
        };
        branches.erase(std::remove_if(branches.begin() + outer_branches, branches.end(), is_resolved), branches.end());
    }
};

}  // namespace

std::shared_ptr<Kernel> parse(const char* ptx) { return Parser(ptx).module(); }

}  // namespace simulator
