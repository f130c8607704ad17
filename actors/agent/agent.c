/*
 * A proc's record belongs to the loop, except for its order while it is STARTING. It is kept after
 * the proc has ended, to answer for it, until that is replaced or ENDINGS_KEPT others have ended.
 *
 * A child's peer is lost only once the child is reaped, so that every call to it can name the
 * cause.
 */
#include "actors/agent/agent.h"

#include "actor/call.h"
#include "actors/agent/forker.h"
#include "actors/agent/output.h"
#include "base/clock.h"
#include "base/settings.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A process that has closed its link is nearly always exiting, which with a GPU takes a while. */
#define EXIT_GRACE COVEY_SECONDS(10)
#define KILLED_GRACE COVEY_SECONDS(2) /* only its last words are awaited */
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
    list_node node;
    host_agent *agent;
    fork_order order; /* its recipe is in `memory`, until the end */
    arena memory;
    uint32_t incarnation;
    net_peer *peer;
    proc_state state;
    end_reason reason;
    bool delayed, superseded;
    struct proc *predecessor, *successor;
    list_node waiters;

    struct event *exited;
    output_stream *out, *err;
    loop_timer delay, overdue, unlinked, poll;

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
    job_state *job;
    job_output_fn *write;
    void *write_arg;
    output_writer *_Atomic output; /* made at the first start, as is the forker */
    forker *forker;
    covey_duration stop_timeout;
    id_map ranks;           /* the present proc of each */
    list_node procs, ended; /* oldest first */
    size_t ended_count;
    _Atomic uint32_t alive;
    bool halting;
};

static proc *proc_find(host_agent *agent, uint64_t procs, uint32_t rank)
{
    return agent ? map_get(&agent->ranks, proc_id(procs, rank, 0)) : NULL;
}

static covey_ref proc_root(job_state *job, uint64_t process)
{
    covey_ref root = job->runtime->self;
    root.process = process;
    root.port |= PORT_OF_AGENT;
    return root;
}

covey_ref agent_proc(job_state *job, uint64_t procs, uint32_t rank)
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

void agent_visit(host_agent *agent,
                 void (*visit)(covey_ref, pid_t, const char *, const char *, void *), void *arg)
{
    LIST_FOR_EACH (node, &agent->procs) {
        const proc *each = CONTAINER_OF(node, proc, node);
        if (each->state == PROC_RUNNING)
            visit(proc_root(agent->job, each->peer->root.process), each->order.child.pid,
                  each->order.label, each->order.recipe->command[0], arg);
    }
}

/* ---- A proc's life, on the loop ---- */

static void proc_free(proc *ended)
{
    list_remove(&ended->node);
    net_peer_release(ended->peer);
    arena_clear(&ended->memory);
    free(ended);
}

static void proc_forget(proc *ended)
{
    host_agent *agent = ended->agent;
    uint64_t key = proc_id(ended->order.procs, ended->order.rank, 0);
    if (map_get(&agent->ranks, key) == ended)
        (void)map_remove(&agent->ranks, key);
    agent->ended_count--;
    proc_free(ended);
}

static void proc_remember(proc *ended)
{
    host_agent *agent = ended->agent;
    list_remove(&ended->node);
    list_append(&agent->ended, &ended->node);
    if (++agent->ended_count > ENDINGS_KEPT)
        proc_forget(CONTAINER_OF(agent->ended.next, proc, node));
}

static void proc_try_start(proc *waiting)
{
    if (waiting->state != PROC_WAITING || waiting->delayed || waiting->predecessor)
        return;
    waiting->state = PROC_STARTING;
    forker_submit(waiting->agent->forker, &waiting->order);
}

static void waiter_answer(const proc *ended, covey_token *call, operation what)
{
    (void)call_end(call, what == OPERATION_KILL ? COVEY_OK : ended->ending.status,
                   ended->ending.cause, NULL);
}

