// What a process can tell of stops, ignored signals and the threads that an exec ends.
#include "bare.h"
#include <sys/epoll.h>

static char **arguments;
static void nap(long nanos) { SYS(nanosleep, &((struct timespec){0, nanos}), 0); }
APART void spins(void) { for (;;) nap(0); }
APART void execs(void) { SYS(execve, arguments[0], arguments, 0); }

int main(int argc, char **argv) {
    if (argc > 1) return 0;
    volatile long *counter = (void *)SYS(mmap, 0, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int alive;
    long child = SYS(fork, 0);
    if (child == 0) for (spawn(spins, &alive);; nap(0)) ++*counter;
    while (!*counter) nap(0);
    SYS(kill, child, SIGSTOP);
    CHECK(WIFSTOPPED(status_of(child, WUNTRACED)));
    long stopped_at = *counter;
    nap(100000000);
    CHECK(*counter == stopped_at);
    SYS(kill, child, SIGCONT);
    CHECK(WIFCONTINUED(status_of(child, WCONTINUED)));
    while (*counter == stopped_at) nap(0);
    SYS(kill, child, SIGKILL);
    CHECK(status_of(child, 0) == SIGKILL);

    // The ignored SIGCHLD disturbs neither wait.
    struct epoll_event event;
    if (SYS(fork, 0) == 0) return nap(20000000), 0;
    long epoll = SYS(epoll_create1, 0);
    CHECK(SYS(epoll_wait, epoll, &event, 1, 100) == 0);
    if (SYS(fork, 0) == 0) return nap(20000000), 0;
    CHECK(SYS(nanosleep, &((struct timespec){0, 100000000}), 0) == 0);

    arguments = (char *[]){argv[0], "again", 0};
    spawn(spins, &alive), spawn(execs, &alive);
    spins();
}
