// Runs `forms` over and over, under a hail of timer signals if it has an argument.
// It prints the sum, then each address at which it was interrupted.
#include "bare.h"
#include "forms.h"

static long seen[1 << 16], count = 1, seed;

APART void on_timer(int signal, siginfo_t *info, ucontext_t *context) {
    seen[count++] = context->uc_mcontext.gregs[REG_RIP];
    // A timer that is set anew each time cannot outrun the program.
    seed = (seed * 75 + __builtin_ia32_rdtsc()) & 0xffff;
    struct itimerval timer = {.it_value.tv_usec = count < 1 << 15 ? 1 + seed % 120 : 0};
    SYS(setitimer, ITIMER_REAL, &timer, 0);
}

int main(int argc) {
    handle(SIGALRM, on_timer, 0);
    struct itimerval timer = {.it_value.tv_usec = argc - 1};
    SYS(setitimer, ITIMER_REAL, &timer, 0);
    long sum = 0;
    for (int round = 0; round < 1000; round++) sum = forms(sum + round);
    block(BIT(SIGALRM));
    seen[0] = sum;
    SYS(write, 1, seen, 8 * count);
    return 0;
}
