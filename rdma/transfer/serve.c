/* The server side of request.h: does what a peer asks of this process's memory. */
#include "rdma/transfer/request.h"

#include "base/page.h"
#include "rdma/gpu/memory.h"
#include "rdma/memory/buffer.h"
#include "rdma/transfer/staging.h"

#include <stdlib.h>

/* A request being served. It holds the buffers and grants that it touches, so drops wait for it. */
typedef struct {
    gpu_task task;
    peer *asker;
    uint64_t number;
    gpu_piece *pieces;
    size_t item_count;
    exportable *items[];
} served_request;

uint64_t atomic_apply(void *word, covey_atomic_kind kind, uint64_t operand, uint64_t expected)
{
    if (kind == COVEY_FETCH_ADD)
        return atomic_fetch_add((_Atomic uint64_t *)word, operand);
    (void)atomic_compare_exchange_strong((_Atomic uint64_t *)word, &expected, operand);
    return expected;
}

static void reply_send(peer *asker, uint64_t number, covey_status status, uint64_t value)
{
    Wire__TransportReply reply = WIRE__TRANSPORT_REPLY__INIT;
    reply.number = number;
    reply.status = status;
    reply.value = value;
    if (status != COVEY_OK)
        reply.why = (char *)error_for(status);
    peer_send(asker, WIRE_MESSAGE(REPLY, reply, &reply), NULL);
}

static void served_end(served_request *work, covey_status status)
{
    reply_send(work->asker, work->number, status, work->task.previous);
    for (size_t i = 0; i < work->item_count; i++)
        exportable_unhold(work->items[i]);
    peer_unhold(work->asker);
    free(work->pieces);
    free(work);
}

static void on_gpu_done(gpu_task *done, covey_status status)
{
    served_request *work = CONTAINER_OF(done, served_request, task);
    covey_transport *transport = work->asker->transport;
    transport_lock(transport);
    served_end(work, status);
    transport_unlock(transport);
}

static void served_hold(served_request *work, exportable *item)
{
    item->holds++;
    work->items[work->item_count++] = item;
}

static covey_status deny_without_grant(void)
{
    return fail(COVEY_DENIED, "the buffer is reached only through grants: ask its owner for one, "
                              "or to share it");
}

/* Says what the buffer's own handle allows now, and fails if that is nothing. */
static covey_status serve_access(served_request *work, uint64_t id)
{
    exportable *whole;
    COVEY_TRY(exportable_find(work->asker, id, BUFFER_GENERATION, &whole));
    work->task.previous = buffer_own_access(CONTAINER_OF(whole, covey_buffer, base));
    return work->task.previous ? COVEY_OK : deny_without_grant();
}

/* Checks one of the request's pieces, and gives its first byte. */
static covey_status piece_find(served_request *work, const uint64_t *words, covey_access access,
                               char **data)
{
    uint64_t id = words[0], generation = words[1], offset = words[2], bytes = words[3];
    uint64_t rows = words[4], stride = words[5];
    exportable *whole, *item;
    COVEY_TRY(exportable_find(work->asker, id, BUFFER_GENERATION, &whole));
    COVEY_TRY(exportable_find(work->asker, id, generation, &item));
    covey_buffer *buffer = CONTAINER_OF(whole, covey_buffer, base);
    if (item == whole && buffer->grants_only)
        return deny_without_grant();
    if (access & ~item->handle.access)
        return fail(COVEY_DENIED, "the buffer does not allow that");
    if (!rows || !rows_fit(offset, bytes, rows, stride, whole->handle.bytes))
        return fail(COVEY_OUT_OF_BOUNDS, "the range lies outside the buffer");
    if (whole->handle.device != work->task.device)
        return fail(COVEY_INVALID, "the handle names the wrong device");
    if (item != whole)
        COVEY_TRY(spans_check(&CONTAINER_OF(item, covey_grant, base)->spans, offset, bytes, rows,
                              stride));
    served_hold(work, whole);
    served_hold(work, item);
    *data = (char *)buffer->memory.data + offset;
    return COVEY_OK;
}

