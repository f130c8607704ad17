#include "rdma/collective/exchange.h"

#include "base/clock.h"
#include "base/future.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/transfer/pin.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define KIB ((uint64_t)1 << 10)
#define PAGE_BYTES (4 * KIB)

/* The host's slots should stay in the cache. A round on a GPU has much more to make up for. */
static const struct {
    uint64_t inbox, largest_slot;
} window_sizes[2] = {{16384 * KIB, 512 * KIB}, {65536 * KIB, 8192 * KIB}};

/* About a microsecond's worth, after which a peer probably needs this CPU. */
#define POLLS 64

/* The start of a host inbox. Mapped senders ring only while the owner sleeps. */
typedef struct {
    _Atomic uint32_t rings, sleeping;
} inbox_bell;

#define BELL_BYTES 128

/* The start of a slot. A short message shares its cache line. */
typedef struct {
    _Atomic uint64_t round; /* its store publishes the header and the message */
    round_header header;
} slot_head;

/* A notification's payload. */
typedef struct {
    uint64_t round;
    round_header header;
    uint32_t sender;
} slot_notice;

static uint64_t slot_offset(const exchange_window *window, uint32_t member, uint64_t round)
{
    return BELL_BYTES + (member * EXCHANGE_SLOTS + round % EXCHANGE_SLOTS) * window->stride;
}

static uint64_t message_offset(const exchange_window *window, uint32_t member, uint64_t round)
{
    return slot_offset(window, member, round) + sizeof(slot_head);
}

static slot_head *head_in(const exchange *self, char *inbox, uint32_t sender, uint64_t round)
{
    return (slot_head *)(inbox + slot_offset(self->windows, sender, round));
}

/*
 * The stores of `round` and of `sleeping` are sequentially consistent, as are the loads that follow
 * each here and in exchange_wait(). So either the sleeper sees the message, or the sender sees it
 * asleep.
 */
static void message_publish(const exchange *self, char *inbox, const slot_notice *notice)
{
    slot_head *head = head_in(self, inbox, notice->sender, notice->round);
    inbox_bell *bell = (inbox_bell *)inbox;
    head->header = notice->header;
    atomic_store(&head->round, notice->round);
    if (atomic_load(&bell->sleeping)) {
        bell->rings++;
        futex_wake_shared(&bell->rings);
    }
}

/* ---- Opening and closing ---- */

static covey_status on_notified(void *arg, const covey_notification *notification)
{
    exchange *self = arg;
    slot_notice notice;
    memcpy(&notice, notification->payload, sizeof notice);
    if (notification->length != sizeof notice || notice.sender >= self->places)
        return fail(COVEY_CORRUPT, "a group's notification is malformed");
    lock_take(&self->lock);
    if (self->open_inbox)
        message_publish(self, self->open_inbox, &notice);
    lock_drop(&self->lock);
    return COVEY_OK;
}

static void window_measure(exchange *self, bool on_gpu)
{
    exchange_window *window = &self->windows[on_gpu];
    uint64_t share = window_sizes[on_gpu].inbox / EXCHANGE_SLOTS / self->places;
    window->slot_bytes = MIN(share, window_sizes[on_gpu].largest_slot) / PAGE_BYTES * PAGE_BYTES;
    window->stride = window->slot_bytes + 2 * sizeof(slot_head);
}

static uint64_t window_bytes(const exchange *self, bool on_gpu)
{
    return slot_offset(&self->windows[on_gpu], self->places, 0);
}

static covey_status window_open(exchange *self, bool on_gpu, covey_handle *inbox)
{
    exchange_window *window = &self->windows[on_gpu];
    covey_buffer_options options = {sizeof options, .device = on_gpu ? self->device : COVEY_HOST};
    uint64_t bytes = window_bytes(self, on_gpu);
    COVEY_TRY(covey_buffer_alloc(self->transport, bytes, &options, &window->inbox));
    options.grants_only = true;
    COVEY_TRY(covey_buffer_alloc(self->transport, bytes, &options, &window->outbox));
    window->in = covey_buffer_data(window->inbox);
    window->out = covey_buffer_data(window->outbox);
    *inbox = *covey_buffer_handle(window->inbox);
    return COVEY_OK;
}

