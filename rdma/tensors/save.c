/* Writing a set as a safetensors file, all or nothing. */
#include "base/random.h"
#include "base/status.h"
#include "rdma/tensors/checkpoint.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/values.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

typedef struct {
    const covey_tensors *tensors;
    const covey_block **blocks; /* in the file's order */
    char *header;               /* padded, and after its length */
    size_t header_bytes;
} file_contents;

/* ---- The header ---- */

/* Wider elements come first, so that every tensor is aligned in a mapped file. */
static int file_order(const void *first_block, const void *second_block)
{
    const covey_block *first = *(const covey_block *const *)first_block;
    const covey_block *second = *(const covey_block *const *)second_block;
    int wider =
        (int)covey_dtype_bits(second->layout.dtype) - (int)covey_dtype_bits(first->layout.dtype);
    return wider ? wider : strcmp(first->name, second->name);
}

/* Takes `value`. Jansson refuses text that is not UTF-8, as the format does. */
static covey_status add_member(json_t *object, const char *kind, const char *key, json_t *value)
{
    if (json_object_get(object, key)) {
        json_decref(value);
        return fail(COVEY_INVALID, "a file cannot hold the %s \"%s\" twice", kind, NAME_TEXT(key));
    }
    if (json_object_set_new(object, key, value) == 0)
        return COVEY_OK;
    if (errno == ENOMEM)
        return fail_no_memory();
    return fail(COVEY_INVALID, "the %s \"%s\" is not UTF-8", kind, NAME_TEXT(key));
}

static covey_status add_metadata(json_t *header, const char *const *metadata)
{
    if (!*metadata)
        return COVEY_OK;
    json_t *object = json_object();
    if (json_object_set_new(header, METADATA_KEY, object) != 0)
        return fail_no_memory();
    for (; *metadata; metadata += 2)
        COVEY_TRY(add_member(object, "metadata", metadata[0], json_string(metadata[1])));
    if (json_object_size(object) > METADATA_MOST)
        return fail(COVEY_LIMIT, "a file has at most %d metadata entries", METADATA_MOST);
    return COVEY_OK;
}

static covey_status add_tensor(json_t *header, const covey_block *block, uint64_t *offset)
{
    if (strcmp(block->name, METADATA_KEY) == 0)
        return fail(COVEY_INVALID, "the format keeps the name " METADATA_KEY " for itself");
    json_t *shape = json_array();
    int failed = 0;
    for (uint32_t i = 0; i < block->layout.dims; i++)
        failed |= json_array_append_new(shape, json_integer(block->layout.shape[i]));
    json_int_t begin = (json_int_t)*offset, end = (json_int_t)(*offset += block_bytes(block));
    json_t *entry = json_pack("{sssos[II]}", "dtype", covey_dtype_name(block->layout.dtype),
                              "shape", shape, "data_offsets", begin, end);
    if (failed || !entry) {
        json_decref(entry);
        return fail_no_memory();
    }
    return add_member(header, "tensor name", block->name, entry);
}

/* json_dumps() would not notice every failure to grow its buffer. */
static covey_status encode_header(const json_t *header, file_contents *contents)
{
    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT), padded = (length + 7) / 8 * 8;
    if (padded > HEADER_MOST_BYTES)
        return fail(COVEY_LIMIT, "a header has at most %d bytes", HEADER_MOST_BYTES);
    uint64_t prefix = htole64(padded);
    contents->header_bytes = sizeof prefix + padded;
    if (!length || !(contents->header = malloc(contents->header_bytes)))
        return fail_no_memory();
    memcpy(contents->header, &prefix, sizeof prefix);
    char *text = memset(contents->header + sizeof prefix, ' ', padded);
    return json_dumpb(header, text, length, JSON_COMPACT) == length ? COVEY_OK : fail_no_memory();
}

static covey_status make_header(file_contents *contents)
{
    const covey_tensors *tensors = contents->tensors;
    for (size_t i = 0; i < tensors->count; i++)
        contents->blocks[i] = &tensors->blocks[i];
    qsort(contents->blocks, tensors->count, sizeof *contents->blocks, file_order);
    errno = 0; /* Jansson's only way to tell bad text from a lack of memory */
    json_t *header = json_object();
    covey_status status = header ? add_metadata(header, tensors->metadata) : fail_no_memory();
    uint64_t offset = 0;
    for (size_t i = 0; i < tensors->count && status == COVEY_OK; i++)
        status = add_tensor(header, contents->blocks[i], &offset);
    if (status == COVEY_OK)
        status = encode_header(header, contents);
    json_decref(header);
    return status;
}

/* ---- The file ---- */

static covey_status put(FILE *file, const void *bytes, size_t length)
{
    return fwrite(bytes, 1, length, file) == length ? COVEY_OK
                                                    : fail_errno(errno, "cannot write the file");
}

