/*
 * The table of a host's procs. A record stays after its proc has ended, to tell how, until the rank
 * is respawned or ENDINGS_KEPT other procs have ended.
 */
#include "actors/agent/agent.h"

#include "actors/agent/proc.h"
#include "base/clock.h"
#include "base/settings.h"

struct host_agent {
    proc_services services;
    bounded_table ranks;    /* the latest proc of each rank */
    list_node procs;        /* those that have not ended */
    _Atomic uint32_t alive; /* their count: the futex that agent_halt() sleeps on */
    bool halting;
};

static proc *proc_find(host_agent *agent, uint64_t procs, uint32_t rank)
{
    if (!agent)
        return NULL;
    assert_on_loop(agent->services.job->loop);
    return bounded_get(&agent->ranks, proc_id(procs, rank, 0));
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

void agent_hasten(host_agent *agent, uint64_t procs, uint32_t rank)
{
    proc *present = proc_find(agent, procs, rank);
    if (present)
        proc_hasten(present);
}

void agent_visit(host_agent *agent,
                 void (*visit)(covey_ref, pid_t, const char *, const char *, void *), void *arg)
{
    assert_on_loop(agent->services.job->loop);
    LIST_FOR_EACH (node, &agent->procs) {
        const proc *each = CONTAINER_OF(node, proc, node);
        if (each->state == PROC_RUNNING)
            visit(proc_root(agent->services.job, each->peer->root.process), each->order.child.pid,
                  each->order.label, each->order.recipe->command[0], arg);
    }
}

/* ---- Requests ---- */

static void on_proc_end(proc *ended)
{
    host_agent *agent = CONTAINER_OF(ended->services, host_agent, services);
    list_remove(&ended->node);
    bool replaced = proc_find(agent, ended->order.procs, ended->order.rank) != ended;
    proc_free(replaced ? ended : bounded_retire(&agent->ranks, &ended->listed));
    if (atomic_fetch_sub(&agent->alive, 1) == 1)
        futex_wake(&agent->alive, INT32_MAX);
}

static covey_status proc_add(host_agent *agent, uint64_t procs, uint32_t rank,
                             const message_view *content, proc **added)
{
    COVEY_TRY(work_ensure(&agent->services.forker));
    COVEY_TRY(work_ensure(&agent->services.output.thread));
    proc *made, *before = proc_find(agent, procs, rank);
    COVEY_TRY(proc_create(&agent->services, procs, rank, content, before, &made));
    if (bounded_put(&agent->ranks, proc_id(procs, rank, 0), &made->listed) != COVEY_OK) {
        proc_free(made);
        return fail_no_memory();
    }
    list_append(&agent->procs, &made->node);
    agent->alive++;
    if (before && before->state == PROC_ENDED) {
        bounded_remove(&agent->ranks, &before->listed);
        proc_free(before);
        before = NULL;
    }
    proc_begin(made, before);
    *added = made;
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
        proc_answer(subject, asked->call, what == OPERATION_STOP ? OPERATION_KILL : what);
        return COVEY_OK;
    }
    proc_waiter *waiter = malloc(sizeof *waiter);
    covey_status status = waiter ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && what == OPERATION_SPAWN)
        status = proc_add(agent, procs, rank, &asked->content, &subject);
    if (status != COVEY_OK) {
        free(waiter);
        return status;
    }
    proc_await(subject, waiter, asked->call, what);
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
    *agent = (host_agent){.services = {.job = job,
                                       .stop_timeout = setting_number(SETTING_STOP_TIMEOUT),
                                       .on_end = on_proc_end}};
    work_init(&agent->services.forker, "covey-agent", 1);
    output_init(&agent->services.output, job->loop, write ? write : job_output_labelled, write_arg);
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
    output_await(&agent->services.output, until);
}

void agent_halt(host_agent *agent, int64_t until)
{
    assert(!loop_is_current(agent->services.job->loop));
    loop_call(agent->services.job->loop, procs_kill, agent);
    for (uint32_t alive; (alive = agent->alive) && clock_now() < until;)
        futex_wait(&agent->alive, alive, until);
}

static void procs_free(void *arg)
{
    host_agent *agent = arg;
    bounded_clear(&agent->ranks, proc_free);
    agent->services.job->agent = NULL;
}

void agent_destroy(host_agent *agent)
{
    if (!agent)
        return;
    loop_call(agent->services.job->loop, procs_free, agent);
    work_stop(&agent->services.forker);
    output_finish(&agent->services.output);
    free(agent);
}
