#include "rdma/memory/import.h"

#include "base/clock.h"

#include <stdlib.h>

/*
 * Requests for keys in flight on a link. Each answer may carry descriptors, which count against
 * `ulimit -n` until they are imported.
 */
#define MOST_ASKED 128

covey_status refusal_check(passing_refusal *refusal)
{
    if (refusal->error.status == COVEY_NO_MEMORY && clock_now() - refusal->since >= REFUSAL_LIFE)
        kept_clear(&refusal->error);
    return kept_raise(&refusal->error);
}

void item_send(peer *remote, Wire__TransportMessage__BodyCase body, uint64_t id,
               uint64_t generation, const char *backend)
{
    Wire__TransportItem item = WIRE__TRANSPORT_ITEM__INIT;
    item.id = id;
    item.generation = generation;
    item.backend = (char *)backend;
    wire_message *message = WIRE_MESSAGE(ATTACH, attach, &item);
    message->body_case = body;
    peer_send(remote, message, NULL);
}

/* ---- Giving back ---- */

static id_map *import_table(const peer_import *imported, uint64_t *key)
{
    bool is_buffer = imported->generation == BUFFER_GENERATION;
    *key = is_buffer ? imported->id : imported->generation;
    return is_buffer ? &imported->owner->memory->remote_buffers
                     : &imported->owner->memory->remote_grants;
}

static void import_free(peer_import *imported)
{
    peer *owner = imported->owner;
    if (imported->invalidated)
        item_send(owner, WIRE__TRANSPORT_MESSAGE__BODY_INVALIDATE_ACK, imported->id,
                  imported->generation, "");
    uint64_t key;
    id_map *table = import_table(imported, &key);
    (void)map_remove(table, key);
    step_cancel(&imported->dependency.step);
    kept_clear(&imported->dependency.closed);
    free(imported);
    owner->import_count--;
    step_schedule(owner->transport, &owner->dependency.step);
}

static bool import_is_idle(const peer_import *imported)
{
    return dependency_released(&imported->dependency) && !imported->awaited;
}

static void release_on_cleanup(work_item *work)
{
    remote_buffer *remote = CONTAINER_OF(work, remote_buffer, releasing);
    peer *owner = remote->base.owner;
    covey_transport *transport = owner->transport;
    for (int i = 0; i < MOST_BACKENDS; i++) {
        imported_keys *keys = &remote->keys[i];
        for (registration_reach reach = REGISTERED_NEAR; reach <= keys->reach; reach++)
            if (keys->imported[reach] && remote->bytes && owner->links[i]->table->keys_release)
                owner->links[i]->table->keys_release(owner->links[i]->object, keys->objects[reach]);
        kept_clear(&keys->refusal.error);
    }
    transport_lock(transport);
    import_free(&remote->base);
    transport_unlock(transport);
}

static void remote_buffer_step(step *work)
{
    remote_buffer *remote = CONTAINER_OF(work, remote_buffer, base.dependency.step);
    if (import_is_idle(&remote->base) && !remote->releasing.run)
        work_post(&remote->base.owner->transport->cleanup, &remote->releasing, release_on_cleanup);
}

static void remote_grant_step(step *work)
{
    remote_grant *grant = CONTAINER_OF(work, remote_grant, base.dependency.step);
    if (!import_is_idle(&grant->base))
        return;
    free(grant->spans.spans);
    import_free(&grant->base);
}

/* Closes it with `status` and this thread's message. */
static void import_close(peer_import *imported, covey_status status)
{
    if (dependency_closed(&imported->dependency))
        return;
    kept_catch(&imported->dependency.closed, status);
    for (int i = 0; i < MOST_BACKENDS && imported->generation == BUFFER_GENERATION; i++)
        list_remove(&CONTAINER_OF(imported, remote_buffer, base)->keys[i].wanted);
    dependency_changed(imported->owner->transport, &imported->dependency);
}

void import_on_invalidate(inbound *in)
{
    const Wire__TransportItem *item = in->message->invalidate;
    bool is_buffer = item->generation == BUFFER_GENERATION;
    peer_import *imported = is_buffer ? map_get(&in->from->memory->remote_buffers, item->id)
                                      : map_get(&in->from->memory->remote_grants, item->generation);
    if (!imported) {
        item_send(in->from, WIRE__TRANSPORT_MESSAGE__BODY_INVALIDATE_ACK, item->id,
                  item->generation, "");
        return;
    }
    imported->invalidated = true;
    import_close(imported, fail(COVEY_STALE, "%s has %s", in->from->name,
                                is_buffer ? "dropped the buffer" : "revoked the grant"));
}

