// A deterministic program with virtual calls, exceptions, templates and static objects.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#define KEEP __attribute__((noinline))

namespace geometry {
struct Shape {
    virtual ~Shape() = default;
    virtual int area() const = 0;
    virtual int corners() const { return 0; }
};
struct Square : Shape {
    int side = 3;
    int area() const override { return side * side; }
};
// Shares Square's `area`, so only the receiver tells their calls apart.
struct Tile : Square {};
struct Circle : Shape {
    int area() const override { return 12; }
};
}

static volatile int released;
struct Guard {
    KEEP ~Guard() { released = released + 1; }
};
static Guard lasting;

KEEP int measure(const geometry::Shape &shape) {
    return shape.area() + 1; // line: virtual
}

KEEP int check(int x) {
    if (x % 10 == 0)
        throw std::runtime_error("round");
    return x;
}

KEEP int relay(int x) {
    return check(x) + 1; // line: passes through
}

KEEP int guarded(int x) {
    Guard guard;
    return relay(x); // line: cleans up
}

template <typename T> KEEP T larger(T a, T b) { return a < b ? b : a; }

int main() {
    std::vector<std::unique_ptr<geometry::Shape>> shapes;
    for (int i = 0; i < 6; i++)
        shapes.push_back(std::make_unique<geometry::Square>());
    for (int i = 0; i < 3; i++)
        shapes.push_back(std::make_unique<geometry::Tile>());
    shapes.push_back(std::make_unique<geometry::Circle>());
    int total = 0, caught = 0;
    for (int round = 0; round < 100; round++)
        for (const auto &shape : shapes)
            total += measure(*shape); // line: returns
    for (int i = 0; i < 50; i++) {
        try {
            total += guarded(i); // line: caught
        } catch (const std::exception &) {
            caught++; // line: handler
        }
    }
    std::vector<int> numbers;
    for (int i = 0; i < 100; i++)
        numbers.push_back(i * 37 % 100);
    std::thread sorter([&] { std::sort(numbers.begin(), numbers.end(), [](int a, int b) { return a > b; }); });
    sorter.join();
    std::printf("%d %d %d %.1f\n", total, caught, larger(numbers[0], 7), larger(1.5, 2.5));
}
