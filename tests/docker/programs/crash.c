int inner(int depth) { return *(volatile int *)0 + depth; }

int outer(int depth) { return inner(depth + 1); }

int main(void) { return outer(1); }
