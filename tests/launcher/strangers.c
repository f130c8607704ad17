/* Every port of a running job of the test's own, against those who lack its secret. */
#include "conn/handshake.h"
#include "tests/launcher/jobs.h"

#include <arpa/inet.h>
#include <errno.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define SILENT 1000
#define MOST_PORTS 16
#define WHOLE_BYTES (HANDSHAKE_PREAMBLE_BYTES + HANDSHAKE_PROOF_BYTES)
#define PURPOSE_OFFSET 5

TestSuite(strangers, .init = jobs_isolate);

static int dial(uint16_t port)
{
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(fd >= 0 && connect(fd, (struct sockaddr *)&to, sizeof to) == 0);
    struct timeval patience = {.tv_sec = 60};
    assert_true(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    return fd;
}

/* The listener closes the connection, having sent at most its hello and a proof of zeroes. */
static void assert_refused(int fd)
{
    uint8_t got[WHOLE_BYTES + 1] = {0}, zeroes[HANDSHAKE_PROOF_BYTES + 1] = {0};
    ssize_t count;
    for (size_t used = 0; (count = recv(fd, got + used, sizeof got - used, 0)) > 0;) {
        used += (size_t)count;
        cr_assert_leq(used, WHOLE_BYTES);
    }
    cr_assert(count == 0 || errno == ECONNRESET, "the connection was left open");
    cr_assert_arr_eq(got + HANDSHAKE_PREAMBLE_BYTES, zeroes, sizeof zeroes);
    close(fd);
}

/* Leaves in `state->out` what could have been recorded on the wire. */
static covey_status shake_hands(uint16_t port, const shared_secret *secret, handshake *state)
{
    int fd = dial(port);
    uint8_t hello[HANDSHAKE_PREAMBLE_BYTES];
    assert_true(recv(fd, hello, sizeof hello, MSG_WAITALL) == sizeof hello);
    assert_ok(handshake_begin(state, secret, hello[PURPOSE_OFFSET], true));
    memcpy(state->in, hello, sizeof hello);
    assert_ok(handshake_advance(state, sizeof hello));
    assert_true(send(fd, state->out, WHOLE_BYTES, MSG_NOSIGNAL) == WHOLE_BYTES);
    assert_true(recv(fd, state->in + sizeof hello, HANDSHAKE_PROOF_BYTES, MSG_WAITALL) ==
                HANDSHAKE_PROOF_BYTES);
    close(fd);
    return handshake_advance(state, HANDSHAKE_PROOF_BYTES);
}

/* Returns what the port is for. */
static port_purpose try_port(uint16_t port, const shared_secret *secret, test_random *random)
{
    handshake state;
    assert_status(shake_hands(port, &(shared_secret){{1}}, &state), COVEY_DENIED);

    uint8_t noise[4096];
    random_fill(random, noise, sizeof noise);
    int fd = dial(port);
    (void)send(fd, noise, sizeof noise, MSG_NOSIGNAL);
    assert_refused(fd);

    assert_ok(shake_hands(port, secret, &state));
    fd = dial(port);
    assert_true(send(fd, state.out, WHOLE_BYTES, MSG_NOSIGNAL) == WHOLE_BYTES);
    assert_refused(fd);
    return state.out[PURPOSE_OFFSET];
}

Test(strangers, are_refused_at_every_port_while_the_job_goes_on)
{
    struct rlimit files;
    assert_true(getrlimit(RLIMIT_NOFILE, &files) == 0);
    if (files.rlim_max < MOST_PORTS * SILENT + 100)
        cr_skip_test("the hard limit on open files is too low");

    const char *secret_file = test_secret_file("the secret of a job that strangers try");
    const char *stop = test_format("%s/stop", test_directory());
    setenv("COVEY_SECRET_FILE", secret_file, true);
    setenv("COVEY_LEASE", "5s", true);
    test_program *daemon = program_start(ARGS(COVEY, "agent", "--bind", "127.0.0.1:0"));
    const char *agents = test_format("127.0.0.1:%ld", await_number(daemon, "at 127.0.0.1:"));
    test_program *job = program_start(ARGS(COVEY, "run", "--agents", agents, "-x",
                                           "SUBJECT_WRITES=1", SUBJECT, "pump", "2", stop));
    await_round(job, 2);
    files.rlim_cur = files.rlim_max;
    assert_true(setrlimit(RLIMIT_NOFILE, &files) == 0);

    shared_secret secret;
    assert_ok(secret_load(secret_file, &secret));
    test_random random = random_start();
    static int silent[MOST_PORTS * SILENT];
    size_t silent_count = 0;
    unsigned purposes = 0;
    pid_t owners[] = {daemon->pid, (pid_t)await_number(job, "controller "),
                      await_rank(job, 0).agent, await_rank(job, 0).proc};
    for (size_t i = 0; i < sizeof owners / sizeof *owners; i++) {
        tcp_sockets sockets = sockets_of(owners[i]);
        cr_assert_gt(sockets.listening_count, 0);
        for (size_t j = 0; j < sockets.listening_count; j++) {
            purposes |= 1U << try_port(sockets.listening[j], &secret, &random);
            for (int k = 0; k < SILENT; k++)
                silent[silent_count++] = dial(sockets.listening[j]);
            await_round(job, 2);
        }
    }
    cr_assert(purposes & 1U << PURPOSE_AGENT && purposes & 1U << PURPOSE_ACTORS &&
                  purposes & 1U << PURPOSE_TRANSPORT,
              "only the ports of purposes %#x were tried", purposes);

    /* Those who have the secret still get in. */
    assert_contains(program_run(ARGS(COVEY, "ps", "--timeout", "30s"))->out, "worker");
    while (silent_count)
        assert_refused(silent[--silent_count]);
    pump_finish(job, stop, 2);
    cr_assert_null(strstr(job->out, "failed"), "%s", job->out);
    assert_whole_output(job, 0);
}