covey_status exchange_open(exchange *self, exchange_address *own)
{
    *own = (exchange_address){.tag = self->tag};
    self->spin = setting_number(SETTING_SPIN);
    window_measure(self, false);
    window_measure(self, true);
    COVEY_TRY(window_open(self, false, &own->inboxes[false]));
    if (self->device != COVEY_HOST)
        COVEY_TRY(window_open(self, true, &own->inboxes[true]));
    lock_take(&self->lock);
    self->open_inbox = self->windows->in;
    lock_drop(&self->lock);
    return covey_subscribe(self->transport, self->tag, on_notified, self, &self->subscription);
}

/*
 * The pin needs no callback. A peer drops its inbox only after it has left the group, and that
 * makes this member disconnect.
 */
static void peer_map(exchange *self, exchange_peer *peer)
{
    const covey_handle *own = covey_buffer_handle(self->windows->inbox),
                       *inbox = peer->address.inboxes;
    covey_transfer_options options = {sizeof options, .timeout = setting_number(SETTING_LEASE),
                                      .backend = self->backend};
    if (memcmp(own->host, inbox->host, sizeof own->host) == 0 && inbox->bytes == own->bytes &&
        remote_pin_create(self->windows->outbox, inbox, COVEY_WRITE, &options, NULL, NULL,
                          &peer->pin) == COVEY_OK)
        peer->mapped = remote_pin_address(peer->pin);
    else
        self->all_mapped = false;
}

covey_status exchange_connect(exchange *self, uint32_t rank, uint32_t ranks,
                              const exchange_address *addresses)
{
    self->peers = calloc(ranks, sizeof *self->peers);
    if (!self->peers)
        return fail_no_memory();
    self->rank = rank;
    self->ranks = ranks;
    self->all_mapped = true;
    for (uint32_t i = 0; i < ranks; i++) {
        uint32_t each = (rank + i) % ranks; /* so that not all dial the same member first */
        self->peers[each].address = addresses[each];
        if (each != rank)
            peer_map(self, &self->peers[each]);
    }
    return COVEY_OK;
}

void exchange_disconnect(exchange *self)
{
    for (exchange_peer *peer = self->peers; peer && peer < self->peers + self->ranks; peer++) {
        remote_unpin(peer->pin);
        for (size_t i = 0; i < EXCHANGE_SLOTS; i++) {
            if (peer->writes[i])
                covey_future_cancel(peer->writes[i]);
            covey_future_release(peer->writes[i]);
        }
    }
    free(self->peers);
    self->peers = NULL;
}

static bool wakers_have_run(exchange *self)
{
    lock_take(&self->lock);
    bool none = !self->wakers;
    lock_drop(&self->lock);
    return none;
}

/*
 * The subscription outlasts the inboxes. A notification that came after it would stay queued for
 * good, and count against its sender's allowance.
 */
void exchange_close(exchange *self)
{
    lock_take(&self->lock);
    self->open_inbox = NULL;
    lock_drop(&self->lock);
    covey_future *drops[] = {
        covey_buffer_drop(self->windows[0].inbox, 0),
        covey_buffer_drop(self->windows[0].outbox, 0),
        covey_buffer_drop(self->windows[1].inbox, 0),
        covey_buffer_drop(self->windows[1].outbox, 0),
    };
    for (size_t i = 0; i < sizeof drops / sizeof(covey_future *); i++)
        (void)covey_finish(drops[i]); /* the transport frees later what a stalled peer holds */
    covey_unsubscribe(self->subscription);
    (void)covey_notifications_discard(self->transport, self->tag);
    while (!wakers_have_run(self)) /* the outboxes' drops have ended their writes */
        sched_yield();
}

/* ---- Sending ---- */

/* Returns whether all writes from that slot have ended. */
static bool writes_collect(exchange *self, size_t slot)
{
    for (uint32_t rank = 0; self->writes && rank < self->ranks; rank++) {
        covey_future **write = &self->peers[rank].writes[slot];
        if (!*write)
            continue;
        if (future_status(*write) == COVEY_PENDING)
            return false;
        if (covey_finish(*write) != COVEY_OK)
            self->unreachable(self->arg, self->peers[rank].address.mesh_rank);
        *write = NULL;
        self->writes--;
    }
    return true;
}

bool exchange_can_send(exchange *self, uint64_t round)
{
    return writes_collect(self, round % EXCHANGE_SLOTS);
}

bool exchange_is_flushed(exchange *self)
{
    for (size_t slot = 0; self->writes && slot < EXCHANGE_SLOTS; slot++)
        (void)writes_collect(self, slot);
    return !self->writes;
}

char *exchange_message_to(const exchange *self, bool on_gpu, uint32_t peer, uint64_t round)
{
    const exchange_window *window = &self->windows[on_gpu];
    char *mapped = on_gpu ? NULL : self->peers[peer].mapped;
    return mapped ? mapped + message_offset(window, self->rank, round)
                  : window->out + message_offset(window, peer, round);
}

