/* A unit to link before another, so that the other's entries move when this one grows. */
extern volatile long audit;
#ifdef __cplusplus
extern "C"
#endif
void record(long amount);

static inline long twice(const long *value) {
    record(*value);
    return *value * 2;
}

long opening_balance(long seed) {
    for (long step = 0; step < seed; step++)
        audit += step & 1 ? twice(&step) : seed;
    return audit;
}

__attribute__((constructor)) static void open_books(void) {
    record(opening_balance(audit + 3));
}
