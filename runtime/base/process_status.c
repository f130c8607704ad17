#include "base/process_status.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* `name` starts with a newline. The text of a field that is missing reads as 0. */
static const char *field_find(const char *text, const char *name)
{
    const char *line = strstr(text, name);
    return line ? line + strlen(name) : "";
}

bool process_status_read(pid_t pid, process_status *status)
{
    char path[32] = "/proc/self/status", text[8192];
    if (pid)
        (void)snprintf(path, sizeof path, "/proc/%d/status", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    if (length <= 0)
        return false;
    text[length] = '\0';
    *status = (process_status){.state = *field_find(text, "\nState:\t"),
                               .parent = (pid_t)strtol(field_find(text, "\nPPid:"), NULL, 10),
                               .umask = (uint32_t)strtoul(field_find(text, "\nUmask:"), NULL, 8),
                               .taken = strtoull(field_find(text, "\nSigCgt:"), NULL, 16) |
                                        strtoull(field_find(text, "\nSigBlk:"), NULL, 16)};
    /* Some sandboxes leave these lines out. A signal is then sent, as if nothing were known. */
    if (!*field_find(text, "\nSigCgt:"))
        status->taken = UINT64_MAX;
    if (!*field_find(text, "\nUmask:"))
        status->umask = 022;
    return true;
}

bool process_takes_signal(pid_t pid, int signal)
{
    process_status status;
    return process_status_read(pid, &status) && status.taken >> (signal - 1) & 1;
}

bool processes_visit(void (*visit)(pid_t pid, void *arg), void *arg)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return false;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0)
            visit(pid, arg);
    }
    closedir(processes);
    return true;
}
