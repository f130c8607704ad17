#include "actors/job/catcher.h"

#include "base/clock.h"
#include "base/process_exit.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

static const int caught_signals[] = {SIGTERM, SIGINT, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGTSTP};

static struct {
    pthread_mutex_t lock; /* guards `job`, and the pipe against catcher_stop() */
    local_job *job;
    pthread_t thread;

    /* The handler reads these too. */
    _Atomic pid_t pid, agent_pid;
    _Atomic int pipe_in;
    _Atomic int64_t first_stop;

    /* The thread's. */
    signal_event_fn *take;
    int pipe_out;
    int64_t deadline;
} catcher = {.lock = PTHREAD_MUTEX_INITIALIZER};

bool signal_is_stop(int signal)
{
    return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGPIPE;
}

/* ---- The handler ---- */

static void event_post(signal_event event)
{
    (void)!write(catcher.pipe_in, &event, sizeof event);
}

static void default_restore(int signal)
{
    (void)sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
}

void signal_mask(int how, int signal)
{
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal);
    pthread_sigmask(how, &one, NULL);
}

void signal_die(int signal)
{
    default_restore(signal);
    signal_mask(SIG_UNBLOCK, signal);
    (void)raise(signal);
    process_exit_now(128 + signal); /* the first process of a container cannot signal itself */
}

/* Whether to act on it. A repeat may end the process here, whatever its threads are doing. */
static bool stop_count(int signal, const siginfo_t *info)
{
    if (signal == SIGPIPE) /* every write raises it again, and nobody is being impatient */
        return true;
    int64_t first = 0, now = clock_now();
    if (atomic_compare_exchange_strong(&catcher.first_stop, &first, now))
        return true;
    bool from_terminal = signal == SIGINT && info->si_code == SI_KERNEL;
    if (signal != SIGHUP && (from_terminal || now - first > REPEAT_TIME))
        process_exit_now(128 + signal);
    return false;
}

static void on_signal(int signal, siginfo_t *info, void *context)
{
    (void)context;
    int saved_errno = errno;
    bool sent = info->si_code <= 0 && info->si_pid;
    bool from_agent = sent && info->si_pid == catcher.agent_pid;
    if (getpid() != catcher.pid) { /* a forked child, which has no part in the job */
        default_restore(signal);
        (void)raise(signal);
    } else if (!signal_is_stop(signal) || from_agent || stop_count(signal, info)) {
        event_post((signal_event){EVENT_SIGNAL, signal,
                                  from_agent || (sent && info->si_pid == catcher.pid)});
    }
    errno = saved_errno;
}

static void handler_install(int signal)
{
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
#ifdef __SANITIZE_THREAD__
    /*
     * It runs a handler only once the interrupted wait has returned, so nothing may be restarted.
     * GCC 12's also drops a signal that comes during a thread's first blocking call: make that now.
     */
    (void)poll(NULL, 0, 0);
#else
    action.sa_flags |= SA_RESTART;
#endif
    (void)sigaction(signal, &action, NULL);
}

static struct sigaction action_of(int signal)
{
    struct sigaction action = {0};
    (void)sigaction(signal, NULL, &action);
    return action;
}

bool signal_has_own_handler(int signal)
{
    struct sigaction action = action_of(signal);
    return action.sa_sigaction != on_signal && action.sa_handler != SIG_DFL &&
           action.sa_handler != SIG_IGN;
}

/* ---- The thread ---- */

void catcher_set_deadline(int64_t when)
{
    catcher.deadline = when;
}

/* This thread blocks the signal, so it stays pending. The kernel discards it at a SIGCONT. */
void catcher_suspend_begin(void)
{
    (void)raise(SIGTSTP);
}

void catcher_suspend_finish(void)
{
    default_restore(SIGTSTP);
    signal_mask(SIG_UNBLOCK, SIGTSTP);
    signal_mask(SIG_BLOCK, SIGTSTP);
    handler_install(SIGTSTP);
}

static void *catcher_run(void *job)
{
    struct pollfd events = {catcher.pipe_out, POLLIN, 0};
    for (signal_event event;;) {
        if (poll(&events, 1, poll_timeout(catcher.deadline)) == 0) {
            catcher.deadline = COVEY_FOREVER;
            catcher.take(job, (signal_event){.kind = EVENT_DEADLINE});
        }
        if (read(catcher.pipe_out, &event, sizeof event) != sizeof event)
            continue;
        if (event.kind == EVENT_QUIT)
            return NULL;
        catcher.take(job, event);
    }
}

/* The child of a fork has a copy of its parent's `catcher`, but not the thread. */
static local_job *catching_job(void)
{
    assert_locked(&catcher.lock);
    return catcher.pid == getpid() ? catcher.job : NULL;
}

static covey_status catcher_begin(local_job *job, bool is_controller, signal_event_fn *take)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return fail_errno(errno, "cannot make a pipe for signals");
    catcher.take = take;
    catcher.pipe_out = ends[0];
    catcher.deadline = COVEY_FOREVER;
    covey_status status = thread_start("covey-signals", catcher_run, job, &catcher.thread);
    if (status != COVEY_OK) {
        close(ends[0]);
        close(ends[1]);
        return status;
    }
    catcher.job = job;
    catcher.pipe_in = ends[1];
    catcher.pid = getpid();
    catcher.agent_pid = job->own_agent ? job->agent_pid : 0;
    catcher.first_stop = 0;
    for (size_t i = 0; i < sizeof caught_signals / sizeof *caught_signals; i++) {
        int signal = caught_signals[i];
        bool wanted = is_controller || (signal != SIGTSTP && signal != SIGPIPE);
        if (wanted && action_of(signal).sa_handler == SIG_DFL)
            handler_install(signal);
    }
    return COVEY_OK;
}

covey_status catcher_start(local_job *job, bool is_controller, signal_event_fn *take)
{
    pthread_mutex_lock(&catcher.lock);
    const local_job *present = catching_job();
    covey_status status = present ? COVEY_OK : catcher_begin(job, is_controller, take);
    pthread_mutex_unlock(&catcher.lock);
    return present && present != job ? fail(COVEY_INVALID, "another runtime has caught the signals")
                                     : status;
}

bool catcher_post(local_job *job, signal_event event)
{
    pthread_mutex_lock(&catcher.lock);
    bool caught = catching_job() == job;
    if (caught)
        event_post(event);
    pthread_mutex_unlock(&catcher.lock);
    return caught;
}

bool catcher_stop(local_job *job)
{
    if (!catcher_post(job, (signal_event){.kind = EVENT_QUIT}))
        return false;
    pthread_join(catcher.thread, NULL);
    /* The handler stays for warnings and for repeats, which must not cut the job's end short. */
    bool stopping = catcher.first_stop || job->stop_signal == SIGPIPE;
    for (size_t i = 0; i < sizeof caught_signals / sizeof *caught_signals; i++) {
        int signal = caught_signals[i];
        if (action_of(signal).sa_sigaction == on_signal &&
            (signal == SIGTSTP || (signal_is_stop(signal) && !stopping)))
            default_restore(signal);
    }
    pthread_mutex_lock(&catcher.lock);
    catcher.job = NULL;
    close(atomic_exchange(&catcher.pipe_in, -1));
    close(catcher.pipe_out);
    pthread_mutex_unlock(&catcher.lock);
    return true;
}
