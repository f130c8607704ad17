/*
 * A spawn is a cast that stays open: each rank's result says how that rank ended. If the owner is
 * lost, the cast is cancelled, which kills the ranks. A respawn is one more such cast, for one
 * rank; results of the earlier incarnation are ignored from then on.
 *
 * Everything here is under the supervisor_list's lock.
 */
#include "actors/mesh/supervisor.h"

#include "actor/failure.h"
#include "actors/cast/cast.h"
#include "actors/mesh/meeting.h"
#include "actors/mesh/move.h"
#include "actors/shape/spares.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"

#include <signal.h>
#include <string.h>

#define LONGEST_BACKOFF_DOUBLINGS 6

typedef struct {
    uint32_t restarts;
    ARRAY(int64_t) times; /* of those that may still be within the policy's window */
    bool ending;          /* it has been asked to stop, or killed */
} rank_record;

typedef struct supervisor {
    owned_mesh listed;
    _Atomic size_t references; /* the owner's, each open spawn's, and each halt's */
    owned_resource child;
    member_group *group;
    arena memory;
    ProtobufCMessage *recipe;
    restart_policy policy;
    uint32_t running;
    list_node spawns;
    bool stopping;  /* its owner is ending */
    bool unwanted;  /* its handle has been released */
    bool cancelled; /* spawns_cancel() has run */
    loop_task halt;
    _Atomic bool halt_posted, kill;
    rank_record ranks[];
} supervisor;

typedef struct {
    list_node node;
    supervisor *owner;
    covey_future *spawn;
    uint32_t incarnation, left;
} open_spawn;

/* The owner's stop or kill, on its way. */
typedef struct {
    future_watcher watcher;
    supervisor *owner;
} halt_cast;

static void supervisor_release(supervisor *self)
{
    if (atomic_fetch_sub(&self->references, 1) != 1)
        return;
    arena_clear(&self->memory);
    for (uint32_t rank = 0; rank < self->group->count; rank++)
        free(self->ranks[rank].times.items);
    mesh_drop(self->listed.mesh);
    free(self);
}

/*
 * Unlists a supervisor that is no longer wanted and has no running rank. If it does, the caller
 * must release the owner's reference, outside the lock.
 */
static bool supervisor_retire(supervisor *self)
{
    assert_locked(&self->group->job->supervisors->lock);
    if (self->running || self->group->supervisor != self || !(self->stopping || self->unwanted))
        return false;
    self->group->supervisor = NULL;
    list_remove(&self->listed.node);
    (void)actor_disown(&self->child);
    return true;
}

/* ---- Starting ranks ---- */

static cast_result_fn on_rank_end;

/* Those that count against the policy now. */
static uint32_t restarts_counted(supervisor *self, uint32_t rank)
{
    rank_record *record = &self->ranks[rank];
    if (!self->policy.window)
        return record->restarts;
    size_t old = 0;
    while (old < record->times.count &&
           clock_now() - record->times.items[old] > self->policy.window)
        old++;
    if (old) {
        record->times.count -= old;
        memmove(record->times.items, record->times.items + old,
                record->times.count * sizeof(int64_t));
    }
    return (uint32_t)record->times.count;
}

/*
 * Names the actor that messages should wait for if this incarnation fails, if one may come. A rank
 * that has used up its restarts gets one back when the window has passed an earlier one.
 */
static void successor_plan(supervisor *self, uint32_t rank, uint32_t incarnation, cast_spec *spawn)
{
    const member_group *group = self->group;
    const restart_policy *policy = &self->policy;
    if (!policy->restarts || !group->base->supervisor || incarnation == MOST_RESPAWNS)
        return;
    uint32_t counted = restarts_counted(self, rank);
    if (counted >= policy->restarts && !policy->window)
        return;
    spawn->successor = group->id + 1 + incarnation + 1;
    if (counted >= policy->restarts) {
        int64_t first_to_pass = self->ranks[rank].times.items[counted - policy->restarts];
        spawn->successor_after = policy->window - (clock_now() - first_to_pass);
    }
}

