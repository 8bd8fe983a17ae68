/* A server that forks for each piece of work, and does none itself. Each child lives for a few milliseconds.
 *
 *   copies   how many of the latest 50 children have run their work from a copy
 */
#include "rounds.h"

#include <sys/wait.h>

enum { FROM_A_COPY = 7, LATEST = 50 };

static uint64_t copies;

static uint64_t serve(uint64_t seed) {
    int results[2], status;
    uint64_t result;
    CHECK(pipe(results) == 0);
    if (!fork()) {
        result = churn(seed);
        for (int i = 0; i < 16; i++)
            result = churn(result);
        CHECK(write(results[1], &result, sizeof result) == sizeof result);
        _exit(met_count ? FROM_A_COPY : 0);
    }
    close(results[1]);
    CHECK(read(results[0], &result, sizeof result) == sizeof result && close(results[0]) == 0);
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) % FROM_A_COPY == 0);
    copies = copies << 1 | (status != 0);
    return result;
}

static void tell(const char *line) {
    CHECK(!strcmp(line, "copies"));
    answer("%d", __builtin_popcountll(copies << (64 - LATEST)));
}

int main(void) { return run_rounds(serve, tell); }
