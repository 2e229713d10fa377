// Threads go on, and map new code, after the one that began their address space has ended.
#include "bare.h"

static int leader = 1;

static void new_code(void) {
    SYS(nanosleep, &((struct timespec){0, 100000000}), 0);
    unsigned char *code = map(4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    *code = 0xc3;
    ((void (*)(void))code)();
    SYS(write, 1, "+", 1);
}

APART void survivor(void) {
    join(&leader);
    new_code();
    long parent = self();
    if (SYS(vfork, 0) == 0) SYS(kill, parent, SIGKILL), new_code();
}

int main(void) {
    static int alive;
    SYS(set_tid_address, &leader);
    spawn(survivor, &alive);
    return SYS(exit, 0);
}
