#include "actors/inspect/record.h"

#include "base/array.h"
#include "base/decode.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"
#include "wire/inspect.pb-c.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define RECORD_MOST_BYTES 512

struct job_record {
    int directory, file;
    char name[48];
};

/*
 * Not under XDG_RUNTIME_DIR or TMPDIR: a batch job and a later login must agree on the place, and
 * the first of those is emptied at logout.
 */
static covey_status directory_open(bool create, int *fd)
{
    char path[PATH_MAX];
    const char *chosen = setting_text(SETTING_JOBS_DIR);
    if (*chosen)
        (void)snprintf(path, sizeof path, "%s", chosen);
    else
        (void)snprintf(path, sizeof path, "/tmp/covey-%u", geteuid());
    if (create && mkdir(path, 0700) != 0 && errno != EEXIST)
        return fail_errno(errno, "cannot make %s", path);
    int opened = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (opened < 0 && errno == ENOENT)
        return fail(COVEY_NOT_FOUND, "there is no %s", path);
    if (opened < 0)
        return fail_errno(errno, "cannot open %s", path);
    struct stat about;
    if (fstat(opened, &about) != 0 || about.st_uid != geteuid() || (about.st_mode & 022)) {
        close(opened);
        return fail(COVEY_DENIED, "others can write to %s; set COVEY_JOBS_DIR to a place of yours",
                    path);
    }
    *fd = opened;
    return COVEY_OK;
}

/* The file gets its name only once it is locked and whole, or a reader would delete it as stale. */
static covey_status record_write(job_record *record, const shared_secret *secret,
                                 covey_ref controller)
{
    char program[sizeof((running_job *)NULL)->program], temporary[sizeof record->name + 1];
    (void)snprintf(program, sizeof program, "%s", program_invocation_short_name);
    (void)snprintf(record->name, sizeof record->name, "%d-%016" PRIx64 ".job", getpid(),
                   controller.process);
    (void)snprintf(temporary, sizeof temporary, "%s~", record->name);

    Covey__Ref ref = COVEY__REF__INIT;
    covey_ref_to_message(controller, &ref);
    Wire__JobRecord content = WIRE__JOB_RECORD__INIT;
    content.secret = (ProtobufCBinaryData){sizeof secret->bytes, (uint8_t *)secret->bytes};
    content.controller = &ref;
    content.program = program;
    content.started = time(NULL);
    uint8_t bytes[RECORD_MOST_BYTES];
    size_t length = wire__job_record__pack(&content, bytes);

    struct rlimit file_size; /* a write past it would raise SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && length > file_size.rlim_cur)
        return fail(COVEY_LIMIT, "cannot write the job's record: raise `ulimit -f`");
    COVEY_TRY(directory_open(true, &record->directory));
    record->file =
        openat(record->directory, temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (record->file >= 0 && lockf(record->file, F_TLOCK, 0) == 0 &&
        write(record->file, bytes, length) == (ssize_t)length &&
        renameat(record->directory, temporary, record->directory, record->name) == 0)
        return COVEY_OK;
    covey_status status = fail_errno(errno, "cannot write the job's record");
    (void)unlinkat(record->directory, temporary, 0);
    return status;
}

job_record *job_record_create(const shared_secret *secret, covey_ref controller)
{
    running_job *others;
    size_t count;
    (void)job_records_list(&others, &count); /* deletes the records of killed jobs */
    free(others);

    job_record *made = malloc(sizeof *made);
    if (made)
        *made = (job_record){.directory = -1, .file = -1};
    if ((made ? record_write(made, secret, controller) : fail_no_memory()) != COVEY_OK) {
        log_write(COVEY_LOG_INFO, "`covey ps` will not find this job: %s", covey_error());
        job_record_remove(made);
        made = NULL;
    }
    return made;
}

void job_record_remove(job_record *record)
{
    if (!record)
        return;
    if (record->file >= 0) {
        (void)unlinkat(record->directory, record->name, 0);
        close(record->file);
    }
    if (record->directory >= 0)
        close(record->directory);
    free(record);
}

static bool record_decode(int file, running_job *job)
{
    uint8_t bytes[RECORD_MOST_BYTES];
    ssize_t length = read(file, bytes, sizeof bytes);
    arena memory = {0};
    Wire__JobRecord *content;
    bool whole = length > 0 &&
                 decode_message(&wire__job_record__descriptor, bytes, (size_t)length, &memory,
                                &content) == COVEY_OK &&
                 content->secret.len == SECRET_BYTES;
    if (whole) {
        memcpy(job->secret.bytes, content->secret.data, SECRET_BYTES);
        job->controller = covey_ref_from_message(content->controller);
        job->started = content->started;
        (void)snprintf(job->program, sizeof job->program, "%s", content->program);
    }
    arena_clear(&memory);
    return whole;
}

/* Skips this process's own record, since closing any descriptor of a file drops our lock on it. */
static bool record_read(int directory, const char *name, running_job *job)
{
    const char *suffix = strrchr(name, '.');
    if (!suffix || strcmp(suffix, ".job") != 0 || strtol(name, NULL, 10) == getpid())
        return false;
    int file = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return false;
    struct flock lock = {.l_type = F_RDLCK};
    bool known = record_decode(file, job) && fcntl(file, F_GETLK, &lock) == 0;
    close(file);
    if (known && lock.l_type == F_UNLCK)
        (void)unlinkat(directory, name, 0);
    job->pid = lock.l_pid > 0 ? lock.l_pid : 0;
    return known && lock.l_type != F_UNLCK;
}

static int by_start(const void *left, const void *right)
{
    const running_job *a = left, *b = right;
    return a->started != b->started ? (a->started > b->started ? 1 : -1) : a->pid - b->pid;
}

covey_status job_records_list(running_job **jobs, size_t *count)
{
    *jobs = NULL;
    *count = 0;
    int fd;
    covey_status status = directory_open(false, &fd);
    if (status != COVEY_OK)
        return status == COVEY_NOT_FOUND ? COVEY_OK : status;
    DIR *directory = fdopendir(fd);
    if (!directory) {
        close(fd);
        return fail_no_memory();
    }
    ARRAY(running_job) found = {0};
    for (struct dirent *entry; status == COVEY_OK && (entry = readdir(directory));) {
        running_job job = {0};
        if (record_read(fd, entry->d_name, &job))
            status = ARRAY_ADD(&found, job);
    }
    closedir(directory);
    if (found.count)
        qsort(found.items, found.count, sizeof *found.items, by_start);
    *jobs = found.items;
    *count = found.count;
    return status;
}