void imports_close(peer *owner)
{
    const kept_error *loss = &owner->dependency.closed;
    MAP_FOR_EACH (entry, &owner->memory->remote_buffers) {
        remote_buffer *remote = entry->value;
        for (int i = 0; i < MOST_BACKENDS; i++)
            remote->base.awaited -= remote->keys[i].state == KEYS_ASKED;
        import_close(&remote->base, kept_raise(loss));
        step_schedule(owner->transport, &remote->base.dependency.step);
    }
    MAP_FOR_EACH (entry, &owner->memory->remote_grants) {
        peer_import *imported = entry->value;
        imported->awaited = 0;
        import_close(imported, kept_raise(loss));
        step_schedule(owner->transport, &imported->dependency.step);
    }
}

/* ---- Asking ---- */

static covey_status import_add(peer_import *imported, peer *owner, uint64_t id, uint64_t generation,
                               void (*run)(step *work))
{
    *imported = (peer_import){.owner = owner, .id = id, .generation = generation};
    dependency_init(&imported->dependency, run);
    uint64_t key;
    id_map *table = import_table(imported, &key);
    covey_status status = map_put(table, key, imported);
    if (status == COVEY_OK)
        owner->import_count++;
    else
        free(imported);
    return status;
}

covey_status remote_buffer_get(peer *owner, uint64_t id, remote_buffer **found)
{
    remote_buffer *remote = map_get(&owner->memory->remote_buffers, id);
    if (!remote) {
        if (!(remote = calloc(1, sizeof *remote)))
            return fail_no_memory();
        for (int i = 0; i < MOST_BACKENDS; i++) {
            remote->keys[i].backend = i;
            list_init(&remote->keys[i].wanted);
        }
        COVEY_TRY(import_add(&remote->base, owner, id, BUFFER_GENERATION, remote_buffer_step));
    }
    *found = remote;
    return kept_raise(&remote->base.dependency.closed);
}

void remote_buffer_put(remote_buffer *remote)
{
    if (dependency_closed(&remote->base.dependency) || !list_empty(&remote->base.dependency.uses))
        return;
    for (const imported_keys *keys = remote->keys; keys < remote->keys + MOST_BACKENDS; keys++)
        if (keys->state != KEYS_IDLE || keys->reach != REGISTERED_NOT ||
            keys->refusal.error.status != COVEY_OK)
            return;
    import_free(&remote->base);
}

covey_status remote_grant_get(peer *owner, uint64_t id, uint64_t generation, remote_grant **found)
{
    remote_grant *grant = map_get(&owner->memory->remote_grants, generation);
    if (!grant) {
        if (!(grant = calloc(1, sizeof *grant)))
            return fail_no_memory();
        COVEY_TRY(import_add(&grant->base, owner, id, generation, remote_grant_step));
        grant->base.awaited = 1;
        item_send(owner, WIRE__TRANSPORT_MESSAGE__BODY_ASK_GRANT, id, generation, "");
    }
    if (grant->base.id != id)
        return fail(COVEY_STALE, "%s has no such grant", owner->name);
    *found = grant;
    return kept_raise(&grant->base.dependency.closed);
}

static void keys_ask(peer_link *link)
{
    for (list_node *node; link->asked < MOST_ASKED && (node = list_shift(&link->wanted));) {
        imported_keys *keys = CONTAINER_OF(node, imported_keys, wanted);
        remote_buffer *remote = CONTAINER_OF(keys - keys->backend, remote_buffer, keys);
        keys->state = KEYS_ASKED;
        remote->base.awaited++;
        link->asked++;
        Wire__TransportItem item = WIRE__TRANSPORT_ITEM__INIT;
        item.id = remote->base.id;
        item.generation = BUFFER_GENERATION;
        item.backend = (char *)link->table->name;
        item.wide = keys->asked == REGISTERED_WIDE;
        peer_send(link->remote, WIRE_MESSAGE(ATTACH, attach, &item), NULL);
    }
}

covey_status remote_buffer_keys(remote_buffer *remote, peer_link *link, registration_reach reach)
{
    imported_keys *keys = &remote->keys[link->backend];
    COVEY_TRY(kept_raise(&remote->base.dependency.closed));
    if (keys->reach >= reach)
        return COVEY_OK;
    COVEY_TRY(refusal_check(&keys->refusal));
    if (keys->state == KEYS_IDLE) {
        keys->state = KEYS_QUEUED;
        keys->asked = reach;
        list_append(&link->wanted, &keys->wanted);
        keys_ask(link);
    }
    return COVEY_PENDING;
}

void remote_buffer_allow(remote_buffer *remote, covey_access access)
{
    if (!remote->base.access)
        remote->base.access = access;
}

void remote_buffer_forget_refusals(remote_buffer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        kept_clear(&remote->keys[i].refusal.error);
}

/* ---- The owner's answers ---- */

