// Runs a file of SQL on an in-memory database and prints every row.
// A statement after the comment "-- fails" must fail, and its message is printed.
#include <stdio.h>
#include <string.h>

#include "sqlite3.h"

static int print_row(void *unused, int count, char **values, char **names) {
  for (int i = 0; i < count; i++)
    printf("%s%c", values[i] ? values[i] : "NULL", i + 1 < count ? '|' : '\n');
  return 0;
}

int main(int argc, char **argv) {
  FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
  sqlite3 *db;
  if (!file || sqlite3_open(":memory:", &db) != SQLITE_OK) {
    fputs("usage: sqlite FILE.sql\n", stderr);
    return 2;
  }
  static char statement[1 << 16];
  for (size_t used = 0; fgets(statement + used, sizeof statement - used, file);) {
    used = strlen(statement);
    if (!sqlite3_complete(statement))
      continue;
    int failed = sqlite3_exec(db, statement, print_row, NULL, NULL) != SQLITE_OK;
    if (failed)
      printf("error: %s\n", sqlite3_errmsg(db));
    if (failed != (strstr(statement, "-- fails\n") != NULL)) {
      fprintf(stderr, "unexpected result of %s", statement);
      return 1;
    }
    used = 0;
  }
  return sqlite3_close(db);
}
