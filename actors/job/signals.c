#include "actors/job/signals.h"

#include "actors/agent/agent.h"
#include "actors/cast/cast.h"
#include "actors/cast/relay.h"
#include "actors/job/catcher.h"
#include "actors/job/hosts.h"
#include "actors/mesh/supervisor.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/process_exit.h"
#include "base/settings.h"

#include <covey/job.h>
#include <signal.h>
#include <unistd.h>

/* How long a signal to the whole job may take to reach all of its processes. */
#define SPREAD_TIME COVEY_SECONDS(2)

/* How long Ctrl-Z waits for the hosts to suspend their procs. */
#define SUSPEND_TIME COVEY_SECONDS(2)

static struct {
    pthread_mutex_t lock;
    pthread_mutex_t running; /* one run at a time */
    local_job *job;          /* NULL if there is no hook */
    covey_signal_fn *function;
    void *arg;
    _Atomic bool went_on;  /* it returned COVEY_PENDING for a stop signal */
    _Atomic bool returned; /* covey_main()'s controller has */
} hook = {.lock = PTHREAD_MUTEX_INITIALIZER, .running = PTHREAD_MUTEX_INITIALIZER};

static bool is_controller(const local_job *job)
{
    return !job->own_agent && !job->leases->is_agent;
}

/* ---- In the controller ---- */

static Wire__Signal signal_message(int signal)
{
    Wire__Signal message = WIRE__SIGNAL__INIT;
    message.number = signal;
    return message;
}

static covey_future *hosts_signal(local_job *job, int signal)
{
    Wire__Signal message = signal_message(signal);
    cast_spec spec = {.operation = OPERATION_SIGNAL,
                      .content = message_view_wrap(&message.base),
                      .timeout = COVEY_FOREVER};
    member_group *hosts = job_hosts(job);
    covey_future *told = NULL;
    if (hosts && route_to_view(hosts, &(view){1, {{0, 1, {hosts->count}, {1}}}, {""}},
                               &spec.route) == COVEY_OK)
        (void)cast_issue(&spec, &told);
    route_release(spec.route);
    members_release(hosts);
    return told;
}

void job_terminate(local_job *job)
{
    int none = 0;
    (void)atomic_compare_exchange_strong(&job->stop_signal, &none, SIGTERM);
    if (job->own_agent)
        loop_call(job->loop, relays_note_ending, job);
    (void)actor_halt(job->runtime, ROOT_ACTOR, true);
    hosts_end_waits(job);
    supervisors_terminate(job); /* an owner that is stuck in a handler would not pass it on */
}

/* covey_error() says why. */
static void controller_end(local_job *job)
{
    covey_runtime *runtime = job->runtime;
    if (runtime->unhandled) {
        runtime->unhandled();
        return;
    }
    (void)call_end((covey_token *)runtime->outcome, COVEY_STOPPED, covey_error(), NULL);
    job_terminate(job);
}

static const char *stop_name(int signal)
{
    if (signal == SIGPIPE)
        return "stopped by a broken pipe";
    return signal == SIGINT ? "interrupted" : signal == SIGHUP ? "hung up" : "terminated";
}

/* One run of the hook. It is an actor, since the root's thread may be busy in the failure hook. */
typedef struct {
    int signal;
    bool went_on;
} hook_run;

static covey_status hook_run_init(covey_ctx *ctx, hook_run *run, const Covey__Values *none)
{
    (void)none;
    pthread_mutex_lock(&hook.running);
    pthread_mutex_lock(&hook.lock);
    covey_signal_fn *function = hook.job ? hook.function : NULL;
    void *arg = hook.arg;
    pthread_mutex_unlock(&hook.lock);
    covey_status status = function ? function(ctx->runtime->root, arg, run->signal) : COVEY_OK;
    pthread_mutex_unlock(&hook.running);

    bool stops = signal_is_stop(run->signal);
    if (status == COVEY_PENDING) {
        run->went_on = true;
        hook.went_on |= stops;
    } else if (status != COVEY_OK && stops) {
        log_write(COVEY_LOG_ERROR, "the signal hook failed: %s", error_for(status));
    } else if (status != COVEY_OK) {
        (void)fail(status, "the signal hook failed: %s", error_for(status));
        controller_end(ctx->runtime->job);
    }
    return covey_exit(ctx, COVEY_OK);
}

static void hook_run_cleanup(covey_ctx *ctx, hook_run *run, covey_status status, const char *cause)
{
    (void)status, (void)cause;
    if (signal_is_stop(run->signal) && !run->went_on)
        (void)catcher_post(ctx->runtime->job, (signal_event){.kind = EVENT_HOOK_DONE});
}

