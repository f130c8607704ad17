/*
 * A proc's record belongs to the loop, except while it is STARTING: then the starter thread reads
 * its recipe and fills in its process. That thread lasts as long as the agent, because the
 * parent-death signal follows the thread that forked.
 *
 * A child's peer is lost only once the child is reaped, so that every call to it can name the
 * cause.
 */
#include "actors/job/agent.h"

#include "actor/call.h"
#include "actors/job/output.h"
#include "actors/job/process.h"
#include "base/clock.h"
#include "base/settings.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A process that has closed its link is nearly always about to exit. */
#define EXIT_GRACE COVEY_SECONDS(2)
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
    list_node node, start_node;
    agent *host;
    uint64_t procs;
    uint32_t rank, incarnation;
    char label[24];
    arena memory;
    const Wire__StartProcs *recipe;
    net_peer *peer;
    proc_state state;
    end_reason reason;
    bool delayed, superseded;
    struct proc *predecessor, *successor;
    list_node waiters;

    child_process child;
    covey_future *started; /* how starting went */
    loop_task back;
    struct event *exited;
    output_stream *out, *err;
    loop_timer delay, overdue, unlinked, poll;

    covey_status status;
    char cause[256];
    Wire__Death death;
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

struct agent {
    job *job;
    job_output_fn *write;
    void *write_arg;
    output *_Atomic output; /* made with the thread, at the first start */
    covey_duration stop_timeout;
    id_map ranks; /* the present proc of each */
    list_node procs;
    _Atomic uint32_t alive;
    bool halting;

    pthread_t starter;
    loop_waiter starter_waiter;
    small_lock lock;
    list_node to_start;
    bool closing;
};

static proc *proc_find(agent *host, uint64_t procs, uint32_t rank)
{
    return host ? map_get(&host->ranks, proc_id(procs, rank, 0)) : NULL;
}

static covey_ref proc_root(job *within, uint64_t process)
{
    covey_ref root = within->runtime->self;
    root.process = process;
    root.port |= PORT_OF_AGENT;
    return root;
}

covey_ref agent_proc(job *within, uint64_t procs, uint32_t rank)
{
    const proc *present = proc_find(within->agent, procs, rank);
    return proc_root(within, proc_id(procs, rank, present ? present->incarnation : 0));
}

const Wire__Death *agent_death(agent *host, uint64_t procs, uint32_t rank)
{
    const proc *present = proc_find(host, procs, rank);
    return present && present->state == PROC_ENDED ? &present->death : NULL;
}

bool agent_has_killed(agent *host, uint64_t procs, uint32_t rank)
{
    const proc *present = proc_find(host, procs, rank);
    return present && present->state == PROC_ENDED && present->status == COVEY_KILLED;
}

void agent_visit(agent *host, void (*visit)(covey_ref, pid_t, const char *, const char *, void *),
                 void *arg)
{
    LIST_FOR_EACH (node, &host->procs) {
        const proc *each = CONTAINER_OF(node, proc, node);
        if (each->state == PROC_RUNNING)
            visit(proc_root(host->job, each->peer->root.process), each->child.pid, each->label,
                  each->recipe->command[0], arg);
    }
}

/* ---- The starter thread ---- */

static covey_status ticket_make(const proc *starting, int *fd)
{
    job *within = starting->host->job;
    Covey__Ref agent_root;
    covey_ref_to_message(within->runtime->self, &agent_root);
    Wire__Ticket ticket = WIRE__TICKET__INIT;
    ticket.secret = (ProtobufCBinaryData){SECRET_BYTES, within->net->secret.bytes};
    ticket.process = proc_id(starting->procs, starting->rank, starting->recipe->incarnation);
    ticket.bind_host = (ProtobufCBinaryData){16, within->bind.host};
    ticket.advertise_host = (ProtobufCBinaryData){16, within->net->address.host};
    ticket.agent = &agent_root;
    ticket.agent_pid = (uint32_t)getpid();
    ticket.procs = starting->procs;
    ticket.rank = starting->rank;
    ticket.label = (char *)starting->label;
    return ticket_write(&ticket, fd);
}

