/* Works while a thread that io_uring has added to the process waits in a tee between two pipes. A command gives that
 * its data, and is answered with its result. */
#include "rounds.h"
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static int ring, source[2], copy[2];
static const unsigned *completions;
static const struct io_uring_cqe *first_completion;
static int is_fed;

static char *map_part(size_t size, off_t part) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, part);
    CHECK(start != MAP_FAILED);
    return start;
}

static void submit_tee(void) {
    struct io_uring_params layout = {0};
    CHECK((ring = syscall(SYS_io_uring_setup, 1, &layout)) >= 0);
    char *submitted = map_part(layout.sq_off.array + sizeof(unsigned), IORING_OFF_SQ_RING);
    const char *completed = map_part(layout.cq_off.cqes + sizeof *first_completion, IORING_OFF_CQ_RING);
    completions = (const unsigned *)(completed + layout.cq_off.tail);
    first_completion = (const struct io_uring_cqe *)(completed + layout.cq_off.cqes);
    struct io_uring_sqe request = {.opcode = IORING_OP_TEE, .fd = copy[1], .splice_fd_in = source[0], .len = 64};
    // cppcheck-suppress leakNoVarFunctionCall
    memcpy(map_part(sizeof request, IORING_OFF_SQES), &request, sizeof request);
    __atomic_store_n((unsigned *)(submitted + layout.sq_off.tail), 1, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0) == 1);
}

static uint64_t one_round(uint64_t seed) {
    CHECK(is_fed || __atomic_load_n(completions, __ATOMIC_ACQUIRE) == 0);
    return churn(seed);
}

static void feed(const char *line) {
    is_fed = 1;
    CHECK(write(source[1], line, strlen(line)) > 0);
    CHECK(syscall(SYS_io_uring_enter, ring, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 0);
    answer("%d", first_completion->res);
}

int main(void) {
    CHECK(pipe(source) == 0 && pipe(copy) == 0);
    submit_tee();
    return run_rounds(one_round, feed);
}
