// The loader, the vdso, longjmp, and the libraries that its arguments name, one after the other.
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <time.h>

static jmp_buf top;

static __attribute__((noinline)) int dive(int depth) {
    if (depth == 0) longjmp(top, 1);
    return dive(depth - 1) + printf("unreachable");
}

int main(int argc, char **argv) {
    if (!setjmp(top)) dive(5);
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        int (*plugin)(int) = (int (*)(int))dlsym(library, "plugin");
        printf("%p %d\n", (void *)plugin, plugin(4));
        dlclose(library);
    }
    return time(0) == 0;
}