static covey_status spawn_issue(supervisor *self, cast_route *route, uint32_t incarnation,
                                const ProtobufCMessage *recipe)
{
    open_spawn *open = malloc(sizeof *open);
    if (!open)
        return fail_no_memory();
    *open = (open_spawn){.owner = self, .incarnation = incarnation, .left = route->count};
    cast_spec spec = {.route = route,
                      .operation = OPERATION_SPAWN,
                      .sender = self->listed.mesh->sender,
                      .content = message_view_wrap(recipe),
                      .timeout = COVEY_FOREVER,
                      .on_result = on_rank_end,
                      .arg = open};
    successor_plan(self, route->ranks[0], incarnation, &spec);
    covey_status status = cast_issue(&spec, &open->spawn);
    if (status != COVEY_OK) {
        free(open);
        return status;
    }
    list_append(&self->spawns, &open->node);
    self->references++;
    self->running += route->count;
    return COVEY_OK;
}

static covey_status ranks_start(supervisor *self, cast_route *route, uint32_t incarnation,
                                covey_duration delay)
{
    assert_locked(&self->group->job->supervisors->lock);
    if (self->group->kind == MEMBERS_PROCS) {
        Wire__StartProcs recipe = *(const Wire__StartProcs *)self->recipe;
        recipe.incarnation = incarnation;
        recipe.delay = delay;
        recipe.gentle = delay > 0; /* only a policy's restart waits; covey_mesh_respawn() kills */
        return spawn_issue(self, route, incarnation, &recipe.base);
    }
    Wire__SpawnActors recipe = *(const Wire__SpawnActors *)self->recipe;
    recipe.incarnation = incarnation;
    recipe.delay = delay;
    recipe.first_rank = route->ranks[0];
    arena memory = {0};
    Covey__Mesh whole;
    recipe.mesh = &whole;
    covey_status status = mesh_to_message_in(self->listed.mesh, &memory, &whole);
    if (status == COVEY_OK)
        status = moves_describe(self->group->job, &memory, &recipe);
    if (status == COVEY_OK)
        status = spawn_issue(self, route, incarnation, &recipe.base);
    arena_clear(&memory);
    return status;
}

static void proc_incarnation_note(member_group *group, uint32_t rank)
{
    if (group->kind != MEMBERS_ACTORS)
        return;
    const rank_state *of_proc = &group->base->ranks[members_place(group, rank)];
    group->ranks[rank].moved_to = of_proc->moved_to;
    group->ranks[rank].proc_incarnation = of_proc->incarnation;
}

static covey_status rank_replace(supervisor *self, uint32_t rank, covey_duration delay)
{
    member_group *group = self->group;
    rank_state *state = &group->ranks[rank];
    if (self->stopping)
        return fail(COVEY_STOPPED, "cannot respawn a rank of %s: its owner is ending", group->name);
    if (state->incarnation == MOST_RESPAWNS)
        return fail(COVEY_LIMIT, "a rank can be respawned %d times at most", MOST_RESPAWNS);
    cast_route *route;
    uint32_t before = members_host(group, rank), host;
    if (group->kind == MEMBERS_PROCS)
        COVEY_TRY(move_choose_host(group, rank, &host));
    else
        host = members_host(group->base, members_place(group, rank));
    COVEY_TRY(route_to_rank_on(group, rank, host, &route));
    uint32_t incarnation = state->incarnation + 1;
    covey_status status = ranks_start(self, route, incarnation, delay);
    route_release(route);
    COVEY_TRY(status);
    self->running -= state->life == RANK_RUNNING;
    self->ranks[rank].ending = false;
    state->life = RANK_RUNNING;
    state->told = false;
    state->unwell_until = delay ? clock_after(delay) : 0;
    if (host != before)
        state->moved_to = host + 1;
    state->incarnation = incarnation; /* a new rank in this very process may have noted it */
    proc_incarnation_note(group, rank);
    group->respawns++;
    if (host != before) {
        group->moves++;
        move_announce(self->listed.mesh);
    }
    return COVEY_OK;
}

static covey_status rank_respawn(supervisor *self, uint32_t rank, bool new_proc,
                                 covey_duration delay)
{
    member_group *group = self->group, *procs = group->base;
    if (group->kind == MEMBERS_PROCS)
        return rank_replace(self, rank, delay);
    uint32_t proc = members_place(group, rank);
    const rank_state *state = &group->ranks[rank], *of_proc = &procs->ranks[proc];
    bool same_proc = state->proc_incarnation == of_proc->incarnation;
    uint32_t host = members_host(procs, proc);
    bool dead = of_proc->life != RANK_RUNNING || (same_proc && state->life == RANK_DIED) ||
                host_is_lost(group->job, members_hosts(procs)->agents[host].process);
    if (dead && !procs->supervisor)
        return fail(COVEY_INVALID,
                    "rank %u of %s died with its proc, which only the process that "
                    "spawned the procs can respawn",
                    rank, group->name);
    if (procs->supervisor && (dead || (new_proc && same_proc))) {
        COVEY_TRY(rank_replace(procs->supervisor, proc, delay));
        covey_status status = rank_replace(self, rank, 0);
        group->ranks[rank].unwell_until = of_proc->unwell_until;
        return status;
    }
    return rank_replace(self, rank, delay);
}

