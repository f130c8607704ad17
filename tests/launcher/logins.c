/* Agents that ssh and mpirun start on the test hosts, as sites and users have set those up. */
#include "tests/launcher/jobs.h"

#include <stdio.h>
#include <sys/stat.h>

TestSuite(logins, .init = cluster_require);

static const char *file_make(const char *name, const char *text)
{
    const char *path = test_format("%s/%s", test_directory(), name);
    test_write_file(path, text, strlen(text));
    assert_true(chmod(path, 0700) == 0);
    return path;
}

static void ssh_configure(const char *text)
{
    const char *whole = test_format("%s\nMatch all\nInclude /etc/ssh/ssh_config\n", text);
    setenv("COVEY_SSH", test_format("ssh -F %s", file_make("config", whole)), true);
}

/* The names all lead to node2, but each takes a login of its own at node1, whose sshd takes 10. */
Test(logins, many_hosts_start_through_one_jump_host)
{
    ssh_configure("Host inner*\nHostName node2\nProxyJump node1");
    test_program *job = program_start(ARGS(COVEY, "exec", "--hosts=inner[1-24]", "hostname"));
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "[0] node2\n");
    cr_assert_eq(count_of(job->err, "\n"), count_of(job->err, "waiting for") + 23, "%s", job->err);
    cr_assert_eq(count_of(job->err, "is the same machine as inner1,"), 23, "%s", job->err);
}

Test(logins, a_host_that_the_jump_host_cannot_reach_is_tried_once)
{
    ssh_configure("Host inner\nHostName node2\nPort 1\nProxyJump node1");
    test_program *job = program_start(ARGS(COVEY, "exec", "--hosts=inner", "true"));
    assert_exits(job, 1);
    cr_assert_eq(count_of(job->err, "Connection refused"), 1, "%s", job->err);
    assert_contains(job->err, "cannot start an agent on inner: ssh exited with status 255");
}

Test(logins, a_configuration_meant_for_logins_does_no_harm)
{
    ssh_configure("RemoteCommand tmux\nRequestTTY force\nLocalForward 7777 localhost:22\n"
                  "ExitOnForwardFailure yes\nPermitLocalCommand yes\nLocalCommand sleep 600");
    assert_contains(output_of(ARGS(COVEY, "exec", "--hosts=node[1-2]", "hostname")), "[1] node2\n");
}

Test(logins, a_login_script_may_become_another_shell)
{
    const char *script = test_format("%s/.bashrc", getenv("HOME"));
    const char *text = "echo welcome; exec sh\n";
    test_write_file(script, text, strlen(text));
    test_program *job = program_run(ARGS(COVEY, "exec", "--hosts=node1", "hostname"));
    unlink(script);
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "[0] node1\n");
}

Test(logins, the_remote_path_may_begin_at_home)
{
    const char *link = test_format("%s/my covey", getenv("HOME"));
    assert_true(symlink(COVEY, link) == 0);
    setenv("COVEY_REMOTE_PATH", "~/my covey", true);
    const char *starters[] = {"-xSTARTER=ssh", "--slurm"};
    for (size_t i = 0; i < 2; i++)
        assert_contains(output_of(ARGS(COVEY, "exec", starters[i], "--hosts=node3", "hostname")),
                        "node3");
    assert_contains(output_of(ARGS(COVEY, "doctor", "--hosts=node3")), "faults: 0");
    unlink(link);
}

Test(logins, a_machine_counts_once_and_one_without_slots_not_at_all)
{
    const char *hosts =
        file_make("hosts", "node1\nnode2 slots=0\n10.77.0.1\nhead\nlocalhost\nnode3\n");
    test_program *job = program_start(ARGS(COVEY, "exec", "--hostfile", hosts, "hostname"));
    assert_exits(job, 0);
    cr_assert_eq(count_of(job->out, "\n"), 3, "%s", job->out);
    assert_contains(job->out, "[1] head\n");
    assert_contains(job->out, "[2] node3\n");
    assert_contains(job->err, "10.77.0.1 is the same machine as node1, and counts once");
}

Test(logins, mpirun_starts_an_agent_on_its_own_machine_too)
{
    const char *out = output_of(ARGS(COVEY, "exec", "--mpi", "--hosts=head,node1", "hostname"));
    assert_contains(out, "[0] head\n");
    assert_contains(out, "[1] node1\n");
    cr_assert_str_eq(output_of(ARGS(COVEY, "exec", "--mpi", "hostname")), "[0] head\n");

    /* As in a batch script, which runs on the allocation's first node. */
    assert_contains(output_of(ARGS("salloc", "-N2", "-wnode1,node3", "cluster-exec", "node1", COVEY,
                                   "exec", "--mpi", "hostname")),
                    "[1] node3\n");
}
