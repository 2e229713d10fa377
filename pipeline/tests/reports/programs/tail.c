// Tail calls, a cold part, and calls through the PLT.
#include <stdio.h>
#define KEEP __attribute__((noipa))
volatile int sink;

KEEP __attribute__((cold)) void rare(void) { sink++; }
KEEP void b(int i) { sink += i; }
KEEP void a(int i) {
    if (i % 100 == 0) {
        rare();
        sink = 0;
        rare();
    }
    b(i);
}
void (*volatile pointer)(int) = b;

int main(void) {
    for (int i = 0; i < 1000; i++) a(i);
    puts("one");
    puts("two");
    pointer(1);
    return 0;
}
