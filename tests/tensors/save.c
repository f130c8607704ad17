/* What a save leaves on disk, when it works and when it cannot. */
#include "tests/tensors/fixture.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NOBODY 65534

#ifndef SYS_renameat
#define SYS_renameat SYS_renameat2
#endif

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

/* ---- Saves that are held up, and then killed or let go on ---- */

typedef struct {
    char path[256];
    bool nameless;  /* whether O_TMPFILE works, as it does not on NFS */
    bool at_rename; /* it is held there, and not amid the values */
} held_save;

static test_child *holder;
static char *closed_page;

static void hold(int signal)
{
    (void)signal;
    child_meet(holder);
    child_meet(holder);
    assert_true(mprotect(closed_page, 4096, PROT_READ) == 0);
}

/* Gives `action` for the system call `number`, if its third argument has any of `bits`. */
static void intercept(uint32_t number, uint32_t bits, uint32_t action)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    assert_true(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static void save_slowly(test_child *parent, void *arg)
{
    const held_save *how = arg;
    holder = parent;
    transport_start();
    closed_page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *closed_page = 7;
    covey_tensors *tensors =
        set_of(BLOCKS({.name = "a", .layout = {COVEY_U8, 1, {1 << 20}}},
                      {.name = "b", .layout = {COVEY_U8, 1, {16}}, .data = closed_page}));
    struct sigaction action = {.sa_handler = hold};
    assert_true(sigaction(SIGSEGV, &action, NULL) == 0 && sigaction(SIGSYS, &action, NULL) == 0);
    if (!how->nameless)
        intercept(SYS_openat, O_TMPFILE & ~O_DIRECTORY, SECCOMP_RET_ERRNO | EOPNOTSUPP);
    if (how->at_rename)
        intercept(SYS_renameat, UINT32_MAX, SECCOMP_RET_TRAP);
    else
        assert_true(mprotect(closed_page, 4096, PROT_NONE) == 0);
    assert_ok(covey_tensors_save(tensors, how->path));
    covey_tensors_release(tensors);
    transport_stop();
}

static test_child save_hold(const char *path, bool nameless, bool at_rename)
{
    held_save how = {.nameless = nameless, .at_rename = at_rename};
    (void)snprintf(how.path, sizeof how.path, "%s", path);
    test_child saver = child_start(save_slowly, &how, sizeof how);
    child_meet(&saver);
    return saver;
}

Test(save, clears_what_a_killed_save_left_but_not_while_that_lives)
{
    covey_tensors *tensors = bytes_set(1);
    for (int variant = 0; variant < 8; variant++) {
        bool nameless = variant & 1, at_rename = variant & 2;
        const char *directory = test_directory(), *path = test_format("%s/model", directory);
        const char *next = variant & 4 ? path : test_format("%s/later", directory);
        assert_ok(covey_tensors_save(tensors, next));
        test_write_file(path, "old", 3);
        size_t files = count_files(directory);
        test_child saver = save_hold(path, nameless, at_rename);
        size_t with_draft = count_files(directory);
        cr_assert(with_draft == files + 1 || (nameless && !at_rename));
        cr_assert_str_eq(test_read_file(path, NULL), "old");

        assert_ok(covey_tensors_save(tensors, next));
        cr_assert_eq(count_files(directory), with_draft);
        child_kill(&saver);
        assert_ok(covey_tensors_save(tensors, next));
        cr_assert_eq(count_files(directory), files);
    }
    covey_tensors_release(tensors);
}

Test(save, finishes_though_another_save_of_its_path_overtakes_it)
{
    const char *directory = test_directory(), *path = test_format("%s/model", directory);
    covey_tensors *tensors = bytes_set(1), *loaded;
    test_child saver = save_hold(path, false, false);
    assert_ok(covey_tensors_save(tensors, path));
    child_meet(&saver);
    child_finish(&saver);
    assert_ok(covey_tensors_load(transport, path, NULL, &loaded));
    cr_assert_eq(*(char *)covey_tensors_block(loaded, 1)->data, 7);
    cr_assert_eq(count_files(directory), 1);
    covey_tensors_release(tensors);
    covey_tensors_release(loaded);
}

Test(save, clears_another_hosts_draft_of_another_file_only_once_it_is_old)
{
    static const struct {
        const char *name;
        bool old, stays;
    } cases[] = {{".a.safetensors.0123456789abcdef", false, false},
                 {".b.safetensors.0123456789abcdef", false, true},
                 {".c.safetensors.0123456789abcdef", true, false},
                 {".notes.0123456789abcdef", true, true},
                 {".a.safetensors.backup", true, true},
                 {"a.safetensors.0123456789abcdef", true, true}};
    covey_tensors *tensors = bytes_set(1);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *directory = test_directory();
        const char *path = test_format("%s/%s", directory, cases[i].name);
        test_write_file(path, "x", 1);
        assert_true(!cases[i].old || utimensat(AT_FDCWD, path, (struct timespec[2]){0}, 0) == 0);
        assert_ok(covey_tensors_save(tensors, test_format("%s/a.safetensors", directory)));
        cr_assert_eq(access(path, F_OK) == 0, cases[i].stays, "%s", cases[i].name);
    }
    covey_tensors_release(tensors);
}

/* ---- Saves that fail ---- */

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
    refuse_save(set_of(BLOCKS({.name = "\xff"})), path, "\"\\xff\" is not UTF-8");
    refuse_save(set_of(BLOCKS({.name = "__metadata__"})), path, "for itself");
    covey_tensors *marked;
    assert_ok(covey_tensors_create(
        transport, NULL, 0,
        COVEY_OPTIONS(covey_tensors_options, .metadata = ARGS("covey.shard", "")), &marked));
    refuse_save(marked, path, "covey.shard for itself");
    refuse_save(set_of(NULL, 0), test_format("%s.index.json", path), "for an index's");
    refuse_save(set_of(NULL, 0), directory, "not a regular file");
    refuse_save(set_of(NULL, 0), test_format("%s/no/such", directory), "cannot open its directory");
    cr_assert_eq(count_files(directory), 0);
}
