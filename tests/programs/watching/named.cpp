// Spends its time in a function whose name is mangled.
#include "../rounds.h"

namespace shop {
struct Till {
    OPAQUE static uint64_t total(uint64_t seed) {
        for (int i = 0; i < 200000; i++)
            seed = mix(seed, i);
        return seed;
    }
};
} // namespace shop

int main() { return run_rounds(shop::Till::total, nullptr); }
