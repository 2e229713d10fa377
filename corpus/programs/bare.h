// Enough of a runtime for programs without libc, which are short enough to single-step.
// A failed CHECK exits with its line number.
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline, used))

INLINE long sys6(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = f;
    asm volatile("syscall"
                 : "+a"(number)
                 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                 : "rcx", "r11", "memory");
    return number;
}
#define SYS_(n, a, b, c, d, e, f, ...) sys6(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define SYS(name, ...) SYS_(SYS_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define CHECK(condition) do { if (!(condition)) SYS(exit_group, __LINE__); } while (0)
#define BIT(signal) (1ul << ((signal) - 1))

extern char __executable_start[], etext[], restorer[];
asm(".text; .globl _start\n"
    "_start: mov (%rsp), %edi; lea 8(%rsp), %rsi; call main; mov %eax, %edi; mov $231, %eax; syscall\n"
    "restorer: mov $15, %eax; syscall\n");

typedef void Handler(int, siginfo_t *, ucontext_t *);

INLINE void handle(int signal, Handler *handler, long flags) {
    long action[4] = {(long)handler, flags | SA_SIGINFO | 0x04000000, (long)restorer, 0};
    CHECK(SYS(rt_sigaction, signal, action, 0, 8) == 0);
}

INLINE long self(void) { return SYS(getpid, 0); }

INLINE void block(unsigned long signals) { SYS(rt_sigprocmask, SIG_SETMASK, &signals, 0, 8); }

INLINE unsigned char *map(long len, int access) {
    return (void *)SYS(mmap, 0, len, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

INLINE int status_of(long pid, int options) {
    int status = -1;
    CHECK(SYS(wait4, pid, &status, options, 0) == pid);
    return status;
}

// Runs `run` on a new thread. The kernel clears `*alive` when it has ended.
INLINE void spawn(void (*run)(void), int *alive) {
    long result = SYS_clone;
    long flags = CLONE_VM | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_CHILD_CLEARTID;
    char *stack = (char *)map(1 << 16, PROT_READ | PROT_WRITE) + (1 << 16);
    register int *r10 asm("r10") = alive;
    *alive = 1;
    asm volatile("syscall; test %%eax, %%eax; jnz 1f; call *%%rbx; xor %%edi, %%edi; mov $60, %%eax; syscall; 1:"
                 : "+a"(result) : "D"(flags), "S"(stack), "r"(r10), "b"(run) : "rcx", "r11", "memory");
    CHECK(result > 0);
}

// It has no loop, so the flow is the same whether or not it must wait.
INLINE void join(int *alive) { SYS(futex, alive, 0, 1, 0); }
