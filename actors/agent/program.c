#include "actors/agent/program.h"

#include "actor/call.h"
#include "base/decode.h"
#include "base/settings.h"
#include "rdma/tensors/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PART_BYTES ((size_t)60 << 10) /* within the least COVEY_MESSAGE_BYTES */
#define PARTS_IN_FLIGHT 16

/* ---- The files that are kept open ---- */

static bool is_same_file(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino &&
           one->st_size == other->st_size && one->st_mtim.tv_sec == other->st_mtim.tv_sec &&
           one->st_mtim.tv_nsec == other->st_mtim.tv_nsec;
}

static covey_status file_digest(int fd, uint64_t *digest)
{
    uint8_t bytes[PART_BYTES];
    uint64_t sum = 0, size = 0;
    for (ssize_t count; (count = pread(fd, bytes, sizeof bytes, (off_t)size));
         size += (size_t)count) {
        if (count < 0)
            return fail_errno(errno, "cannot read the program");
        sum += bytes_digest(bytes, (size_t)count, size);
    }
    *digest = (sum + size) | 1;
    return COVEY_OK;
}

/* Takes over `fd`, even on failure. A file that is kept already is not read again. */
static covey_status program_keep(program_table *table, int fd, uint64_t *digest)
{
    kept_program made = {.fd = fd};
    covey_status status =
        fstat(fd, &made.about) == 0 ? COVEY_OK : fail_errno(errno, "cannot read the program");
    pthread_mutex_lock(&table->lock);
    for (kept_program *each = table->kept; each < table->kept + PROGRAMS_KEPT; each++) {
        if (each->digest && is_same_file(&each->about, &made.about))
            made.digest = each->digest;
    }
    pthread_mutex_unlock(&table->lock);
    if (status == COVEY_OK && !made.digest)
        status = file_digest(fd, &made.digest);
    if (status != COVEY_OK) {
        close(fd);
        return status;
    }
    pthread_mutex_lock(&table->lock);
    kept_program *place = table->kept; /* this program's, or else the least recently used */
    for (kept_program *each = table->kept; each < table->kept + PROGRAMS_KEPT; each++) {
        if (place->digest != made.digest &&
            (each->digest == made.digest || each->used < place->used))
            place = each;
    }
    if (place->digest)
        close(place->fd);
    made.used = ++table->uses;
    *place = made;
    pthread_mutex_unlock(&table->lock);
    *digest = made.digest;
    return COVEY_OK;
}

/* A new descriptor for the kept program; or -1 if there is none, or it has been written over. */
static int program_open(program_table *table, uint64_t digest)
{
    int fd = -1;
    pthread_mutex_lock(&table->lock);
    for (kept_program *each = table->kept; each < table->kept + PROGRAMS_KEPT; each++) {
        struct stat now;
        if (digest && each->digest == digest && fstat(each->fd, &now) == 0 &&
            is_same_file(&now, &each->about)) {
            each->used = ++table->uses;
            fd = fcntl(each->fd, F_DUPFD_CLOEXEC, 0);
        }
    }
    pthread_mutex_unlock(&table->lock);
    return fd;
}

void programs_close(program_table *table)
{
    for (kept_program *each = table->kept; each < table->kept + PROGRAMS_KEPT; each++) {
        if (each->digest)
            close(each->fd);
    }
}

/* ---- The spawner ---- */

static bool is_users_program(const char *command)
{
    char real[PATH_MAX];
    struct stat about;
    return strchr(command, '/') && realpath(command, real) && strncmp(real, "/usr/", 5) != 0 &&
           strncmp(real, "/bin/", 5) != 0 && stat(real, &about) == 0 && S_ISREG(about.st_mode);
}

covey_status program_describe(local_job *job, bool own, Wire__StartProcs *recipe)
{
    const char *policy = setting_text(SETTING_PROGRAM);
    if (strcasecmp(policy, "any") == 0 || !(own || is_users_program(recipe->command[0])))
        return COVEY_OK;
    int fd = open(own ? "/proc/self/exe" : recipe->command[0], O_RDONLY | O_CLOEXEC);
    if (fd < 0) /* one may be allowed to run a program but not to read it */
        return errno == EACCES ? COVEY_OK : fail_errno(errno, "cannot read %s", recipe->command[0]);
    recipe->send_program = strcasecmp(policy, "send") == 0;
    return program_keep(job->programs, fd, &recipe->program);
}

covey_status program_serve(covey_runtime *runtime, request *req)
{
    uint64_t space[32];
    arena memory = ARENA_ON(space);
    const Wire__ProgramPart *wanted;
    Wire__ProgramPart part = WIRE__PROGRAM_PART__INIT;
    covey_status status = decode_message(&wire__program_part__descriptor, req->content.data,
                                         req->content.length, &memory, &wanted);
    int fd = status == COVEY_OK ? program_open(runtime->job->programs, wanted->program) : -1;
    uint8_t bytes[PART_BYTES];
    ssize_t count = fd < 0 ? -1 : pread(fd, bytes, sizeof bytes, (off_t)wanted->offset);
    if (fd >= 0)
        close(fd);
    arena_clear(&memory);
    if (count < 0)
        return fail(COVEY_NOT_FOUND, "its file has been written over since the job began");
    part.data = (ProtobufCBinaryData){(size_t)count, bytes};
    message_view reply = message_view_wrap(&part.base);
    call_answer(req->call, &reply);
    return COVEY_OK;
}

/* ---- The agent ---- */

