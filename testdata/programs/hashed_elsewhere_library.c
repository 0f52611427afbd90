long hash_bytes(const unsigned char *start, long size) {
  long hash = 0;
  while (size--)
    hash = hash * 33 + *start++;
  return hash;
}
