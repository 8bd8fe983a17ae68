/* Has as many loads as are asked for: each runs the next of four groups of functions, with most of their branches
 * turned another way. So each needs another layout.
 *
 *   next         go on to another load
 *   place        where its code last ran, if that was a copy, or else 0
 *   park KIND    leave a frame in a copy, which only a thread's `stack`, a `jmp_buf` or a stack on the `heap` leads back
 *                to. Answers where it is
 *   wake         let the parked frames finish, and answer how many did
 *
 * Addresses are kept and told with their bits inverted, so that the program holds none but those under test.
 */
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>

#include "../rounds.h"

enum kind { NONE, STACK, JMP_BUF, HEAP, KINDS };
enum { HEAP_STACK = 64 << 10 };

struct guest {
    enum kind wanted;
    uintptr_t place;
    void *own_stack, *other_stack;
    jmp_buf landing;
    pthread_t thread;
};

static __thread struct guest *self;
static struct guest guests[KINDS];
static sem_t parked, woken;
static uint32_t load, group;
static uintptr_t last_place;
static uint64_t expected;

/* Saves the registers on the stack and the stack pointer in *from, and goes on from `to`. */
void switch_stacks(void **from, void *to);
__asm__(".text\nswitch_stacks:\n.irp r, rbx, rbp, r12, r13, r14, r15\npush %\\r\n.endr\n"
        "mov %rsp, (%rdi)\nmov %rsi, %rsp\n.irp r, r15, r14, r13, r12, rbp, rbx\npop %\\r\n.endr\nret");

static void sleep_until_woken(void) {
    self->wanted = NONE;
    CHECK(sem_post(&parked) == 0 && sem_wait(&woken) == 0);
}

OPAQUE static void stay(void) {
    if (self->wanted == STACK)
        sleep_until_woken();
    else if (self->wanted == HEAP)
        switch_stacks(&self->other_stack, self->own_stack);
}
static void (*volatile stayer)(void) = stay;

/* Says whether this thread is to park here. */
OPAQUE static int visit(void) {
    uintptr_t place = is_copy(__builtin_return_address(0)) ? ~(uintptr_t)__builtin_return_address(0) : 0;
    if (!self)
        last_place = place;
    if (!self || !self->wanted || !place)
        return 0;
    self->place = place;
    stayer();
    return self->wanted;
}

/* A direct call to a function that reads its return address would run from the original. */
static int (*volatile visitor)(void) = visit;
static int (*volatile set_landing)(jmp_buf) = _setjmp;

/* Both arms give the same result, and so do all functions. */
#define ARMS                                                                                                           \
    ".set bit, 0\n.rept 32\nbt $bit, %1\njc 1f\nimul $3, %0, %0\nimul $5, %0, %0\nimul $7, %0, %0\njmp 2f\n"           \
    "1: imul $7, %0, %0\nimul $5, %0, %0\nimul $3, %0, %0\n2: .set bit, bit + 1\n.endr\nxor %2, %0"
#define DEFINE(name)                                                                                                   \
    OPAQUE static uint64_t name(uint64_t x, uint32_t bits) {                                                           \
        __asm__ volatile(ARMS : "+r"(x) : "r"(bits), "i"(0x1234567) : "cc");                                           \
        return x;                                                                                                      \
    }
#define CALL(name) x = name(x, bits);
#define FOUR(use, name) use(name##0) use(name##1) use(name##2) use(name##3)
#define ALL(use) FOUR(use, a) FOUR(use, b) FOUR(use, c) FOUR(use, d)

ALL(DEFINE)

OPAQUE static uint64_t step(uint64_t start) {
    jmp_buf unused;
    uint64_t x = start;
    uint32_t bits = __atomic_load_n(&load, __ATOMIC_RELAXED);
    uint32_t chosen = __atomic_load_n(&group, __ATOMIC_RELAXED) % 4;
    for (int i = 0; i < 4; i++)
        if (chosen == 0) {
            FOUR(CALL, a)
        } else if (chosen == 1) {
            FOUR(CALL, b)
        } else if (chosen == 2) {
            FOUR(CALL, c)
        } else {
            FOUR(CALL, d)
        }
    /* So that it is as hot as they are. */
    for (int i = 0; i < 4; i++)
        __asm__ volatile(ARMS : "+r"(x) : "r"(bits), "i"(0x7654321) : "cc");
    volatile uint64_t result = x;
    /* What follows the visit never runs while it is counted, so the frame goes on in the original. */
    if (!set_landing(*(self ? &self->landing : &unused)) && visitor() == JMP_BUF) {
        sleep_until_woken();
        _longjmp(self->landing, 1);
    }
    return result;
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 300; i++)
        seed = mix(step(seed), i);
    return seed;
}

static void work_until_parked(void) {
    while (self->wanted)
        CHECK(step(1) == expected);
}

static void on_heap(void) {
    work_until_parked();
    switch_stacks(&self->other_stack, self->own_stack);
}

static void *be_guest(void *guest) {
    self = guest;
    if (self->wanted != HEAP) {
        work_until_parked();
        return guest;
    }
    void **stack = calloc(HEAP_STACK, 1), **top = stack + HEAP_STACK / sizeof *stack;
    CHECK(stack);
    top[-2] = on_heap;
    switch_stacks(&self->own_stack, top - 8);
    sleep_until_woken();
    switch_stacks(&self->own_stack, self->other_stack);
    free(stack);
    return guest;
}

static void park_guest(enum kind kind) {
    guests[kind].wanted = kind;
    CHECK(!pthread_create(&guests[kind].thread, NULL, be_guest, &guests[kind]) && !sem_wait(&parked));
    answer("%lu", guests[kind].place);
}

static void wake_guests(void) {
    int finished = 0;
    for (int kind = 0; kind < KINDS; kind++)
        CHECK(!guests[kind].place || !sem_post(&woken));
    for (int kind = 0; kind < KINDS; kind++)
        finished += guests[kind].place && !pthread_join(guests[kind].thread, NULL);
    answer("%d", finished);
}

static void command(const char *line) {
    static uint64_t number;
    if (!strcmp(line, "next")) {
        uint32_t flips = 0;
        while (__builtin_popcount(flips) < 20)
            flips = mix(++number, 77) >> 32;
        __atomic_fetch_add(&group, 1, __ATOMIC_RELAXED);
        answer("%u", __atomic_xor_fetch(&load, flips, __ATOMIC_RELAXED));
    } else if (!strcmp(line, "place"))
        answer("%lu", last_place);
    else if (!strcmp(line, "wake"))
        wake_guests();
    else
        park_guest(!strcmp(line, "park stack") ? STACK : !strcmp(line, "park heap") ? HEAP : JMP_BUF);
}

int main(void) {
    CHECK(!sem_init(&parked, 0, 0) && !sem_init(&woken, 0, 0));
    expected = step(1);
    return run_rounds(one_round, command);
}
