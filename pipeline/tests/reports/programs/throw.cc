// A throw through three frames, one with a destructor, and one through a recursion.
extern "C" {
void cleanup() {}
void caught() {}
struct Guard { ~Guard() { cleanup(); } };
void inner() { throw 1; }
void middle() { Guard guard; inner(); }
void outer() { middle(); }
void recurse(int depth) { Guard guard; depth ? recurse(depth - 1) : inner(); }
}

int main() {
    for (int i = 0; i < 3; i++) try { outer(); } catch (int) { caught(); }
    try { recurse(2); } catch (int) { caught(); }
}
