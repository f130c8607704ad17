/*
 * One member of a group. Its thread joins at the mesh's owner (actors/mesh/meeting.h), serves the
 * queue of collectives (rdma/collective/queue.h) until that is over, and leaves.
 *
 * The group counts as its actor's child. So the actor's cleanup, which may free a collective's
 * memory, waits for it; and the owner hears that it has left before it hears that the actor has
 * ended, which would look like a death.
 */
#include "actor/call.h"
#include "actor/life.h"
#include "actors/mesh/rank.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/settings.h"
#include "rdma/collective/queue.h"
#include "rdma/collective/reduce.h"
#include "rdma/link/backends.h"
#include "wire/group.pb-c.h"

#include <covey/group.h>
#include <covey/job.h>
#include <stdio.h>
#include <string.h>

#define GROUP_NAME_BYTES 64

/* Between tries of a LEAVE that has met a shortage of memory. */
#define LEAVE_PAUSE COVEY_MILLISECONDS(20)

static_assert((int)COVEY_SUM == REDUCE_SUM && (int)COVEY_MIN == REDUCE_MIN &&
                  (int)COVEY_MAX == REDUCE_MAX && (int)COVEY_MEAN == REDUCE_MEAN,
              "the reductions are numbered alike");

struct covey_group {
    covey_future joined; /* its references are the whole struct's */
    covey_future *closed;
    owned_resource child;
    collective_queue *queue;
    pthread_t thread;
    loop_task reap; /* the thread's last act is to post this */

    covey_ctx *root; /* makes the calls, which go on while the actor ends */
    covey_ref owner;
    Wire__GroupRequest request; /* the fields that all its requests share */
    Wire__GroupMember member;
    char name[GROUP_NAME_BYTES], backend[GROUP_NAME_BYTES];
    covey_duration timeout;

    /* The open WATCH, or the task that opens the next, holds a reference. */
    future_watcher watcher;
    loop_task watch_again;
    uint64_t limit_heard;

    /* A write has failed and the owner does not know, so a peer may lack any of the messages. */
    _Atomic bool has_unreported_loss;

    _Atomic uint32_t size; /* 0 until it has formed; its store publishes `rank` and `mesh_ranks` */
    uint32_t rank;
    uint32_t mesh_ranks[];
};

/* An open SUSPECT, which holds a reference. */
typedef struct {
    future_watcher watcher;
    covey_group *group;
} suspect_report;

static void group_destroy(covey_future *joined)
{
    covey_group *group = CONTAINER_OF(joined, covey_group, joined);
    covey_future_release(group->closed);
    queue_release(group->queue);
    free(group);
}

static void group_cancel(covey_future *joined)
{
    covey_group *group = CONTAINER_OF(joined, covey_group, joined);
    queue_limit(group->queue, 0, COVEY_CANCELLED, "its join was cancelled");
}

static const future_kind group_kind = {.destroy = group_destroy, .cancel = group_cancel};

/* ---- Talking to the owner ---- */

/* The limit's cause is `status` and covey_error(). */
static covey_future *owner_tell(covey_group *group, Wire__GroupRequest__Kind kind, uint64_t number,
                                covey_status status, uint32_t suspect)
{
    Wire__GroupRequest message = group->request;
    Wire__GroupLimit limit = WIRE__GROUP_LIMIT__INIT;
    message.kind = kind;
    message.suspect = suspect;
    message.limit = &limit;
    limit.limit = number;
    limit.status = status;
    limit.cause = (char *)(status == COVEY_OK ? "" : error_for(status));
    return request_call(group->root, group->owner, OPERATION_GROUP, &message.base,
                        kind == WIRE__GROUP_REQUEST__KIND__WATCH ? COVEY_FOREVER
                                                                 : setting_number(SETTING_LEASE));
}

static void limit_watch(loop_task *task)
{
    covey_group *group = CONTAINER_OF(task, covey_group, watch_again);
    future_watch(
        owner_tell(group, WIRE__GROUP_REQUEST__KIND__WATCH, group->limit_heard, COVEY_OK, 0),
        &group->watcher);
}

