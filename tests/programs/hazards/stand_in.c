/* Works in the first of two variants of plugin.c, which the arguments name. On request the second stands in for it, at
 * the same address, and then the first comes back.
 *
 * Built with PRELOAD, it is the library in reopt that asks, around reads of the symbol that the third argument names.
 * STEP picks one read of a whole page, counting from 1, or with 0 the first reads of any length. It then says "stood in".
 * Both sides map the file that BOARD names.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile struct {
    uint64_t watched;
    int pid, wanted, loaded;
} *board;

__attribute__((constructor)) static void map_board(void) {
    int file = open(getenv("BOARD"), O_RDWR);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (board == MAP_FAILED || ftruncate(file, sizeof *board) || close(file))
        abort();
    unsetenv("LD_PRELOAD");
}

#ifdef PRELOAD
enum { FIRST_READS = 60 };

static int can_answer(void) {
    char path[32], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", board->pid);
    FILE *file = fopen(path, "r");
    int is_read = file && fscanf(file, "%*d %*s %c", &state) == 1;
    if (file)
        fclose(file);
    return is_read && state != 't' && state != 'Z';
}

static int ask_for(int variant) {
    board->wanted = variant;
    while (board->loaded != variant && can_answer())
        usleep(200);
    return board->loaded == variant;
}

ssize_t pread64(int file, void *bytes, size_t len, off64_t at) {
    static int reads;
    int step = atoi(getenv("STEP")), is_due = 0;
    if (board->watched - at < len && (!step || len == 4096)) {
        int number = __atomic_add_fetch(&reads, 1, __ATOMIC_SEQ_CST);
        is_due = step ? number == step : number <= FIRST_READS;
    }
    if (is_due && ask_for(1))
        dprintf(2, "stood in\n");
    ssize_t result = syscall(SYS_pread64, file, bytes, len, at);
    if (is_due)
        ask_for(0);
    return result;
}
#else
#include "rounds.h"

static char **arguments;
static void *library;
static uint64_t (*work)(uint64_t);

static void load(int variant) {
    CHECK(!library || dlclose(library) == 0);
    CHECK((library = dlopen(arguments[variant], RTLD_NOW)));
    work = (uint64_t(*)(uint64_t))dlsym(library, "work");
    board->watched = (uint64_t)dlsym(library, arguments[2]);
    board->loaded = variant;
}

static uint64_t one_round(uint64_t seed) {
    while (board->wanted != board->loaded || board->loaded)
        if (board->wanted != board->loaded)
            load(!board->loaded);
    for (int i = 0; i < 10; i++)
        seed = work(seed);
    return seed;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    arguments = argv + 1;
    board->pid = getpid();
    load(0);
    return run_rounds(one_round, NULL);
}
#endif
