// Threads, fork, vfork and exec, each thread with a flow that is always the same.
#include "bare.h"
#include "forms.h"

static volatile long shared;
APART void first(void) { forms(1); }
APART void second(void) { shared = 2; }

int main(int argc, char **argv) {
    if (argc > 1) return 7;
    block(BIT(SIGCHLD));
    int alive[2];
    spawn(first, &alive[0]), spawn(second, &alive[1]);
    join(&alive[0]), join(&alive[1]);
    CHECK(shared == 2);

    long child = SYS(fork, 0);
    if (child == 0) return shared = 3, forms(2), 5;
    CHECK(status_of(child, 0) == 5 << 8 && shared == 2);

    char *arguments[] = {argv[0], "again", 0};
    child = SYS(vfork, 0);
    if (child == 0) shared = 4, SYS(execve, argv[0], arguments, 0);
    CHECK(status_of(child, 0) == 7 << 8 && shared == 4);

    CHECK(SYS(execve, "/nonexistent", arguments, 0) == -ENOENT);
    return SYS(execve, argv[0], arguments, 0);
}
