/* A library for LD_PRELOAD, which makes a process believe that the machine has 128 cores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <unistd.h>

enum { CORES = 128 };

int get_nprocs(void) { return CORES; }

int get_nprocs_conf(void) { return CORES; }

long sysconf(int name) {
  if (name == _SC_NPROCESSORS_ONLN || name == _SC_NPROCESSORS_CONF) return CORES;
  return ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))(name);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cores) {
  if (8 * size < CORES) {
    errno = EINVAL; /* the caller tries again with more room */
    return -1;
  }
  CPU_ZERO_S(size, cores);
  for (int core = 0; core < CORES; core++) CPU_SET_S(core, size, cores);
  return 0;
}