COVEY_ACTOR(signal_hook, hook_run, COVEY_DEDICATED,
            COVEY_INIT(Covey__Values, covey__values, hook_run_init),
            COVEY_CLEANUP(hook_run_cleanup));

/* Starts a run of the hook. False if there is none, or the root is ending already. */
static bool hook_post(local_job *job, int signal)
{
    pthread_mutex_lock(&hook.lock);
    bool hooked = hook.job == job;
    pthread_mutex_unlock(&hook.lock);
    hook_run run = {.signal = signal};
    return hooked &&
           covey_spawn(job->runtime->root, &signal_hook,
                       COVEY_OPTIONS(covey_spawn_options, .state = &run), NULL) == COVEY_OK;
}

static void controller_stop(local_job *job, int signal)
{
    int none = 0;
    if (!atomic_compare_exchange_strong(&job->stop_signal, &none, signal)) {
        if (signal == SIGINT) /* the user will not wait for ranks to save after a failure */
            process_exit_now(128 + signal);
    } else if (hook_post(job, signal)) {
        catcher_set_deadline(clock_after(setting_number(SETTING_STOP_TIMEOUT)));
    } else {
        (void)fail(COVEY_STOPPED, "%s", stop_name(signal));
        controller_end(job);
    }
}

static void controller_suspend(local_job *job)
{
    catcher_suspend_begin();
    covey_future *told = hosts_signal(job, SIGTSTP);
    if (told)
        (void)covey_wait_for(told, SUSPEND_TIME);
    covey_future_release(told);
    catcher_suspend_finish();
    covey_future_release(hosts_signal(job, SIGCONT));
}

/* ---- In an agent or a proc ---- */

static covey_future *signal_report(local_job *job, int signal, bool of_host)
{
    Wire__Signal message = signal_message(signal);
    message.of_host = of_host;
    member_group *own_host = job->own_agent ? job_hosts(job) : NULL;
    covey_ref above = own_host ? own_host->agents[0] : hosts_controller(job);
    members_release(own_host);
    return request_call(job->runtime->root, above, OPERATION_SIGNALLED, &message.base,
                        job->runtime->lease);
}

/* Asks twice: the controller may get the same signal a moment later. */
static bool job_is_ending(local_job *job, int signal)
{
    if (covey_finish(signal_report(job, signal, !job->own_agent)) == COVEY_OK)
        return true;
    return covey_wait_for(job->runtime->ended, SPREAD_TIME) != COVEY_PENDING ||
           covey_finish(signal_report(job, signal, !job->own_agent)) == COVEY_OK;
}

static void end_alone(local_job *job, int signal)
{
    if (!job->own_agent) {
        log_write(COVEY_LOG_WARNING, "its agent was %s, so this host leaves the job",
                  stop_name(signal));
        agent_terminate(job->agent);
        (void)actor_halt(job->runtime, ROOT_ACTOR, false);
        return;
    }
    if (!job->runtime->unhandled) /* the program owns main, so its exit status will not tell */
        log_write(COVEY_LOG_WARNING, "this proc was %s, and ends", stop_name(signal));
    /* Unreported, so that their owners hear of this proc's death and not of a kill. */
    loop_call(job->loop, relays_resign, job);
    job->stop_signal = signal;
    job->dies_by_signal = true;
    job_terminate(job);
    catcher_set_deadline(clock_after(setting_number(SETTING_STOP_TIMEOUT)));
}

/* ---- On the catcher's thread ---- */

static void warning_take(local_job *job, int signal)
{
    static int64_t last_warnings[2];
    int64_t *last = &last_warnings[signal == SIGUSR2];
    if (*last && clock_now() - *last < REPEAT_TIME)
        return;
    *last = clock_now();
    (void)hook_post(job, signal);
    if (is_controller(job))
        covey_future_release(hosts_signal(job, signal));
    else if (!job->own_agent && hosts_controller(job).process) /* it may have no job yet */
        covey_future_release(signal_report(job, signal, true));
}

static void signal_take(local_job *job, signal_event event)
{
    int signal = event.signal;
    if (signal_is_stop(signal) && job->leases->is_agent)
        agent_note_preempted(job->agent);
    if (signal == SIGTSTP)
        controller_suspend(job);
    else if (!signal_is_stop(signal))
        warning_take(job, signal);
    else if (is_controller(job))
        controller_stop(job, signal);
    else if (!job->stop_signal && (event.certain || !job_is_ending(job, signal)))
        end_alone(job, signal);
}

