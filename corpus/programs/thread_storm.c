// Waves of threads that signal each other, rewrite their code and fork. Each calls `marker` 200
// times. The process exits while more threads run and start. It prints the marker's address.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WAVES = 3, THREADS = 24, CALLS = 200 };
static unsigned char *code;
static pthread_t leader;

static __attribute__((noinline)) void marker(void) { asm volatile(""); }
static void on_signal(int signal) {}

static void *work(void *argument) {
    long index = (long)argument;
    unsigned char *own = code + 32 * index;
    for (int call = 0; call < CALLS; call++) {
        int version = call / 50;
        memset(own, 0x90, version);
        memcpy(own + version, (unsigned char[]){0xb8, version, 0, 0, 0, 0xc3}, 6);
        if (((int (*)(void))own)() != version) abort();
        marker();
        if (call % 40 == 0) pthread_kill(leader, SIGUSR1), sched_yield();
    }
    if (index == 5) {
        int status, child = fork();
        if (child == 0) _exit(3);
        if (waitpid(child, &status, 0) != child || status != 3 << 8) abort();
    }
    return 0;
}

static void *nothing(void *argument) { return argument; }

static void *breed(void *argument) {
    for (pthread_t thread;;) pthread_create(&thread, 0, nothing, 0), pthread_join(thread, 0);
}

int main(void) {
    code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    leader = pthread_self();
    signal(SIGUSR1, on_signal);
    pthread_t threads[THREADS];
    for (int wave = 0; wave < WAVES; wave++) {
        for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], 0, work, (void *)i);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], 0);
    }
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, breed, 0);
    printf("%lx", (long)marker);
    fflush(stdout);
    usleep(3000);
    _exit(0);
}