covey_status covey_mesh_respawn(const covey_mesh *mesh, size_t rank)
{
    COVEY_TRY(mesh_check(mesh, 1U << MEMBERS_ACTORS | 1U << MEMBERS_PROCS, "respawn in"));
    COVEY_TRY(mesh_check_rank(mesh, rank));
    member_group *group = mesh->group;
    pthread_mutex_lock(&group->job->supervisors->lock);
    covey_status status =
        group->supervisor
            ? rank_respawn(group->supervisor, view_resolve(&mesh->shape, (uint32_t)rank), false, 0)
            : fail(COVEY_INVALID, "only the process of its living owner can respawn a rank of %s",
                   group->name);
    pthread_mutex_unlock(&group->job->supervisors->lock);
    return status;
}

/* ---- Hearing how ranks end ---- */

/* The restart is counted first, for successor_plan(). It is given back if the respawn fails. */
static covey_status rank_restart(supervisor *self, uint32_t rank, uint32_t count,
                                 covey_duration delay)
{
    rank_record *record = &self->ranks[rank];
    uint32_t before = record->restarts;
    if (self->policy.window)
        COVEY_TRY(ARRAY_ADD(&record->times, clock_now()));
    record->restarts = count;
    covey_status status = rank_respawn(self, rank, self->policy.group, delay);
    if (status != COVEY_OK) {
        record->restarts = before;
        if (record->times.count) /* a short window may have dropped it already */
            record->times.count--;
    }
    return status;
}

/* Returns whether the policy has dealt with the failure. */
static bool policy_apply(supervisor *self, uint32_t rank, covey_failure *failure)
{
    const restart_policy *policy = &self->policy;
    uint32_t earlier = restarts_counted(self, rank);
    if (earlier >= policy->restarts || self->ranks[rank].ending || self->stopping)
        return false;
    uint32_t doublings = earlier < LONGEST_BACKOFF_DOUBLINGS ? earlier : LONGEST_BACKOFF_DOUBLINGS;
    covey_duration delay = policy->backoff * (1 << doublings);
    /* From the failed rank on, so that no other is disturbed if that one has nowhere to go. */
    for (uint32_t i = 0; i < (policy->group ? self->group->count : 1); i++) {
        uint32_t each = (rank + i) % self->group->count;
        if (view_differ_only_along(&self->listed.mesh->shape, rank, each, policy->group) &&
            !self->ranks[each].ending && rank_restart(self, each, earlier + 1, delay) != COVEY_OK) {
            log_write(COVEY_LOG_WARNING, "%s", covey_error());
            return false;
        }
    }
    (void)failure_describe(failure);
    log_write(COVEY_LOG_WARNING, "%s; restart %u of %u", covey_error(), earlier + 1,
              policy->restarts);
    failure->restart = self->group->ranks[rank].incarnation;
    return true;
}

/*
 * Whether a proc's death is, or will be, reported as the failure of an actor on it. It is then not
 * reported for the proc too.
 */
static bool told_by_actors(const supervisor *self, uint32_t proc)
{
    LIST_FOR_EACH (node, &self->group->job->supervisors->all) {
        const member_group *actors = CONTAINER_OF(node, supervisor, listed.node)->group;
        uint32_t rank;
        if (actors->base == self->group && view_find(&actors->placed_on, proc, &rank) &&
            actors->ranks[rank].life != RANK_ENDED &&
            actors->ranks[rank].proc_incarnation == self->group->ranks[proc].incarnation)
            return true;
    }
    return self->group->ranks[proc].told;
}

