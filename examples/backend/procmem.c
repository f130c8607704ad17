/*
 * A backend that reaches a peer on this host through /proc/PID/mem.
 *
 *     cc -shared -fPIC procmem.c $(pkg-config --cflags --libs covey) -o libprocmem.so
 *     COVEY_BACKEND_LIBRARIES=$PWD/libprocmem.so weight_sync --backend procmem
 */
#include <covey/backend.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static covey_status serves(const covey_pair *pair, covey_device local, covey_device remote)
{
    if (!pair->same_host || local != COVEY_HOST || remote != COVEY_HOST)
        return covey_fail(COVEY_UNAVAILABLE, "it moves only host memory, on one host");
    return COVEY_OK;
}

/* The link is the open file, which stays with that process even if its pid is reused. */
static covey_status link_open(void *backend, const covey_pair *pair, const covey_parcel *greeting,
                              covey_link_limits *limits, void **link)
{
    (void)backend, (void)greeting;
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/mem", (int)pair->pid);
    int *file = malloc(sizeof *file);
    if (!file || (*file = open(path, O_RDWR | O_CLOEXEC)) < 0) {
        covey_status status = covey_fail(COVEY_UNAVAILABLE, "%s: %s", path, strerror(errno));
        free(file);
        return status;
    }
    limits->lanes = 2;
    *link = file;
    return COVEY_OK;
}

static void link_close(void *link)
{
    close(*(int *)link);
    free(link);
}

/* A buffer's keys are its address. */
static covey_status keys_export(void *link, const covey_region *memory, void *region,
                                covey_parcel *keys, void **exported)
{
    (void)link, (void)region, (void)exported;
    return covey_parcel_add(keys, &memory->data, sizeof memory->data);
}

static covey_status keys_import(void *link, const covey_handle *handle, const covey_parcel *keys,
                                void **remote)
{
    (void)link, (void)handle;
    if (keys->length != sizeof *remote)
        return covey_fail(COVEY_CORRUPT, "the keys are malformed");
    memcpy(remote, keys->bytes, sizeof *remote);
    return COVEY_OK;
}

static covey_status move(int file, const covey_batch *batch, bool writes)
{
    for (const covey_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        for (uint64_t row = 0; row < piece->rows; row++) {
            char *local = (char *)piece->local + row * piece->local_stride;
            off_t at =
                (off_t)((uintptr_t)piece->remote + piece->offset + row * piece->remote_stride);
            ssize_t moved = writes ? pwrite(file, local, piece->bytes, at)
                                   : pread(file, local, piece->bytes, at);
            if (moved == 0)
                return covey_fail(COVEY_PEER_LOST, "its process has exited");
            if (moved != (ssize_t)piece->bytes)
                return covey_fail(COVEY_INVALID, "registered memory is no longer mapped");
        }
    }
    return COVEY_OK;
}

static covey_status batch_write(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return move(*(int *)link, batch, true);
}

static covey_status batch_read(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return move(*(int *)link, batch, false);
}

const covey_backend *covey_backend_entry(void)
{
    static const covey_backend table = {
        COVEY_BACKEND_HEAD,
        .name = "procmem",
        .rank = 250,
        .flags = COVEY_BACKEND_COPIES | COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_CONFIDENTIAL,
        .serves = serves,
        .link_open = link_open,
        .link_close = link_close,
        .keys_export = keys_export,
        .keys_import = keys_import,
        .write = batch_write,
        .read = batch_read,
    };
    return &table;
}
