#include "base/child.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static int status_of(child_options options, char *script)
{
    pid_t pid;
    int status;
    options.argv = (char *[]){"sh", "-c", script, NULL};
    cr_assert_eq(child_launch(&options, &pid), 0);
    cr_assert_eq(waitpid(pid, &status, 0), pid);
    return status;
}

Test(child, inherits_an_ignored_signal_unless_it_is_isolated)
{
    cr_assert_neq(signal(SIGHUP, SIG_IGN), SIG_ERR);
    cr_assert_eq(status_of((child_options){0}, "kill -HUP $$"), 0);
    int status = status_of((child_options){.isolated = true}, "kill -HUP $$");
    cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGHUP);
}

Test(child, reports_a_missing_program_even_if_every_low_descriptor_is_replaced)
{
    int ends[2];
    pid_t pid;
    cr_assert_eq(child_pipe(ends), 0);
    close(STDIN_FILENO);
    child_options options = {.argv = (char *[]){"/no/such/program", NULL},
                             .fds = {ends[1], ends[1], ends[1], ends[1]}};
    cr_assert_eq(child_launch(&options, &pid), ENOENT);
    close(ends[0]);
    close(ends[1]);
}

Test(child, has_an_exit_status_though_sigchld_was_ignored)
{
    (void)signal(SIGCHLD, SIG_IGN);
    cr_assert_eq(status_of((child_options){0}, "exit 7"), W_EXITCODE(7, 0));
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDWAIT}, NULL);
    cr_assert_eq(status_of((child_options){0}, "exit 8"), W_EXITCODE(8, 0));
}
