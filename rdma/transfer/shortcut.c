#include "rdma/transfer/shortcut.h"

#include "rdma/engine/backend_support.h"

#include <stdlib.h>

/* Each keeps about 2 KiB. Past this, the oldest goes. */
#define MOST_SHORTCUTS 16384

static uint64_t key_hash(const shortcut_key *key)
{
    return key->owner + key->id * 0x9e3779b97f4a7c15U + key->generation * 0xc2b2ae3d27d4eb4fU +
           (uintptr_t)key->local + ((uint64_t)key->access << 56) + ((uint64_t)key->required << 60);
}

/* Under the shard's lock. */
static ALWAYS_INLINE shortcut *shortcut_find(const transport_shard *shard, const shortcut_key *key)
{
    shortcut *way = map_get(&shard->shortcuts, key_hash(key));
    bool same = way && way->key.owner == key->owner && way->key.id == key->id &&
                way->key.generation == key->generation && way->key.local == key->local &&
                way->key.access == key->access && way->key.required == key->required;
    return same ? way : NULL;
}

/* ---- Its life, under the transport's lock ---- */

static void shortcut_count(shortcut *way)
{
    peer_link *link = way->path->link;
    lock_take(&way->shard->lock);
    *(way->path->writes ? &link->bytes_written : &link->bytes_read) += way->bytes;
    way->bytes = 0;
    lock_drop(&way->shard->lock);
}

void shortcuts_count(covey_transport *transport)
{
    LIST_FOR_EACH (node, &transport->shortcuts)
        shortcut_count(CONTAINER_OF(node, shortcut, listed));
}

static void shortcut_unlist(shortcut *way)
{
    if (list_empty(&way->listed))
        return;
    list_remove(&way->listed);
    way->plan->transport->shortcut_count--;
}

static void shortcut_discard(shortcut *way)
{
    shortcut_unlist(way);
    step_schedule(way->plan->transport, &way->user.step);
}

static void shortcut_step(step *work)
{
    shortcut *way = CONTAINER_OF(work, shortcut, user.step);
    if (way->path->broken.status == COVEY_OK && !list_empty(&way->listed))
        return;
    shortcut_unlist(way);
    id_map *table = &way->shard->shortcuts;
    lock_take(&way->shard->lock);
    if (map_get(table, key_hash(&way->key)) == way)
        (void)map_remove(table, key_hash(&way->key));
    if (!table->count)
        map_clear(table);
    way->retired = true;
    lock_drop(&way->shard->lock);
    fast_transfers_adopt_shortcut(way);
    shortcut_count(way);
    /* With its transfers adopted it gets no new poller, and the last one schedules this again. */
    lock_take(&way->shard->lock);
    bool polled = way->pollers > 0;
    lock_drop(&way->shard->lock);
    if (polled)
        return;
    path_remove_user(way->path, &way->user);
    plan_release(way->plan);
    free(way);
}

static shortcut shortcut_describe(const struct transfer *transfer)
{
    covey_transport *transport = transfer->op.transport;
    transfer_path *path = transfer->peer_transfers[0].path;
    const remote_buffer *remote = path_remote_buffer(path, 0);
    const remote_grant *grant = path_remote_grant(path, 0);
    bool copies = path->link->table->flags & COVEY_BACKEND_COPIES && path->all.bytes <= TINY_BYTES;
    char *mapped = copies ? remote->keys[path->link->backend].direct : NULL;
    return (shortcut){.key = {.owner = transfer->peer_transfers[0].peer,
                              .id = path->remotes[0].named.id,
                              .generation = path->remotes[0].named.generation,
                              .local = mapped ? NULL : path->segment->locals.items[0],
                              .access = transfer->access,
                              .required = transfer->required},
                      .plan = transfer->plan,
                      .path = path,
                      .shard = &transport->shards[transfer->op.shard],
                      .backend_count = transport->backends->count,
                      .remote_bytes = remote->bytes,
                      .spans = grant ? &grant->spans : NULL,
                      .mapped = mapped};
}

