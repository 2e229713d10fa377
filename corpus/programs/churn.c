// Generates so much code that the cache fills up, while one thread runs and another sleeps.
#include "bare.h"
#include "forms.h"

static volatile int done;
APART void runs(void) { while (!done) forms(0), SYS(nanosleep, &((struct timespec){0, 1000000}), 0); }
APART void sleeps(void) { SYS(futex, &done, 0, 0, 0); }

int main(void) {
    int alive[2], sum = 0;
    spawn(runs, &alive[0]), spawn(sleeps, &alive[1]);
    unsigned char *code = map(4096, PROT_READ | PROT_WRITE | PROT_EXEC), *end = code + 5;
    code[0] = 0xb8;                                                // mov eax, n
    for (int i = 0; i < 180; i++) *end++ = 0x01, *end++ = 0x07;    // add [rdi], eax
    *end = 0xc3;
    for (int n = 0; n < 8000; n++) *(volatile int *)(code + 1) = n, ((void (*)(int *))code)(&sum);
    done = 1;
    SYS(futex, &done, 1, 1);
    join(&alive[0]), join(&alive[1]);
    return sum != (int)(180l * 7999 * 8000 / 2);
}
