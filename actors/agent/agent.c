/*
 * A host's procs: each is started, watched, stopped and reaped on the loop. Its record stays after
 * its end, to tell how it ended, until the rank is respawned or ENDINGS_KEPT others have ended.
 *
 * When a proc's link closes, its peer is not declared lost until the process has been reaped. Calls
 * to it then fail with the real cause, such as its signal, rather than with "connection closed".
 */
#include "actors/agent/agent.h"

#include "actors/agent/process.h"
#include "base/clock.h"
#include "base/settings.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A process that has closed its link is nearly always exiting, which with a GPU takes a while. */
#define EXIT_GRACE COVEY_SECONDS(10)
#define KILLED_GRACE COVEY_SECONDS(2) /* to read the rest of its stderr */
#define POLL_WITHOUT_PIDFD COVEY_MILLISECONDS(20)

typedef enum {
    PROC_WAITING, /* for its delay, or for the proc that it replaces to end */
    PROC_STARTING,
    PROC_RUNNING,
    PROC_ENDED,
} proc_state;

/* Why it is ending, from the weakest reason to the strongest. */
typedef enum {
    END_UNASKED,
    END_STOP,
    END_TERMINATE, /* a stop, for a command that is not a Covey program */
    END_OVERDUE,
    END_SILENT,
    END_AGENT, /* the agent itself is ending */
    END_REPLACED,
    END_KILL,
} end_reason;

typedef struct proc {
    bounded_entry listed; /* in the agent's table, as is `node` */
    list_node node;
    host_agent *agent;
    fork_order order; /* its recipe is in `memory`, until the end */
    arena memory;
    uint32_t incarnation;
    net_peer *peer;
    proc_state state;
    end_reason reason;
    bool delayed;
    struct proc *predecessor; /* the incarnation that it waits for */
    struct proc *successor;   /* the one that waits for it */
    list_node waiters;

    struct event *exited;
    output_stream *out, *err;
    loop_timer delay;    /* the back-off before a restart */
    loop_timer overdue;  /* kills it when a stop takes too long */
    loop_timer unlinked; /* gives up its peer, if it closes its link but does not exit */
    loop_timer poll;     /* looks for its exit, where there is no pidfd */

    proc_ending ending;
    char tail[STDERR_TAIL_BYTES];
} proc;

/* A call that ends with the proc. */
typedef struct {
    list_node node;
    covey_token *call;
    operation operation;
    future_watcher watcher;
    proc *subject;
} proc_waiter;

struct host_agent {
    local_job *job;
    work_queue forker;
    output_writer output;
    covey_duration stop_timeout;
    bounded_table ranks;    /* the latest proc of each rank */
    list_node procs;        /* those that have not ended */
    _Atomic uint32_t alive; /* their count: the futex that agent_halt() sleeps on */
    bool halting;
};

/* ---- One proc's life ---- */

static proc *proc_find(host_agent *agent, uint64_t procs, uint32_t rank)
{
    if (!agent)
        return NULL;
    assert_on_loop(agent->job->loop);
    return bounded_get(&agent->ranks, proc_id(procs, rank, 0));
}

static covey_ref proc_root(local_job *job, uint64_t process)
{
    covey_ref root = job->runtime->self;
    root.process = process;
    root.port |= PORT_OF_AGENT;
    return root;
}

static void proc_free(void *record)
{
    proc *ended = record;
    if (!ended)
        return;
    net_peer_release(ended->peer);
    arena_clear(&ended->memory);
    free(ended);
}

static void proc_try_start(proc *waiting)
{
    if (waiting->state != PROC_WAITING || waiting->delayed || waiting->predecessor)
        return;
    waiting->state = PROC_STARTING;
    work_post(&waiting->agent->forker, &waiting->order.work, fork_order_run);
}

static void proc_answer(const proc *ended, covey_token *call, operation what)
{
    (void)call_end(call, what == OPERATION_KILL ? COVEY_OK : ended->ending.status,
                   ended->ending.cause, NULL);
}