static covey_status proc_exec(proc *starting)
{
    const Wire__StartProcs *recipe = starting->recipe;
    proc_placement placement;
    int ticket;
    COVEY_TRY(placement_plan(recipe, starting->rank % recipe->per_host, &placement));
    const struct {
        const char *name;
        uint32_t value;
    } numbers[] = {
        {"RANK", starting->rank},
        {"ROLE_RANK", starting->rank},
        {"WORLD_SIZE", recipe->count},
        {"LOCAL_RANK", starting->rank % recipe->per_host},
        {"LOCAL_WORLD_SIZE", recipe->per_host},
        {"GROUP_RANK", starting->rank / recipe->per_host},
    };
    enum {
        NUMBERS = sizeof numbers / sizeof *numbers
    };
    char texts[NUMBERS + 1][48];
    char **env = calloc(NUMBERS + recipe->n_env + 3 + recipe->n_command + 1, sizeof *env);
    covey_status status = env ? ticket_make(starting, &ticket) : fail_no_memory();
    if (status != COVEY_OK) {
        free(env);
        return status;
    }
    size_t count = 0;
    for (; count < NUMBERS; count++)
        (void)snprintf(env[count] = texts[count], sizeof *texts, "%s=%u", numbers[count].name,
                       numbers[count].value);
    for (size_t i = 0; i < recipe->n_env; i++)
        env[count++] = recipe->env[i];
    if (*placement.gpu_env)
        env[count++] = placement.gpu_env;
    (void)snprintf(env[count++] = texts[NUMBERS], sizeof *texts, "COVEY_TICKET_FD=%d", ticket);
    char **command = memcpy(env + count + 1, recipe->command, recipe->n_command * sizeof *command);
    status = process_start(&(process_recipe){command, recipe->directory, env, ticket, &placement},
                           &starting->child);
    close(ticket);
    free(env);
    return status;
}

static void *starter_run(void *arg)
{
    agent *host = arg;
    for (;;) {
        lock_take(&host->lock);
        list_node *node = list_shift(&host->to_start);
        bool closing = host->closing;
        lock_drop(&host->lock);
        if (node) {
            proc *starting = CONTAINER_OF(node, proc, start_node);
            starting->started = future_ended(proc_exec(starting));
            loop_post(host->job->loop, &starting->back);
        } else if (closing) {
            return NULL;
        } else {
            (void)loop_wait(&host->starter_waiter, COVEY_FOREVER);
        }
    }
}

static covey_status threads_start(agent *host)
{
    output *writer;
    if (host->output)
        return COVEY_OK;
    COVEY_TRY(output_create(host->job->loop, host->write, host->write_arg, &writer));
    covey_status status = thread_start("covey-agent", starter_run, host, &host->starter);
    if (status == COVEY_OK)
        host->output = writer;
    else
        output_destroy(writer);
    return status;
}

/* ---- A proc's life, on the loop ---- */

static void proc_free(proc *ended)
{
    list_remove(&ended->node);
    net_peer_release(ended->peer);
    arena_clear(&ended->memory);
    free(ended);
}

static void proc_try_start(proc *waiting)
{
    agent *host = waiting->host;
    if (waiting->state != PROC_WAITING || waiting->delayed || waiting->predecessor)
        return;
    waiting->state = PROC_STARTING;
    lock_take(&host->lock);
    list_append(&host->to_start, &waiting->start_node);
    lock_drop(&host->lock);
    loop_wake(&host->starter_waiter);
}

static void waiter_answer(const proc *ended, covey_token *call, operation what)
{
    (void)call_end(call, what == OPERATION_KILL ? COVEY_OK : ended->status, ended->cause, NULL);
}

/* Its status and cause are set. */
static void proc_end(proc *ended)
{
    agent *host = ended->host;
    event_loop *loop = host->job->loop;
    ended->state = PROC_ENDED;
    ended->recipe = NULL;
    arena_clear(&ended->memory);
    loop_timer *timers[] = {&ended->delay, &ended->overdue, &ended->unlinked, &ended->poll};
    for (size_t i = 0; i < sizeof timers / sizeof *timers; i++)
        (void)loop_timer_stop(loop, timers[i]);
    ended->peer->owner = NULL;
    net_peer_lose(ended->peer, ended->cause);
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
    if (atomic_fetch_sub(&host->alive, 1) == 1)
        futex_wake(&host->alive, INT32_MAX);
}

