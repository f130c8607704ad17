/* The command line, and the documents that describe it. */
#include "tests/launcher/jobs.h"

#include <ctype.h>

TestSuite(command, .init = jobs_isolate);

static void assert_refused(const char *const *argv, int status, const char *why)
{
    test_program *covey = program_start(argv);
    assert_exits(covey, status);
    assert_contains(covey->err, why);
    cr_assert_str_empty(covey->out);
}

Test(command, has_help_and_a_man_page_for_every_option)
{
    const char *page = test_read_file(SOURCE_ROOT "/launcher/covey.1", NULL);
    const char *names[] = {"run",  "exec",   "agent", "ps",      "top",
                           "stop", "doctor", "bench", "settings"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        test_program *help = program_start(ARGS(COVEY, names[i], "--help"));
        assert_exits(help, 0);
        assert_contains(help->out, test_format("Usage: covey %s", names[i]));
        assert_contains(program_run(ARGS(COVEY, "--help"))->out, test_format("\n  %s ", names[i]));
        for (const char *at = help->out; (at = strstr(at, "  --"));) {
            const char *option = "";
            for (at += 2; isalpha((unsigned char)*at) || *at == '-'; at++)
                option = test_format("%s%s%c", option, *at == '-' ? "\\" : "", *at);
            cr_assert(strstr(page, option), "the man page lacks %s", option);
        }
        assert_refused(ARGS(COVEY, names[i], "--no-such"), 2, "unknown option '--no-such'");
    }
}

Test(command, refuses_bad_usage_with_2)
{
    assert_refused(ARGS(COVEY), 2, "Usage");
    assert_refused(ARGS(COVEY, "walk\033[2J"), 2, "unknown command 'walk\\x1b[2J'");
    assert_refused(ARGS(COVEY, "run"), 2, "name the program");
    assert_refused(ARGS(COVEY, "run", "--hosts"), 2, "--hosts needs a value");
    assert_refused(ARGS(COVEY, "run", "--hosts", "", "true"), 2, "is empty");
    assert_refused(ARGS(COVEY, "run", "--slurm", "--mpi"), 2, "only one of");
    assert_refused(ARGS(COVEY, "run", "-N", "2", "true"), 2, "--nodes goes with");
    assert_refused(ARGS(COVEY, "run", "--agents", "127.0.0.1"), 2, "needs the --secret-file");
    assert_refused(ARGS(COVEY, "run", "--slurm", "--hosts", "me@localhost", "true"), 2,
                   "localhost is listed with a user, which is for ssh: --slurm takes none");
    assert_refused(ARGS(COVEY, "run", "--agents", "me@127.0.0.1", "--secret-file", "none", "true"),
                   2, "--agents takes none");
    const char *hosts = test_format("%s/hosts", test_directory());
    test_write_file(hosts, "localhost port=2222", 19);
    assert_refused(ARGS(COVEY, "run", "--mpi", "--hostfile", hosts, "true"), 2,
                   "a port, which is for ssh: --mpi takes none");
    assert_refused(ARGS(COVEY, "ps", "one", "two"), 2, "unexpected argument 'two'");
    assert_refused(ARGS(COVEY, "settings", "--markdown", "--no"), 2, "unknown option '--no'");
    assert_refused(ARGS(COVEY, "run", "-x", "NOT_SET_HERE", "true"), 2, "is not set here");
    assert_refused(ARGS(COVEY, "exec", "--gpus-per-rank", "0", "true"), 2, "takes a number");
    assert_refused(ARGS(COVEY, "exec", "--mesh", "8", "true"), 2, "such as gpus=8");
    assert_refused(ARGS(COVEY, "exec", "--mesh", "hosts=2", "true"), 2, "two dimensions named");
    assert_refused(ARGS(COVEY, "agent"), 2, "give a --secret-file");
    assert_refused(ARGS(COVEY, "top"), 2, "needs a terminal");
}

Test(command, exits_as_a_shell_does_for_a_program_that_cannot_run)
{
    assert_refused(ARGS(COVEY, "run", "no-such-program"), 127, "cannot run no-such-program");
    assert_refused(ARGS(COVEY, "run", "--hosts", "localhost", "no-such-program"), 127,
                   "cannot run");
    assert_refused(ARGS(COVEY, "run", "--hosts", "localhost", "/dev/null"), 126, "denied");
    assert_exits(program_start(ARGS(COVEY, "run", "--hosts", "localhost", "sh", "-c", "exit 7")),
                 7);
}

Test(command, warns_once_of_a_misspelt_setting_and_refuses_a_bad_one)
{
    test_program *covey =
        program_start(ARGS("env", "COVEY_LEAS=1", COVEY, "exec", "--mesh", "n=2", "true"));
    assert_exits(covey, 0);
    cr_assert_eq(count_of(covey->err, "the nearest is COVEY_LEASE"), 1, "%s", covey->err);
    assert_refused(ARGS("env", "COVEY_LEASE=soon", COVEY, "exec", "true"), 1, "COVEY_LEASE");
}

Test(command, settings_page_agrees_with_the_table)
{
    test_program *covey = program_start(ARGS(COVEY, "settings", "--markdown"));
    assert_exits(covey, 0);
    cr_assert(strcmp(covey->out, test_read_file(SOURCE_ROOT "/docs/settings.md", NULL)) == 0,
              "run: build/launcher/covey settings --markdown >docs/settings.md");
}

Test(command, settings_shows_present_values)
{
    test_program *covey = program_start(ARGS("env", "COVEY_FAN_OUT=4", COVEY, "settings"));
    assert_exits(covey, 0);
    assert_contains(covey->out, "COVEY_FAN_OUT=4  (set; default: 16)\n");
    assert_contains(covey->out, "Limits\n");
}

/* Runs the remote command here. */
#define LOCAL_SSH "COVEY_SSH=sh -c 'shift $(($# - 1)); eval \"$1\"' ssh"

Test(command, uses_the_interface_that_is_named)
{
    assert_refused(ARGS("env", "COVEY_INTERFACE=no-such", LOCAL_SSH, COVEY, "exec", "--hosts",
                        "me@127.0.0.1", "true"),
                   1, "no interface named no-such");
    test_program *covey = program_start(ARGS("env", "COVEY_INTERFACE=lo", LOCAL_SSH, COVEY, "exec",
                                             "--hosts", "me@127.0.0.1", "printenv", "MASTER_ADDR"));
    assert_exits(covey, 0);
    assert_contains(covey->out, "127.0.0.1\n");
}

Test(command, bench_measures_between_two_hosts)
{
    test_program *bench =
        program_start(ARGS(COVEY, "bench", "--hosts", "127.0.0.[1-2]", "--quick", "--json"));
    assert_exits(bench, 0);
    assert_contains(bench->out, "\"hosts_write_tcp\"");
}

Test(command, doctor_moves_bytes_on_this_machine)
{
    test_program *doctor = program_start(ARGS(COVEY, "doctor"));
    assert_exits(doctor, 0);
    assert_contains(doctor->out, "to itself, shm: ");
    assert_contains(strstr(doctor->out, "to itself, tcp: "), "direct, not encrypted\n");
    assert_contains(doctor->out, "faults: 0");
    cr_assert_null(strchr(doctor->out, '\033'));
}
