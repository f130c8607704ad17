#include "tests/fuzz/target.h"

#include "rdma/transfer/tags.h"

#include <covey/log.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *scratch;

static void log_nowhere(void *arg, covey_log_level level, const char *message)
{
    (void)arg, (void)level, (void)message;
}

void fuzz_prepare(const char *directory)
{
    scratch = directory;
    covey_log_set(log_nowhere, NULL);
    setenv("COVEY_JOBS_DIR", directory, true);
    setenv("COVEY_ADDRESS", "127.0.0.1", true);
    setenv("COVEY_PROGRESS", "off", true);
    setenv("COVEY_SPIN", "0", true);
    setenv("COVEY_LEASE", "1h", true);
    setenv("COVEY_STOP_TIMEOUT", "1ms", true); /* an input may name peers that never answer */
}

const char *scratch_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch, name);
    return path;
}

const char *scratch_write(const char *name, const void *bytes, size_t size)
{
    const char *path = scratch_path(name);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    expect(fd >= 0 && write(fd, bytes, size) == (ssize_t)size);
    close(fd);
    return path;
}

uint64_t some_tag_of(covey_transport *transport)
{
    transport_lock(transport);
    const map_entry *first = map_next(&transport->tags->queues, NULL);
    uint64_t tag = first ? first->key : 0;
    transport_unlock(transport);
    return tag;
}

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: false: %s\nthe last error: %s\n", file, line, condition, covey_error());
    abort();
}

bool taken(covey_status status)
{
    expect(status == COVEY_OK || *covey_error());
    return status == COVEY_OK;
}