static void deadline_take(local_job *job)
{
    if (job->own_agent)
        signal_die(job->stop_signal);
    if (hook.went_on && hook.returned) /* an ordinary end, in which the ranks' time is their own */
        return;
    (void)fail(
        COVEY_STOPPED, "%s, and %s after %s (COVEY_STOP_TIMEOUT)", stop_name(job->stop_signal),
        hook.went_on ? "the controller had not returned" : "its signal hook had not finished",
        setting_text(SETTING_STOP_TIMEOUT));
    controller_end(job);
}

static void event_take(local_job *job, signal_event event)
{
    if (event.kind == EVENT_SIGNAL) {
        signal_take(job, event);
    } else if (event.kind == EVENT_DEADLINE) {
        deadline_take(job);
    } else {
        catcher_set_deadline(COVEY_FOREVER);
        (void)fail(COVEY_STOPPED, "%s", stop_name(job->stop_signal));
        controller_end(job);
    }
}

/* ---- Beginning and ending ---- */

covey_status signals_catch(local_job *job)
{
    return catcher_start(job, is_controller(job), event_take);
}

covey_status covey_catch_signals(covey_ctx *root, covey_signal_fn *function, void *arg)
{
    local_job *job;
    COVEY_TRY(job_of(root->runtime, &job));
    if (root != root->runtime->root)
        return fail(COVEY_INVALID, "only the root can catch signals");
    COVEY_TRY(signals_catch(job));
    pthread_mutex_lock(&hook.lock);
    hook.job = function ? job : NULL;
    hook.function = function;
    hook.arg = arg;
    pthread_mutex_unlock(&hook.lock);
    return COVEY_OK;
}

void signals_note_return(void)
{
    hook.returned = true;
}

void signals_release(local_job *job)
{
    if (!catcher_stop(job))
        return;
    pthread_mutex_lock(&hook.lock);
    hook.job = NULL;
    hook.went_on = hook.returned = false;
    pthread_mutex_unlock(&hook.lock);
}

/* ---- Requests ---- */

/* Acts as if the controller had got the signal itself, but never dies of it. */
static void controller_deliver(local_job *job, int signal)
{
    bool program_handles_it = signal_has_own_handler(signal);
    if (program_handles_it && signal_is_stop(signal))
        job->stop_signal = signal;
    if (program_handles_it)
        (void)kill(getpid(), signal);
    bool caught = catcher_post(job, (signal_event){EVENT_SIGNAL, signal, true});
    if (!caught && !signal_is_stop(signal)) {
        covey_future_release(hosts_signal(job, signal));
    } else if (!caught && !program_handles_it) {
        (void)fail(COVEY_STOPPED, "%s", stop_name(signal));
        controller_end(job);
    }
}

covey_status signals_serve_report(covey_runtime *runtime, request *req)
{
    local_job *job = runtime->job;
    Wire__Signal got;
    COVEY_TRY(signal_decode(req, &got));
    if (job->agent && signal_is_stop(got.number))
        agent_note_signalled(job->agent, req->from.process);
    if (!is_controller(job)) {
        covey_token_forward(call_retain(req->call), signal_report(job, got.number, false));
        return COVEY_OK;
    }
    bool ending = job->stop_signal;
    if (!signal_is_stop(got.number)) {
        if (got.number == SIGUSR1 || got.number == SIGUSR2)
            controller_deliver(job, got.number);
    } else if (got.of_host && !ending && (ending = hosts_note_leaving(job, req->from.process))) {
        controller_deliver(job, SIGTERM);
    }
    (void)call_end(req->call, ending ? COVEY_OK : COVEY_NOT_FOUND, NULL, NULL);
    return COVEY_OK;
}

covey_status signals_serve_in_agent(covey_runtime *runtime, request *req)
{
    Wire__Signal got;
    COVEY_TRY(signal_decode(req, &got));
    if (got.number == SIGTSTP || got.number == SIGCONT)
        liveness_suspend(got.number == SIGTSTP);
    agent_signal(runtime->job->agent, got.number == SIGTSTP ? SIGSTOP : got.number);
    (void)call_end(req->call, COVEY_OK, NULL, NULL);
    return COVEY_OK;
}

/* A program that lists no actor types is not waiting on its runtime, so it gets a real signal. */
covey_status signals_serve_in_proc(covey_runtime *runtime, request *req)
{
    Wire__Signal got;
    COVEY_TRY(signal_decode(req, &got));
    if (*runtime->types || runtime->find_type || runtime->unhandled)
        job_terminate(runtime->job);
    else
        (void)kill(0, got.number);
    return COVEY_OK;
}