static covey_future *part_ask(local_job *job, covey_ref spawner, uint64_t program, size_t index)
{
    Wire__ProgramPart part = WIRE__PROGRAM_PART__INIT;
    part.program = program;
    part.offset = index * PART_BYTES;
    return request_call(job->runtime->root, spawner, OPERATION_PROGRAM, &part.base, 0);
}

static covey_status part_store(covey_future *asked, int fd, bool *more)
{
    COVEY_TRY(covey_wait(asked));
    const Wire__ProgramPart *part = COVEY_REPLY(asked, 0, Wire__ProgramPart, wire__program_part);
    if (!part)
        return COVEY_CORRUPT;
    *more = part->data.len == PART_BYTES;
    if (write(fd, part->data.data, part->data.len) != (ssize_t)part->data.len)
        return fail(COVEY_NO_MEMORY, "there is no room for it");
    return COVEY_OK;
}

static covey_status parts_fetch(local_job *job, covey_ref spawner, uint64_t program, int fd)
{
    covey_future *asked[PARTS_IN_FLIGHT];
    for (size_t i = 0; i < PARTS_IN_FLIGHT; i++)
        asked[i] = part_ask(job, spawner, program, i);
    covey_status status = COVEY_OK;
    bool more = true;
    for (size_t i = 0; status == COVEY_OK && more; i++) {
        covey_future **next = &asked[i % PARTS_IN_FLIGHT];
        status = part_store(*next, fd, &more);
        covey_future_release(*next);
        *next = status == COVEY_OK && more ? part_ask(job, spawner, program, i + PARTS_IN_FLIGHT)
                                           : NULL;
    }
    for (size_t i = 0; i < PARTS_IN_FLIGHT; i++)
        covey_future_release(asked[i]);
    return status;
}

/* Into memory, so that nothing is left on the host however the job ends. */
static covey_status program_fetch(local_job *job, const Wire__StartProcs *recipe, covey_ref spawner)
{
    int writable = memfd_create("covey-program", MFD_CLOEXEC);
    if (writable < 0)
        return fail_errno(errno, "cannot make room for it");
    covey_status status = parts_fetch(job, spawner, recipe->program, writable);
    char path[64]; /* the kernel runs no file that is open for writing */
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", writable);
    int fd = status == COVEY_OK ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (status == COVEY_OK && fd < 0)
        status = fail_errno(errno, "cannot keep it");
    close(writable);
    uint64_t digest;
    return status == COVEY_OK ? program_keep(job->programs, fd, &digest) : status;
}

static int executable_check(const char *path)
{
    struct stat about;
    if (stat(path, &about) != 0 || access(path, X_OK) != 0)
        return errno;
    return S_ISREG(about.st_mode) ? 0 : EACCES;
}

/* As execvp(), which could only search the agent's own PATH. Returns 0 or an errno value. */
static int path_resolve(const Wire__StartProcs *recipe, const char *search, char path[PATH_MAX])
{
    const char *command = recipe->command[0];
    search = strchr(command, '/') ? "" : search ? search : "/usr/bin:/bin";
    int error = ENOENT;
    do {
        int length = (int)strcspn(search, ":");
        bool relative = *(length ? search : command) != '/';
        (void)snprintf(path, PATH_MAX, "%s%s%.*s%s%s", relative ? recipe->directory : "",
                       relative ? "/" : "", length, search, length ? "/" : "", command);
        int found = executable_check(path);
        if (!found)
            return 0;
        error = found == EACCES ? found : error;
        search += length;
    } while (*search++);
    return error;
}

static covey_status program_refuse(const Wire__StartProcs *recipe, int error)
{
    const char *command = recipe->command[0];
    if (!error)
        return fail(COVEY_INVALID,
                    "%s is not the program that the job began with; copy that here, or use "
                    "`--send-program` (COVEY_PROGRAM=send), or allow it with COVEY_PROGRAM=any",
                    command);
    bool can_send = error == ENOENT && recipe->program;
    return fail(error == ENOENT ? COVEY_NOT_FOUND : COVEY_DENIED, "cannot run %s: %s%s", command,
                strerror(error),
                can_send ? "; copy it here, or use `--send-program` (COVEY_PROGRAM=send)" : "");
}

covey_status program_find(local_job *job, const Wire__StartProcs *recipe, covey_ref spawner,
                          const char *search, found_program *found)
{
    found->fd = -1;
    int error = path_resolve(recipe, search, found->path);
    if (!recipe->program || error == EACCES)
        return error ? program_refuse(recipe, error) : COVEY_OK;

    /* By its path if that will do, since the kernel names a process after it. */
    uint64_t digest = 0;
    int fd = error ? -1 : open(found->path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 && !error)
        return fail_errno(errno, "cannot read %s", found->path);
    if (fd >= 0)
        COVEY_TRY(program_keep(job->programs, fd, &digest));
    if (digest == recipe->program)
        return COVEY_OK;

    found->fd = program_open(job->programs, recipe->program);
    if (found->fd < 0 && recipe->send_program) {
        covey_status status = program_fetch(job, recipe, spawner);
        if (status != COVEY_OK)
            return fail(status, "cannot fetch %s: %s", recipe->command[0], error_for(status));
        found->fd = program_open(job->programs, recipe->program);
    }
    if (found->fd < 0)
        return program_refuse(recipe, error);
    (void)snprintf(found->path, sizeof found->path, "/proc/%d/fd/%d", getpid(), found->fd);
    return COVEY_OK;
}
