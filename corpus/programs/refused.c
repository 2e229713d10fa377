// Does one thing, named by its argument, that the software recorder cannot follow.
#include "bare.h"

int main(int argc, char **argv) {
    switch (argv[1][0]) {
    case 'p': SYS(ptrace, 0, 0, 0, 0); break;
    case 'g': SYS(arch_prctl, 0x1001, argv); break;
    case 'i': asm volatile("int $0x80" :: "a"(20)); break;
    case 't': asm volatile("pushf; orq $0x100, (%rsp); popf; nop; nop"); break;
    case 'u': SYS(munmap, 1l << 46, 3l << 44); break;
    }
    return 0;
}
