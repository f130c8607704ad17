#include "rdma/link/backends.h"

#include "base/settings.h"
#include "conn/encryption.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_NAMES 64

/*
 * A future that has already succeeded, for each backend's name. Transfers that end within their
 * call all return it. A user may keep it beyond the transport, so it lasts as long as the process.
 */
static struct {
    small_lock lock;
    struct done_future {
        covey_future future;
        const char *name;
    } entries[MOST_NAMES];
} shared_done;

static const future_kind done_kind = {0};

static covey_future *done_for(const char *name)
{
    struct done_future *found = NULL;
    lock_take(&shared_done.lock);
    for (size_t i = 0; i < MOST_NAMES && !found; i++) {
        struct done_future *entry = &shared_done.entries[i];
        if (!entry->name)
            *entry = (struct done_future){FUTURE_IMMORTAL(&done_kind, COVEY_OK), name};
        if (strcmp(entry->name, name) == 0)
            found = entry;
    }
    lock_drop(&shared_done.lock);
    return found ? &found->future : NULL;
}

const char *backend_of_done(const covey_future *future)
{
    if (future->kind != &done_kind)
        return NULL;
    return CONTAINER_OF(future, const struct done_future, future)->name;
}

int backend_find(const covey_transport *transport, const char *name)
{
    for (int i = 0, count = transport->backends->count; i < count; i++) {
        const char *known = backend_table(transport, i)->name;
        if (*known == *name && strcmp(known, name) == 0)
            return i;
    }
    return NO_BACKEND;
}

covey_status backend_require(const covey_transport *transport, const char *name, int *backend)
{
    if (!name || !*name)
        name = transport->only_backend;
    *backend = name ? backend_find(transport, name) : NO_BACKEND;
    if (!name || *backend != NO_BACKEND)
        return COVEY_OK;
    char names[256] = "";
    for (int i = 0, count = transport->backends->count; i < count; i++) {
        size_t used = strlen(names);
        (void)snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "",
                       backend_table(transport, i)->name);
    }
    return fail(COVEY_NOT_FOUND, "there is no backend \"%s\"; there are %s", name, names);
}

bool backend_is_barred(const covey_backend *table)
{
    return !(table->flags & COVEY_BACKEND_CONFIDENTIAL) &&
           encryption_setting() == ENCRYPTION_REQUIRED;
}

covey_status backend_open(backend_slot *slot)
{
    if (!slot->opened && backend_is_barred(&slot->table)) {
        kept_set(&slot->refusal, COVEY_UNAVAILABLE,
                 "it does not encrypt, and COVEY_ENCRYPTION is required");
    } else if ((!slot->opened || slot->refusal.status == COVEY_NO_MEMORY) && slot->table.open) {
        kept_clear(&slot->refusal);
        parcel_clear(&slot->greeting);
        error_clear();
        kept_catch(&slot->refusal, slot->table.open(&slot->greeting, &slot->state));
    }
    slot->opened = true;
    return kept_raise(&slot->refusal);
}

static covey_status table_copy(const covey_backend *given, covey_backend *table)
{
    if (given->size < offsetof(covey_backend, serves))
        return fail(COVEY_INVALID, "the backend's table must start with COVEY_BACKEND_HEAD");
    if (given->major != COVEY_BACKEND_MAJOR)
        return fail(COVEY_INCOMPATIBLE,
                    "the backend has ABI version %" PRIu32 ".%" PRIu32
                    ", and this Covey %d.%d: rebuild it",
                    given->major, given->minor, COVEY_BACKEND_MAJOR, COVEY_BACKEND_MINOR);
    *table = (covey_backend){0};
    memcpy(table, given, given->size < sizeof *table ? given->size : sizeof *table);
    if (!table->name || !*table->name)
        return fail(COVEY_INVALID, "the backend has no name");
    if (!table->lane_open != !table->lane_close)
        return fail(COVEY_INVALID, "the backend %s needs both lane_open and lane_close, or neither",
                    table->name);
    if (table->region_widen && table->keys_withdraw)
        return fail(COVEY_INVALID, "the backend %s cannot have both region_widen and keys_withdraw",
                    table->name);
    return COVEY_OK;
}

static covey_status slot_fill(covey_transport *transport, const covey_backend *table)
{
    COVEY_TRY(transport_check_open(transport));
    if (backend_find(transport, table->name) != NO_BACKEND)
        return fail(COVEY_INVALID, "there is a backend named %s already", table->name);
    covey_future *done = done_for(table->name);
    if (transport->backends->count == MOST_BACKENDS || !done)
        return fail(COVEY_LIMIT, "a transport has at most %d backends", MOST_BACKENDS);
    transport->backends->slots[transport->backends->count] =
        (backend_slot){.table = *table, .done = done};
    transport->backends->count++;
    return COVEY_OK;
}

covey_status covey_backend_add(covey_transport *transport, const covey_backend *backend)
{
    if (!transport || !backend)
        return fail(COVEY_INVALID, "the transport or the backend is NULL");
    covey_backend table;
    COVEY_TRY(table_copy(backend, &table));
    transport_lock(transport);
    return transport_unlock_with(transport, slot_fill(transport, &table));
}

covey_status covey_backend_load(covey_transport *transport, const char *path)
{
    if (!transport || !path || !*path)
        return fail(COVEY_INVALID, "the transport or the backend's path is missing");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return fail(COVEY_NOT_FOUND, "cannot load a backend: %s", dlerror());
    const covey_backend *(*entry)(void) = dlsym(library, "covey_backend_entry");
    covey_status status = entry ? covey_backend_add(transport, entry())
                                : fail(COVEY_INVALID, "it does not define covey_backend_entry()");
    (void)dlclose(library);
    return status == COVEY_OK ? status : fail(status, "%s: %s", path, covey_error());
}

covey_status backends_load(covey_transport *transport)
{
    char *paths = strdup(setting_text(SETTING_BACKEND_LIBRARIES)), *rest = NULL;
    if (!paths)
        return fail_no_memory();
    covey_status status = COVEY_OK;
    for (char *path = strtok_r(paths, ":", &rest); path && status == COVEY_OK;
         path = strtok_r(NULL, ":", &rest))
        status = covey_backend_load(transport, path);
    free(paths);
    return status;
}

void backends_stop(covey_transport *transport)
{
    for (int i = 0; i < transport->backends->count; i++) {
        backend_slot *slot = &transport->backends->slots[i];
        if (slot->opened && slot->refusal.status == COVEY_OK && slot->table.close)
            slot->table.close(slot->state);
        parcel_clear(&slot->greeting);
        kept_clear(&slot->refusal);
    }
}
