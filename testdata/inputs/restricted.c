// Works a little, restricts itself or its surroundings as the first argument says, and works on.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) (strcmp(argv[1], name) == 0)
#define MUST(success) ((success) ? (void)0 : (perror(#success), exit(9)))
#define IF_CALL(name, verdict) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, verdict)
#define ALLOW(name) IF_CALL(name, SECCOMP_RET_ALLOW)
#define FORBID(name) IF_CALL(name, SECCOMP_RET_KILL_PROCESS)
#define CONFINE(otherwise, ...) ({                                                           \
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), __VA_ARGS__,        \
                                  BPF_STMT(BPF_RET | BPF_K, otherwise)};                     \
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};                        \
    MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));                                           \
    MUST(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter));                        \
  })

static volatile long sum;
__attribute__((noinline)) void before(void) { sum += 3; }
__attribute__((noinline)) void after(void) { sum *= 7; }

static int add_writable(struct dl_phdr_info *file, size_t size, void *total) {
  for (int i = 0; i < file->dlpi_phnum; i++)
    if (file->dlpi_phdr[i].p_type == PT_LOAD && file->dlpi_phdr[i].p_flags & PF_W)
      *(long *)total += file->dlpi_phdr[i].p_memsz;
  return 0;
}

static void fork_and_wait(void (*in_child)(void)) {
  int status;
  if (fork() == 0)
    in_child(), _exit(0);
  wait(&status);
  sum += status;
}

static int (*work)(int);
static void use_plugin(void) { sum += work(5); }

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IONBF, 0);
  before();
  if (IS("allow-list")) {
    CONFINE(SECCOMP_RET_KILL_PROCESS, ALLOW(write), ALLOW(clone), ALLOW(set_robust_list),
            ALLOW(rt_sigprocmask), ALLOW(wait4), ALLOW(exit_group));
    fork_and_wait(after);
  }
  if (IS("launch")) {
    CONFINE(SECCOMP_RET_ALLOW, FORBID(fallocate), FORBID(getcwd), FORBID(madvise), FORBID(open));
    execv(argv[2], argv + 2);
  }
  if (IS("launch-without-files")) {
    CONFINE(SECCOMP_RET_ALLOW, FORBID(openat), FORBID(open));
    execv(argv[2], argv + 2);
  }
  if (IS("launch-freely")) {
    CONFINE(SECCOMP_RET_ALLOW, FORBID(reboot));
    execv(argv[2], argv + 2);
  }
  if (IS("lock")) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){6 << 20, 6 << 20}));
    MUST(!syscall(SYS_capset, &header, none));
    MUST(!mlockall(MCL_CURRENT | MCL_FUTURE));
  }
  if (IS("roots"))
    dl_iterate_phdr(add_writable, (void *)&sum);
  if (IS("truncate"))
    MUST(!truncate(argv[2], 0));
  if (IS("fault"))
    sum += *(char *)mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
  if (IS("raise"))
    raise(SIGBUS);
  if (IS("clear")) {
    execve(argv[0], (char *[]){argv[0], "nothing", NULL}, (char *[]){NULL});
  }
  if (IS("jail")) {
    int is_root = getuid() == 0;
    MUST(is_root || !unshare(CLONE_NEWUSER));
    MUST(!chroot(argv[2]) && !chdir("/"));
    MUST(!is_root || !setuid(4321));
    execv(argv[3], (char *[]){argv[3], "nothing", NULL});
    MUST(0);
  }
#ifdef LOADS
  if (IS("retitle"))
    for (char **variable = environ; *variable; variable++) {
      char *first = *variable;
      *variable = strdup(first);
      memset(first, ' ', strlen(first));
    }
  if (IS("retitle") || IS("confine-plugin") || IS("unload")) {
    void *plugin = dlopen(argv[2], RTLD_NOW);
    MUST(work = dlsym(plugin, "work"));
    if (IS("confine-plugin"))
      CONFINE(SECCOMP_RET_ALLOW, FORBID(openat), FORBID(mmap));
    fork_and_wait(use_plugin);
    if (IS("unload"))
      dlclose(plugin), raise(SIGBUS);
  }
#endif
  after();
  printf("%ld\n", sum);
}
