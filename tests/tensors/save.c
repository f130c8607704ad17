/* What a save leaves on disk, when it works and when it cannot. */
#include "tests/tensors/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define NOBODY 65534

TENSOR_SUITE(save);

static size_t count_files(const char *directory)
{
    size_t count = 0;
    DIR *listing = opendir(directory);
    assert_true(listing);
    while (readdir(listing))
        count++;
    closedir(listing);
    return count - 2;
}

static covey_tensors *bytes_set(int64_t bytes)
{
    return set_of(BLOCKS({.name = "w", .layout = {COVEY_U8, 1, {bytes}}}));
}

static struct stat look_at(const char *path)
{
    struct stat seen;
    assert_true(lstat(path, &seen) == 0);
    return seen;
}

Test(save, keeps_the_mode_of_the_file_that_it_replaces)
{
    const char *path = test_format("%s/model", test_directory());
    covey_tensors *tensors = bytes_set(1);
    umask(027);
    assert_ok(covey_tensors_save(tensors, path));
    cr_assert_eq(look_at(path).st_mode, S_IFREG | 0640);
    static const mode_t modes[] = {0666, 0600, 0444, 0755};
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        assert_true(chmod(path, modes[i]) == 0);
        assert_ok(covey_tensors_save(tensors, path));
        cr_assert_eq(look_at(path).st_mode, S_IFREG | modes[i]);
    }
    (void)!chown(path, NOBODY, NOBODY); /* only root may give a file away */
    struct stat before = look_at(path);
    assert_ok(covey_tensors_save(tensors, path));
    cr_assert(look_at(path).st_uid == before.st_uid && look_at(path).st_gid == before.st_gid);
    covey_tensors_release(tensors);
}

Test(save, replaces_a_link_and_leaves_its_target)
{
    const char *directory = test_directory(), *path = test_format("%s/model", directory);
    const char *blob = test_format("%s/blob", directory);
    covey_tensors *tensors = bytes_set(1);
    umask(022);
    assert_true(symlink("blob", path) == 0);
    assert_ok(covey_tensors_save(tensors, path));
    cr_assert(look_at(path).st_mode == (S_IFREG | 0644) && count_files(directory) == 1);

    test_write_file(blob, "old", 3);
    assert_true(chmod(blob, 0660) == 0 && unlink(path) == 0 && symlink("blob", path) == 0);
    assert_ok(covey_tensors_save(tensors, path));
    cr_assert_eq(look_at(path).st_mode, S_IFREG | 0660);
    cr_assert_str_eq(test_read_file(blob, NULL), "old");
    covey_tensors_release(tensors);
}

Test(save, leaves_a_link_to_a_descriptor_or_to_what_it_cannot_see)
{
    const char *directory = test_directory(), *path = test_format("%s/out", directory);
    FILE *redirected = fopen(test_format("%s/file", directory), "we");
    covey_tensors *tensors = bytes_set(1);
    assert_true(symlink(test_format("/proc/self/fd/%d", fileno(redirected)), path) == 0);
    assert_fails(covey_tensors_save(tensors, path), COVEY_INVALID, "not a regular file");
    assert_true(unlink(path) == 0 && symlink("out", path) == 0);
    assert_fails(covey_tensors_save(tensors, path), COVEY_IO, "symbolic links");
    cr_assert(S_ISLNK(look_at(path).st_mode) && count_files(directory) == 2);
    (void)fclose(redirected);
    covey_tensors_release(tensors);
}

static void die(int signal)
{
    (void)signal;
    (void)raise(SIGKILL);
}

static void die_while_saving(test_child *parent, void *path)
{
    (void)parent;
    transport_start();
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    covey_tensors *tensors =
        set_of(BLOCKS({.name = "a", .layout = {COVEY_U8, 1, {1 << 20}}},
                      {.name = "b", .layout = {COVEY_U8, 1, {16}}, .data = page}));
    assert_true(signal(SIGSEGV, die) != SIG_ERR && mprotect(page, 4096, PROT_NONE) == 0);
    assert_ok(covey_tensors_save(tensors, path));
}

