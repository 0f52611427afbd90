/* For debuggers: callees with frames, scopes and calls inlined by the compiler, whose usual paths can be inlined. */
#define APART __attribute__((noinline))

struct shelf {
    long left, sold;
};

volatile long orders;
void (*volatile supplier)(struct shelf *, long);

APART void restock(struct shelf *shelf, long wanted) {
    orders++;
    shelf->left += 3 * wanted;
}

static inline long price(long pieces, int grade) {
    long gross = pieces * grade;
    orders ^= gross & 64;
    return gross - gross / 8;
}

APART long sell(struct shelf *shelf, long pieces, int grade) {
    static volatile int customers;
    customers++;
    if (shelf->left < pieces)
        supplier(shelf, pieces);
    shelf->left -= pieces;
    if (pieces > 2) {
        long bonus = pieces / 3;
        shelf->sold += bonus;
    }
    return price(pieces, grade);
}

APART long trade(struct shelf *shelf, int days) {
    long takings = 0;
    for (int day = 1; day <= days; day++) {
        long asked = day * 7 % 5 + 1;
        takings += sell(shelf, asked, day + 100);
    }
    return takings;
}

int main(int count, char **arguments) {
    struct shelf shelf = {4, 0};
    supplier = restock;
    return trade(&shelf, count + 4) == 0;
}
