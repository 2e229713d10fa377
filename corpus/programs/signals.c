// Signals whose place in the flow is the same on every run.
#include "bare.h"

extern char illegal[], divides[], after_int3[], stores[], bad_return[];
static volatile long calls, expected_pc, resume_pc, last_address, handler_stack;
static unsigned char *page;
static int ends[2];

APART void on_fault(int signal, siginfo_t *info, ucontext_t *context) {
    greg_t *registers = context->uc_mcontext.gregs;
    CHECK(registers[REG_RIP] == expected_pc);
    CHECK(registers[REG_RAX] == 1 && registers[REG_RCX] == 0 && registers[REG_RSI] == 3);
    calls++, last_address = (long)info->si_addr, handler_stack = (long)&info;
    if (resume_pc) registers[REG_RIP] = resume_pc;
    else SYS(mprotect, page, 4096, PROT_READ | PROT_WRITE);
}

APART void on_signal(int signal, siginfo_t *info, ucontext_t *context) {
    calls++;
    if (signal == SIGUSR1) SYS(kill, self(), 40);
    if (signal == SIGALRM) SYS(write, ends[1], "x", 1);
}

static unsigned char guarded[4096] __attribute__((aligned(4096), used));

// Runs `code`, which faults at `pc`. The handler goes on after it.
#define FAULT(pc, code) \
    expected_pc = (long)(pc); \
    asm volatile("movq $9f, resume_pc; mov %%rsp, %%rbx; sub $128, %%rsp;" code "; 9: mov %%rbx, %%rsp" \
                 :: "a"(1), "c"(0), "S"(3) : "rbx", "rdx", "memory")

int main(void) {
    static char stack[1 << 16];
    stack_t alternate = {.ss_sp = stack, .ss_size = sizeof stack};
    SYS(sigaltstack, &alternate, 0);
    static const int faults[] = {SIGSEGV, SIGILL, SIGFPE, SIGTRAP};
    for (int i = 0; i < 4; i++) handle(faults[i], on_fault, SA_ONSTACK | SA_NODEFER);

    FAULT(illegal, "illegal: ud2");
    CHECK(last_address == (long)illegal);
    CHECK((unsigned long)(handler_stack - (long)stack) < sizeof stack);
    FAULT(divides, "test %%eax, %%eax; jz 9f; divides: div %%ecx");
    CHECK(last_address == (long)divides);
    FAULT(after_int3, "int3; after_int3: nop");
    FAULT(0, "call *%%rcx");
    FAULT(stack, "mov %%rax, %%rdx; lea expected_pc, %%rdx; jmp *(%%rdx)");
    FAULT(bad_return, "movabs $0x4141414141414141, %%rdx; push %%rdx; bad_return: ret");
    extern char invalid[], pushes[];
    FAULT(invalid, "nop; invalid: .byte 0x06");
    FAULT(pushes, "xor %%esp, %%esp; pushes: call main");

    // The handler cures the fault, and the RIP-relative store runs again.
    page = guarded, resume_pc = 0, expected_pc = (long)stores;
    SYS(mprotect, page, 4096, PROT_NONE);
    asm volatile("stores: movb $7, guarded(%%rip)" :: "a"(1), "c"(0), "S"(3) : "memory");
    CHECK(page[0] == 7 && calls == 9);

    // A handler is interrupted by a real-time signal, and an ignored signal does nothing.
    calls = 0;
    handle(SIGUSR1, on_signal, 0), handle(40, on_signal, 0), handle(SIGALRM, on_signal, SA_RESTART);
    SYS(kill, self(), SIGUSR1);
    SYS(kill, self(), SIGWINCH);
    CHECK(calls == 2);

    // One system call fails with EINTR, and one is restarted.
    unsigned long none = 0;
    block(BIT(40));
    SYS(kill, self(), 40);
    CHECK(SYS(rt_sigsuspend, &none, 8) == -EINTR && calls == 3);
    SYS(pipe, ends);
    struct itimerval timer = {.it_value.tv_usec = 400000};
    SYS(setitimer, ITIMER_REAL, &timer, 0);
    CHECK(SYS(read, ends[0], stack, 1) == 1 && calls == 4);

    // New code runs while the faults are blocked, and their handlers survive it.
    block(BIT(SIGSEGV) | BIT(SIGILL));
    for (volatile int i = 0; i < 3; i++) {}
    block(0);
    extern char again[];
    FAULT(again, "again: hlt");
    return 0;
}