/*
 * With no word from the owner a death could go unnoticed, so a WATCH that fails ends the group. An
 * owner in this very process answers with its lock held, so the next WATCH is left to the loop.
 */
static void on_limit(future_watcher *watcher, covey_future *watch)
{
    covey_group *group = CONTAINER_OF(watcher, covey_group, watcher);
    const Wire__GroupLimit *news = COVEY_REPLY(watch, 0, Wire__GroupLimit, wire__group_limit);
    if (!news)
        (void)fail(COVEY_PEER_LOST, "the group has lost its mesh's owner: %s", covey_error());
    group->limit_heard = news ? news->limit : 0;
    queue_limit(group->queue, group->limit_heard,
                news && news->status == COVEY_INVALID ? COVEY_INVALID : COVEY_PEER_LOST,
                news ? news->cause : covey_error());
    covey_future_release(watch);
    if (group->limit_heard > queue_done(group->queue))
        loop_post(group->root->runtime->loop, &group->watch_again);
    else
        covey_future_release(&group->joined);
}

/* A SUSPECT did not reach the owner. Ends the group here, so that the LEAVE tells it instead. */
static void report_fail(covey_group *group, covey_status status)
{
    group->has_unreported_loss = true;
    queue_limit(group->queue, 0, status, error_for(status));
}

static void on_reported(future_watcher *watcher, covey_future *call)
{
    suspect_report *report = CONTAINER_OF(watcher, suspect_report, watcher);
    covey_status status = covey_finish(call);
    if (status != COVEY_OK)
        report_fail(report->group, status);
    covey_future_release(&report->group->joined);
    free(report);
}

static void on_unreachable(void *arg, uint32_t mesh_rank)
{
    covey_group *group = arg;
    suspect_report *report = malloc(sizeof *report);
    if (!report) {
        report_fail(group, fail_no_memory());
        return;
    }
    *report = (suspect_report){{.fire = on_reported}, group};
    covey_future_retain(&group->joined);
    future_watch(owner_tell(group, WIRE__GROUP_REQUEST__KIND__SUSPECT, queue_done(group->queue),
                            error_status, mesh_rank),
                 &report->watcher);
}

/*
 * Gives the ended call. While this actor lives, nothing else tells the other members not to wait
 * for it. So a shortage of memory, here or at the owner, gets a lease to pass.
 */
static covey_future *owner_leave(covey_group *group)
{
    int64_t until = clock_after(setting_number(SETTING_LEASE));
    for (;;) {
        uint64_t limit = group->has_unreported_loss ? 0 : queue_done(group->queue);
        covey_future *left = owner_tell(group, WIRE__GROUP_REQUEST__KIND__LEAVE, limit,
                                        queue_error(group->queue), 0);
        if (covey_wait(left) != COVEY_NO_MEMORY || clock_now() >= until)
            return left;
        covey_future_release(left);
        struct timespec pause = clock_timespec(LEAVE_PAUSE);
        (void)nanosleep(&pause, NULL);
    }
}

/* ---- The group's thread ---- */

static covey_status address_decode(const Wire__GroupMember *member, exchange_address *address)
{
    *address = (exchange_address){.tag = member->tag, .mesh_rank = member->rank};
    if (member->n_inboxes < 1 || member->n_inboxes > 2)
        return fail(COVEY_CORRUPT, "a member of the group has no inbox, or too many");
    for (size_t i = 0; i < member->n_inboxes; i++)
        COVEY_TRY(covey_handle_from_message(member->inboxes[i], &address->inboxes[i]));
    return COVEY_OK;
}