static covey_status write_row(value_stream *stream, void *row, uint64_t bytes, uint64_t offset)
{
    (void)offset;
    return put(stream->arg, row, bytes);
}

static covey_status write_contents(FILE *file, const file_contents *contents)
{
    COVEY_TRY(put(file, contents->header, contents->header_bytes));
    value_stream stream = {.row = write_row, .arg = file};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < contents->tensors->count && status == COVEY_OK; i++) {
        placement packed = packed_alone(contents->blocks[i]);
        status = values_pass(&stream, contents->blocks[i], &packed);
    }
    values_close(&stream);
    if (status == COVEY_OK && (fflush(file) != 0 || fsync(fileno(file)) != 0))
        return fail_errno(errno, "cannot write the file");
    return status;
}

/* The new file. Where it can, it has no name until it is whole, so a kill leaves nothing behind. */
typedef struct {
    int directory, fd;
    char name[NAME_MAX + 1];
    char link[32]; /* its path in /proc, or "" if it has its name */
} draft;

static covey_status draft_open(draft *made, mode_t mode)
{
    made->fd = access("/proc/self/fd", X_OK) == 0
                   ? openat(made->directory, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, mode)
                   : -1;
    if (made->fd >= 0)
        (void)snprintf(made->link, sizeof made->link, "/proc/self/fd/%d", made->fd);
    else
        made->fd =
            openat(made->directory, made->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return made->fd >= 0 ? COVEY_OK : fail_errno(errno, "cannot create a file in its directory");
}

/* Writes, names and closes it. */
static covey_status draft_write(const draft *made, const file_contents *contents)
{
    FILE *file = fdopen(made->fd, "w");
    if (!file) {
        close(made->fd);
        return fail_no_memory();
    }
    covey_status status = write_contents(file, contents);
    if (status == COVEY_OK && *made->link &&
        linkat(AT_FDCWD, made->link, made->directory, made->name, AT_SYMLINK_FOLLOW) != 0)
        status = fail_errno(errno, "cannot put the file in place");
    if (fclose(file) != 0 && status == COVEY_OK)
        return fail_errno(errno, "cannot write the file");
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

static covey_status replace_in(int directory, const char *name, const file_contents *contents)
{
    struct stat old;
    bool exists = fstatat(directory, name, &old, 0) == 0;
    if (!exists && errno != ENOENT)
        return fail_errno(errno, "cannot look at what is there");
    if ((exists && !S_ISREG(old.st_mode)) || is_descriptor_link(directory, name))
        return fail(COVEY_INVALID, "it is not a regular file");
    uint64_t chance;
    COVEY_TRY(random_id(&chance));
    draft made = {.directory = directory};
    (void)snprintf(made.name, sizeof made.name, ".%.200s.%016" PRIx64, name, chance);
    COVEY_TRY(draft_open(&made, exists ? 0600 : 0666));
    if (exists)
        inherit_access(made.fd, &old);
    covey_status status = draft_write(&made, contents);
    if (status == COVEY_OK && renameat(directory, made.name, directory, name) != 0)
        status = fail_errno(errno, "cannot put the file in place");
    if (status != COVEY_OK)
        (void)unlinkat(directory, made.name, 0);
    else if (fsync(directory) != 0 && errno != EINVAL)
        return fail_errno(errno, "the file is in place, but its directory cannot be flushed");
    return status;
}

/* A symbolic link is replaced, not followed: in a Hugging Face cache its target is shared. */
static covey_status replace(const char *path, const file_contents *contents)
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
    covey_status status = replace_in(directory, basename(for_name), contents);
    close(directory);
    return status;
}

/* A write past the limit would raise SIGXFSZ, which ends the process. */
static covey_status check_size_limit(const file_contents *contents)
{
    uint64_t bytes = contents->header_bytes + contents->tensors->bytes;
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur)
        return COVEY_OK;
    return fail(COVEY_LIMIT,
                "the file takes %" PRIu64 " bytes, and this process may write none above %" PRIu64
                " (raise the limit with `ulimit -f`)",
                bytes, (uint64_t)limit.rlim_cur);
}

covey_status covey_tensors_save(const covey_tensors *tensors, const char *path)
{
    if (!tensors || !path)
        return fail(COVEY_INVALID, "the set or the path is NULL");
    file_contents contents = {.tensors = tensors,
                              .blocks = calloc(tensors->count + 1, sizeof *contents.blocks)};
    covey_status status = contents.blocks ? make_header(&contents) : fail_no_memory();
    if (status == COVEY_OK)
        status = check_size_limit(&contents);
    if (status == COVEY_OK)
        status = replace(path, &contents);
    free(contents.blocks);
    free(contents.header);
    return blame_file(path, status);
}
