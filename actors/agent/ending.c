#include "actors/agent/ending.h"

#include "base/clock.h"
#include "base/old_libc.h"
#include "base/settings.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define HOW_BYTES 600

static const char *host_name(char name[HOST_NAME_MAX + 1])
{
    return gethostname(name, HOST_NAME_MAX + 1) == 0 ? name : "an unnamed host";
}

static bool is_crash(int signal)
{
    return signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL ||
           signal == SIGABRT;
}

/* The kernel's pattern is a program after a bar, or a path that starts at the proc's directory. */
static void core_describe(const fork_order *order, char *text, size_t capacity)
{
    char pattern[256] = "core";
    FILE *file = fopen("/proc/sys/kernel/core_pattern", "re");
    if (file) {
        (void)!fscanf(file, "%255s", pattern);
        (void)fclose(file);
    }
    bool relative = *pattern != '/' && order->recipe;
    if (!order->child.dumped_core)
        (void)snprintf(text, capacity, "; for a core file, run `ulimit -c unlimited` first");
    else if (*pattern == '|')
        (void)snprintf(text, capacity, "; its core went to %s", pattern + 1);
    else
        (void)snprintf(text, capacity, "; its core is %s%s%s",
                       relative ? order->recipe->directory : "", relative ? "/" : "", pattern);
}

static void signal_describe(int signal, const fork_order *order, char how[HOW_BYTES])
{
    const char *name = signal_name(signal);
    int used = snprintf(how, HOW_BYTES, "was ended by SIG%s (%s)", name ? name : "?",
                        name ? strsignal(signal) : "a real-time signal");
    if (is_crash(signal) || order->child.dumped_core)
        core_describe(order, how + used, HOW_BYTES - (size_t)used);
}

static covey_status end_judge(const Wire__Death *death, end_reason reason, const fork_order *order,
                              char how[HOW_BYTES])
{
#define SAY(status, ...) ((void)snprintf(how, HOW_BYTES, __VA_ARGS__), (status))
    bool clean = !death->signal && !death->exit_code;
    if (reason >= END_REPLACED)
        return SAY(COVEY_KILLED, "was %s", reason == END_KILL ? "killed" : "replaced");
    if (reason == END_AGENT)
        return SAY(COVEY_PEER_LOST, "was killed because its host's agent was ended");
    if (reason == END_SILENT)
        return SAY(COVEY_PEER_LOST, "was silent for %.3g s (COVEY_LEASE), and was killed",
                   clock_seconds(order->job->runtime->lease));
    if (reason == END_OVERDUE && !clean)
        return SAY(COVEY_DEADLINE,
                   "had not stopped after %.3g s (COVEY_STOP_TIMEOUT), and was killed",
                   clock_seconds(setting_number(SETTING_STOP_TIMEOUT)));
    if (reason == END_RESTART)
        return SAY(COVEY_KILLED, "was replaced");
    if (reason == END_HOST_LEAVES)
        return SAY(COVEY_PEER_LOST, "was stopped because its host's agent was told to end");
    if ((reason == END_TERMINATE && !is_crash(death->signal)) || (reason == END_STOP && clean))
        return SAY(COVEY_OK, "was stopped");
    if (!death->signal)
        return SAY(clean ? COVEY_OK : COVEY_FAILED, "exited with status %d", death->exit_code);
    signal_describe(death->signal, order, how);
    return COVEY_FAILED;
#undef SAY
}

void ending_describe(proc_ending *ending, end_reason reason, const fork_order *order)
{
    char how[HOW_BYTES], host[HOST_NAME_MAX + 1], pid[32] = "";
    ending->untaken_from = order->child.untaken_from;
    ending->status = end_judge(&ending->death, reason, order, how);
    ending->on_purpose =
        ending->status == COVEY_KILLED || (reason == END_TERMINATE && ending->status == COVEY_OK);
    if (order->child.pid)
        (void)snprintf(pid, sizeof pid, "pid %d ", order->child.pid);
    (void)snprintf(ending->cause, sizeof ending->cause, "its proc (%son %s) %s", pid,
                   host_name(host), how);
}

void ending_describe_no_start(proc_ending *ending, fork_order *order)
{
    char host[HOST_NAME_MAX + 1];
    ending->status = kept_hand_over(&order->outcome);
    ending->death.exit_code = ending->status == COVEY_NOT_FOUND ? 127 : 126;
    (void)snprintf(ending->cause, sizeof ending->cause, "on %s: %s", host_name(host),
                   covey_error());
}