/* The caller has filled in `ending`. May free the proc. */
static void proc_end(proc *ended)
{
    host_agent *agent = ended->agent;
    ended->state = PROC_ENDED;
    ended->order.recipe = NULL;
    arena_clear(&ended->memory);
    loop_timer *timers[] = {&ended->delay, &ended->overdue, &ended->unlinked, &ended->poll};
    for (size_t i = 0; i < sizeof timers / sizeof *timers; i++)
        (void)loop_timer_stop(agent->job->loop, timers[i]);
    ended->peer->connection.owner = NULL;
    net_peer_lose(ended->peer, ended->ending.cause);
    for (list_node *node; (node = list_shift(&ended->waiters));) {
        proc_waiter *waiter = CONTAINER_OF(node, proc_waiter, node);
        proc_answer(ended, waiter->call, waiter->operation);
    }
    if (ended->predecessor)
        ended->predecessor->successor = ended->successor;
    if (ended->successor) {
        ended->successor->predecessor = ended->predecessor;
        proc_try_start(ended->successor);
    }
    ended->predecessor = ended->successor = NULL;
    list_remove(&ended->node);
    bool replaced = proc_find(agent, ended->order.procs, ended->order.rank) != ended;
    proc_free(replaced ? ended : bounded_retire(&agent->ranks, &ended->listed));
    if (atomic_fetch_sub(&agent->alive, 1) == 1)
        futex_wake(&agent->alive, INT32_MAX);
}

static void end_describe(proc *ended)
{
    proc_ending *ending = &ended->ending;
    const Wire__Death *death = &ending->death;
    bool clean = !death->signal && !death->exit_code;
    char how[128];
    if (ended->reason >= END_REPLACED) {
        ending->status = COVEY_KILLED;
        (void)snprintf(how, sizeof how, "was %s",
                       ended->reason == END_KILL ? "killed" : "replaced");
    } else if (ended->reason == END_AGENT) {
        ending->status = COVEY_PEER_LOST;
        (void)snprintf(how, sizeof how, "was killed because its host's agent was ended");
    } else if (ended->reason == END_SILENT) {
        ending->status = COVEY_PEER_LOST;
        (void)snprintf(how, sizeof how, "was silent for %.3g s (COVEY_LEASE), and was killed",
                       clock_seconds(ended->agent->job->runtime->lease));
    } else if (ended->reason == END_OVERDUE && !clean) {
        ending->status = COVEY_DEADLINE;
        (void)snprintf(how, sizeof how,
                       "had not stopped after %.3g s (COVEY_STOP_TIMEOUT), and was killed",
                       clock_seconds(ended->agent->stop_timeout));
    } else if (ended->reason == END_TERMINATE || (ended->reason == END_STOP && clean)) {
        ending->status = COVEY_OK;
        (void)snprintf(how, sizeof how, "was stopped");
    } else if (death->signal) {
        const char *name = sigabbrev_np(death->signal);
        ending->status = COVEY_FAILED;
        (void)snprintf(how, sizeof how, "was ended by SIG%s (%s)", name ? name : "?",
                       name ? sigdescr_np(death->signal) : "a real-time signal");
    } else {
        ending->status = clean ? COVEY_OK : COVEY_FAILED;
        (void)snprintf(how, sizeof how, "exited with status %d", death->exit_code);
    }
    char pid[32] = "";
    if (ended->order.child.pid)
        (void)snprintf(pid, sizeof pid, " (pid %d)", ended->order.child.pid);
    (void)snprintf(ending->cause, sizeof ending->cause, "its proc%s %s", pid, how);
}

static void proc_check(proc *running)
{
    if (running->exited)
        (void)event_del(running->exited);
    if (!process_reap(&running->order.child, &running->ending.death.exit_code,
                      &running->ending.death.signal)) {
        loop_timer_start(running->agent->job->loop, &running->poll,
                         clock_after(POLL_WITHOUT_PIDFD));
        return;
    }
    if (running->exited)
        event_free(running->exited);
    output_close(running->out, NULL);
    output_close(running->err, running->tail);
    net_drain(running->agent->job->net, running->peer->root.process);
    end_describe(running);
    proc_end(running);
}