static void end_describe(proc *ended)
{
    const Wire__Death *death = &ended->death;
    char how[128];
    const char *signal = sigabbrev_np(death->signal);
    if (death->signal)
        (void)snprintf(how, sizeof how, "was ended by SIG%s (%s)", signal ? signal : "?",
                       signal ? sigdescr_np(death->signal) : "a real-time signal");
    else
        (void)snprintf(how, sizeof how, "exited with status %d", death->exit_code);
    bool clean = !death->signal && !death->exit_code;
    ended->status = clean ? COVEY_OK : COVEY_FAILED;
    if (ended->reason >= END_REPLACED) {
        ended->status = COVEY_KILLED;
        (void)snprintf(how, sizeof how, "was %s",
                       ended->reason == END_KILL ? "killed" : "replaced");
    } else if (ended->reason == END_AGENT) {
        ended->status = COVEY_PEER_LOST;
        (void)snprintf(how, sizeof how, "was killed because its host's agent was ended");
    } else if (ended->reason == END_SILENT || (ended->reason == END_OVERDUE && !clean)) {
        bool silent = ended->reason == END_SILENT;
        ended->status = silent ? COVEY_PEER_LOST : COVEY_DEADLINE;
        (void)snprintf(
            how, sizeof how, "%s %.3g s (%s), and was killed",
            silent ? "was silent for" : "had not stopped after",
            clock_seconds(silent ? ended->host->job->runtime->lease : ended->host->stop_timeout),
            silent ? "COVEY_LEASE" : "COVEY_STOP_TIMEOUT");
    } else if (ended->reason == END_TERMINATE || (ended->reason == END_STOP && clean)) {
        ended->status = COVEY_OK;
        (void)snprintf(how, sizeof how, "was stopped");
    }
    char pid[32] = "";
    if (ended->child.pid)
        (void)snprintf(pid, sizeof pid, " (pid %d)", ended->child.pid);
    (void)snprintf(ended->cause, sizeof ended->cause, "its proc%s %s", pid, how);
}

