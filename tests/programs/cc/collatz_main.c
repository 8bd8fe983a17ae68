/* Prints 111. */
#include <stdio.h>

int collatz_steps(unsigned long n);

int main(void) {
    printf("%d\n", collatz_steps(27));
    return 0;
}