static void on_exit_event(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    proc_check(arg);
}

static void on_poll(loop_timer *timer)
{
    proc_check(CONTAINER_OF(timer, proc, poll));
}

static void reason_act(proc *running)
{
    if (running->reason >= END_TERMINATE)
        process_signal(&running->order.child, running->reason == END_TERMINATE ? SIGTERM : SIGKILL);
}

/* Acts on `reason`, unless it is already ending for one as strong. */
static void proc_halt(proc *subject, end_reason reason)
{
    if (reason <= subject->reason || subject->state == PROC_ENDED)
        return;
    subject->reason = reason;
    if (subject->state == PROC_RUNNING) {
        reason_act(subject);
    } else if (subject->state == PROC_WAITING && reason != END_STOP) {
        end_describe(subject);
        proc_end(subject);
    }
}

static void on_started(loop_task *task)
{
    proc *started = CONTAINER_OF(task, proc, order.done);
    host_agent *agent = started->agent;
    started->ending.status = kept_hand_over(&started->order.outcome);
    if (started->ending.status != COVEY_OK) {
        (void)snprintf(started->ending.cause, sizeof started->ending.cause, "%s", covey_error());
        started->ending.death.exit_code = started->ending.status == COVEY_NOT_FOUND ? 127 : 126;
        proc_end(started);
        return;
    }
    started->state = PROC_RUNNING;
    started->out =
        output_open(&agent->output, started->order.child.out, STDOUT_FILENO, started->order.label);
    started->err =
        output_open(&agent->output, started->order.child.err, STDERR_FILENO, started->order.label);
    if (started->order.child.pidfd >= 0)
        started->exited = event_new(loop_base(agent->job->loop), started->order.child.pidfd,
                                    EV_READ, on_exit_event, started);
    reason_act(started);
    if (!started->exited || event_add(started->exited, NULL) != 0)
        proc_check(started);
}

static void on_delay(loop_timer *timer)
{
    proc *waiting = CONTAINER_OF(timer, proc, delay);
    waiting->delayed = false;
    proc_try_start(waiting);
}

static void proc_hasten(proc *waiting)
{
    if (loop_timer_stop(waiting->agent->job->loop, &waiting->delay))
        on_delay(&waiting->delay);
}

static void on_overdue(loop_timer *timer)
{
    proc_halt(CONTAINER_OF(timer, proc, overdue), END_OVERDUE);
}

static void on_unlinked(loop_timer *timer)
{
    proc *subject = CONTAINER_OF(timer, proc, unlinked);
    if (subject->reason >= END_SILENT) /* we killed it, so its exit status would add nothing */
        end_describe(subject);
    net_peer_lose(subject->peer,
                  *subject->ending.cause ? subject->ending.cause : "its proc has left the job");
}

void agent_child_unlinked(net_peer *child, bool silent)
{
    assert_on_loop(child->net->loop);
    proc *subject = child->connection.owner;
    if (silent)
        proc_halt(subject, END_SILENT);
    loop_timer_start(child->net->loop, &subject->unlinked,
                     clock_after(subject->reason >= END_SILENT ? KILLED_GRACE : EXIT_GRACE));
}

/*
 * A Covey program is asked to stop by a message. A proc that has never linked, and for which no
 * mail waits, may be any command (`covey exec`), so it gets SIGTERM instead.
 */
static void proc_stop(proc *subject)
{
    if (subject->reason != END_UNASKED)
        return;
    net_peer *child = subject->peer;
    lock_take(&child->lock);
    bool is_covey = child->connection.was_linked || !list_empty(&child->barrier.held);
    lock_drop(&child->lock);
    loop_timer_start(child->net->loop, &subject->overdue,
                     clock_after(subject->agent->stop_timeout));
    if (is_covey) {
        net_peer_send(child,
                      &(frame){.header = {.kind = FRAME_REQUEST, .operation = OPERATION_STOP}},
                      ORDER_ALL, false);
        proc_hasten(subject);
    }
    proc_halt(subject, is_covey ? END_STOP : END_TERMINATE);
}