static void proc_check(proc *running)
{
    if (running->exited)
        (void)event_del(running->exited);
    if (!process_reap(&running->child, &running->death.exit_code, &running->death.signal)) {
        loop_timer_start(running->host->job->loop, &running->poll, clock_after(POLL_WITHOUT_PIDFD));
        return;
    }
    if (running->exited)
        event_free(running->exited);
    output_close(running->out, NULL);
    output_close(running->err, running->tail);
    net_peer_drain(running->peer);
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
        process_signal(&running->child, running->reason == END_TERMINATE ? SIGTERM : SIGKILL);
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
    proc *started = CONTAINER_OF(task, proc, back);
    agent *host = started->host;
    started->status = covey_finish(started->started);
    if (started->status != COVEY_OK) {
        (void)snprintf(started->cause, sizeof started->cause, "%s", covey_error());
        started->death.exit_code = started->status == COVEY_NOT_FOUND ? 127 : 126;
        proc_end(started);
        return;
    }
    started->state = PROC_RUNNING;
    started->out = output_open(host->output, started->child.out, STDOUT_FILENO, started->label);
    started->err = output_open(host->output, started->child.err, STDERR_FILENO, started->label);
    if (started->child.pidfd >= 0)
        started->exited = event_new(loop_base(host->job->loop), started->child.pidfd, EV_READ,
                                    on_exit_event, started);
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

void agent_hasten(agent *host, uint64_t procs, uint32_t rank)
{
    proc *present = proc_find(host, procs, rank);
    if (present && loop_timer_stop(host->job->loop, &present->delay))
        on_delay(&present->delay);
}

static void on_overdue(loop_timer *timer)
{
    proc_halt(CONTAINER_OF(timer, proc, overdue), END_OVERDUE);
}

static void on_unlinked(loop_timer *timer)
{
    net_peer_lose(CONTAINER_OF(timer, proc, unlinked)->peer, "its proc has left the job");
}

void agent_child_unlinked(net_peer *child, bool silent)
{
    proc *subject = child->owner;
    if (silent)
        proc_halt(subject, END_SILENT);
    loop_timer_start(child->net->loop, &subject->unlinked, clock_after(EXIT_GRACE));
}

/* A proc that has not linked, and that nothing is waiting to reach, may be any command. */
static void proc_stop(proc *subject)
{
    if (subject->reason != END_UNASKED)
        return;
    net_peer *child = subject->peer;
    lock_take(&child->lock);
    bool is_covey = child->was_linked || !list_empty(&child->held);
    lock_drop(&child->lock);
    loop_timer_start(child->net->loop, &subject->overdue, clock_after(subject->host->stop_timeout));
    if (is_covey)
        net_peer_send(child,
                      &(frame){.header = {.kind = FRAME_REQUEST, .operation = OPERATION_STOP}},
                      ORDER_ALL, false);
    if (is_covey)
        agent_hasten(subject->host, subject->procs, subject->rank);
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

static covey_status proc_add(agent *host, uint64_t procs, uint32_t rank, const parcel *content,
                             proc **added)
{
    proc *made = calloc(1, sizeof *made), *before = proc_find(host, procs, rank);
    if (!made)
        return fail_no_memory();
    list_append(&host->procs, &made->node);
    covey_status status = decode_message(&wire__start_procs__descriptor, content->data,
                                         content->length, &made->memory, &made->recipe);
    const Wire__StartProcs *recipe = made->recipe;
    if (status == COVEY_OK && (!recipe->n_command || !recipe->per_host ||
                               (before && before->incarnation >= recipe->incarnation)))
        status = fail(COVEY_INVALID, "the order to start a proc is incomplete, or a repeat");
    covey_ref root =
        proc_root(host->job, status == COVEY_OK ? proc_id(procs, rank, recipe->incarnation) : 0);
    if (status == COVEY_OK)
        status = net_peer_get(host->job->net, &root, &made->peer);
    if (status == COVEY_OK)
        status = map_put(&host->ranks, proc_id(procs, rank, 0), made);
    if (status != COVEY_OK) {
        proc_free(made);
        return status;
    }
    made->host = host;
    made->procs = procs;
    made->rank = rank;
    made->incarnation = recipe->incarnation;
    made->peer->owner = made;
    int prefix =
        recipe->ordinal ? snprintf(made->label, sizeof made->label, "%u.", recipe->ordinal) : 0;
    (void)snprintf(made->label + prefix, sizeof made->label - (size_t)prefix, "%u", rank);
    list_init(&made->waiters);
    made->back.run = on_started;
    made->delay.fire = on_delay;
    made->overdue.fire = on_overdue;
    made->unlinked.fire = on_unlinked;
    made->poll.fire = on_poll;
    wire__death__init(&made->death);
    made->death.stderr_tail = made->tail;
    host->alive++;

    if ((made->delayed = recipe->delay > 0))
        loop_timer_start(host->job->loop, &made->delay, clock_after(recipe->delay));
    if (before && before->state == PROC_ENDED) {
        proc_free(before);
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

covey_status agent_serve(agent *host, uint64_t procs, uint32_t rank, request *asked)
{
    operation what = asked->operation;
    proc *subject = proc_find(host, procs, rank);
    if (!host || !asked->call || host->halting)
        return fail(COVEY_NOT_DELIVERED, "the host's agent is stopping");
    if (what != OPERATION_SPAWN && !subject)
        return fail(COVEY_NOT_DELIVERED, "no such proc has been started on this host");
    if (what != OPERATION_SPAWN && subject->state == PROC_ENDED) {
        waiter_answer(subject, asked->call, what == OPERATION_STOP ? OPERATION_KILL : what);
        return COVEY_OK;
    }
    proc_waiter *waiter = malloc(sizeof *waiter);
    covey_status status = waiter ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && what == OPERATION_SPAWN && (status = threads_start(host)) == COVEY_OK)
        status = proc_add(host, procs, rank, &asked->content, &subject);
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

covey_status agent_create(job *within, job_output_fn *write, void *write_arg)
{
    agent *host = malloc(sizeof *host);
    if (!host)
        return fail_no_memory();
    *host = (agent){.job = within,
                    .write = write ? write : job_output_labelled,
                    .write_arg = write_arg,
                    .stop_timeout = setting_number(SETTING_STOP_TIMEOUT)};
    list_init(&host->procs);
    list_init(&host->to_start);
    within->agent = host;
    return COVEY_OK;
}

static void procs_kill(void *arg)
{
    agent *host = arg;
    host->halting = true;
    MAP_FOR_EACH (entry, &host->ranks)
        proc_halt(entry->value, END_AGENT);
}

void agent_flush(agent *host, int64_t until)
{
    if (host->output)
        output_await(host->output, until);
}

void agent_halt(agent *host, int64_t until)
{
    loop_call(host->job->loop, procs_kill, host);
    for (uint32_t alive; (alive = host->alive) && clock_now() < until;)
        futex_wait(&host->alive, alive, until);
}

static void procs_free(void *arg)
{
    agent *host = arg;
    LIST_FOR_EACH (node, &host->procs)
        proc_free(CONTAINER_OF(node, proc, node));
    map_clear(&host->ranks);
    host->job->agent = NULL;
}

void agent_destroy(agent *host)
{
    if (!host)
        return;
    loop_call(host->job->loop, procs_free, host);
    if (host->output) {
        lock_take(&host->lock);
        host->closing = true;
        lock_drop(&host->lock);
        loop_wake(&host->starter_waiter);
        pthread_join(host->starter, NULL);
        output_destroy(host->output);
    }
    free(host);
}
