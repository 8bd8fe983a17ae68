/* A library for unloading.c whose results depend on its own code's bytes. It can pass for either kind of FIPS module. */
#include <stdint.h>

const uint64_t constant = 0;

#ifdef MESSAGE
const char message[] = "FIPS integrity test failed.";
#endif

int OSSL_provider_init(void) {
    return 0;
}

uint64_t work(uint64_t seed) {
    const volatile unsigned char *code = (const volatile unsigned char *)work;
    for (int i = 0; i < 2000; i++)
        seed = (seed ^ seed >> 29) * 1000003 + code[i % 96];
    return seed;
}