static void ring_locked(exchange *self)
{
    inbox_bell *bell = (inbox_bell *)self->open_inbox;
    if (!bell)
        return;
    bell->rings++;
    if (bell->sleeping)
        futex_wake_shared(&bell->rings);
}

static void on_written(void *arg)
{
    exchange *self = arg;
    lock_take(&self->lock);
    ring_locked(self);
    self->wakers--;
    lock_drop(&self->lock);
}

/* A peer with no GPU inbox still gets the header, which tells it that the members disagree. */
static covey_future *message_write(exchange *self, uint32_t rank, const slot_notice *notice,
                                   covey_span span)
{
    const exchange_address *peer = &self->peers[rank].address;
    bool on_gpu = notice->header.on_gpu && peer->inboxes[true].bytes;
    if (on_gpu != notice->header.on_gpu)
        span = (covey_span){0};
    const exchange_window *window = &self->windows[on_gpu];
    covey_view source = {window->outbox, message_offset(window, rank, notice->round) + span.offset,
                         span.bytes, COVEY_READ};
    covey_notification notification = {.tag = peer->tag, .length = sizeof *notice};
    memcpy(notification.payload, notice, sizeof *notice);
    return covey_write(source, &peer->inboxes[on_gpu],
                       message_offset(window, self->rank, notice->round) + span.offset,
                       COVEY_OPTIONS(covey_transfer_options, .timeout = COVEY_FOREVER,
                                     .backend = self->backend, .notify = &notification,
                                     .after_stream = COVEY_NO_STREAM));
}

covey_status exchange_send(exchange *self, uint32_t rank, uint64_t round,
                           const round_header *header, covey_span span)
{
    exchange_peer *peer = &self->peers[rank];
    slot_notice notice = {round, *header, self->rank};
    if (peer->mapped && !header->on_gpu) {
        message_publish(self, peer->mapped, &notice);
        return COVEY_OK;
    }
    covey_future *write = message_write(self, rank, &notice, span);
    peer->writes[round % EXCHANGE_SLOTS] = write;
    self->writes++;
    lock_take(&self->lock);
    self->wakers++;
    lock_drop(&self->lock);
    covey_status status = covey_future_watch(write, on_written, self);
    if (status != COVEY_OK)
        on_written(self);
    return status;
}

/* ---- Receiving ---- */

uint32_t exchange_missing(const exchange *self, uint64_t round)
{
    uint32_t rank = 0;
    while (rank < self->ranks &&
           (rank == self->rank || head_in(self, self->windows->in, rank, round)->round == round))
        rank++;
    return rank;
}

const round_header *exchange_header_from(const exchange *self, uint32_t peer, uint64_t round)
{
    return &head_in(self, self->windows->in, peer, round)->header;
}

const char *exchange_message_from(const exchange *self, bool on_gpu, uint32_t peer, uint64_t round)
{
    return self->windows[on_gpu].in + message_offset(&self->windows[on_gpu], peer, round);
}

/* ---- Waiting ---- */

uint32_t exchange_rings(const exchange *self)
{
    return ((const inbox_bell *)self->windows->in)->rings;
}

void exchange_ring(exchange *self)
{
    lock_take(&self->lock);
    ring_locked(self);
    lock_drop(&self->lock);
}

static bool wait_is_over(const exchange *self, uint32_t rings, uint64_t round)
{
    return (round && exchange_missing(self, round) == self->ranks) || exchange_rings(self) != rings;
}

/* Messages that are not mapped come by the transport's threads, which need the CPU more. */
bool exchange_poll(const exchange *self, uint32_t rings, uint64_t round)
{
    for (int i = 0; self->all_mapped && i < POLLS; i++) {
        if (wait_is_over(self, rings, round))
            return true;
        cpu_relax();
    }
    return false;
}

void exchange_wait(exchange *self, uint32_t rings, uint64_t round, int64_t until)
{
    int64_t spin_until = self->all_mapped ? MIN(until, clock_after(self->spin)) : 0;
    while (clock_now() < spin_until) {
        sched_yield();
        if (wait_is_over(self, rings, round))
            return;
    }
    inbox_bell *bell = (inbox_bell *)self->windows->in;
    bell->sleeping = true;
    if (!wait_is_over(self, rings, round))
        futex_wait_shared(&bell->rings, rings, until);
    bell->sleeping = false;
}
