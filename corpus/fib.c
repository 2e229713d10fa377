/* The program in format-1.ptf. It has no C library, so that the recording is small and all ours. */

__attribute__((noinline)) static long fib(long n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }

void _start(void) {
    long status = fib(15) != 610;
    __asm__ volatile("syscall" : : "a"(60), "D"(status));
}
