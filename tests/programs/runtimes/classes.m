/* Throws objects of two classes through hot frames that catch one of them, and that have a @finally. */
#include "rounds.h"
#include <objc/Object.h>
#include <objc/runtime.h>

@interface Odd : Object
@end
@implementation Odd
@end

static id thrown[2];
static uint64_t trail;

OPAQUE static uint64_t descend(uint64_t value, int depth) {
    for (int i = 0; i < 20000; i++)
        value = mix(value, i + 70000);
    MET();
    if (depth == 0)
        @throw thrown[value & 1];
    @try {
        value = descend(value, depth - 1);
    } @catch (Odd *odd) {
        value += odd == thrown[1];
    } @finally {
        trail = mix(trail, depth);
    }
    return value;
}

static uint64_t one_round(uint64_t seed) {
    trail = seed;
    for (int i = 0; i < 4; i++) {
        @try {
            trail ^= descend(trail, 3);
        } @catch (id other) {
            trail += other == thrown[0];
        }
    }
    return trail;
}

int main(void) {
    thrown[0] = class_createInstance(objc_getClass("Object"), 0);
    thrown[1] = class_createInstance(objc_getClass("Odd"), 0);
    return run_rounds(one_round, NULL);
}
