#include "rdma/engine/shared.h"

#include "base/status.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

/* Beyond either limit the kernel kills the process (the OOM killer, SIGXFSZ), so check first. */
static covey_status size_check(uint64_t bytes)
{
    struct sysinfo system;
    struct rlimit file;
    if (sysinfo(&system) == 0 && bytes / system.mem_unit > system.totalram + system.totalswap)
        return fail(COVEY_NO_MEMORY, "cannot allocate %" PRIu64 " bytes: this host has fewer",
                    bytes);
    if (getrlimit(RLIMIT_FSIZE, &file) == 0 && bytes > file.rlim_cur)
        return fail(COVEY_NO_MEMORY,
                    "cannot allocate %" PRIu64 " bytes of shared memory: raise `ulimit -f`", bytes);
    return COVEY_OK;
}

covey_status shared_make(const char *name, uint64_t bytes, int *fd, void **data)
{
    COVEY_TRY(size_check(bytes));
    int made = memfd_create(name, MFD_CLOEXEC);
    void *mapped = MAP_FAILED;
    if (made >= 0 && ftruncate(made, (off_t)bytes) == 0)
        mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, made, 0);
    if (mapped != MAP_FAILED) {
        *fd = made;
        *data = mapped;
        return COVEY_OK;
    }
    int error = errno;
    if (made >= 0)
        close(made);
    return fail_errno(error, "cannot allocate %" PRIu64 " bytes of shared memory", bytes);
}

covey_status shared_map(int fd, uint64_t bytes, int protection, void **data)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || (uint64_t)file.st_size < bytes) /* or a touch raises SIGBUS */
        return fail(COVEY_CORRUPT, "the peer's memory is smaller than it said");
    void *mapped = mmap(NULL, bytes, protection, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (mapped == MAP_FAILED)
        return fail_errno(errno, "cannot map the peer's memory");
    *data = mapped;
    return COVEY_OK;
}
