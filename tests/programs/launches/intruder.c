/* Makes the folder out/loaded while its program is being loaded, and removes it once that has begun. */
#include <sys/syscall.h>
#include <unistd.h>

static const char FOLDER[] = "out/loaded";

static void tidy(void) { rmdir(FOLDER); }

static void (*choose(void))(void) {
    long outcome = SYS_mkdir;
    __asm__ volatile("syscall" : "+a"(outcome) : "D"(FOLDER), "S"(0700) : "rcx", "r11", "memory");
    return tidy;
}

void chosen(void) __attribute__((ifunc("choose")));

__attribute__((constructor)) static void begin(void) { chosen(); }