static void rank_end(supervisor *self, uint32_t rank, const Wire__RankFailure *result)
{
    member_group *group = self->group;
    bool of_actors = group->kind == MEMBERS_ACTORS;
    rank_state *of_proc = of_actors ? &group->base->ranks[members_place(group, rank)] : NULL;
    group->ranks[rank].life = result && result->death ? RANK_DIED : RANK_ENDED;
    self->running--;
    const supervisor *of_procs = of_actors ? group->base->supervisor : NULL;
    self->ranks[rank].ending |=
        of_procs && (of_procs->stopping || of_procs->ranks[members_place(group, rank)].ending);
    bool expected = self->stopping || self->ranks[rank].ending;
    if (result && result->status == COVEY_DEADLINE && !of_actors && self->kill) {
        /* Its owner is past hearing of it, but the user must know that its save may be missing. */
        log_write(COVEY_LOG_WARNING, "%s rank %u: %s", group->name, rank, result->cause);
        return;
    }
    if (!result || result->status == COVEY_KILLED ||
        (self->cancelled && result->status == COVEY_CANCELLED) ||
        (expected && failure_is_of_stopping(result->status, result->death)) ||
        (!of_actors && told_by_actors(self, rank)))
        return;
    if (of_proc && result->death && of_proc->incarnation == group->ranks[rank].proc_incarnation)
        of_proc->told = true;
    covey_failure failure = {.actor = members_ref(group, rank),
                             .name = group->name,
                             .mesh = self->listed.mesh,
                             .rank = rank,
                             .status = result->status,
                             .cause = result->cause};
    if (result->death) {
        failure.stderr_tail = result->death->stderr_tail;
        failure.exit_code = result->death->exit_code;
        failure.signal = result->death->signal;
    }
    if (policy_apply(self, rank, &failure) && !self->policy.report)
        return;
    mesh_retain(self->listed.mesh);
    failure_post(group->job->runtime, self->listed.mesh->owner, &failure, mesh_drop);
}

static void on_rank_end(void *arg, uint32_t rank, const Wire__RankFailure *result)
{
    open_spawn *open = arg;
    supervisor *self = open->owner;
    local_job *job = self->group->job;
    assert_on_loop(job->loop);
    if (result && result->death)
        host_note_lost(job, result->death->lost_agent);
    pthread_mutex_lock(&job->supervisors->lock);
    if (self->group->ranks[rank].incarnation == open->incarnation)
        rank_end(self, rank, result);
    meetings_note_end(self->group, rank, open->incarnation,
                      result ? result->cause : "it has stopped");
    if (supervisor_retire(self))
        self->references--; /* not the last: this spawn holds one */
    bool last = --open->left == 0;
    if (last)
        list_remove(&open->node);
    pthread_mutex_unlock(&job->supervisors->lock);
    if (!last)
        return;
    covey_future_release(open->spawn);
    free(open);
    supervisor_release(self);
}

/* ---- The owner's end ---- */

/* For ranks that a stop may have missed. A cancel kills them, and needs no memory. */
static void spawns_cancel(supervisor *self)
{
    self->cancelled = true;
    LIST_FOR_EACH (node, &self->spawns)
        covey_future_cancel(CONTAINER_OF(node, open_spawn, node)->spawn);
}

/* The cast's own status will not tell: that is its first failure, perhaps of a rank long dead. */
static bool halt_may_have_missed(covey_future *halt)
{
    for (size_t i = 0; future_status(halt) != COVEY_OK && i < covey_future_count(halt); i++) {
        covey_status status = covey_future_result(halt, i);
        if (status == COVEY_NO_MEMORY || status == COVEY_PEER_LOST)
            return true;
    }
    return false;
}

static void on_halted(future_watcher *watcher, covey_future *future)
{
    halt_cast *halt = CONTAINER_OF(watcher, halt_cast, watcher);
    supervisor *self = halt->owner;
    bool missed = halt_may_have_missed(future);
    pthread_mutex_lock(&self->group->job->supervisors->lock);
    if (missed)
        spawns_cancel(self);
    pthread_mutex_unlock(&self->group->job->supervisors->lock);
    covey_future_release(future);
    free(halt);
    supervisor_release(self);
}

/* On the loop, so the cast cannot end before it is watched. */
static covey_status halt_send(supervisor *self)
{
    assert_on_loop(self->group->job->loop);
    cast_spec spec = {.operation = self->kill ? OPERATION_KILL : OPERATION_STOP,
                      .timeout = COVEY_FOREVER};
    Wire__Signal signal = WIRE__SIGNAL__INIT;
    signal.number = self->group->job->stop_signal == SIGINT ? SIGINT : SIGTERM;
    if (self->kill && self->group->kind == MEMBERS_PROCS) { /* their actors' cleanups must run */
        spec.operation = OPERATION_TERMINATE;
        spec.content = message_view_wrap(&signal.base);
    }
    COVEY_TRY(mesh_route(self->listed.mesh, &spec.route));
    covey_future *future;
    halt_cast *halt = malloc(sizeof *halt);
    covey_status status = halt ? cast_issue(&spec, &future) : fail_no_memory();
    if (status != COVEY_OK) {
        free(halt);
        return status;
    }
    *halt = (halt_cast){{.fire = on_halted}, self};
    self->references++;
    future_watch(future, &halt->watcher);
    return COVEY_OK;
}