/* ---- Requests ---- */

/* Runs on the loop: only relays make these calls, and only they and proc_end() end them. */
static void on_waiter_end(future_watcher *watcher, covey_future *call)
{
    proc_waiter *waiter = CONTAINER_OF(watcher, proc_waiter, watcher);
    list_remove(&waiter->node);
    if (waiter->operation == OPERATION_SPAWN && future_status(call) == COVEY_CANCELLED)
        proc_halt(waiter->subject, END_KILL);
    free(waiter);
}

/* Starts the process once its delay is over and `before`, the rank's last proc, has ended. */
static void proc_begin(proc *made, proc *before)
{
    host_agent *agent = made->agent;
    list_append(&agent->procs, &made->node);
    agent->alive++;
    made->peer->connection.owner = made;
    covey_duration delay = made->order.recipe->delay;
    if ((made->delayed = delay > 0))
        loop_timer_start(agent->job->loop, &made->delay, clock_after(delay));
    if (before && before->state == PROC_ENDED) {
        bounded_remove(&agent->ranks, &before->listed);
        proc_free(before);
    } else if (before) { /* it may hold a GPU or a port that the new one needs */
        before->successor = made;
        made->predecessor = before;
        proc_halt(before, END_REPLACED);
    }
    proc_try_start(made);
}

/* `content` is a wire.StartProcs. It is refused unless it is newer than the rank's last proc. */
static covey_status proc_add(host_agent *agent, uint64_t procs, uint32_t rank,
                             const message_view *content, proc **added)
{
    COVEY_TRY(work_ensure(&agent->forker));
    COVEY_TRY(work_ensure(&agent->output.thread));
    proc *made = malloc(sizeof *made), *before = proc_find(agent, procs, rank);
    if (!made)
        return fail_no_memory();
    local_job *job = agent->job;
    *made = (proc){.agent = agent,
                   .order = {.job = job, .procs = procs, .rank = rank, .done.run = on_started},
                   .delay.fire = on_delay,
                   .overdue.fire = on_overdue,
                   .unlinked.fire = on_unlinked,
                   .poll.fire = on_poll,
                   .ending.death = WIRE__DEATH__INIT};
    made->ending.death.stderr_tail = made->tail;
    list_init(&made->waiters);
    covey_status status = decode_message(&wire__start_procs__descriptor, content->data,
                                         content->length, &made->memory, &made->order.recipe);
    const Wire__StartProcs *recipe = made->order.recipe;
    if (status == COVEY_OK && (!recipe->n_command || !recipe->per_host ||
                               (before && before->incarnation >= recipe->incarnation)))
        status = fail(COVEY_INVALID, "the order to start a proc is incomplete, or a repeat");
    if (status == COVEY_OK) {
        made->incarnation = recipe->incarnation;
        covey_ref root = proc_root(job, proc_id(procs, rank, made->incarnation));
        status = net_peer_get(job->net, &root, &made->peer);
    }
    if (status == COVEY_OK)
        status = bounded_put(&agent->ranks, proc_id(procs, rank, 0), &made->listed);
    if (status != COVEY_OK) {
        proc_free(made);
        return status;
    }
    char *label = made->order.label;
    if (recipe->ordinal)
        (void)snprintf(label, sizeof made->order.label, "%u.%u", recipe->ordinal, rank);
    else
        (void)snprintf(label, sizeof made->order.label, "%u", rank);
    proc_begin(made, before);
    *added = made;
    return COVEY_OK;
}

