/*
 * The new file is written as a draft beside its target, and renamed. With O_TMPFILE the draft has
 * no name until it is whole; otherwise, and between the link and the rename, a kill leaves it
 * behind.
 *
 * A draft's name is ".TARGET." and 16 hex digits: 8 for the host, 8 by chance. Its writer holds
 * flock() on it until after the rename, so a draft that can be locked has lost its writer.
 */
#include "rdma/tensors/replace.h"

#include "base/random.h"
#include "base/status.h"
#include "rdma/tensors/set.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define HOST_DIGITS 8
#define DRAFT_DIGITS 16
#define ABANDONED_SECONDS 3600

typedef struct {
    int directory, fd;
    char name[NAME_MAX + 1];
    char link[32]; /* its path in /proc, or "" if it has its name */
} file_draft;

static covey_status draft_name(file_draft *draft, const char *target)
{
    char host[HOST_NAME_MAX + 1] = "";
    (void)gethostname(host, HOST_NAME_MAX);
    uint64_t chance;
    COVEY_TRY(random_id(&chance));
    (void)snprintf(draft->name, sizeof draft->name, ".%.200s.%08" PRIx32 "%08" PRIx32, target,
                   (uint32_t)name_hash(host), (uint32_t)chance);
    return COVEY_OK;
}

/* ---- Drafts of killed saves ---- */

/* The digits that end a name of a draft's form; NULL for any other name. */
static const char *draft_digits(const char *name)
{
    const char *dot = strrchr(name, '.');
    bool fits = *name == '.' && dot != name && strlen(dot + 1) == DRAFT_DIGITS &&
                strspn(dot + 1, "0123456789abcdef") == DRAFT_DIGITS;
    return fits ? dot + 1 : NULL;
}

/*
 * Some mounts have no locks, or keep them on each host (NFS with `nolock`, Lustre with
 * `localflock`). There the draft of another host's rank looks unlocked while it is written, so only
 * its age can show it dead. The same goes for a draft that this user may not open.
 */
