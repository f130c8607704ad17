#include "tests/launcher/jobs.h"

#include "base/map.h"

#include <dirent.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <stdio.h>

void jobs_isolate(void)
{
    assert_true(setenv("COVEY_JOBS_DIR", test_format("%s/jobs", test_directory()), true) == 0);
}

void cluster_require(void)
{
    if (access("/run/cluster/bin/cluster-cut", X_OK) != 0 || access("/run/netns/node3", F_OK) != 0)
        cr_skip_test("needs the test hosts: scripts/with-cluster 3 scripts/test --suite cluster");
    jobs_isolate();
    program_run(ARGS("cluster-heal", "node2"));
}

const char *output_of(const char *const *argv)
{
    test_program *program = program_start(argv);
    assert_exits(program, 0);
    return program->out;
}

/* The hosts share a PID namespace, in which nothing else has these names. */
bool nothing_remains(void)
{
    return program_run(
               ARGS("pgrep", "-r", "DRST", "-x", "covey|subject|sleep|ssh|salloc|srun|mpirun"))
               ->status == 1;
}

size_t count_of(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text += strlen(part))
        count++;
    return count;
}

long await_number(test_program *program, const char *prefix)
{
    assert_eventually(strchr(program_await(program, prefix), '\n'));
    return strtol(program_await(program, prefix) + strlen(prefix), NULL, 10);
}

rank_pids await_rank(test_program *subject, size_t rank)
{
    program_await(subject, "ready\n");
    const char *line = program_await(subject, test_format("rank %zu pid ", rank));
    return (rank_pids){(pid_t)strtol(strstr(line, "pid ") + 4, NULL, 10),
                       (pid_t)strtol(strstr(line, "agent ") + 6, NULL, 10),
                       (pid_t)strtol(strstr(line, "child ") + 6, NULL, 10)};
}

void await_round(test_program *subject, size_t well)
{
    program_await(subject, "ready\n");
    size_t begun = count_of(subject->out, " well\n");
    program_await(subject, test_format("round %zu: %zu well\n", begun + 1, well));
}

void pump_finish(test_program *subject, const char *stop_file, size_t well)
{
    test_write_file(stop_file, "", 0);
    assert_exits(subject, 0);
    size_t rounds = count_of(subject->out, " well\n");
    assert_contains(subject->out, test_format("last round %zu: %zu well\n", rounds - 1, well));
    cr_assert_null(strstr(subject->out, "OUT OF ORDER"), "%s", subject->out);
}

void assert_whole_output(const test_program *subject, size_t rank)
{
    const char *prefix = test_format("[%zu] line ", rank);
    size_t lines = 0;
    for (const char *at = subject->out; (at = strstr(at, prefix)); lines++) {
        at += strlen(prefix);
        cr_assert_eq(strtoul(at, NULL, 10), lines, "%s", subject->out);
    }
    cr_assert_eq(lines, count_of(subject->out, " well\n"), "%s", subject->out);
}

/* It takes each socket out of `inodes`, since the table repeats rows if it changes meanwhile. */
static void table_count(const char *path, id_map *inodes, tcp_sockets *sockets)
{
    FILE *table = fopen(path, "re");
    for (char line[512]; table && fgets(line, sizeof line, table);) {
        char local[64], state[8], inode[32];
        if (sscanf(line, "%*s %63s %*s %7s %*s %*s %*s %*s %*s %31s", local, state, inode) != 3 ||
            !map_remove(inodes, strtoull(inode, NULL, 10)))
            continue;
        if (strtol(state, NULL, 16) != TCP_LISTEN)
            sockets->connected++;
        else
            sockets->listening[sockets->listening_count++] =
                (uint16_t)strtoul(strchr(local, ':') + 1, NULL, 16);
    }
    if (table)
        fclose(table);
}

tcp_sockets sockets_of(pid_t pid)
{
    id_map inodes = {0};
    DIR *descriptors = opendir(test_format("/proc/%d/fd", pid));
    assert_true(descriptors);
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        char target[64] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
            strncmp(target, "socket:[", 8) == 0)
            assert_ok(map_put(&inodes, strtoull(target + 8, NULL, 10), &inodes));
    }
    closedir(descriptors);
    tcp_sockets sockets = {0};
    table_count(test_format("/proc/%d/net/tcp", pid), &inodes, &sockets);
    table_count(test_format("/proc/%d/net/tcp6", pid), &inodes, &sockets);
    map_clear(&inodes);
    return sockets;
}
