// Runs for a while, then crashes in the way that its argument names.
#include "bare.h"

APART long spin(long rounds) {
    volatile long sum = 0;
    for (long i = 0; i < rounds; i++) sum += i & 1 ? i : 3;
    return sum;
}

APART void milestone(void) { asm volatile(""); }

int main(int argc, char **argv) {
    spin(argc > 2 ? 1000000 : 20);
    milestone();
    spin(10);
    switch (argv[1][0]) {
    case 'n': return *(volatile int *)0;
    case 'c': ((void (*volatile)(void))0)();
    case 'a': SYS(kill, self(), SIGABRT);
    case 'r': asm volatile("movabs $0x4141414141414141, %rax; push %rax; ret");
    }
    return 0;
}