static void draft_clear(const file_draft *ours, const char *name)
{
    const char *digits = draft_digits(name), *our_digits = draft_digits(ours->name);
    if (!digits || !our_digits)
        return;
    size_t stem = (size_t)(digits - name);
    bool near = strncmp(digits, our_digits, HOST_DIGITS) == 0 ||
                (our_digits == ours->name + stem && strncmp(name, ours->name, stem) == 0);
    struct stat seen;
    if ((!near && !strstr(name, ".safetensors.")) ||
        fstatat(ours->directory, name, &seen, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(seen.st_mode))
        return;
    int fd = openat(ours->directory, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool unlocked = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) == 0;
    bool live = fd >= 0 && !unlocked && errno == EWOULDBLOCK;
    if ((near && unlocked) || (!live && time(NULL) - seen.st_mtime > ABANDONED_SECONDS))
        (void)unlinkat(ours->directory, name, 0);
    if (fd >= 0)
        close(fd);
}

static covey_status drafts_clear(const file_draft *ours)
{
    int fd = openat(ours->directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        int error = errno;
        if (fd >= 0)
            close(fd);
        return fail_errno(error, "cannot list its directory");
    }
    for (const struct dirent *entry; (entry = readdir(listing));)
        draft_clear(ours, entry->d_name);
    closedir(listing);
    return COVEY_OK;
}

/* ---- This save's draft ---- */

/* Fails only where there are no locks, which draft_clear() allows for. */
static void draft_lock(const file_draft *draft)
{
    while (flock(draft->fd, LOCK_EX) != 0 && errno == EINTR)
        continue;
}

static covey_status draft_open(file_draft *draft, const char *target, mode_t mode)
{
    draft->fd = access("/proc/self/fd", X_OK) == 0
                    ? openat(draft->directory, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, mode)
                    : -1;
    if (draft->fd >= 0) {
        (void)snprintf(draft->link, sizeof draft->link, "/proc/self/fd/%d", draft->fd);
        draft_lock(draft);
        return COVEY_OK;
    }
    for (;;) {
        draft->fd =
            openat(draft->directory, draft->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (draft->fd < 0)
            return fail_errno(errno, "cannot create a file in its directory");
        draft_lock(draft);
        /* Another save's draft_clear() may have taken it for dead before it was locked. */
        if (faccessat(draft->directory, draft->name, F_OK, 0) == 0 || errno != ENOENT)
            return COVEY_OK;
        close(draft->fd);
        COVEY_TRY(draft_name(draft, target));
    }
}

/* Writes, renames and closes it. Once fsync() has succeeded, closing has no error left to tell. */
static covey_status draft_finish(const file_draft *draft, const char *target, file_write_fn *fill,
                                 void *arg)
{
    FILE *file = fdopen(draft->fd, "w");
    if (!file) {
        close(draft->fd);
        return fail_no_memory();
    }
    covey_status status = fill(file, arg);
    if (status == COVEY_OK && (fflush(file) != 0 || fsync(draft->fd) != 0))
        status = fail_errno(errno, "cannot write the file");
    if (status == COVEY_OK &&
        ((*draft->link &&
          linkat(AT_FDCWD, draft->link, draft->directory, draft->name, AT_SYMLINK_FOLLOW) != 0) ||
         renameat(draft->directory, draft->name, draft->directory, target) != 0))
        status = fail_errno(errno, "cannot put the file in place");
    (void)fclose(file);
    return status;
}

/*
 * Gives the new file as much of the old one's owner, group and mode as this process may. The old
 * group's rights never go to another group.
 */
static void inherit_access(int fd, const struct stat *old)
{
    mode_t mode = old->st_mode & ACCESSPERMS;
    if (fchown(fd, (uid_t)-1, old->st_gid) != 0)
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    (void)fchmod(fd, mode); /* some file systems have no modes */
    (void)!fchown(fd, old->st_uid, (gid_t)-1);
}

/* Such as /dev/stdout, which belongs to the system and names no file of its own. */
static bool is_descriptor_link(int directory, const char *name)
{
    char target[sizeof "/proc/" - 1];
    return readlinkat(directory, name, target, sizeof target) == sizeof target &&
           memcmp(target, "/proc/", sizeof target) == 0;
}

static covey_status replace_in(int directory, const char *name, file_write_fn *fill, void *arg)
{
    struct stat old;
    bool exists = fstatat(directory, name, &old, 0) == 0;
    if (!exists && errno != ENOENT)
        return fail_errno(errno, "cannot look at what is there");
    if ((exists && !S_ISREG(old.st_mode)) || is_descriptor_link(directory, name))
        return fail(COVEY_INVALID, "it is not a regular file");
    file_draft draft = {.directory = directory};
    COVEY_TRY(draft_name(&draft, name));
    COVEY_TRY(drafts_clear(&draft));
    COVEY_TRY(draft_open(&draft, name, exists ? 0600 : 0666));
    if (exists)
        inherit_access(draft.fd, &old);
    covey_status status = draft_finish(&draft, name, fill, arg);
    if (status != COVEY_OK)
        (void)unlinkat(directory, draft.name, 0);
    else if (fsync(directory) != 0 && errno != EINVAL)
        return fail_errno(errno, "the file is in place, but its directory cannot be flushed");
    return status;
}

covey_status file_replace(const char *path, file_write_fn *fill, void *arg)
{
    char for_directory[PATH_MAX], for_name[PATH_MAX];
    size_t length = strlen(path);
    if (!length || length >= PATH_MAX || path[length - 1] == '/')
        return fail(COVEY_INVALID, "that is not the path of a file");
    memcpy(for_directory, path, length + 1);
    memcpy(for_name, path, length + 1);
    int directory = open(dirname(for_directory), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return fail_errno(errno, "cannot open its directory");
    covey_status status = replace_in(directory, basename(for_name), fill, arg);
    close(directory);
    return status;
}
