// Built twice, so that two libraries have different code at one address.
int plugin(int n) {
    volatile int sum = 0;
    for (int i = 0; i < n; i++) sum += VARIANT ? i * i + (i & 1 ? 3 : 5) : 1;
    return sum;
}
