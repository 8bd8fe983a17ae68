/* A 32-bit program that needs no 32-bit libraries. It says "ready" and waits for the end of its input. */
static void call(int number, int first, const void *second, int third) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
}

void _start(void) {
    char byte = 0;
    call(4, 1, "ready\n", 6);
    call(3, 0, &byte, 1);
    call(1, 0, 0, 0);
}
