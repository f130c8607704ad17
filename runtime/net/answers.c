#include "net/answers.h"

#include "net/peer.h"

/* The link's queue is measured once for this many bytes of answers, until it is found long. */
#define CHECK_BYTES ((size_t)64 << 10)

/* Under the peer's lock. Without memory the caller runs on, and its next answer tries again. */
static void pause_add(net_peer *cause, id_map *pauses, uint64_t caller)
{
    if (map_get(pauses, caller) || map_put(pauses, caller, cause) != COVEY_OK)
        return;
    covey_future *pause = pause_begin(cause->net->runtime, caller);
    if (pause) /* replacing a value cannot fail */
        (void)map_put(pauses, caller, pause);
    else
        (void)map_remove(pauses, caller);
}

static void pauses_end(net_peer *cause, id_map *pauses)
{
    lock_take(&cause->lock);
    id_map ended = *pauses;
    *pauses = (id_map){0};
    lock_drop(&cause->lock);
    MAP_FOR_EACH (entry, &ended)
        pause_end(cause->net->runtime, entry->value);
    map_clear(&ended);
}

void answer_send_locked(net_peer *to, const frame *answer, uint64_t order, bool ordered,
                        uint64_t caller)
{
    net_peer_send_or_lose_locked(to, answer, order, ordered);
    to->answers.unchecked += frame_size(answer);
    if (LIKELY(to->answers.unchecked < CHECK_BYTES) || !to->connection.link)
        return;
    if (link_is_congested(to->connection.link, to->net->window))
        pause_add(to, &to->answers.congested, caller);
    else
        to->answers.unchecked = 0;
}

void answer_send(net_peer *to, const frame *answer, uint64_t order, uint64_t caller)
{
    lock_take(&to->lock);
    answer_send_locked(to, answer, order, false, caller);
    lock_drop(&to->lock);
}

void answers_withdraw(net_peer *to, const frame_header *answer)
{
    assert_on_loop(to->net->loop);
    if (to->connection.link)
        link_withdraw(to->connection.link, answer);
}

void answers_drained(net_peer *to)
{
    pauses_end(to, &to->answers.congested);
}

/* ---- Pausing the peers below an agent ---- */

typedef struct {
    future_watcher watcher;
    net_peer *to;
    uint64_t caller;
} pause_request;

static void on_pause_end(future_watcher *watcher, covey_future *pause)
{
    pause_request *made = (pause_request *)watcher;
    net_peer *to = made->to;
    lock_take(&to->lock);
    (void)map_remove(&to->answers.requested, made->caller);
    net_peer_send_or_lose_locked(
        to, &(frame){.header = {.kind = FRAME_RESUME, .target = made->caller}}, ORDER_NONE, false);
    lock_drop(&to->lock);
    covey_future_release(pause);
    net_peer_release(to);
    free(made);
}

/* NULL if the peer has been asked already, or memory has run out. */
static pause_request *pause_request_send(net_peer *to, uint64_t caller)
{
    assert_locked(&to->lock);
    if (to->lost || map_get(&to->answers.requested, caller))
        return NULL;
    pause_request *made = malloc(sizeof *made);
    if (!made || map_put(&to->answers.requested, caller, made) != COVEY_OK) {
        free(made);
        return NULL;
    }
    *made = (pause_request){{.fire = on_pause_end}, net_peer_retain(to), caller};
    net_peer_send_or_lose_locked(to, &(frame){.header = {.kind = FRAME_PAUSE, .target = caller}},
                                 ORDER_NONE, false);
    return made;
}

void answers_pass_pause(net_peer *from, uint64_t caller)
{
    covey_future *pause = pause_find(from->net->runtime, caller);
    if (LIKELY(!pause))
        return;
    lock_take(&from->lock);
    pause_request *made = pause_request_send(from, caller);
    lock_drop(&from->lock);
    if (made)
        future_watch(pause, &made->watcher);
    else
        covey_future_release(pause);
}

void answers_receive(net_peer *from, const frame_header *header)
{
    covey_future *ended = NULL;
    lock_take(&from->lock);
    if (header->kind == FRAME_PAUSE)
        pause_add(from, &from->answers.obeyed, header->target);
    else
        ended = map_remove(&from->answers.obeyed, header->target);
    lock_drop(&from->lock);
    if (ended)
        pause_end(from->net->runtime, ended);
}

void answers_lost(net_peer *gone)
{
    pauses_end(gone, &gone->answers.congested);
    pauses_end(gone, &gone->answers.obeyed);
    lock_take(&gone->lock);
    map_clear(&gone->answers.requested);
    lock_drop(&gone->lock);
}
