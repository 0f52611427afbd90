// Finds its notes in the way that a macro names, and says whether they are whole.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <string.h>

#define HIDDEN __attribute__((visibility("hidden")))

struct note {
  Elf64_Nhdr header;
  char owner[4];
  int first_word;
};

// The link defines this as the address of the build id's note.
extern const struct note id_note HIDDEN;
extern const Elf64_Ehdr __ehdr_start HIDDEN;

static const char greeting[] __attribute__((used)) = "reached from the note";

#ifdef OWN_NOTE
__asm__(".pushsection .note.greeting, \"a\", @note\n"
        ".p2align 2\n"
        ".int 4, 4, 7\n"
        ".ascii \"Own\\0\"\n"
        ".int greeting - .\n"
        ".popsection");
#endif

static void show(const struct note *note) {
  if (strcmp(note->owner, "Own") == 0)
    puts((const char *)&note->first_word + note->first_word);
  else if (note->header.n_type == NT_GNU_BUILD_ID)
    printf("an id of %u bytes by %.3s\n", note->header.n_descsz, note->owner);
}

static void show_all(const Elf64_Phdr *headers, int count, Elf64_Addr bias) {
  for (const Elf64_Phdr *it = headers; it != headers + count; it++)
    for (size_t at = 0; it->p_type == PT_NOTE && at < it->p_filesz;) {
      const struct note *note = (const void *)(bias + it->p_vaddr + at);
      show(note);
      at += 16 + (note->header.n_descsz + 3) / 4 * 4;
    }
}

static int show_if_ours(struct dl_phdr_info *file, size_t size, void *unused) {
  for (int i = 0; i < file->dlpi_phnum; i++) {
    const Elf64_Phdr *it = &file->dlpi_phdr[i];
    if (it->p_type == PT_LOAD && (Elf64_Addr)greeting - file->dlpi_addr - it->p_vaddr < it->p_memsz)
      show_all(file->dlpi_phdr, file->dlpi_phnum, file->dlpi_addr);
  }
  return 0;
}

int main(void) {
#if THROUGH_HEADERS
  dl_iterate_phdr(show_if_ours, 0);
#elif BY_ADDRESS
  const struct note *volatile note = &id_note;
  show(note);
#elif BY_LOAD
  printf("type %u\n", id_note.header.n_type);
#elif BY_POINTER
  static const struct note *volatile pointer = &id_note;
  show(pointer);
#elif BY_DISTANCE
  extern const int distance HIDDEN;
  __asm__(".pushsection .rodata\n.p2align 2\ndistance: .int id_note - .\n.popsection");
  const char *volatile from = (const char *)&distance;
  show((const void *)(from + distance));
#elif FROM_FILE_HEADER
  const Elf64_Ehdr *volatile file = &__ehdr_start;
  const Elf64_Phdr *headers = (const void *)((const char *)file + file->e_phoff), *load = headers;
  while (load->p_type != PT_LOAD)
    load++;
  show_all(headers, file->e_phnum, (Elf64_Addr)file - load->p_vaddr);
#endif
}
