#include "launcher/support/log_directory.h"

#include "base/status.h"
#include "launcher/support/cli.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME_BYTES 96 /* for "run-K/rank-LABEL.log" */

covey_status directory_make(const char *path)
{
    char part[PATH_MAX];
    size_t length = strlen(path);
    if (length >= PATH_MAX - NAME_BYTES)
        return fail_errno(ENAMETOOLONG, "cannot write in the directory %.200s", path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        snprintf(part, sizeof part, "%.*s", (int)end, path);
        if (mkdir(part, 0777) != 0 && errno != EEXIST)
            return fail_errno(errno, "cannot make the directory %s", part);
    }
    snprintf(part, sizeof part, "%s/.", path);
    if (!length || access(part, W_OK) != 0)
        return fail_errno(length ? errno : ENOENT, "cannot write in the directory \"%s\"", path);
    return COVEY_OK;
}

/* If `name` starts with "run-K", gives K and what follows. Otherwise 0. */
static unsigned long run_number(const char *name, const char **rest)
{
    size_t digits = strncmp(name, "run-", 4) == 0 ? strspn(name + 4, "0123456789") : 0;
    *rest = digits ? name + 4 + digits : name;
    return digits && digits < 10 ? strtoul(name + 4, NULL, 10) : 0;
}

/* Such as rank-3.log and rank-1.3.log. */
static bool is_log_name(const char *name)
{
    int end = 0;
    (void)sscanf(name, "rank-%*[0-9].log%n", &end);
    if (!end)
        (void)sscanf(name, "rank-%*[0-9].%*[0-9].log%n", &end);
    return end && !name[end] && end < NAME_BYTES / 2;
}

static bool is_our_link(int directory, const char *name)
{
    char target[NAME_BYTES] = "";
    const char *rest;
    return readlinkat(directory, name, target, sizeof target - 1) > 0 &&
           run_number(target, &rest) && *rest == '/' && strcmp(rest + 1, name) == 0;
}

/* Moves `run` on to the next number that nobody else has. */
static covey_status run_claim(log_directory *logs)
{
    for (char path[PATH_MAX];;) {
        logs->run++;
        log_directory_file(logs, "", path);
        if (mkdir(path, 0777) == 0)
            return COVEY_OK;
        if (errno != EEXIST)
            return fail_errno(errno, "cannot make the directory %s", path);
    }
}

/* Plain files with the logs' names, which Covey 0.1 wrote, are kept as a run of their own. */
static covey_status plain_logs_keep(log_directory *logs, DIR *listing)
{
    bool claimed = false;
    rewinddir(listing);
    for (struct dirent *entry; (entry = readdir(listing));) {
        struct stat about;
        if (!is_log_name(entry->d_name) ||
            fstatat(dirfd(listing), entry->d_name, &about, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(about.st_mode))
            continue;
        if (!claimed)
            COVEY_TRY(run_claim(logs));
        claimed = true;
        char kept[NAME_BYTES];
        snprintf(kept, sizeof kept, "run-%lu/%.48s", logs->run, entry->d_name);
        if (renameat(dirfd(listing), entry->d_name, dirfd(listing), kept) != 0 && errno != ENOENT)
            return fail_errno(errno, "cannot move %s/%s aside", logs->path, entry->d_name);
    }
    return COVEY_OK;
}

static covey_status run_begin(log_directory *logs, DIR *listing)
{
    for (struct dirent *entry; (entry = readdir(listing));) {
        const char *rest;
        unsigned long run = run_number(entry->d_name, &rest);
        logs->run = !*rest && run > logs->run ? run : logs->run;
    }
    COVEY_TRY(plain_logs_keep(logs, listing));
    COVEY_TRY(run_claim(logs));
    rewinddir(listing);
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (is_log_name(entry->d_name) && is_our_link(dirfd(listing), entry->d_name) &&
            unlinkat(dirfd(listing), entry->d_name, 0) != 0 && errno != ENOENT)
            return fail_errno(errno, "cannot remove the link %s/%s", logs->path, entry->d_name);
    }
    return COVEY_OK;
}

covey_status log_directory_open(log_directory *logs, const char *path)
{
    COVEY_TRY(directory_make(path));
    DIR *listing = opendir(path);
    if (!listing)
        return fail_errno(errno, "cannot list the directory %s", path);
    log_directory opened = {.path = path};
    covey_status status = run_begin(&opened, listing);
    closedir(listing);
    if (status == COVEY_OK)
        *logs = opened;
    return status;
}

void log_directory_file(const log_directory *logs, const char *label, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, *label ? "%s/run-%lu/rank-%.31s.log" : "%s/run-%lu", logs->path,
             logs->run, label);
}

void log_directory_link(log_directory *logs, const char *label)
{
    char file[PATH_MAX], next_run[PATH_MAX];
    log_directory_file(&(log_directory){.path = logs->path, .run = logs->run + 1}, "", next_run);
    if (access(next_run, F_OK) == 0)
        return;
    log_directory_file(logs, label, file);
    const char *target = file + strlen(logs->path) + 1, *name = strrchr(file, '/') + 1;
    int directory = open(logs->path, O_PATH | O_CLOEXEC);
    if (is_our_link(directory, name)) /* an earlier run made it while this one began */
        (void)unlinkat(directory, name, 0);
    if (symlinkat(target, directory, name) != 0 && !logs->links_failed) {
        logs->links_failed = true;
        complain("cannot make the link %s/%s (%s); the log is %s", logs->path, name,
                 strerror(errno), file);
    }
    if (directory >= 0)
        close(directory);
}
