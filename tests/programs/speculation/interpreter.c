/* A switch, a computed goto, a tail call, small callees and a library call. After any command, cases run that never ran before. */
#include "../rounds.h"

enum { LEN = 4000 };
static volatile int uses_rare_cases;
static volatile unsigned usually_zero[16] = {0xff};

OPAQUE static uint64_t stir(uint64_t hash, uint64_t value) {
    /* The same result, by a path that is left out of the copy. */
    if (uses_rare_cases)
        return mix(hash, strtoull("0", NULL, 10) + value);
    return mix(hash, value);
}

OPAQUE static uint64_t twist(uint64_t hash) {
    return hash * 7 + (hash >> 9);
}

OPAQUE static uint64_t rare_twist(uint64_t hash) {
    return hash * strtoull("7", NULL, 10) + (hash >> 9);
}

static uint64_t (*volatile chosen_twist)(uint64_t) = twist;

OPAQUE static uint64_t by_tail_call(uint64_t hash) {
    return chosen_twist(hash + 1);
}

OPAQUE static uint64_t by_switch(const uint8_t *code, const char *text, uint64_t hash) {
    for (int i = 0; i < LEN; i++)
        switch (code[i] & usually_zero[i % 16]) {
        case 0: hash = stir(hash, i); break;
        case 1: hash += strlen(text + i % 7); break;
        case 2: hash ^= hash >> 7; break;
        case 3: hash *= 11; break;
        case 4: hash -= i; break;
        case 5: hash = stir(hash, strtoull("0", NULL, 8) + i); break;
        case 6: hash += strcspn(text + i % 7, "#"); break;
        default: abort();
        }
    return hash;
}

OPAQUE static uint64_t by_goto(const uint8_t *code, uint64_t hash) {
    // cppcheck-suppress syntaxError
    static const void *const handlers[8] = {&&add, &&shift, &&times, &&call, &&flip, &&rare_add, &&rare_shift, &&end};
#define NEXT goto *handlers[*code++ & 7]
    NEXT;
add: hash += 3; NEXT;
shift: hash ^= hash << 9; NEXT;
times: hash = by_tail_call(hash); NEXT;
call: hash = stir(hash, 1); NEXT;
flip: hash = ~hash; NEXT;
rare_add: hash += strtoull("3", NULL, 10); NEXT;
rare_shift: hash ^= hash << strtoull("9", NULL, 10); NEXT;
end: return hash;
}

static uint64_t interpret(uint64_t seed) {
    uint8_t code[LEN + 1];
    char text[24];
    snprintf(text, sizeof text, "some text %d", (int)seed);
    for (int i = 0; i < LEN; i++) {
        int operation = (mix(seed, i) >> 20) % 5;
        code[i] = operation + (uses_rare_cases && operation < 2 ? 5 : 0);
    }
    code[LEN] = 7;
    for (int i = 0; i < 20; i++)
        seed = by_goto(code, by_switch(code, text, seed));
    return seed;
}

static void use_rare_cases(const char *line) {
    uses_rare_cases = 1;
    chosen_twist = rare_twist;
    answer("%s", line);
}

int main(void) {
    return run_rounds(interpret, use_rare_cases);
}