/* Without the lock. */
static covey_status keys_import(const peer_link *link, const inbound *in, void **object,
                                char **direct)
{
    const Wire__TransportKeys *answer = in->message->keys;
    if (!answer->bytes || !link->table->keys_import)
        return COVEY_OK;
    for (size_t i = 0; i < in->parcel.fd_count; i++)
        if (in->parcel.fds[i] < 0)
            return fail(COVEY_NO_MEMORY, "no descriptor is left for the buffer: raise `ulimit -n`");
    /* A `grants_only` buffer reports no access, but its keys must serve any later grant. */
    covey_handle handle = {.owner = link->view.pair.peer,
                           .access = answer->access ? answer->access : COVEY_READ | COVEY_WRITE,
                           .id = answer->id,
                           .generation = BUFFER_GENERATION,
                           .bytes = answer->bytes,
                           .device = answer->device};
    covey_parcel parcel = {answer->parcel.data, answer->parcel.len, in->parcel.fds,
                           in->parcel.fd_count};
    COVEY_TRY(link->table->keys_import(link->object, &handle, &parcel, object));
    if (link->table->pointer && answer->device == COVEY_HOST)
        *direct = link->table->pointer(link->object, *object, COVEY_HOST);
    return COVEY_OK;
}

static covey_status keys_take(remote_buffer *remote, peer_link *link, const inbound *in)
{
    covey_transport *transport = in->from->transport;
    const Wire__TransportKeys *answer = in->message->keys;
    imported_keys *keys = &remote->keys[link->backend];
    void *object = NULL;
    char *direct = NULL;
    kept_error refusal = {0};
    /*
     * Leave KEYS_ASKED before the lock is dropped. If the peer were lost meanwhile, imports_close()
     * would take this import off `awaited`, and `remote` would be freed under us.
     */
    keys->state = KEYS_IMPORTING;
    if (remote->described && remote->bytes != answer->bytes)
        kept_set(&refusal, COVEY_CORRUPT, "its owner has given the buffer two sizes");
    transport_unlock(transport);
    if (refusal.status == COVEY_OK)
        kept_catch(&refusal, keys_import(link, in, &object, &direct));
    transport_lock(transport);
    if (refusal.status != COVEY_OK) {
        if (keys->reach == REGISTERED_NOT)
            item_send(in->from, WIRE__TRANSPORT_MESSAGE__BODY_DECLINED, answer->id,
                      BUFFER_GENERATION, link->table->name);
        return kept_hand_over(&refusal);
    }
    keys->reach = keys->asked;
    keys->objects[keys->reach] = object;
    keys->imported[keys->reach] = true;
    keys->direct = direct;
    remote->needs_flush |= answer->needs_flush;
    remote->bytes = answer->bytes;
    remote->device = answer->device;
    remote->misalignment = answer->misalignment;
    remote->described = true;
    remote_buffer_allow(remote, answer->access);
    return COVEY_OK;
}

void import_on_keys(inbound *in)
{
    const Wire__TransportKeys *answer = in->message->keys;
    peer *owner = in->from;
    int backend = backend_find(owner->transport, answer->backend);
    remote_buffer *remote = map_get(&owner->memory->remote_buffers, answer->id);
    if (backend == NO_BACKEND || !remote || remote->keys[backend].state != KEYS_ASKED)
        return;
    peer_link *link = owner->links[backend];
    imported_keys *keys = &remote->keys[backend];
    link->asked--;
    keys_ask(link);
    if (peer_is_lost(owner))
        return;
    covey_status status = answer->status == COVEY_OK
                              ? keys_take(remote, link, in)
                              : fail(answer->status, "at the peer: %s", answer->why);
    kept_catch(&keys->refusal.error, status);
    keys->refusal.since = clock_now();
    keys->state = KEYS_IDLE;
    remote->base.awaited--;
    if (answer->status == COVEY_STALE)
        import_close(&remote->base, fail(COVEY_STALE, "%s: %s", owner->name, answer->why));
    dependency_changed(owner->transport, &remote->base.dependency);
}

void import_on_grant(inbound *in)
{
    const Wire__TransportGrant *answer = in->message->grant;
    remote_grant *grant = map_get(&in->from->memory->remote_grants, answer->generation);
    if (!grant || !grant->base.awaited)
        return;
    grant->base.awaited = 0;
    grant->base.access = answer->access;
    covey_status status = answer->status == COVEY_OK
                              ? spans_make((const covey_span *)answer->spans, answer->n_spans / 2,
                                           UINT64_MAX, &grant->spans)
                              : fail(answer->status, "%s: %s", in->from->name, answer->why);
    if (status != COVEY_OK)
        import_close(&grant->base, status);
    dependency_changed(in->from->transport, &grant->base.dependency);
}
