/* For each seed on standard input, runs one round of SQL and prints a digest of the answers and the CPU time taken. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "sqlite3.h"

enum { CUSTOMERS = 500, ORDERS = 4000, REQUESTS = 400 };

static sqlite3 *database;
static uint64_t state, digest;

static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % (uint64_t)limit);
}

static int add_row(void *unused, int columns, char **values, char **names) {
    (void)unused, (void)names;
    for (int column = 0; column < columns; column++)
        for (const char *next = values[column]; next && *next; next++)
            digest = digest * 31 + (unsigned char)*next;
    return 0;
}

static void run(const char *format, ...) {
    char sql[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sql, sizeof sql, format, arguments);
    va_end(arguments);
    if (sqlite3_exec(database, sql, add_row, NULL, NULL) != SQLITE_OK) {
        fprintf(stderr, "%s: %s\n", sql, sqlite3_errmsg(database));
        exit(1);
    }
}

static void load(void) {
    run("CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, region INTEGER, balance INTEGER);"
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, item TEXT, amount INTEGER);"
        "CREATE INDEX by_customer ON orders (customer, amount)");
    run("WITH RECURSIVE n(i) AS (VALUES (0) UNION ALL SELECT i + 1 FROM n WHERE i < %d)"
        "INSERT INTO customers SELECT i, 'customer ' || (i * %d %% 9973), i %% 17, 0 FROM n",
        CUSTOMERS - 1, 1 + below(9000));
    run("WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < %d)"
        "INSERT INTO orders SELECT i, i * 7919 %% %d, 'item ' || (i %% 97), i * %d %% 997 FROM n",
        ORDERS, CUSTOMERS, 1 + below(900));
}

static void serve(void) {
    int customer = below(CUSTOMERS), amount = below(1000), item = below(97);
    run("BEGIN; INSERT INTO orders (customer, item, amount) VALUES (%d, 'item %d', %d);"
        "UPDATE customers SET balance = balance + %d WHERE id = %d; COMMIT",
        customer, item, amount, amount, customer);
    run("SELECT name, item, amount FROM customers JOIN orders ON customer = customers.id WHERE customers.id = %d "
        "ORDER BY amount DESC, item LIMIT 5",
        below(CUSTOMERS));
    run("DELETE FROM orders WHERE id = %d", below(ORDERS));
    if (below(100) == 0)
        run("SELECT region, count(*), sum(amount) FROM orders JOIN customers ON customer = customers.id "
            "WHERE item LIKE 'item %d%%' GROUP BY region ORDER BY 3, 1",
            below(10));
}

static int64_t cpu_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

int main(void) {
    while (scanf("%" SCNu64, &state) == 1) {
        int64_t began = cpu_nanoseconds();
        if (sqlite3_open(":memory:", &database) != SQLITE_OK)
            return 1;
        load();
        for (int request = 0; request < REQUESTS; request++)
            serve();
        sqlite3_close(database);
        printf("%" PRIx64 " %" PRId64 "\n", digest, cpu_nanoseconds() - began);
        fflush(stdout);
    }
    return 0;
}