/* Its ending is set. */
static void proc_end(proc *ended)
{
    host_agent *agent = ended->agent;
    event_loop *loop = agent->job->loop;
    ended->state = PROC_ENDED;
    ended->order.recipe = NULL;
    arena_clear(&ended->memory);
    loop_timer *timers[] = {&ended->delay, &ended->overdue, &ended->unlinked, &ended->poll};
    for (size_t i = 0; i < sizeof timers / sizeof *timers; i++)
        (void)loop_timer_stop(loop, timers[i]);
    ended->peer->connection.owner = NULL;
    net_peer_lose(ended->peer, ended->ending.cause);
    for (list_node *node; (node = list_shift(&ended->waiters));) {
        proc_waiter *waiter = CONTAINER_OF(node, proc_waiter, node);
        waiter_answer(ended, waiter->call, waiter->operation);
    }
    if (ended->predecessor)
        ended->predecessor->successor = ended->successor;
    if (ended->successor) {
        ended->successor->predecessor = ended->predecessor;
        proc_try_start(ended->successor);
    }
    ended->predecessor = ended->successor = NULL;
    if (ended->superseded)
        proc_free(ended);
    else
        proc_remember(ended);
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
    started->ending.status = covey_finish(started->order.outcome);
    if (started->ending.status != COVEY_OK) {
        (void)snprintf(started->ending.cause, sizeof started->ending.cause, "%s", covey_error());
        started->ending.death.exit_code = started->ending.status == COVEY_NOT_FOUND ? 127 : 126;
        proc_end(started);
        return;
    }
    started->state = PROC_RUNNING;
    started->out =
        output_open(agent->output, started->order.child.out, STDOUT_FILENO, started->order.label);
    started->err =
        output_open(agent->output, started->order.child.err, STDERR_FILENO, started->order.label);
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

void agent_hasten(host_agent *agent, uint64_t procs, uint32_t rank)
{
    proc *present = proc_find(agent, procs, rank);
    if (present && loop_timer_stop(agent->job->loop, &present->delay))
        on_delay(&present->delay);
}

static void on_overdue(loop_timer *timer)
{
    proc_halt(CONTAINER_OF(timer, proc, overdue), END_OVERDUE);
}

static void on_unlinked(loop_timer *timer)
{
    proc *subject = CONTAINER_OF(timer, proc, unlinked);
    if (subject->reason >= END_SILENT) /* how it exits will add nothing */
        end_describe(subject);
    net_peer_lose(subject->peer,
                  *subject->ending.cause ? subject->ending.cause : "its proc has left the job");
}

void agent_child_unlinked(net_peer *child, bool silent)
{
    proc *subject = child->connection.owner;
    if (silent)
        proc_halt(subject, END_SILENT);
    loop_timer_start(child->net->loop, &subject->unlinked,
                     clock_after(subject->reason >= END_SILENT ? KILLED_GRACE : EXIT_GRACE));
}

/* A proc that has not linked, and that nothing is waiting to reach, may be any command. */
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
    if (is_covey)
        net_peer_send(child,
                      &(frame){.header = {.kind = FRAME_REQUEST, .operation = OPERATION_STOP}},
                      ORDER_ALL, false);
    if (is_covey)
        agent_hasten(subject->agent, subject->order.procs, subject->order.rank);
    proc_halt(subject, is_covey ? END_STOP : END_TERMINATE);
}

/* ---- Requests ---- */

/* These calls are the relay's, and only the loop ends them. */
static void on_waiter_end(future_watcher *watcher, covey_future *call)
{
    proc_waiter *waiter = CONTAINER_OF(watcher, proc_waiter, watcher);
    list_remove(&waiter->node);
    if (waiter->operation == OPERATION_SPAWN && future_status(call) == COVEY_CANCELLED)
        proc_halt(waiter->subject, END_KILL);
    free(waiter);
}

