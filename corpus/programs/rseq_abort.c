// A critical section that faults at once, with a signature of its own. The signal aborts it.
#include "bare.h"

static struct { int cpu_start, cpu; long section, rest[2]; } __attribute__((aligned(32), used)) area;
extern char aborted[];
static volatile int faulted;

APART void on_fault(int signal, siginfo_t *info, ucontext_t *context) {
    CHECK(context->uc_mcontext.gregs[REG_RIP] == (long)aborted && area.section == 0);
    faulted = 1;
}

int main(void) {
    if (SYS(rseq, &area, 32, 0, 0x12345678) != 0) return 0;
    handle(SIGSEGV, on_fault, 0);
    asm volatile(".pushsection .data; .balign 32; 3: .quad 0, 1f, 2f - 1f, aborted; .popsection\n"
                 "0: movq $3b, area + 8\n"
                 "1: movl $1, 0\n"
                 "2: ud2; .long 0x12345678\n"
                 "aborted: cmpl $0, faulted; je 0b" ::: "memory");
    return 0;
}
