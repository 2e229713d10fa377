#include "bare.h"
#include "forms.h"

int main(void) {
    long sum = 0;
    for (int round = 0; round < 12; round++) sum = forms(sum + round);
    SYS(write, 1, &sum, sizeof sum);
    return 0;
}