Test(save, leaves_the_old_file_and_nothing_else_if_it_is_killed)
{
    const char *directory = test_directory(), *path = test_format("%s/model", directory);
    test_write_file(path, "old", 3);
    test_child saver = child_start(die_while_saving, path, strlen(path) + 1);
    cr_assert_eq(child_wait(&saver), 128 + SIGKILL);
    cr_assert_str_eq(test_read_file(path, NULL), "old");
    int nameless = open(directory, O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600);
    cr_assert_eq(count_files(directory), nameless >= 0 ? 1 : 2);
    if (nameless >= 0)
        close(nameless);
}

/* The directory takes no file above ROOM. */
#define ROOM (256 << 10)

static void overfill(const char *directory, bool by_limit)
{
    const char *path = test_format("%s/model", directory);
    covey_tensors *small = bytes_set(ROOM / 4), *large = bytes_set(ROOM);
    test_write_file(path, "old", 3);
    struct rlimit usual;
    assert_true(getrlimit(RLIMIT_FSIZE, &usual) == 0);
    if (by_limit)
        assert_true(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ROOM, usual.rlim_max}) == 0);
    size_t descriptors = count_descriptors();
    covey_status status = covey_tensors_save(large, path);
    assert_true(setrlimit(RLIMIT_FSIZE, &usual) == 0);
    assert_fails(status, by_limit ? COVEY_LIMIT : COVEY_IO, path);
    assert_contains(covey_error(), by_limit ? "ulimit -f" : "No space left on device");
    assert_true(strcmp(test_read_file(path, NULL), "old") == 0);
    assert_true(count_files(directory) == 1 && count_descriptors() == descriptors);
    assert_ok(covey_tensors_save(small, path));
    covey_tensors_release(small);
    covey_tensors_release(large);
}

Test(save, leaves_the_old_file_and_nothing_else_past_the_size_limit)
{
    overfill(test_directory(), true);
}

static void overfill_a_disk(test_child *parent, void *directory)
{
    (void)parent;
    bool mounted = unshare(CLONE_NEWNS) == 0 &&
                   mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                   mount("tmpfs", directory, "tmpfs", 0, test_format("size=%d", ROOM)) == 0;
    if (!mounted)
        (void)fputs("no small disk can be mounted, so the size limit stands in\n", stderr);
    transport_start();
    overfill(directory, !mounted);
    transport_stop();
}

Test(save, leaves_the_old_file_and_nothing_else_on_a_full_disk)
{
    const char *directory = test_directory();
    test_child child = child_start(overfill_a_disk, directory, strlen(directory) + 1);
    child_finish(&child);
}

static void refuse_save(covey_tensors *tensors, const char *path, const char *part)
{
    cr_assert_neq(covey_tensors_save(tensors, path), COVEY_OK);
    assert_contains(covey_error(), part);
    covey_tensors_release(tensors);
}

Test(save, refuses_what_cannot_be_loaded)
{
    const char *directory = test_directory(), *path = test_format("%s/model", directory);
    covey_layout one = {COVEY_U8, 1, {1}, {0}};
    refuse_save(set_of(BLOCKS({.name = "\xff"})), path, "\"\\xff\" is not UTF-8");
    refuse_save(set_of(BLOCKS({.name = "__metadata__"})), path, "for itself");
    refuse_save(set_of(BLOCKS({.name = "w", .layout = one, .whole = {2}},
                              {.name = "w", .layout = one, .whole = {2}, .start = {1}})),
                path, "\"w\" twice");
    refuse_save(set_of(NULL, 0), directory, "not a regular file");
    refuse_save(set_of(NULL, 0), test_format("%s/no/such", directory), "cannot open its directory");
    cr_assert_eq(count_files(directory), 0);
}
