/* Loops for `cargo xtask bench loops`. Each bills a table of orders, with six tests of an order's fields.
 *
 * The fields go together as they do in real records, which no compiler can know. -DORDER chooses the table. For each
 * line of input the program bills it ROUND times, and prints the number of orders and a digest of the totals.
 */
#include <stdint.h>
#include <stdio.h>

enum order_of_kinds { ALTERNATING, THREE_KINDS, RUNS, RANDOM, INDEPENDENT };
#ifndef ORDER
#define ORDER ALTERNATING
#endif
enum { ORDERS = 1 << 16, INVOICES = 64, ROUND = 48, FIELDS = 6, PERIOD = 96 };

struct order {
    uint8_t business, foreign, express, insured, bulk, on_credit;
    uint16_t price;
};

struct invoice {
    uint32_t business, retail, duty, tax, air, ground, premium, risk, rebate, parcel, owed, paid;
};

static struct order orders[ORDERS];
static struct invoice invoices[INVOICES];

__attribute__((noipa)) static uint64_t bill(const struct order *order, int count) {
    uint64_t total = 0;
    for (; count > 0; count--, order++) {
        struct invoice *invoice = &invoices[(unsigned)count % INVOICES];
        uint32_t price = order->price;
        if (order->business)
            total += invoice->business = price;
        else
            total += invoice->retail = price + 9;
        if (order->foreign)
            total += invoice->duty = price >> 3;
        else
            total += invoice->tax = price >> 2;
        if (order->express)
            total += invoice->air = 30;
        else
            total += invoice->ground = 5;
        if (order->insured)
            total += invoice->premium = price >> 5;
        else
            invoice->risk = price;
        if (order->bulk)
            total -= invoice->rebate = price >> 4;
        else
            total += invoice->parcel = 2;
        if (order->on_credit)
            invoice->owed = total;
        else
            invoice->paid = total;
    }
    return total;
}

static uint64_t scramble(uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15u;
    value = (value ^ value >> 31) * 0xbf58476d1ce4e5b9u;
    return value ^ value >> 29;
}

/* One bit for each field. A period of PERIOD is one that a branch predictor learns. */
static unsigned fields_of(int index) {
    const unsigned kinds[] = {0x2d, 0x12, 0x07};
    switch ((enum order_of_kinds)ORDER) {
    case ALTERNATING:
        return kinds[index % 2];
    case THREE_KINDS:
        return kinds[scramble(index % PERIOD) % 3];
    case RUNS:
        return kinds[index / 400 % 3];
    case RANDOM:
        return kinds[scramble(index) % 2];
    case INDEPENDENT:
        break;
    }
    return scramble(index % PERIOD) % (1 << FIELDS);
}

int main(void) {
    for (int i = 0; i < ORDERS; i++) {
        unsigned f = fields_of(i);
        orders[i] = (struct order){f & 1, f & 2, f & 4, f & 8, f & 16, f & 32, scramble(i) >> 48};
    }
    for (char line[16]; fgets(line, sizeof line, stdin);) {
        uint64_t digest = 0;
        for (int i = 0; i < ROUND; i++)
            digest = scramble(digest ^ bill(orders, ORDERS));
        for (int i = 0; i < INVOICES; i++)
            digest = scramble(digest ^ invoices[i].owed ^ (uint64_t)invoices[i].paid << 32);
        printf("%d %016llx\n", ORDERS * ROUND, (unsigned long long)digest);
        fflush(stdout);
    }
    return 0;
}
