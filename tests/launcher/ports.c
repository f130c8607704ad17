/* COVEY_PORTS, from the launcher to every process of a job. */
#include "tests/launcher/jobs.h"

TestSuite(ports, .init = jobs_isolate);

#define FIRST 22000
#define LAST 22199
#define IN_RANGE "env", test_format("COVEY_PORTS=%d-%d", FIRST, LAST)
#define TWO_HOSTS "--hosts", "127.0.0.1,127.0.0.2"

Test(ports, hold_every_listener_of_a_job)
{
    const char *stop = test_format("%s/stop", test_directory());
    const char *trace = test_format("%s/trace", test_directory());
    test_program *job = program_start(
        ARGS(IN_RANGE, COVEY, "run", TWO_HOSTS, "--trace", trace, SUBJECT, "pump", "1", stop));
    await_round(job, 2);
    pid_t owners[] = {job->pid, (pid_t)await_number(job, "controller "), await_rank(job, 1).agent,
                      await_rank(job, 1).proc};
    for (size_t i = 0; i < sizeof owners / sizeof *owners; i++) {
        tcp_sockets sockets = sockets_of(owners[i]);
        cr_assert_gt(sockets.listening_count, 0);
        for (size_t j = 0; j < sockets.listening_count; j++)
            cr_assert(sockets.listening[j] >= FIRST && sockets.listening[j] <= LAST);
    }
    pump_finish(job, stop, 2);
}

Test(ports, hold_the_default_master_port)
{
    test_program *job =
        program_start(ARGS(IN_RANGE, COVEY, "exec", "--", "printenv", "MASTER_PORT"));
    long port = await_number(job, "[0] ");
    assert_exits(job, 0);
    cr_assert(port >= FIRST && port <= LAST, "%ld", port);
}
