/* The source of triggers-clang-N.so, each built by:
 *
 *   REOPT_CLANG=clang-N REOPT_CACHE_SPACE=4K reopt cc -O1 -shared -nostdlib -s triggers.c -o triggers-clang-N.so
 *
 * triggers-sections.so is the build by clang 22 with -fbasic-block-sections=all as well.
 */
int repeat(int (*step)(int), int times) {
    int value = 0;
    for (int i = 0; i < times; i++) value = step(value);
    return value;
}

int twice(int value) { return 2 * value; }
