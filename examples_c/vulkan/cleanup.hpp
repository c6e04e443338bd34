// Undoes what was made, in the opposite order, also when a constructor throws.
#pragma once
#include <functional>
#include <vector>

class Cleanup {
   public:
    Cleanup() = default;
    Cleanup(const Cleanup&) = delete;
    ~Cleanup() {
        for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) (*step)();
    }
    void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

   private:
    std::vector<std::function<void()>> steps_;
};
