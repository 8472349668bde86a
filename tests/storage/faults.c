// Preloaded, this makes the Nth call that changes a file fail, in Python and TensorStore alike.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static atomic_int calls;
static int fatal_call = -1, fault;

// `error` is 0 for a kill, EIO for one failure, or ENOSPC for a disk that stays full.
// Returns the number of calls since the last time.
int arm(int call, int error) {
  fatal_call = call, fault = error;
  return atomic_exchange(&calls, 0);
}

static int fails(int needs_room) {
  const int call = calls++;
  if (fatal_call < 0 || call < fatal_call) return 0;
  if (!fault) kill(getpid(), SIGKILL);
  if (call > fatal_call && !(fault == ENOSPC && needs_room)) return 0;
  errno = fault;
  return 1;
}

static int is_on_disk(int descriptor) {
  struct stat status;
  return descriptor > 2 && !fstat(descriptor, &status) &&
         (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode));
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, parameters, arguments, applies, needs_room) \
  type name parameters { return (applies) && fails(needs_room) ? -1 : REAL(name) arguments; }
#define WRAP_OPEN(name, parameters, ...)                                         \
  int name parameters {                                                          \
    va_list rest;                                                                \
    va_start(rest, flags);                                                       \
    const int mode = va_arg(rest, int);                                          \
    va_end(rest);                                                                \
    return flags & O_CREAT && fails(1) ? -1 : REAL(name)(__VA_ARGS__, flags, mode); \
  }

int rename(const char*, const char*);
int renameat(int, const char*, int, const char*);
int renameat2(int, const char*, int, const char*, unsigned);

WRAP_OPEN(open, (const char* path, int flags, ...), path)
WRAP_OPEN(open64, (const char* path, int flags, ...), path)
WRAP_OPEN(openat, (int at, const char* path, int flags, ...), at, path)
WRAP(ssize_t, write, (int d, const void* data, size_t n), (d, data, n), is_on_disk(d), 1)
WRAP(ssize_t, writev, (int d, const struct iovec* v, int n), (d, v, n), is_on_disk(d), 1)
WRAP(int, fsync, (int d), (d), 1, 1)
WRAP(int, mkdir, (const char* path, mode_t mode), (path, mode), 1, 1)
WRAP(int, rename, (const char* a, const char* b), (a, b), 1, 1)
WRAP(int, renameat, (int i, const char* a, int j, const char* b), (i, a, j, b), 1, 1)
WRAP(int, renameat2, (int i, const char* a, int j, const char* b, unsigned f), (i, a, j, b, f), 1, 1)
WRAP(int, unlink, (const char* path), (path), 1, 0)
WRAP(int, unlinkat, (int at, const char* path, int flags), (at, path, flags), 1, 0)
WRAP(int, rmdir, (const char* path), (path), 1, 0)
