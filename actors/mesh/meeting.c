#include "actors/mesh/meeting.h"

#include "actor/call.h"
#include "actors/mesh/supervisor.h"
#include "base/kept_error.h"
#include "wire/group.pb-c.h"

#include <covey/group.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    uint32_t rank;
    const Wire__GroupRequest *join; /* NULL if the seat is empty */
    arena memory;                   /* holds `join` */
    covey_token *call;              /* its open JOIN, READY or WATCH, or NULL */
    bool is_ready, was_taken;
} meeting_seat;

typedef enum {
    MEETING_GATHERING,
    MEETING_ROLL_CALL, /* the seats are closed, and each member must say that it is still there */
    MEETING_FORMED,
} meeting_state;

typedef struct {
    list_node node;
    covey_mesh *mesh;
    uint32_t along;
    char *name;
    meeting_state state;
    uint64_t limit;
    kept_error cause;
    uint32_t seat_count, taken;
    meeting_seat seats[]; /* for the ranks of its slice, in order */
} group_meeting;

static group_meeting *meeting_at(list_node *node)
{
    return CONTAINER_OF(node, group_meeting, node);
}

static meeting_seat *seat_of(group_meeting *meeting, uint32_t rank)
{
    for (uint32_t i = 0; i < meeting->seat_count; i++) {
        if (meeting->seats[i].rank == rank)
            return &meeting->seats[i];
    }
    return NULL;
}

/* An answer that cannot be made fails the call, and the member then leaves. */
static void seat_answer(meeting_seat *seat, const ProtobufCMessage *reply)
{
    (void)covey_token_reply(seat->call, reply);
    seat->call = NULL;
}

static void seat_clear(group_meeting *meeting, meeting_seat *seat, covey_status status,
                       const char *why)
{
    if (seat->call)
        call_settle(seat->call, status, why);
    arena_clear(&seat->memory);
    *seat = (meeting_seat){.rank = seat->rank, .was_taken = true};
    meeting->taken--;
}

/* ---- Forming ---- */

/* The seats that must still be taken: all empty ones, unless every member will do without some. */
static bool seat_is_lacking(const group_meeting *meeting, const meeting_seat *seat)
{
    if (seat->join)
        return false;
    bool is_awaited = meeting->mesh->group->ranks[seat->rank].life == RANK_RUNNING;
    for (uint32_t i = 0; !is_awaited && i < meeting->seat_count; i++)
        is_awaited = meeting->seats[i].join && !meeting->seats[i].join->survivors;
    return is_awaited;
}

static void meeting_try_form(group_meeting *meeting)
{
    Wire__GroupMember *members[COVEY_GROUP_MEMBERS];
    Wire__GroupMembers reply = WIRE__GROUP_MEMBERS__INIT;
    reply.members = members;
    for (uint32_t i = 0; i < meeting->seat_count; i++) {
        if (seat_is_lacking(meeting, &meeting->seats[i]))
            return;
        if (meeting->seats[i].join)
            members[reply.n_members++] = meeting->seats[i].join->member;
    }
    meeting->state = MEETING_ROLL_CALL;
    for (uint32_t i = 0; i < meeting->seat_count; i++)
        seat_answer(&meeting->seats[i], &reply.base);
}

static void roll_call_review(group_meeting *meeting)
{
    if (meeting->state != MEETING_ROLL_CALL)
        return;
    for (uint32_t i = 0; i < meeting->seat_count; i++) {
        if (meeting->seats[i].join && !meeting->seats[i].is_ready)
            return;
    }
    meeting->state = MEETING_FORMED;
    for (uint32_t i = 0; i < meeting->seat_count; i++)
        seat_answer(&meeting->seats[i], NULL);
}

/* After any change. Frees a meeting that is empty. */
static void meeting_review(group_meeting *meeting)
{
    if (meeting->taken) {
        if (meeting->state == MEETING_GATHERING)
            meeting_try_form(meeting);
        return;
    }
    list_remove(&meeting->node);
    mesh_drop(meeting->mesh);
    kept_clear(&meeting->cause);
    free(meeting->name);
    free(meeting);
}

static covey_status meeting_create(covey_mesh *mesh, const Wire__GroupRequest *join,
                                   group_meeting **made)
{
    uint32_t count = view_size_along(&mesh->shape, join->along);
    if (count > COVEY_GROUP_MEMBERS)
        return fail(COVEY_LIMIT, "a group has %d members at most", COVEY_GROUP_MEMBERS);
    group_meeting *meeting = calloc(1, sizeof *meeting + count * sizeof(meeting_seat));
    if (!meeting || !(meeting->name = strdup(join->name))) {
        free(meeting);
        return fail_no_memory();
    }
    meeting->mesh = mesh_retain(mesh);
    meeting->along = join->along;
    meeting->limit = UINT64_MAX;
    for (uint32_t rank = 0; meeting->seat_count < count; rank++) {
        if (view_differ_only_along(&mesh->shape, rank, join->member->rank, join->along))
            meeting->seats[meeting->seat_count++].rank = rank;
    }
    list_append(&mesh->group->job->supervisors->meetings, &meeting->node);
    *made = meeting;
    return COVEY_OK;
}

