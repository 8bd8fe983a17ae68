// A short-lived program, as a compiler is. It works for as much CPU time as its argument says, in milliseconds.
//
// Its hot code is in two modules that lie far apart and call each other. It prints each seed's result, and on standard
// error whether any of it ran from a copy.
#include <ctime>
#include <map>
#include <stdexcept>
#include <string>

#include "../rounds.h"

namespace {

struct Shape {
    virtual ~Shape() = default;
    virtual uint64_t area(uint64_t side) const = 0;
};

struct Square : Shape {
    uint64_t area(uint64_t side) const override { return mix(side, 0x1234567) * side; }
};

struct Line : Shape {
    uint64_t area(uint64_t side) const override { return mix(side, 0x7654321); }
};

OPAQUE int compare(const void *one, const void *other) {
    uint64_t a = mix(*static_cast<const uint64_t *>(one), 0x12345), b = mix(*static_cast<const uint64_t *>(other), 0x12345);
    return (a > b) - (a < b);
}

OPAQUE uint64_t evaluate(const Shape &shape, uint64_t value) {
    switch (value % 7) {
    case 0:
        return shape.area(value);
    case 1:
        return value * 0x10001;
    case 2:
        return std::to_string(value).size();
    case 3:
        return shape.area(value >> 3) + 5;
    case 4:
        return value ^ 0x5555555;
    case 5:
        if (value % 97 == 0)
            throw std::runtime_error(std::to_string(value));
        return ~value;
    default:
        return value / 3;
    }
}

OPAQUE uint64_t one_round(uint64_t hash) {
    const Square square;
    const Line line;
    uint64_t values[300];
    std::map<std::string, uint64_t> seen;
    for (uint64_t &value : values)
        value = hash = mix(hash, 0x1357) + 1;
    qsort(values, 300, sizeof values[0], compare);
    for (uint64_t value : values) {
        try {
            seen[std::to_string(value % 1000)] += evaluate(value % 11 ? static_cast<const Shape &>(square) : line, value);
        } catch (const std::exception &error) {
            hash = mix(hash, strlen(error.what()));
        }
        MET();
    }
    for (const auto &[name, total] : seen)
        hash = mix(hash, total + name.size());
    return hash;
}

} // namespace

int main(int count, char **words) {
    CHECK(count == 2);
    uint64_t results[SEEDS];
    for (unsigned long done = 0; done < SEEDS || clock() < atol(words[1]) * (CLOCKS_PER_SEC / 1000); done++) {
        uint64_t result = one_round(done % SEEDS);
        CHECK(done < SEEDS || results[done % SEEDS] == result);
        results[done % SEEDS] = result;
    }
    for (uint64_t result : results)
        printf("%016lx\n", static_cast<unsigned long>(result));
    fputs(met_count ? "from a copy\n" : "from its file\n", stderr);
}
