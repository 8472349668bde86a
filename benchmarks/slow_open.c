// Preloaded, this makes a folder act like a slow mount: opening a file in it takes 30 ms.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#define SLOW(name)                                                          \
  int name(const char* path, int flags, ...) {                              \
    va_list rest;                                                           \
    va_start(rest, flags);                                                  \
    const int mode = flags & O_CREAT ? va_arg(rest, int) : 0;               \
    va_end(rest);                                                           \
    if (strstr(path, "/slow-mount/")) usleep(30000);                        \
    return ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(path, flags, mode); \
  }

SLOW(open)
SLOW(open64)
