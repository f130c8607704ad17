/* Memory and files that last for one test, and counts of what this process holds. */
#include "tests/support/inside.h"

#include <dirent.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Chained from a global, so that a leak checker sees them as in use. */
typedef struct kept_block {
    struct kept_block *next;
    max_align_t bytes[];
} kept_block;

static kept_block *_Atomic kept;

void *test_allocate(size_t size)
{
    kept_block *block = calloc(1, sizeof *block + size);
    require(block);
    block->next = atomic_exchange_explicit(&kept, block, memory_order_relaxed);
    return block->bytes;
}

const char *test_format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    require(length >= 0);
    char *copy = memcpy(test_allocate((size_t)length + 1), text, (size_t)length);
    free(text);
    return copy;
}

const char *test_directory(void)
{
    const char *root = getenv(ROOT_VARIABLE);
    assert_true(root);
    char *path = (char *)test_format("%s/XXXXXX", root);
    require(mkdtemp(path));
    return path;
}

static FILE *file_open(const char *path, const char *mode)
{
    FILE *file = fopen(path, mode);
    if (!file)
        test_fail(__FILE__, __LINE__, "%s: %s", path, strerror(errno));
    return file;
}

void test_write_file(const char *path, const void *bytes, size_t size)
{
    FILE *file = file_open(path, "we");
    require(size == 0 || fwrite(bytes, size, 1, file) == 1);
    require(fclose(file) == 0);
}

const char *test_secret_file(const char *secret)
{
    const char *path = test_format("%s/secret", test_directory());
    test_write_file(path, secret, strlen(secret));
    require(chmod(path, 0600) == 0);
    return path;
}

char *test_read_file(const char *path, size_t *size)
{
    FILE *file = file_open(path, "re");
    char *contents = NULL;
    size_t length = 0;
    for (size_t capacity = 4096; !feof(file); capacity *= 4) {
        char *larger = test_allocate(capacity + 1);
        if (contents)
            memcpy(larger, contents, length);
        contents = larger;
        length += fread(contents + length, 1, capacity - length, file);
        require(!ferror(file));
    }
    fclose(file);
    if (size)
        *size = length;
    return contents;
}

static size_t count_entries(const char *path)
{
    DIR *directory = opendir(path);
    require(directory);
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

size_t count_descriptors(void)
{
    return count_entries("/proc/self/fd") - 1; /* the directory's own */
}

size_t count_threads(void)
{
    return count_entries("/proc/self/task");
}

size_t count_mappings(const char *part)
{
    FILE *file = file_open("/proc/self/maps", "re");
    char line[4352];
    size_t count = 0;
    while (fgets(line, sizeof line, file))
        count += strstr(line, part) != NULL;
    fclose(file);
    return count;
}
