// Compresses and restores installed files. Each line of the workload is
//   LEVEL FRAME-KILOBYTES TOTAL-KILOBYTES PATTERN
// and joins the files that match the pattern, up to the total, then cuts them into frames.
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "zstd.h"

static void fail(const char *what, const char *why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static size_t checked(size_t result) {
  if (ZSTD_isError(result))
    fail("zstd", ZSTD_getErrorName(result));
  return result;
}

static size_t gather(const char *pattern, char *data, size_t limit) {
  glob_t found;
  size_t size = 0;
  if (glob(pattern, 0, NULL, &found))
    fail(pattern, "no file matches");
  for (size_t i = 0; i < found.gl_pathc && size < limit; i++) {
    FILE *file = fopen(found.gl_pathv[i], "rb");
    if (!file)
      fail(found.gl_pathv[i], "cannot be read");
    size += fread(data + size, 1, limit - size, file);
    fclose(file);
  }
  globfree(&found);
  return size;
}

int main(int argc, char **argv) {
  FILE *workload = argc == 2 ? fopen(argv[1], "r") : NULL;
  if (!workload)
    fail("usage", "zstd FILE.jobs");
  ZSTD_CCtx *packer = ZSTD_createCCtx();
  ZSTD_DCtx *unpacker = ZSTD_createDCtx();
  checked(ZSTD_CCtx_setParameter(packer, ZSTD_c_checksumFlag, 1));
  for (char line[512], pattern[512]; fgets(line, sizeof line, workload);) {
    int level;
    size_t frame, total;
    if (line[0] == '#')
      continue;
    if (sscanf(line, "%d %zu %zu %511s", &level, &frame, &total, pattern) != 4 || !frame)
      fail("bad line", line);
    frame *= 1024;
    size_t bound = ZSTD_compressBound(frame), packed_total = 0;
    char *data = malloc(total * 1024), *packed = malloc(bound), *restored = malloc(frame);
    size_t size = gather(pattern, data, total * 1024);
    checked(ZSTD_CCtx_setParameter(packer, ZSTD_c_compressionLevel, level));
    for (size_t at = 0; at < size; at += frame) {
      size_t length = size - at < frame ? size - at : frame;
      size_t packed_size = checked(ZSTD_compress2(packer, packed, bound, data + at, length));
      if (checked(ZSTD_decompressDCtx(unpacker, restored, frame, packed, packed_size)) != length ||
          memcmp(restored, data + at, length))
        fail(pattern, "came back changed");
      packed_total += packed_size;
    }
    printf("level %d, %s: %zu to %zu bytes\n", level, pattern, size, packed_total);
    free(data), free(packed), free(restored);
  }
  return 0;
}