static void on_halt(loop_task *task)
{
    supervisor *self = CONTAINER_OF(task, supervisor, halt);
    local_job *job = self->group->job;
    self->halt_posted = false;
    pthread_mutex_lock(&job->supervisors->lock);
    self->stopping = true;
    if (self->running && halt_send(self) != COVEY_OK) {
        log_write(COVEY_LOG_ERROR, "cannot stop %s, which is killed: %s", self->group->name,
                  covey_error());
        spawns_cancel(self);
    }
    if (supervisor_retire(self))
        self->references--; /* not the last: this task holds one */
    pthread_mutex_unlock(&job->supervisors->lock);
    supervisor_release(self);
}

static void on_owner_ending(owned_resource *child, bool kill)
{
    supervisor *self = CONTAINER_OF(child, supervisor, child);
    if (kill)
        self->kill = true;
    if (atomic_exchange(&self->halt_posted, true))
        return;
    self->references++;
    loop_post(self->group->job->loop, &self->halt);
}

void supervisors_terminate(local_job *job)
{
    pthread_mutex_lock(&job->supervisors->lock);
    LIST_FOR_EACH (node, &job->supervisors->all)
        on_owner_ending(&CONTAINER_OF(node, supervisor, listed.node)->child, true);
    pthread_mutex_unlock(&job->supervisors->lock);
}

void supervisor_expect_end(const cast_route *route)
{
    member_group *group = route->group;
    pthread_mutex_lock(&group->job->supervisors->lock);
    for (uint32_t i = 0; group->supervisor && i < route->count; i++)
        group->supervisor->ranks[route->ranks[i]].ending = true;
    pthread_mutex_unlock(&group->job->supervisors->lock);
}

void supervisor_let_go(member_group *group)
{
    pthread_mutex_lock(&group->job->supervisors->lock);
    supervisor *self = group->supervisor;
    if (self)
        self->unwanted = true;
    bool retired = self && supervisor_retire(self);
    pthread_mutex_unlock(&group->job->supervisors->lock);
    if (retired)
        supervisor_release(self);
}

static covey_status supervisor_prepare(supervisor *self, const ProtobufCMessage *recipe)
{
    message_view encoded = message_view_wrap(recipe);
    if (encoded.length > self->group->job->runtime->message_bytes + SMALL_MESSAGE_BYTES)
        return fail(COVEY_LIMIT, "the spawn's arguments are over COVEY_MESSAGE_BYTES");
    COVEY_TRY(message_view_share(&encoded, &encoded));
    covey_status status = decode_message(recipe->descriptor, encoded.data, encoded.length,
                                         &self->memory, &self->recipe);
    blob_release(encoded.shared);
    return status;
}

covey_status supervisor_start(covey_mesh *mesh, const ProtobufCMessage *recipe,
                              const restart_policy *policy)
{
    member_group *group = mesh->group;
    local_job *job = group->job;
    supervisor *self = calloc(1, sizeof *self + group->count * sizeof(rank_record));
    if (!self) {
        mesh_drop(mesh);
        return fail_no_memory();
    }
    *self = (supervisor){.references = 1,
                         .child.halt = on_owner_ending,
                         .listed.mesh = mesh_retain(mesh),
                         .group = group,
                         .policy = *policy,
                         .halt.run = on_halt};
    list_init(&self->spawns);
    cast_route *route = NULL;
    covey_status status = mesh_give_to_owner(mesh);
    bool given = status == COVEY_OK;
    if (status == COVEY_OK)
        status = supervisor_prepare(self, recipe);
    pthread_mutex_lock(&job->supervisors->lock);
    if (status == COVEY_OK)
        status = actor_own(job->runtime, mesh->owner, &self->child);
    bool owned = status == COVEY_OK;
    if (owned) {
        group->supervisor = self;
        list_append(&job->supervisors->all, &self->listed.node);
        for (uint32_t rank = 0; rank < group->count; rank++)
            proc_incarnation_note(group, rank);
        status = mesh_route(mesh, &route);
    }
    if (status == COVEY_OK)
        status = ranks_start(self, route, 0, 0);
    pthread_mutex_unlock(&job->supervisors->lock);
    if (status != COVEY_OK && given)
        covey_mesh_release(mesh);
    if (!owned)
        supervisor_release(self);
    return status;
}