void shortcut_add(const struct transfer *transfer)
{
    covey_transport *transport = transfer->op.transport;
    shortcut model = shortcut_describe(transfer);
    transport_shard *shard = model.shard;
    /* A shard's table changes only under both locks, so either serves to read it. */
    const shortcut *known = shortcut_find(shard, &model.key);
    if (known && known->path->link == model.path->link && !path_has_expired(known->path) &&
        known->backend_count == model.backend_count)
        return;
    shortcut *way = malloc(sizeof *way),
             *replaced = map_get(&shard->shortcuts, key_hash(&model.key));
    if (!way)
        return;
    *way = model;
    lock_take(&shard->lock);
    covey_status status = map_put(&shard->shortcuts, key_hash(&way->key), way);
    lock_drop(&shard->lock);
    if (status != COVEY_OK) {
        free(way);
        return;
    }
    way->plan->references++;
    step_init(&way->user.step, shortcut_step);
    path_share(way->path, &way->user);
    list_append(&transport->shortcuts, &way->listed);
    transport->shortcut_count++;
    if (replaced)
        shortcut_discard(replaced);
    if (transport->shortcut_count > MOST_SHORTCUTS)
        shortcut_discard(CONTAINER_OF(transport->shortcuts.next, shortcut, listed));
}

/* ---- Taking it, under the shard's lock ---- */

/* The path has checked the access that the owner gives, but only the range that it was made for. */
static ALWAYS_INLINE bool shortcut_serves(const shortcut *way, const covey_transport *transport,
                                          const covey_range *range)
{
    return way && way->backend_count == transport->backends->count &&
           !path_has_expired(way->path) &&
           rows_fit(range->offset, range->local.bytes, 1, 0, way->remote_bytes) &&
           (!way->spans ||
            spans_check(way->spans, range->offset, range->local.bytes, 1, 0) == COVEY_OK);
}

/* False if it does not count: a copy to a dead peer's memory succeeds. */
static bool mapped_copy(shortcut *way, const covey_range *range)
{
    const covey_view *local = &range->local;
    /* exportable_close() sets this and then waits for each shard's lock, so for this copy too. */
    if (atomic_load_explicit(&local->buffer->base.is_closed, memory_order_relaxed) ||
        link_awaits_peer(way->path->link))
        return false;
    char *here = (char *)local->buffer->memory.data + local->offset;
    if (way->key.access == COVEY_WRITE)
        word_or_bytes_copy(way->mapped + range->offset, here, local->bytes);
    else
        word_or_bytes_copy(here, way->mapped + range->offset, local->bytes);
    way->bytes += local->bytes;
    return peer_seems_alive(way->path->remote);
}

covey_future *shortcut_move(const covey_range *range, covey_access access, int required,
                            covey_duration timeout)
{
    covey_transport *transport = range->local.buffer->base.transport;
    const covey_handle *handle = range->remote;
    if (access & ~handle->access ||
        !rows_fit(range->offset, range->local.bytes, 1, 0, handle->bytes))
        return NULL;
    shortcut_key key = {access, handle->owner, handle->id, handle->generation, NULL, required};
    transport_shard *shard = &transport->shards[thread_shard()];
    lock_take(&shard->lock);
    shortcut *way = range->local.bytes <= TINY_BYTES ? shortcut_find(shard, &key) : NULL;
    if (shortcut_serves(way, transport, range)) {
        covey_future *done = transport->backends->slots[way->path->link->backend].done;
        bool copied = mapped_copy(way, range);
        lock_drop(&shard->lock);
        return copied ? done : NULL;
    }
    key.local = range->local.buffer;
    way = shortcut_find(shard, &key);
    struct transfer *transfer =
        shortcut_serves(way, transport, range) ? fast_transfer_begin(way, range, timeout) : NULL;
    lock_drop(&shard->lock);
    if (!transfer)
        return NULL;
    fast_transfer_submit(transfer);
    return &transfer->op.future;
}
