#include <cstdio>

struct Noisy {
    ~Noisy() { std::puts("unwound"); }
};

static __attribute__((noinline)) void dive(int depth) {
    Noisy noisy;
    if (depth == 0) throw depth;
    dive(depth - 1);
}

int main() {
    try {
        dive(2);
    } catch (int status) {
        return status;
    }
    return 1;
}