static covey_status members_connect(covey_group *group, const Wire__GroupMembers *formed)
{
    exchange *messages = queue_exchange(group->queue);
    uint32_t size = (uint32_t)formed->n_members;
    while (group->rank < size && formed->members[group->rank]->tag != messages->tag)
        group->rank++;
    if (size > messages->places || group->rank == size)
        return fail(COVEY_CORRUPT, "the group has formed with the wrong members");
    exchange_address *addresses = calloc(size, sizeof *addresses);
    covey_status status = addresses ? COVEY_OK : fail_no_memory();
    for (uint32_t i = 0; status == COVEY_OK && i < size; i++) {
        status = address_decode(formed->members[i], &addresses[i]);
        group->mesh_ranks[i] = formed->members[i]->rank;
    }
    if (status == COVEY_OK)
        status = exchange_connect(messages, group->rank, size, addresses);
    if (status == COVEY_OK)
        group->size = size;
    free(addresses);
    return status;
}

static covey_future *owner_ask(covey_group *group, const Wire__GroupRequest *message,
                               int64_t deadline)
{
    covey_duration left = deadline == COVEY_FOREVER ? COVEY_FOREVER : deadline - clock_now();
    return request_call(group->root, group->owner, OPERATION_GROUP, &message->base,
                        left > 0 ? left : 1);
}

/* COVEY_PENDING if another member has gone before the end of the roll call. */
static covey_status meeting_attend(covey_group *group, const Wire__GroupRequest *join,
                                   int64_t deadline)
{
    COVEY_AUTO covey_future *seated = owner_ask(group, join, deadline);
    COVEY_TRY(queue_await(group->queue, seated));
    const Wire__GroupMembers *formed =
        COVEY_REPLY(seated, 0, Wire__GroupMembers, wire__group_members);
    if (!formed)
        return error_status;
    COVEY_TRY(queue_error(group->queue));
    Wire__GroupRequest ready = group->request;
    ready.kind = WIRE__GROUP_REQUEST__KIND__READY;
    COVEY_AUTO covey_future *roll_call = owner_ask(group, &ready, deadline);
    covey_status status = queue_await(group->queue, roll_call);
    if (status != COVEY_OK)
        return status == COVEY_STALE ? COVEY_PENDING : status;
    covey_future_retain(&group->joined);
    limit_watch(&group->watch_again);
    return members_connect(group, formed);
}

static covey_status group_form(covey_group *group)
{
    exchange_address own;
    COVEY_TRY(exchange_open(queue_exchange(group->queue), &own));
    Covey__Handle handles[2], *inboxes[] = {&handles[0], &handles[1]};
    Wire__GroupMember member = group->member;
    member.inboxes = inboxes;
    for (; member.n_inboxes < 2 && own.inboxes[member.n_inboxes].bytes; member.n_inboxes++)
        covey_handle_to_message(&own.inboxes[member.n_inboxes], inboxes[member.n_inboxes]);
    Wire__GroupRequest join = group->request;
    join.member = &member;
    int64_t deadline = clock_after(group->timeout);
    covey_status status;
    while ((status = meeting_attend(group, &join, deadline)) == COVEY_PENDING)
        continue;
    return status;
}

static covey_status join_time_out(covey_future *left)
{
    const Wire__GroupLimit *lacking = COVEY_REPLY(left, 0, Wire__GroupLimit, wire__group_limit);
    return fail(COVEY_DEADLINE, "the join of the group timed out%s", lacking ? lacking->cause : "");
}

static void *group_run(void *arg)
{
    covey_group *group = arg;
    collective_queue *queue = group->queue;
    covey_status status = group_form(group);
    if (status == COVEY_OK)
        (void)future_end(&group->joined, COVEY_OK, NULL);
    else
        queue_limit(queue, 0, status, error_for(status));
    queue_serve(queue);
    exchange_disconnect(queue_exchange(queue));
    covey_future *left = owner_leave(group);
    status = status == COVEY_DEADLINE ? join_time_out(left) : queue_error(queue);
    (void)future_end(&group->joined, status, error_for(status));
    covey_future_release(left);
    exchange_close(queue_exchange(queue));
    future_settle(group->closed, COVEY_OK);
    group->thread = pthread_self();
    loop_post(group->root->runtime->loop, &group->reap);
    return NULL;
}

/*
 * The runtime may end as soon as the actor has no child left, even while actor_disown() is still
 * waking that actor. It waits for its loop, but would not for the group's thread.
 */
