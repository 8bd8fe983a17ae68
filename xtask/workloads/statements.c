/* Stands in for SQLite's shell where that cannot be linked: each line of input is a statement. */
#include <sqlite3.h>
#include <stdio.h>
#include <string.h>

static void show(sqlite3_stmt *row) {
    const char *text = NULL;
    for (int column = 0; column < sqlite3_column_count(row); column++) {
        text = (const char *)sqlite3_column_text(row, column);
        fputs(text ? text : "NULL", stdout);
        fputc(' ', stdout);
    }
    fputc('\n', stdout);
    if (text && strcmp(text, "ROUND_END") == 0)
        fflush(stdout);
}

int main(void) {
    sqlite3 *database;
    char sql[8192];
    int status = sqlite3_open(":memory:", &database);
    while (status == SQLITE_OK && fgets(sql, sizeof sql, stdin)) {
        sqlite3_stmt *statement;
        if (sqlite3_prepare_v2(database, sql, -1, &statement, NULL) != SQLITE_OK)
            return 1;
        while (sqlite3_step(statement) == SQLITE_ROW)
            show(statement);
        status = sqlite3_finalize(statement);
    }
    return status;
}
