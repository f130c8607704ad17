#include "launcher/support/output.h"

#include "actors/agent/output.h"
#include "base/status.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static covey_status directory_make(const char *directory)
{
    char path[PATH_MAX];
    size_t length = strlen(directory);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && directory[end] != '/')
            continue;
        snprintf(path, sizeof path, "%.*s", (int)end, directory);
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return fail_errno(errno, "cannot make the directory %s", path);
    }
    snprintf(path, sizeof path, "%s/.", directory);
    if (!length || access(path, W_OK) != 0)
        return fail_errno(length ? errno : ENOENT, "cannot write in the directory \"%s\"",
                          directory);
    return COVEY_OK;
}

covey_status sink_open(output_sink *sink, const char *directory)
{
    *sink = (output_sink){.directory = directory};
    if (!directory)
        return COVEY_OK;
    COVEY_TRY(directory_make(directory));
    sink->begun = json_object();
    return sink->begun ? COVEY_OK : fail_no_memory();
}

static covey_status write_labelled(const char *label, FILE *stream, const char *text, size_t length)
{
    char prefix[64];
    snprintf(prefix, sizeof prefix, "%s[%.32s]%s ", paint(stream, DIM), label,
             paint(stream, PLAIN));
    int error = output_write(fileno(stream), prefix, text, length);
    if (error == EPIPE)
        kill(getpid(), SIGPIPE); /* this thread blocks it, and `| head` should end the job */
    return error ? fail_errno(error, "cannot write the ranks' output") : COVEY_OK;
}

/* Opened for each write, since a job can have more ranks than a process has descriptors. */
static covey_status write_file(output_sink *sink, const char *label, const char *text,
                               size_t length)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/rank-%s.log", sink->directory, label) >= PATH_MAX)
        return fail_errno(ENAMETOOLONG, "cannot write in %s", sink->directory);
    for (char *at = path + strlen(sink->directory) + 1; (at = strpbrk(at, "/ "));)
        *at = '-';
    bool begun = json_object_get(sink->begun, label);
    if (!begun && json_object_set_new_nocheck(sink->begun, label, json_true()) != 0)
        return fail_no_memory();
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (begun ? O_APPEND : O_TRUNC), 0666);
    int error = fd < 0 ? errno : output_write(fd, NULL, text, length);
    if (fd >= 0 && close(fd) != 0 && !error)
        error = errno;
    return error ? fail_errno(error, "cannot write %s", path) : COVEY_OK;
}

void sink_write(output_sink *sink, const char *label, int stream, const char *text, size_t length)
{
    covey_status status =
        sink->directory
            ? write_file(sink, label, text, length)
            : write_labelled(label, stream == STDERR_FILENO ? stderr : stdout, text, length);
    if (status != COVEY_OK && !sink->failed)
        complain("%s", covey_error());
    sink->failed |= status != COVEY_OK;
}

void sink_close(output_sink *sink)
{
    json_decref(sink->begun);
}
