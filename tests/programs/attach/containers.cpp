// Threads that use containers, virtual calls and a shared library.
#include "rounds.h"
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

extern "C" uint64_t collatz_steps(uint64_t number);

struct Step {
    virtual ~Step() = default;
    virtual uint64_t apply(uint64_t value) const = 0;
};

struct Collatz : Step {
    uint64_t apply(uint64_t value) const override { return value + collatz_steps(value % 1000); }
};

struct Spell : Step {
    uint64_t apply(uint64_t value) const override { return std::hash<std::string>()(std::to_string(value)); }
};

static uint64_t work(uint64_t seed) {
    std::vector<std::unique_ptr<Step>> steps;
    std::map<uint64_t, int> seen;
    for (int i = 0; i < 2000; i++)
        steps.emplace_back(mix(seed, i) % 5 ? static_cast<Step *>(new Spell) : new Collatz);
    for (const auto &step : steps)
        seen[(seed = step->apply(seed)) % 512]++;
    for (const auto &[key, count] : seen)
        seed = mix(seed, key * count);
    return seed;
}

int main() {
    auto one_round = [](uint64_t seed) {
        auto first = std::async(std::launch::async, work, seed), second = std::async(std::launch::async, work, ~seed);
        return mix(first.get(), second.get()) + work(seed + 50);
    };
    return run_rounds(one_round, nullptr);
}
