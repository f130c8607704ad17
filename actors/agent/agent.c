#include "actors/agent/agent.h"

#include "actors/agent/proc.h"
#include "base/clock.h"
#include "base/process_status.h"
#include "base/settings.h"

#include <signal.h>
#include <string.h>

/* ---- Requests ---- */

/* Runs on the loop: only relays make these calls, and only they and proc_end() end them. */
static void on_waiter_end(future_watcher *watcher, covey_future *call)
{
    proc_waiter *waiter = CONTAINER_OF(watcher, proc_waiter, watcher);
    list_remove(&waiter->node);
    if (waiter->operation == OPERATION_SPAWN && future_status(call) == COVEY_CANCELLED)
        proc_abandon(waiter->subject, END_KILL);
    free(waiter);
}

covey_status signal_decode(const request *req, Wire__Signal *signal)
{
    uint64_t space[32];
    arena memory = ARENA_ON(space);
    const Wire__Signal *decoded;
    covey_status status = decode_message(&wire__signal__descriptor, req->content.data,
                                         req->content.length, &memory, &decoded);
    if (status == COVEY_OK)
        *signal = *decoded;
    arena_clear(&memory);
    return status;
}

covey_status agent_serve(host_agent *agent, uint64_t procs, uint32_t rank, request *req)
{
    operation what = req->operation;
    proc *subject = proc_find(agent, procs, rank);
    Wire__Signal signal = WIRE__SIGNAL__INIT;
    if (what == OPERATION_TERMINATE)
        COVEY_TRY(signal_decode(req, &signal));
    if (!agent || !req->call || (agent->halting && what == OPERATION_SPAWN))
        return fail(COVEY_NOT_DELIVERED, "the host's agent is stopping");
    if (what != OPERATION_SPAWN && !subject)
        return fail(COVEY_NOT_DELIVERED,
                    "no such proc was started on this host, or it ended long ago");
    if (what != OPERATION_SPAWN && subject->state == PROC_ENDED) {
        proc_answer(subject, req->call, what == OPERATION_MONITOR ? what : OPERATION_KILL);
        return COVEY_OK;
    }
    proc_waiter *waiter = malloc(sizeof *waiter);
    covey_status status = waiter ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && what == OPERATION_SPAWN)
        status = proc_add(agent, procs, rank, req, &subject);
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
    else if (what == OPERATION_TERMINATE)
        proc_terminate(subject, END_TERMINATE, signal.number);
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

bool agent_is_halting(const host_agent *agent)
{
    return agent->halting;
}

void agent_note_signalled(host_agent *agent, uint64_t process)
{
    assert_on_loop(agent->job->loop);
    LIST_FOR_EACH (node, &agent->procs) {
        proc *each = CONTAINER_OF(node, proc, node);
        if (each->peer->root.process == process && each->reason <= END_TERMINATE)
            each->signalled_alone = true;
    }
}

void agent_signal(host_agent *agent, int signal)
{
    assert_on_loop(agent->job->loop);
    bool job_control = signal == SIGSTOP || signal == SIGCONT;
    if (job_control)
        agent->suspended = signal == SIGSTOP;
    id_map deaf = {0}; /* the tags of procs that a warning would kill */
    LIST_FOR_EACH (node, &agent->procs) {
        const proc *each = CONTAINER_OF(node, proc, node);
        const child_process *child = &each->order.child;
        if (each->state != PROC_RUNNING)
            continue;
        if (job_control)
            process_signal(child, signal);
        else if (process_takes_signal(child->pid, signal))
            (void)kill(child->pid, signal);
        else
            (void)map_put(&deaf, child->tag, agent);
    }
    if (deaf.count)
        descendants_warn(&deaf, signal);
    map_clear(&deaf);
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

covey_status agent_create(local_job *job, bool is_remote, job_output_fn *write, void *write_arg)
{
    host_agent *agent = malloc(sizeof *agent);
    if (!agent)
        return fail_no_memory();
    *agent = (host_agent){.job = job, .stop_timeout = setting_number(SETTING_STOP_TIMEOUT)};
    work_init(&agent->forker, "covey-agent", 1);
    agent->own_output = (own_output){job->runtime, agent};
    output_init(&agent->output, job->loop, write ? write : job_output_labelled,
                write ? write_arg : &agent->own_output);
    bounded_init(&agent->ranks, ENDINGS_KEPT);
    list_init(&agent->procs);
    job->agent = agent;
    if (!is_remote)
        return COVEY_OK;
    net_address *address = &agent->witness_address;
    *address = job->bind;
    address->port = 0;
    COVEY_TRY(witness_start(job->loop, &job->net->secret, address, &agent->witness));
    memcpy(address->host, job->net->address.host, sizeof address->host);
    return COVEY_OK;
}

static void procs_kill(void *arg)
{
    host_agent *agent = arg;
    agent->halting = true;
    LIST_FOR_EACH (node, &agent->procs)
        proc_abandon(CONTAINER_OF(node, proc, node), END_AGENT);
}

void agent_flush(host_agent *agent, int64_t until)
{
    output_await(&agent->output, until);
}

size_t agent_drain(host_agent *agent, covey_duration patience)
{
    return output_drain(&agent->output, patience);
}

static void procs_await(host_agent *agent, int64_t until)
{
    assert(!loop_is_current(agent->job->loop));
    for (uint32_t alive; (alive = agent->alive) && clock_now() < until;)
        futex_wait(&agent->alive, alive, until);
}

void agent_halt(host_agent *agent, int64_t until)
{
    loop_call(agent->job->loop, procs_kill, agent);
    procs_await(agent, until);
}

static void procs_terminate(void *arg)
{
    host_agent *agent = arg;
    agent->halting = true;
    LIST_FOR_EACH (node, &agent->procs)
        proc_terminate(CONTAINER_OF(node, proc, node), END_HOST_LEAVES, SIGTERM);
}

void agent_note_preempted(host_agent *agent)
{
    agent->preempted = true;
}

bool agent_is_preempted(const host_agent *agent)
{
    return agent->preempted;
}

void agent_terminate(host_agent *agent)
{
    loop_call(agent->job->loop, procs_terminate, agent);
    procs_await(agent, COVEY_FOREVER);
}

static void procs_free(void *arg)
{
    host_agent *agent = arg;
    bounded_clear(&agent->ranks, proc_free);
    witness_close(agent->witness);
    agent->job->agent = NULL;
}

void agent_destroy(host_agent *agent)
{
    if (!agent)
        return;
    loop_call(agent->job->loop, procs_free, agent);
    work_stop(&agent->forker);
    descendants_close(&agent->tags);
    output_finish(&agent->output);
    free(agent);
}