static covey_status serve_atomic(served_request *work, const wire_request *request)
{
    char *word;
    if (request->n_pieces != REQUEST_PIECE_WORDS || request->pieces[3] != sizeof(uint64_t))
        return fail(COVEY_CORRUPT, "the atomic is malformed");
    COVEY_TRY(piece_find(work, request->pieces, COVEY_READ | COVEY_WRITE, &word));
    if ((uintptr_t)word % sizeof(uint64_t))
        return fail(COVEY_INVALID, "an atomic's word must be at a multiple of 8 in memory");
    bool adds = request->kind == REQUEST_KIND(FETCH_ADD);
    if (work->task.device == COVEY_HOST) {
        if (!page_allows(word, true))
            return fail(COVEY_INVALID, "the atomic's word is read-only or no longer mapped");
        work->task.previous = atomic_apply(word, adds ? COVEY_FETCH_ADD : COVEY_COMPARE_SWAP,
                                           request->operand, request->expected);
        return COVEY_OK;
    }
    work->task.kind = adds ? GPU_FETCH_ADD : GPU_COMPARE_SWAP;
    work->task.word = (uint64_t *)word;
    work->task.operand = request->operand;
    work->task.expected = request->expected;
    return COVEY_PENDING;
}

static covey_status serve_copy(served_request *work, const wire_request *request)
{
    covey_buffer *remote_staging = work->asker->requests->remote_staging;
    size_t count = request->n_pieces / REQUEST_PIECE_WORDS;
    if (!remote_staging || work->task.device == COVEY_HOST)
        return fail(COVEY_INVALID, "there is nothing to stage");
    if (!(work->pieces = calloc(count + 1, sizeof *work->pieces)))
        return fail_no_memory();
    served_hold(work, &remote_staging->base);
    bool scatters = request->kind == REQUEST_KIND(SCATTER);
    uint64_t at = request->operand;
    for (size_t i = 0; i < count; i++) {
        const uint64_t *words = request->pieces + i * REQUEST_PIECE_WORDS;
        uint64_t bytes = words[3], rows = words[4], stride = words[5];
        char *data;
        COVEY_TRY(piece_find(work, words, scatters ? COVEY_WRITE : COVEY_READ, &data));
        if (!rows_fit(at, bytes, rows, bytes, remote_staging->memory.bytes))
            return fail(COVEY_OUT_OF_BOUNDS, "the pieces overflow the staging buffer");
        work->pieces[i] = staged_piece(data, stride, (char *)remote_staging->memory.data + at,
                                       bytes, rows, scatters);
        at += bytes * rows;
    }
    work->task.kind = GPU_COPY;
    work->task.pieces = work->pieces;
    work->task.count = count;
    return COVEY_PENDING;
}

/* COVEY_PENDING leaves the rest to the GPU job. */
static covey_status serve(served_request *work, const wire_request *request)
{
    switch (request->kind) {
    case REQUEST_KIND(ACCESS):
        return serve_access(work, request->operand);
    case REQUEST_KIND(FLUSH):
        work->task.kind = GPU_FLUSH;
        return request->device == COVEY_HOST ? COVEY_OK : COVEY_PENDING;
    case REQUEST_KIND(FETCH_ADD):
    case REQUEST_KIND(COMPARE_SWAP):
        return serve_atomic(work, request);
    case REQUEST_KIND(STAGING):
        return remote_staging_make(work->asker, request->device, request->operand,
                                   &work->task.previous);
    case REQUEST_KIND(SCATTER):
    case REQUEST_KIND(GATHER):
        return serve_copy(work, request);
    default:
        return fail(COVEY_CORRUPT, "the request is of no known kind");
    }
}

bool request_is_brief(const wire_message *message)
{
    if (message->body_case != WIRE__TRANSPORT_MESSAGE__BODY_REQUEST)
        return false;
    const wire_request *request = message->request;
    return request->kind == REQUEST_KIND(FETCH_ADD) ||
           request->kind == REQUEST_KIND(COMPARE_SWAP) ||
           (request->kind == REQUEST_KIND(FLUSH) && request->device != COVEY_HOST);
}

void request_on_request(inbound *in)
{
    const wire_request *request = in->message->request;
    size_t most_items = 2 * (request->n_pieces / REQUEST_PIECE_WORDS) + 1;
    served_request *work = calloc(1, sizeof *work + most_items * sizeof(exportable *));
    if (!work) {
        reply_send(in->from, request->number, fail_no_memory(), 0);
        return;
    }
    work->asker = in->from;
    work->number = request->number;
    work->task.device = request->device;
    work->task.done = on_gpu_done;
    peer_hold(in->from);
    covey_status status = serve(work, request);
    if (status == COVEY_PENDING &&
        (status = gpu_queue_submit(in->from->transport->gpu, &work->task)) == COVEY_OK)
        return;
    served_end(work, status);
}