static void group_reap(loop_task *task)
{
    covey_group *group = CONTAINER_OF(task, covey_group, reap);
    pthread_join(group->thread, NULL);
    (void)actor_disown(&group->child);
    covey_future_release(&group->joined);
}

/* ---- Joining and leaving ---- */

static void on_actor_ending(owned_resource *child, bool kill)
{
    (void)kill;
    char cause[ERROR_MESSAGE_BYTES];
    actor_explain_end(child->owner, cause);
    queue_limit(CONTAINER_OF(child, covey_group, child)->queue, 0, COVEY_STOPPED, cause);
}

static covey_status name_copy(char to[GROUP_NAME_BYTES], const char *name, const char *what)
{
    if (snprintf(to, GROUP_NAME_BYTES, "%s", name ? name : "") >= GROUP_NAME_BYTES)
        return fail(COVEY_LIMIT, "the %s has over %d bytes", what, GROUP_NAME_BYTES - 1);
    return COVEY_OK;
}

static covey_status group_start(covey_group *group, covey_ctx *ctx,
                                const covey_group_options *options, uint32_t places)
{
    exchange messages = {.device = options->device,
                         .backend = options->backend ? group->backend : NULL,
                         .tag = group->member.tag,
                         .places = places,
                         .unreachable = on_unreachable,
                         .arg = group};
    COVEY_TRY(name_copy(group->name, options->name, "group's name"));
    COVEY_TRY(name_copy(group->backend, options->backend, "backend's name"));
    COVEY_TRY(covey_transport_of(ctx, &messages.transport));
    COVEY_TRY(backend_require(messages.transport, messages.backend, &(int){0}));
    COVEY_TRY(queue_create(&messages, &group->queue));
    if (!(group->closed = future_create(NULL)))
        return fail_no_memory();
    pthread_t thread;
    covey_status status = actor_own(ctx->runtime, actor_slot_id(ctx), &group->child);
    if (status == COVEY_OK &&
        (status = thread_start("covey-group", group_run, group, &thread)) != COVEY_OK)
        (void)actor_disown(&group->child);
    if (status != COVEY_OK)
        covey_future_release(group->closed); /* the thread's reference */
    return status;
}

static covey_status group_create(covey_ctx *ctx, const covey_group_options *given,
                                 covey_group **made)
{
    covey_group_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    const covey_mesh *mesh = covey_own_mesh(ctx);
    if (!mesh)
        return fail(error_status, "cannot join a group: %s", covey_error());
    uint32_t along = (1U << view_top(&mesh->shape)->dims) - 1;
    if (options.along)
        COVEY_TRY(view_mask(&mesh->shape, options.along, &along));
    uint32_t places = view_size_along(&mesh->shape, along);
    if (places > COVEY_GROUP_MEMBERS)
        return fail(COVEY_LIMIT,
                    "the group would have %u members, and can have %d: join one `along` each of "
                    "the mesh's dimensions",
                    places, COVEY_GROUP_MEMBERS);
    uint64_t tag;
    COVEY_TRY(random_id(&tag));
    covey_group *group = malloc(sizeof *group + places * sizeof(uint32_t));
    if (!group)
        return fail_no_memory();
    *group = (covey_group){.child.halt = on_actor_ending,
                           .reap.run = group_reap,
                           .root = ctx->runtime->root,
                           .owner = rank_owner(ctx),
                           .request = WIRE__GROUP_REQUEST__INIT,
                           .member = WIRE__GROUP_MEMBER__INIT,
                           .timeout = call_timeout(ctx->runtime, options.timeout),
                           .watcher.fire = on_limit,
                           .watch_again.run = limit_watch,
                           .limit_heard = UINT64_MAX};
    group->member.rank = (uint32_t)covey_rank(ctx);
    group->member.tag = tag;
    group->request.began = clock_now();
    group->request.member = &group->member;
    group->request.mesh = mesh->group->id;
    group->request.incarnation = covey_restart_count(ctx);
    group->request.name = group->name;
    group->request.along = along;
    group->request.survivors = options.survivors;
    future_init(&group->joined, &group_kind, NULL); /* for the handle and for the thread */
    covey_status status = group_start(group, ctx, &options, places);
    if (status == COVEY_OK)
        *made = group;
    else
        group_destroy(&group->joined);
    return status;
}

