/* For debuggers: loops, inlining, nested scopes, rare paths, callbacks and values that only a caller knows.
   It is valid C and C++. Given an argument, it crashes deep in a rare path. */
#include <stdio.h>

#define APART __attribute__((noinline))

#ifdef __cplusplus
extern "C" {
#endif

struct account {
    long balance;
    int overdrafts;
};

volatile long audit;
volatile int crashes;

APART void record(long amount) {
    audit += amount;
    if (crashes && amount < -40)
        *(volatile int *)8 = 1;
}

/* Once `record` is called, `reason` is known only from the call site. */
APART long penalty(int reason, long amount) {
    record(amount - reason);
    record(1);
    return audit % 7;
}

static inline long clamp(const long *value, long limit) {
    if (*value > limit) {
        long excess = *value - limit;
        record(excess);
        return limit;
    }
    return *value;
}

static inline long interest(long balance, int day) {
    long rate = balance / 8 + day;
    double share = (double)day / 4;
    if (share > 1.5)
        record(day);
    return clamp(&rate, 12) + 1;
}

APART long post(struct account *account, long amount, int day) {
    long fee = 0;
    if (amount & 1) {
        record(amount);
        fee = 2;
    } else {
        audit ^= amount;
    }
    account->balance += amount - fee;
    if (account->balance < 0) {
        int strikes = ++account->overdrafts;
        fee += penalty(3, account->balance * strikes);
        account->balance += 30;
    }
    switch (day % 6) {
    case 0: audit += 3; break;
    case 1: record(fee); break;
    case 2: audit *= 3; break;
    case 4: fee += penalty(5, day); break;
    case 5: audit -= day; break;
    }
    account->balance += interest(account->balance, day);
    return fee;
}

APART long settle(struct account *account, int days, long (*amount_on)(int)) {
    long fees = 0;
    for (int day = 0; day < days; day++) {
        long amount = amount_on(day);
        if (amount > 50)
            audit++;
        fees += post(account, amount, day);
    }
    return fees;
}

APART long swings(int day) {
    long amount = day * 37 % 101;
    record(day);
    return day % 3 == 2 ? -2 * amount : amount;
}

#ifdef __cplusplus
}
#endif

long (*volatile source)(int) = swings;

int main(int count, char **arguments) {
    struct account account = {10, 0};
    crashes = count > 1 && arguments[1][0];
    long fees = settle(&account, 5 + count, source);
    printf("%ld %ld %ld\n", fees, account.balance, audit);
    return 0;
}
