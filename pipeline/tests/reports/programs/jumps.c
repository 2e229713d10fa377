// longjmp, contexts and signals, as the first argument chooses.
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

static jmp_buf buffer;
void b(void) { longjmp(buffer, 1); }
void a(void) { b(); }
void landed(void) {}

static ucontext_t home, contexts[2];
static char stacks[2][1 << 16];
void yield(int from) { swapcontext(&contexts[from], &contexts[!from]); }
void ping_work(void) {}
void pong_work(void) {}
void ping(void) { for (int i = 0; i < 1000; i++) yield(0), ping_work(); }
void pong(void) { for (;;) pong_work(), yield(1); }

void handled(void) {}
void handler(int number) { handled(); }
void interrupted(void) { kill(getpid(), SIGUSR1); }

int main(int argc, char **argv) {
    switch (argv[1][0]) {
    case 'l':
        for (volatile int i = 0; i < 1000; i++)
            if (!setjmp(buffer)) a(); else landed();
        return 0;
    case 'c':
        for (int i = 0; i < 2; i++) {
            getcontext(&contexts[i]);
            contexts[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
            contexts[i].uc_link = &home;
            makecontext(&contexts[i], i ? pong : ping, 0);
        }
        swapcontext(&home, &contexts[0]);
        break;
    case 's':
        signal(SIGUSR1, handler);
        for (int i = 0; i < 3; i++) interrupted();
        break;
    case 'e':
        execl(argv[0], argv[0], "-", NULL);
    }
    landed();
    return 0;
}