covey_future *covey_group_join(covey_ctx *ctx, const covey_group_options *options,
                               covey_group **group)
{
    if (!group)
        return future_ended(fail(COVEY_INVALID, "the place for the group is NULL"));
    *group = NULL;
    covey_status status = group_create(ctx, options, group);
    return status == COVEY_OK ? covey_future_retain(&(*group)->joined) : future_ended(status);
}

covey_future *covey_group_close(covey_group *group)
{
    if (!group)
        return future_ended(COVEY_OK);
    covey_future *closed = covey_future_retain(group->closed);
    queue_limit(group->queue, 0, COVEY_STOPPED, "it has closed the group");
    covey_future_release(&group->joined);
    return closed;
}

void covey_group_abort(covey_group *group, covey_status status, const char *cause)
{
    if (group)
        covey_future_release(queue_refuse(
            group->queue, fail(status_never_ok(status), "%s", cause ? cause : "it has aborted")));
}

size_t covey_group_size(const covey_group *group)
{
    return group ? group->size : 0;
}

size_t covey_group_rank(const covey_group *group)
{
    return covey_group_size(group) ? group->rank : 0;
}

size_t covey_group_mesh_rank(const covey_group *group, size_t member)
{
    return member < covey_group_size(group) ? group->mesh_ranks[member] : SIZE_MAX;
}

/* ---- Collectives ---- */

static covey_future *group_submit(covey_group *group, const collective_request *asked,
                                  const covey_collective_options *given)
{
    if (!group)
        return future_ended(fail(COVEY_INVALID, "the group is NULL"));
    covey_collective_options options;
    covey_status status = options_copy(given, sizeof options, &options);
    if (status == COVEY_OK && !group->size && (status = queue_error(group->queue)) == COVEY_OK)
        status = fail(COVEY_INVALID, "the group has not formed yet: wait for its join first");
    if (status != COVEY_OK)
        return queue_refuse(group->queue, status);
    return queue_submit(group->queue, asked, options.timeout ? options.timeout : group->timeout,
                        options.after_stream, options.after_event);
}

#define SUBMIT(what, ...)                                                                          \
    group_submit(group, &(collective_request){.kind = (what), __VA_ARGS__}, options)

covey_future *covey_group_barrier(covey_group *group, const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_BARRIER, .count = 0);
}

covey_future *covey_group_broadcast(covey_group *group, void *data, uint64_t bytes, size_t root,
                                    const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_BROADCAST, .to = data, .from = data, .count = bytes, .root = root);
}

covey_future *covey_group_all_gather(covey_group *group, void *to, const void *from, uint64_t bytes,
                                     const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_ALL_GATHER, .to = to, .from = from, .count = bytes);
}

covey_future *covey_group_all_to_all(covey_group *group, void *to, const void *from, uint64_t bytes,
                                     const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_ALL_TO_ALL, .to = to, .from = from, .count = bytes);
}

covey_future *covey_group_all_reduce(covey_group *group, void *to, const void *from, uint64_t count,
                                     covey_dtype dtype, covey_reduction reduction,
                                     const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_ALL_REDUCE, .to = to, .from = from, .count = count, .dtype = dtype,
                  .reduction = reduction);
}

covey_future *covey_group_reduce_scatter(covey_group *group, void *to, const void *from,
                                         uint64_t count, covey_dtype dtype,
                                         covey_reduction reduction,
                                         const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_REDUCE_SCATTER, .to = to, .from = from, .count = count, .dtype = dtype,
                  .reduction = reduction);
}

covey_future *covey_group_catch_up(covey_group *group, uint64_t *version, const covey_extent *parts,
                                   size_t count, const covey_collective_options *options)
{
    return SUBMIT(COLLECTIVE_CATCH_UP, .version = version, .parts = parts, .count = count);
}