static covey_status proc_add(host_agent *agent, uint64_t procs, uint32_t rank,
                             const message_view *content, proc **added)
{
    proc *made = calloc(1, sizeof *made), *before = proc_find(agent, procs, rank);
    if (!made)
        return fail_no_memory();
    list_append(&agent->procs, &made->node);
    covey_status status = decode_message(&wire__start_procs__descriptor, content->data,
                                         content->length, &made->memory, &made->order.recipe);
    const Wire__StartProcs *recipe = made->order.recipe;
    if (status == COVEY_OK && (!recipe->n_command || !recipe->per_host ||
                               (before && before->incarnation >= recipe->incarnation)))
        status = fail(COVEY_INVALID, "the order to start a proc is incomplete, or a repeat");
    covey_ref root =
        proc_root(agent->job, status == COVEY_OK ? proc_id(procs, rank, recipe->incarnation) : 0);
    if (status == COVEY_OK)
        status = net_peer_get(agent->job->net, &root, &made->peer);
    if (status == COVEY_OK)
        status = map_put(&agent->ranks, proc_id(procs, rank, 0), made);
    if (status != COVEY_OK) {
        proc_free(made);
        return status;
    }
    made->agent = agent;
    made->order.procs = procs;
    made->order.rank = rank;
    made->incarnation = recipe->incarnation;
    made->peer->connection.owner = made;
    int prefix = recipe->ordinal
                     ? snprintf(made->order.label, sizeof made->order.label, "%u.", recipe->ordinal)
                     : 0;
    (void)snprintf(made->order.label + prefix, sizeof made->order.label - (size_t)prefix, "%u",
                   rank);
    list_init(&made->waiters);
    made->order.done.run = on_started;
    made->delay.fire = on_delay;
    made->overdue.fire = on_overdue;
    made->unlinked.fire = on_unlinked;
    made->poll.fire = on_poll;
    wire__death__init(&made->ending.death);
    made->ending.death.stderr_tail = made->tail;
    agent->alive++;

    if ((made->delayed = recipe->delay > 0))
        loop_timer_start(agent->job->loop, &made->delay, clock_after(recipe->delay));
    if (before && before->state == PROC_ENDED) {
        proc_forget(before);
    } else if (before) { /* it may hold a GPU or a port that the new one needs */
        before->superseded = true;
        before->successor = made;
        made->predecessor = before;
        proc_halt(before, END_REPLACED);
    }
    proc_try_start(made);
    *added = made;
    return COVEY_OK;
}

static covey_status threads_start(host_agent *agent)
{
    if (!agent->forker)
        COVEY_TRY(forker_create(agent->job, &agent->forker));
    output_writer *writer = agent->output;
    if (!writer)
        COVEY_TRY(output_create(agent->job->loop, agent->write, agent->write_arg, &writer));
    agent->output = writer;
    return COVEY_OK;
}

covey_status agent_serve(host_agent *agent, uint64_t procs, uint32_t rank, request *asked)
{
    operation what = asked->operation;
    proc *subject = proc_find(agent, procs, rank);
    if (!agent || !asked->call || agent->halting)
        return fail(COVEY_NOT_DELIVERED, "the host's agent is stopping");
    if (what != OPERATION_SPAWN && !subject)
        return fail(COVEY_NOT_DELIVERED,
                    "no such proc was started on this host, or it ended long ago");
    if (what != OPERATION_SPAWN && subject->state == PROC_ENDED) {
        waiter_answer(subject, asked->call, what == OPERATION_STOP ? OPERATION_KILL : what);
        return COVEY_OK;
    }
    proc_waiter *waiter = malloc(sizeof *waiter);
    covey_status status = waiter ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && what == OPERATION_SPAWN &&
        (status = threads_start(agent)) == COVEY_OK)
        status = proc_add(agent, procs, rank, &asked->content, &subject);
    if (status != COVEY_OK) {
        free(waiter);
        return status;
    }
    *waiter = (proc_waiter){
        .call = asked->call, .operation = what, .watcher.fire = on_waiter_end, .subject = subject};
    list_append(&subject->waiters, &waiter->node);
    future_watch(&asked->call->future, &waiter->watcher);
    if (what == OPERATION_STOP)
        proc_stop(subject);
    else if (what == OPERATION_KILL)
        proc_halt(subject, END_KILL);
    return COVEY_OK;
}

/* ---- The agent's own life ---- */

covey_status agent_create(job_state *job, job_output_fn *write, void *write_arg)
{
    host_agent *agent = malloc(sizeof *agent);
    if (!agent)
        return fail_no_memory();
    *agent = (host_agent){.job = job,
                          .write = write ? write : job_output_labelled,
                          .write_arg = write_arg,
                          .stop_timeout = setting_number(SETTING_STOP_TIMEOUT)};
    list_init(&agent->procs);
    list_init(&agent->ended);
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
    if (agent->output)
        output_await(agent->output, until);
}

void agent_halt(host_agent *agent, int64_t until)
{
    loop_call(agent->job->loop, procs_kill, agent);
    for (uint32_t alive; (alive = agent->alive) && clock_now() < until;)
        futex_wait(&agent->alive, alive, until);
}

static void procs_free(void *arg)
{
    host_agent *agent = arg;
    LIST_FOR_EACH (node, &agent->ended)
        proc_free(CONTAINER_OF(node, proc, node));
    map_clear(&agent->ranks);
    agent->job->agent = NULL;
}

void agent_destroy(host_agent *agent)
{
    if (!agent)
        return;
    loop_call(agent->job->loop, procs_free, agent);
    forker_destroy(agent->forker);
    output_destroy(agent->output);
    free(agent);
}