covey_status agent_serve(host_agent *agent, uint64_t procs, uint32_t rank, request *req)
{
    operation what = req->operation;
    proc *subject = proc_find(agent, procs, rank);
    if (!agent || !req->call || agent->halting)
        return fail(COVEY_NOT_DELIVERED, "the host's agent is stopping");
    if (what != OPERATION_SPAWN && !subject)
        return fail(COVEY_NOT_DELIVERED,
                    "no such proc was started on this host, or it ended long ago");
    if (what != OPERATION_SPAWN && subject->state == PROC_ENDED) {
        proc_answer(subject, req->call, what == OPERATION_STOP ? OPERATION_KILL : what);
        return COVEY_OK;
    }
    proc_waiter *waiter = malloc(sizeof *waiter);
    covey_status status = waiter ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && what == OPERATION_SPAWN)
        status = proc_add(agent, procs, rank, &req->content, &subject);
    if (status != COVEY_OK) {
        free(waiter);
        return status;
    }
    *waiter = (proc_waiter){
        .call = req->call, .operation = what, .watcher.fire = on_waiter_end, .subject = subject};
    list_append(&subject->waiters, &waiter->node);
    future_watch(&req->call->future, &waiter->watcher);
    if (what == OPERATION_STOP)
        proc_stop(subject);
    else if (what == OPERATION_KILL)
        proc_halt(subject, END_KILL);
    return COVEY_OK;
}

covey_ref agent_proc(local_job *job, uint64_t procs, uint32_t rank)
{
    const proc *present = proc_find(job->agent, procs, rank);
    return proc_root(job, proc_id(procs, rank, present ? present->incarnation : 0));
}

const proc_ending *agent_ending(host_agent *agent, uint64_t procs, uint32_t rank)
{
    const proc *present = proc_find(agent, procs, rank);
    return present && (present->state == PROC_ENDED || *present->ending.cause) ? &present->ending
                                                                               : NULL;
}

void agent_hasten(host_agent *agent, uint64_t procs, uint32_t rank)
{
    proc *present = proc_find(agent, procs, rank);
    if (present)
        proc_hasten(present);
}

void agent_visit(host_agent *agent,
                 void (*visit)(covey_ref, pid_t, const char *, const char *, void *), void *arg)
{
    assert_on_loop(agent->job->loop);
    LIST_FOR_EACH (node, &agent->procs) {
        const proc *each = CONTAINER_OF(node, proc, node);
        if (each->state == PROC_RUNNING)
            visit(proc_root(agent->job, each->peer->root.process), each->order.child.pid,
                  each->order.label, each->order.recipe->command[0], arg);
    }
}

/* ---- The agent's own life ---- */

covey_status agent_create(local_job *job, job_output_fn *write, void *write_arg)
{
    host_agent *agent = malloc(sizeof *agent);
    if (!agent)
        return fail_no_memory();
    *agent = (host_agent){.job = job, .stop_timeout = setting_number(SETTING_STOP_TIMEOUT)};
    work_init(&agent->forker, "covey-agent", 1);
    output_init(&agent->output, job->loop, write ? write : job_output_labelled, write_arg);
    bounded_init(&agent->ranks, ENDINGS_KEPT);
    list_init(&agent->procs);
    job->agent = agent;
    return COVEY_OK;
}

static void procs_kill(void *arg)
{
    host_agent *agent = arg;
    agent->halting = true;
    LIST_FOR_EACH (node, &agent->procs)
        proc_halt(CONTAINER_OF(node, proc, node), END_AGENT);
}

void agent_flush(host_agent *agent, int64_t until)
{
    output_await(&agent->output, until);
}

void agent_halt(host_agent *agent, int64_t until)
{
    assert(!loop_is_current(agent->job->loop));
    loop_call(agent->job->loop, procs_kill, agent);
    for (uint32_t alive; (alive = agent->alive) && clock_now() < until;)
        futex_wait(&agent->alive, alive, until);
}

static void procs_free(void *arg)
{
    host_agent *agent = arg;
    bounded_clear(&agent->ranks, proc_free);
    agent->job->agent = NULL;
}

void agent_destroy(host_agent *agent)
{
    if (!agent)
        return;
    loop_call(agent->job->loop, procs_free, agent);
    work_stop(&agent->forker);
    output_finish(&agent->output);
    free(agent);
}
