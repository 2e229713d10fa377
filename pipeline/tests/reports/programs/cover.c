// Lines that run, and lines that do not.
volatile int sink;

static inline __attribute__((always_inline)) int twice(int n) {
    sink = n;
    return 2 * n;
}

int unused(int n) {
    return n - 1;
}

int classify(int n) {
    if (n < 0)
        return unused(n);
    if (n % 3 == 0)
        return twice(n);
    return n;
}

int main(void) {
    int sum = 0;
    for (int i = 0; i < 10; i++)
        sum += classify(i);
    return sum != 63;
}
