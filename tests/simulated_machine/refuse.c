/* Preloaded, it fails every open of a /dev/nvidia* file with errno $SIM_errno_0. File modes would not stop
 * root, and only a cgroup gives EPERM. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CURRENT_FOLDER = -100 }; /* AT_FDCWD; <fcntl.h> would declare open differently */

int open64(const char *path, int flags, int mode) {
    if (!strstr(path, "/dev/nvidia")) return syscall(SYS_openat, CURRENT_FOLDER, path, flags, mode);
    errno = atoi(getenv("SIM_errno_0"));
    return -1;
}
int open(const char *path, int flags, int mode) { return open64(path, flags, mode); }