/* The mesh, if the sender is the rank's present actor. */
static covey_status mesh_find(supervisor_list *supervisors, const Wire__GroupRequest *join,
                              covey_mesh **mesh)
{
    uint32_t rank = join->member->rank;
    LIST_FOR_EACH (node, &supervisors->all) {
        *mesh = CONTAINER_OF(node, owned_mesh, node)->mesh;
        const member_group *actors = (*mesh)->group;
        if (actors->id == join->mesh && rank < actors->count &&
            actors->ranks[rank].incarnation == join->incarnation &&
            actors->ranks[rank].life == RANK_RUNNING)
            return COVEY_OK;
    }
    return fail(COVEY_STALE, "rank %u has ended or been replaced, and cannot join a group", rank);
}

/* Takes over `memory` on success. */
static covey_status meeting_join(supervisor_list *supervisors, const Wire__GroupRequest *join,
                                 arena *memory, covey_token *call)
{
    covey_mesh *mesh;
    COVEY_TRY(mesh_find(supervisors, join, &mesh));
    group_meeting *meeting = NULL;
    LIST_FOR_EACH (node, &supervisors->meetings) {
        group_meeting *each = meeting_at(node);
        if (each->state == MEETING_GATHERING && each->mesh == mesh && each->along == join->along &&
            strcmp(each->name, join->name) == 0 && seat_of(each, join->member->rank))
            meeting = each;
    }
    if (!meeting)
        COVEY_TRY(meeting_create(mesh, join, &meeting));
    meeting_seat *seat = seat_of(meeting, join->member->rank);
    if (seat->join) { /* usually one of the two was closed, and its LEAVE is still on its way */
        const char *why = "this rank has joined the group again: give each group a `name`";
        if (seat->join->incarnation == join->incarnation && seat->join->began > join->began)
            return fail(COVEY_INVALID, "%s", why);
        seat_clear(meeting, seat, COVEY_INVALID, why);
    }
    *seat = (meeting_seat){
        .rank = seat->rank, .join = join, .memory = *memory, .call = call_retain(call)};
    *memory = (arena){0};
    meeting->taken++;
    meeting_review(meeting);
    return COVEY_OK;
}

/* ---- The limit ---- */

static void limit_tell(const group_meeting *meeting, meeting_seat *seat)
{
    Wire__GroupLimit reply = WIRE__GROUP_LIMIT__INIT;
    reply.limit = meeting->limit;
    reply.status = meeting->cause.status;
    reply.cause = (char *)kept_text(&meeting->cause);
    seat_answer(seat, &reply.base);
}

/* The cause is `status` and covey_error(). In a roll call, it sends the members to join again. */
static void meeting_limit(group_meeting *meeting, uint64_t limit, covey_status status)
{
    for (uint32_t i = 0; meeting->state == MEETING_ROLL_CALL && i < meeting->seat_count; i++) {
        if (meeting->seats[i].join)
            seat_clear(meeting, &meeting->seats[i], COVEY_STALE, covey_error());
    }
    if (meeting->state != MEETING_FORMED || limit >= meeting->limit)
        return;
    meeting->limit = limit;
    kept_clear(&meeting->cause);
    kept_catch(&meeting->cause, status);
    for (uint32_t i = 0; i < meeting->seat_count; i++)
        limit_tell(meeting, &meeting->seats[i]);
}

/* Another try cannot mend a fault of the program's, so that keeps its status. */
static covey_status status_for_others(covey_status status)
{
    return status == COVEY_INVALID ? COVEY_INVALID : COVEY_PEER_LOST;
}

/*
 * Answers a LEAVE with the ranks that the meeting waits for, which a join that has timed out names
 * in its error. A live rank that came and left is not named: its own join timed out a moment
 * earlier.
 */
