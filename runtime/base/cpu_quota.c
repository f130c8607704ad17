#include "base/cpu_quota.h"

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A missing file reads as empty. */
static char *file_read(const char *directory, const char *name, char *text, size_t room)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, room - 1);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

/* Version 2 has "QUOTA PERIOD" in one file, and version 1 a file each. "max" and -1 mean none. */
static unsigned group_quota(const char *group, bool version_2)
{
    char text[64], *rest;
    file_read(group, version_2 ? "cpu.max" : "cpu.cfs_quota_us", text, sizeof text);
    long long quota = strtoll(text, &rest, 10);
    if (quota <= 0)
        return UINT_MAX;
    if (!version_2)
        rest = file_read(group, "cpu.cfs_period_us", text, sizeof text);
    long long period = strtoll(rest, NULL, 10);
    return period > 0 && quota / period < UINT_MAX ? (unsigned)((quota - 1) / period + 1)
                                                   : UINT_MAX;
}

/*
 * Walks from the group up to the mount point. A container has its own group mounted there. Without
 * a cgroup namespace `name` is still the host's name for it, so then only the last step finds
 * files.
 */
static unsigned ancestors_quota(const char *root, const char *name, bool version_2)
{
    unsigned least = UINT_MAX;
    if (strncmp(name, "/..", 3) == 0) /* outside its namespace, where we can see no ancestor */
        return least;
    if (strcmp(name, "/") == 0) /* or the mount point would be read twice */
        name = "";
    for (const char *end = name + strlen(name); end; end = memrchr(name, '/', end - name)) {
        char group[PATH_MAX];
        (void)snprintf(group, sizeof group, "%s/sys/fs/cgroup%s%.*s", root, version_2 ? "" : "/cpu",
                       (int)(end - name), name);
        unsigned quota = group_quota(group, version_2);
        least = quota < least ? quota : least;
    }
    return least;
}

static bool names_cpu(char *controllers)
{
    for (const char *each; (each = strsep(&controllers, ","));) {
        if (strcmp(each, "cpu") == 0)
            return true;
    }
    return false;
}

unsigned cpu_quota(const char *root)
{
    char text[8192], *lines = file_read(root, "proc/self/cgroup", text, sizeof text);
    unsigned least = UINT_MAX;
    /* Each line is "ID:CONTROLLERS:NAME", and that of version 2 lists no controller. */
    for (char *line; (line = strsep(&lines, "\n"));) {
        (void)strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line || (*controllers && !names_cpu(controllers)))
            continue;
        unsigned quota = ancestors_quota(root, line, !*controllers);
        least = quota < least ? quota : least;
    }
    return least;
}
