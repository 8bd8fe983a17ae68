/* Says that it is ready, waits for its input to end, and runs each loop of shapes.ll a different number of times. */
#include <stdio.h>

int no_loop(int), bottom_tested(int), two_latches(int), switch_latch(int), irreducible(int), computed_goto(int);

int main(void) {
    puts("ready");
    fflush(stdout);
    getchar();
    printf("%d %d %d %d %d %d\n", no_loop(5), bottom_tested(11), two_latches(42), switch_latch(31), irreducible(41),
           computed_goto(50));
    return 0;
}