static void lacking_tell(const group_meeting *meeting, covey_token *call)
{
    char text[ERROR_MESSAGE_BYTES / 2] = "";
    for (size_t i = 0, used = 0; i < meeting->seat_count && used < sizeof text; i++) {
        const meeting_seat *seat = &meeting->seats[i];
        bool has_ended = meeting->mesh->group->ranks[seat->rank].life != RANK_RUNNING;
        if (meeting->state == MEETING_GATHERING && seat_is_lacking(meeting, seat) &&
            (has_ended || !seat->was_taken))
            used += (size_t)snprintf(text + used, sizeof text - used, ", %srank %u%s",
                                     used ? "" : "waiting for ", seat->rank,
                                     has_ended ? " (which has ended; see `survivors`)" : "");
    }
    Wire__GroupLimit reply = WIRE__GROUP_LIMIT__INIT;
    reply.cause = text;
    (void)covey_token_reply(call_retain(call), &reply.base);
}

static void seat_serve(group_meeting *meeting, meeting_seat *seat, const Wire__GroupRequest *asked,
                       covey_token *call)
{
    const char *name = meeting->mesh->group->name;
    const Wire__GroupLimit *limit = asked->limit;
    if (asked->kind == WIRE__GROUP_REQUEST__KIND__WATCH) {
        covey_token_drop(seat->call);
        seat->call = call_retain(call);
        if (meeting->limit < limit->limit)
            limit_tell(meeting, seat);
    } else if (asked->kind == WIRE__GROUP_REQUEST__KIND__READY) {
        covey_token_drop(seat->call);
        seat->call = call_retain(call);
        seat->is_ready = true;
        roll_call_review(meeting);
    } else if (asked->kind == WIRE__GROUP_REQUEST__KIND__SUSPECT) {
        /* One that has left had all that it needed, and has set the limit itself. */
        const meeting_seat *suspect = seat_of(meeting, asked->suspect);
        if (suspect && suspect->join && meeting->state == MEETING_FORMED)
            meeting_limit(meeting, limit->limit,
                          fail(status_for_others(limit->status),
                               "%s rank %u cannot be reached from rank %u: %s", name,
                               asked->suspect, seat->rank, limit->cause));
        (void)call_end(call, COVEY_OK, NULL, NULL);
    } else {
        lacking_tell(meeting, call);
        seat_clear(meeting, seat, COVEY_STOPPED, "this member has left the group");
        meeting_limit(meeting, limit->limit,
                      fail(status_for_others(limit->status), "%s rank %u has left the group: %s",
                           name, seat->rank, limit->cause));
        meeting_review(meeting);
    }
}

static covey_status request_serve(supervisor_list *supervisors, const Wire__GroupRequest *asked,
                                  arena *memory, covey_token *call)
{
    bool is_join = asked->kind == WIRE__GROUP_REQUEST__KIND__JOIN;
    bool has_limit = !is_join && asked->kind != WIRE__GROUP_REQUEST__KIND__READY;
    if (!asked->member || (has_limit && !asked->limit))
        return fail(COVEY_CORRUPT, "a group's request is malformed");
    if (is_join)
        return meeting_join(supervisors, asked, memory, call);
    LIST_FOR_EACH (node, &supervisors->meetings) {
        group_meeting *meeting = meeting_at(node);
        meeting_seat *seat =
            meeting->mesh->group->id == asked->mesh ? seat_of(meeting, asked->member->rank) : NULL;
        if (seat && seat->join && seat->join->member->tag == asked->member->tag) {
            seat_serve(meeting, seat, asked, call);
            return COVEY_OK;
        }
    }
    return fail(COVEY_STALE, "rank %u is no longer in the group", asked->member->rank);
}

covey_status meetings_serve(covey_runtime *runtime, request *req)
{
    supervisor_list *supervisors = runtime->job->supervisors;
    arena memory = {0};
    const Wire__GroupRequest *asked;
    covey_status status = decode_message(&wire__group_request__descriptor, req->content.data,
                                         req->content.length, &memory, &asked);
    pthread_mutex_lock(&supervisors->lock);
    if (status == COVEY_OK)
        status = request_serve(supervisors, asked, &memory, req->call);
    pthread_mutex_unlock(&supervisors->lock);
    arena_clear(&memory);
    return status;
}

void meetings_note_end(const member_group *actors, uint32_t rank, uint32_t incarnation,
                       const char *cause)
{
    assert_locked(&actors->job->supervisors->lock);
    LIST_FOR_EACH (node, &actors->job->supervisors->meetings) {
        group_meeting *meeting = meeting_at(node);
        meeting_seat *seat = meeting->mesh->group == actors ? seat_of(meeting, rank) : NULL;
        if (!seat)
            continue;
        if (seat->join && seat->join->incarnation == incarnation) {
            seat_clear(meeting, seat, COVEY_STALE, "this rank has ended");
            meeting_limit(
                meeting, 0,
                fail(COVEY_PEER_LOST, "%s rank %u is lost: %s", actors->name, rank, cause));
        }
        meeting_review(meeting);
    }
}
