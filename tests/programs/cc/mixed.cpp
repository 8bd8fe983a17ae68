// Loops that keep integers, vectors and x87 values live across their back-edges, and loops that throw.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" __attribute__((noinline)) void scale(int *__restrict to, const int *__restrict from, int count) {
    for (int i = 0; i < count; i++) to[i] = from[i] * 7 + 1;
}

__attribute__((noinline)) static long double series(int terms) {
    long double wide = 0;
    double narrow = 1;
    for (int i = 1; i <= terms; i++) {
        narrow = narrow * 0.999 + i;
        wide += narrow / (static_cast<long double>(i) * i);
    }
    return wide;
}

__attribute__((noinline)) static void check(int value) {
    if (value % 13 == 0) throw std::runtime_error(std::to_string(value % 5));
}

int main(int argc, char **) {
    std::vector<int> from(1000 + argc), to(from.size());
    for (size_t i = 0; i < from.size(); i++) from[i] = static_cast<int>(i * i % 9973);
    scale(to.data(), from.data(), static_cast<int>(to.size()));
    std::map<std::string, long> sums;
    for (int value : to) {
        try {
            check(value);
            sums["passed"] += value;
        } catch (const std::runtime_error &error) {
            sums[error.what()] += value;
        }
    }
    for (const auto &sum : sums) std::printf("%s %ld\n", sum.first.c_str(), sum.second);
    std::printf("%La\n", series(5000 + argc));
    return 0;
}
