/* Children of a job's processes: what they keep of their parent's, and who takes a rank's place. */
#include "actors/shape/bootstrap.h"
#include "conn/handshake.h"
#include "tests/job/rig.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void assert_succeeds(pid_t child)
{
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
}

static size_t count_sockets(void)
{
    size_t count = 0;
    for (int fd = 3; fd < 256; fd++) {
        struct stat file;
        count += fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode);
    }
    return count;
}

Test(forks, a_child_has_no_socket_of_the_job_and_may_release_what_it_inherits)
{
    size_t sockets = count_sockets();
    covey_transport *transport, *alone;
    covey_buffer *buffer;
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=1", NULL);
    pid_t proc = pid_of(mesh, 0);
    assert_ok(covey_transport_of(root, &transport));
    assert_ok(covey_transport_create(NULL, &alone));
    assert_ok(covey_buffer_alloc(transport, 64, NULL, &buffer));
    covey_future *timer = covey_timer(root, NULL, PATIENCE, 0);
    assert_true(count_sockets() > sockets);
    pid_t child = fork();
    if (!child) {
        bool sound = count_sockets() == sockets && covey_finish(timer) == COVEY_STALE &&
                     covey_finish(covey_buffer_drop(buffer, PATIENCE)) == COVEY_OK;
        covey_mesh_release(mesh);
        covey_transport_destroy(alone);
        covey_runtime_destroy(runtime);
        _exit(!sound);
    }
    assert_succeeds(child);
    cr_assert_eq(pid_of(mesh, 0), proc);
    cr_assert_eq(buffer_count(transport), 1);
    covey_future_cancel(timer);
    covey_future_release(timer);
    covey_transport_destroy(alone);
    rig_finish();
}

/* ---- Who takes the bootstrap ---- */

static void bootstrap_offer(void)
{
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, (uint8_t[SECRET_BYTES]){1}};
    int fd;
    assert_ok(bootstrap_write(&bootstrap, &fd));
    assert_true(fcntl(fd, F_SETFD, 0) == 0);
    assert_true(setenv("COVEY_TICKET_FD", test_format("%d", fd), 1) == 0);
}

static bool bootstrap_is_ours(void)
{
    arena memory = {0};
    const Wire__Bootstrap *bootstrap;
    assert_ok(bootstrap_take(&memory, &bootstrap));
    arena_clear(&memory);
    return bootstrap;
}

static void log_nothing(void *arg, covey_log_level level, const char *text)
{
    (void)arg, (void)level, (void)text;
}

Test(forks, a_forked_worker_leaves_the_place_to_a_parent_that_joins_later)
{
    bootstrap_offer();
    covey_log_set(log_nothing, NULL);
    pid_t child = fork();
    if (!child)
        _exit(bootstrap_is_ours());
    assert_succeeds(child);
    cr_assert(bootstrap_is_ours());
}

/* What a script prints, whose $0 is joiner.c. */
static const char *joins(const char *script)
{
    const char *said = test_format("%s/said", test_directory());
    bootstrap_offer();
    pid_t shell = fork();
    if (!shell) {
        execlp("sh", "sh", "-c", test_format("exec >%s; %s", said, script), JOINER_PROGRAM, NULL);
        _exit(127);
    }
    assert_succeeds(shell);
    return test_read_file(said, NULL);
}

Test(forks, the_first_program_that_loads_the_library_has_the_place_and_only_once)
{
    cr_assert_str_eq(joins("sh -c \"$0 && true\"; true"), "joined\n");
    cr_assert_str_eq(joins("$0; $0"), "joined\nalone\n");
    cr_assert_str_eq(joins("$0 \"$0\""), "alone\njoined\n"); /* its child joins first */
    cr_assert_str_eq(joins("$0 \"$0\" never"), "alone\n");
    cr_assert_str_eq(joins("$0 true never; $0"), "joined\n");
}
