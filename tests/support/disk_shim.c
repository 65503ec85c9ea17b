/* LD_PRELOAD shim for a test subprocess. Calls a hook before each system call that modifies a
   path under one directory, and fails the call if the hook returns an errno. See disk.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef int (*Hook)(const char *operation, const char *path, long offset, long size);
static Hook hook;
static char directory[PATH_MAX];

void install_hook(const char *path, Hook new_hook) {
    hook = NULL;
    snprintf(directory, sizeof directory, "%s", path);
    hook = new_hook;
}

/* Set and return the errno to inject, or return 0. */
static int check_path(const char *operation, const char *path, long offset, long size) {
    if (!hook || strncmp(path, directory, strlen(directory))) return 0;
    int error = hook(operation, path, offset, size);
    if (error) errno = error;
    return error;
}

/* check_path for a file descriptor. A negative offset means the current file position. */
static int check_fd(const char *operation, int fd, long offset, long size) {
    char link[40], path[PATH_MAX] = "";
    if (!hook) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || path[0] != '/') return 0;
    return check_path(operation, path, offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset, size);
}

#define INTERPOSE(type, name, parameters, arguments, injected_error) \
    type name parameters { \
        static type(*original) parameters; \
        if (!original) original = dlsym(RTLD_NEXT, #name); \
        return injected_error ? -1 : original arguments; \
    }

INTERPOSE(ssize_t, write, (int fd, const void *data, size_t size), (fd, data, size),
          check_fd("write", fd, -1, size))
INTERPOSE(ssize_t, pwrite, (int fd, const void *data, size_t size, off_t offset),
          (fd, data, size, offset), check_fd("write", fd, offset, size))
INTERPOSE(ssize_t, pwrite64, (int fd, const void *data, size_t size, off64_t offset),
          (fd, data, size, offset), check_fd("write", fd, offset, size))
INTERPOSE(int, fsync, (int fd), (fd), check_fd("sync", fd, 0, 0))
INTERPOSE(int, fdatasync, (int fd), (fd), check_fd("sync", fd, 0, 0))
INTERPOSE(int, rename, (const char *source, const char *target), (source, target),
          check_path("rename", target, 0, 0))
INTERPOSE(int, mkdir, (const char *path, mode_t mode), (path, mode),
          check_path("mkdir", path, 0, 0))
