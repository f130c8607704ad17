#include "rdma/channel/sender.h"

#include "base/clock.h"
#include "base/status.h"
#include "rdma/transfer/transfer.h"

#include <assert.h>
#include <stdio.h>

static void counter_pump(channel_sender *sender, uint32_t index);
static void writes_pump(channel_sender *sender);

/* ---- Verdicts ---- */

covey_status sender_verdict(const channel_sender *sender)
{
    /*
     * A peer that closes and exits sets ENDED before we set `lost`. Read them in the opposite
     * order, or a clean close could be taken for a loss.
     */
    uint64_t lost = word_load(&sender->board->lost);
    uint64_t ended = word_load(&sender->board->counters[COVEY_COUNTER_ENDED]);
    return covey_board_verdict(word_load(&sender->board->aborted), ended, lost);
}

covey_status sender_explain(channel_sender *sender, covey_status verdict)
{
    if (verdict == COVEY_OK)
        return COVEY_OK;
    lock_take(&sender->lock);
    covey_status aborted = (covey_status)word_load(&sender->board->aborted);
    covey_status ended = (covey_status)word_load(&sender->board->counters[COVEY_COUNTER_ENDED]);
    if (verdict == COVEY_STOPPED)
        (void)fail(verdict, "the peer has closed the channel");
    else if (aborted && sender->abort_cause[0])
        (void)fail(verdict, "the channel was aborted: %s", sender->abort_cause);
    else if (aborted)
        (void)fail(verdict, "the channel was aborted by a kernel: %s", covey_status_name(aborted));
    else if (verdict == COVEY_CANCELLED && ended)
        (void)fail(verdict, "the peer aborted the channel: %s", covey_status_name(ended));
    else
        (void)fail(verdict, "the channel has lost its peer: %s", sender->loss_cause);
    lock_drop(&sender->lock);
    return verdict;
}

static bool has_failed(const channel_sender *sender)
{
    return word_load(&sender->board->aborted) || word_load(&sender->board->lost);
}

/* ---- Futures in flight ---- */

static void sender_retain(channel_sender *sender)
{
    atomic_fetch_add_explicit(&sender->references, 1, memory_order_relaxed);
}

bool sender_try_retain(channel_sender *sender)
{
    uint32_t references = atomic_load(&sender->references);
    while (references &&
           !atomic_compare_exchange_weak(&sender->references, &references, references + 1)) {
    }
    return references;
}

void sender_release(channel_sender *sender)
{
    if (atomic_fetch_sub_explicit(&sender->references, 1, memory_order_acq_rel) == 1)
        sender->destroy(sender);
}

/* After a failure, only the watch on the peer and the write that tells the peer are wanted. */
static bool is_wanted(channel_sender *sender, const tracked_future *tracked)
{
    assert_locked(&sender->lock);
    if (sender->state == SENDER_DONE || sender->peer_gone)
        return false;
    return !has_failed(sender) || tracked == &sender->watch ||
           tracked == &sender->counters[COVEY_COUNTER_ENDED].tracked;
}

static covey_future *next_unwanted(channel_sender *sender)
{
    covey_future *future = NULL;
    lock_take(&sender->lock);
    LIST_FOR_EACH (node, &sender->futures) {
        tracked_future *tracked = CONTAINER_OF(node, tracked_future, node);
        if (!tracked->cancelled && !is_wanted(sender, tracked)) {
            tracked->cancelled = true;
            future = covey_future_retain(tracked->future);
            break;
        }
    }
    lock_drop(&sender->lock);
    return future;
}

static void cancel_unwanted(channel_sender *sender)
{
    for (covey_future *future; (future = next_unwanted(sender));) {
        covey_future_cancel(future);
        covey_future_release(future);
    }
}

static void tracked_fire(future_watcher *watcher, covey_future *future)
{
    tracked_future *tracked = CONTAINER_OF(watcher, tracked_future, watcher);
    channel_sender *sender = tracked->sender;
    lock_take(&sender->lock);
    list_remove(&tracked->node);
    lock_drop(&sender->lock);
    tracked->ended(tracked, future);
    covey_future_release(future);
    sender_release(sender);
}

void sender_track(channel_sender *sender, tracked_future *tracked, covey_future *future)
{
    sender_retain(sender);
    tracked->watcher.fire = tracked_fire;
    tracked->sender = sender;
    tracked->future = future;
    lock_take(&sender->lock);
    bool cancelled = tracked->cancelled = !is_wanted(sender, tracked);
    list_append(&sender->futures, &tracked->node);
    lock_drop(&sender->lock);
    if (cancelled)
        covey_future_cancel(future);
    future_watch(future, &tracked->watcher);
}

/* ---- Ending ---- */

static bool is_quiet(const channel_sender *sender)
{
    for (uint32_t i = 0; i < COVEY_COUNTER_ENDED; i++) {
        const sender_counter *counter = &sender->counters[i];
        if (counter->busy || counter->started < counter->due)
            return false;
    }
    return !sender->writes_open;
}

static void finish(channel_sender *sender)
{
    covey_status verdict = sender_verdict(sender);
    bool whole = word_load(&sender->board->retired) == sender->posted;
    sender->outcome = verdict == COVEY_STOPPED && whole ? COVEY_OK : verdict;
    sender->state = SENDER_DONE;
}

/* Takes the steps that a failure, a close or a write's end during a close has made possible. */
static void wind_down(channel_sender *sender)
{
    sender_counter *ended = &sender->counters[COVEY_COUNTER_ENDED];
    lock_take(&sender->lock);
    uint64_t aborted = word_load(&sender->board->aborted);
    if (!ended->due && sender->state != SENDER_NEW)
        ended->due = aborted ? aborted : word_load(&sender->board->lost);
    if (!ended->due && sender->state == SENDER_CLOSING && is_quiet(sender))
        ended->due = COVEY_STOPPED;
    if (sender->state == SENDER_CLOSING && (sender->peer_gone || (ended->started && !ended->busy)))
        finish(sender);
    bool tells = ended->started < ended->due && !sender->peer_gone && sender->state != SENDER_DONE;
    bool done = sender->state == SENDER_DONE;
    lock_drop(&sender->lock);
    if (done && loop_timer_stop(sender->transport->loop, &sender->close_timer))
        atomic_fetch_sub(&sender->references, 1); /* never the last: the caller holds one */
    cancel_unwanted(sender);
    if (tells)
        counter_pump(sender, COVEY_COUNTER_ENDED);
    doorbell_ring(&sender->bell);
}

static void record(channel_sender *sender, covey_word *word, covey_status status, const char *text)
{
    assert_locked(&sender->lock);
    char *cause = word == &sender->board->aborted ? sender->abort_cause : sender->loss_cause;
    if (sender->state == SENDER_DONE || word_load(word))
        return;
    (void)snprintf(cause, SENDER_CAUSE_BYTES, "%s", text);
    word_store(word, (uint64_t)status);
}

/*
 * A write's timeout is recorded as COVEY_PEER_LOST: to a caller, COVEY_DEADLINE means that its own
 * deadline passed and that it may try again.
 */
static void record_loss(channel_sender *sender, const covey_future *future)
{
    covey_status status = future_status(future);
    record(sender, &sender->board->lost, status == COVEY_DEADLINE ? COVEY_PEER_LOST : status,
           future_message(future));
}

static void fail_with(channel_sender *sender, covey_word *word, covey_status status)
{
    lock_take(&sender->lock);
    record(sender, word, status, error_for(status));
    lock_drop(&sender->lock);
    wind_down(sender);
}

void sender_abort(channel_sender *sender, covey_status status)
{
    fail_with(sender, &sender->board->aborted, status);
}

void sender_lose(channel_sender *sender, covey_status status)
{
    fail_with(sender, &sender->board->lost, status);
}

bool sender_notice_abort(channel_sender *sender)
{
    if (!word_load(&sender->board->aborted))
        return false;
    wind_down(sender);
    return true;
}

void sender_abandon(channel_sender *sender, covey_status status)
{
    lock_take(&sender->lock);
    record(sender, &sender->board->aborted, status, error_for(status));
    sender->peer_gone = true;
    lock_drop(&sender->lock);
    wind_down(sender);
}

static void watch_ended(tracked_future *tracked, covey_future *future)
{
    channel_sender *sender = tracked->sender;
    lock_take(&sender->lock);
    record_loss(sender, future);
    /* A watch that could not begin says nothing of the peer, which has yet to be told. */
    sender->peer_gone |= future_status(future) != COVEY_NO_MEMORY;
    lock_drop(&sender->lock);
    wind_down(sender);
}

static void close_overdue(loop_timer *timer)
{
    channel_sender *sender = CONTAINER_OF(timer, channel_sender, close_timer);
    sender_abandon(sender, fail(COVEY_DEADLINE, "the peer did not take its last bytes in time"));
    sender_release(sender);
}

void sender_close(channel_sender *sender, covey_duration timeout)
{
    sender_retain(sender);
    sender->close_timer.fire = close_overdue;
    loop_timer_start(sender->transport->loop, &sender->close_timer, clock_after(timeout));
    lock_take(&sender->lock);
    if (sender->state == SENDER_NEW)
        finish(sender);
    else
        sender->state = SENDER_CLOSING;
    lock_drop(&sender->lock);
    wind_down(sender);
}

/* ---- Counters ---- */

static void counter_settle(channel_sender *sender, sender_counter *counter,
                           const covey_future *future)
{
    bool failed = future_status(future) != COVEY_OK;
    lock_take(&sender->lock);
    counter->busy = false;
    if (failed)
        record_loss(sender, future);
    bool closing = sender->state == SENDER_CLOSING;
    lock_drop(&sender->lock);
    if (failed || closing)
        wind_down(sender);
}

static void counter_ended(tracked_future *tracked, covey_future *future)
{
    sender_counter *counter = CONTAINER_OF(tracked, sender_counter, tracked);
    channel_sender *sender = tracked->sender;
    counter_settle(sender, counter, future);
    counter_pump(sender, (uint32_t)(counter - sender->counters));
}

/* Makes the counter busy and fills its outbox, if it is behind and may be written now. */
static bool counter_take(channel_sender *sender, uint32_t index)
{
    sender_counter *counter = &sender->counters[index];
    lock_take(&sender->lock);
    bool takes =
        !counter->busy && counter->started < counter->due && is_wanted(sender, &counter->tracked);
    if (takes) {
        counter->busy = true;
        counter->started = counter->due;
        CONTAINER_OF(sender->board, sender_memory, board)->outbox[index] = counter->due;
    }
    lock_drop(&sender->lock);
    return takes;
}

static void counter_pump(channel_sender *sender, uint32_t index)
{
    sender_counter *counter = &sender->counters[index];
    covey_view source = {sender->buffer, offsetof(sender_memory, outbox) + index * sizeof(uint64_t),
                         sizeof(uint64_t), COVEY_READ};
    while (counter_take(sender, index)) {
        covey_future *future =
            covey_write(source, &sender->peer_board, index * sizeof(covey_word), NULL);
        if (future_status(future) == COVEY_PENDING) {
            sender_track(sender, &counter->tracked, future);
            return;
        }
        counter_settle(sender, counter, future);
        covey_future_release(future);
    }
}

void sender_raise(channel_sender *sender, uint32_t counter, uint64_t value)
{
    lock_take(&sender->lock);
    sender->counters[counter].due = value;
    lock_drop(&sender->lock);
    counter_pump(sender, counter);
}

/* ---- Data ---- */

/*
 * Afterwards the poster may reuse `write`. Once the peer has ended no more bytes are announced,
 * since a kernel that saw that end may have overwritten their source.
 */
static void write_complete(channel_sender *sender, sender_write *write)
{
    assert_locked(&sender->lock);
    sender_counter *counter = &sender->counters[write->counter];
    bool announces = !word_load(&sender->board->counters[COVEY_COUNTER_ENDED]);
    write->complete = true;
    LIST_FOR_EACH (node, &counter->writes) {
        const sender_write *oldest = CONTAINER_OF(node, sender_write, node);
        if (!oldest->complete)
            break;
        if (announces)
            counter->due = oldest->value;
        list_remove(node);
    }
    uint64_t retired = word_load(&sender->board->retired);
    while (retired < sender->posted && sender->writes[retired % COVEY_CHANNEL_WRITES].complete)
        retired++;
    word_store(&sender->board->retired, retired);
}

static void write_settle(channel_sender *sender, sender_write *write, const covey_future *future)
{
    uint32_t counter = write->counter;
    bool failed = future_status(future) != COVEY_OK;
    lock_take(&sender->lock);
    sender->writes_open--;
    sender->bytes_in_flight -= write->source.bytes;
    if (failed)
        record_loss(sender, future);
    else
        write_complete(sender, write);
    bool closing = sender->state == SENDER_CLOSING;
    lock_drop(&sender->lock);
    counter_pump(sender, counter);
    if (failed || closing)
        wind_down(sender);
    else
        doorbell_ring(&sender->bell);
}

static void write_ended(tracked_future *tracked, covey_future *future)
{
    channel_sender *sender = tracked->sender;
    write_settle(sender, CONTAINER_OF(tracked, sender_write, tracked), future);
    writes_pump(sender);
}

/* The oldest write that has not started, if it may now. One that is not wanted only has to end. */
static sender_write *write_take(channel_sender *sender, bool *wanted)
{
    sender_write *write = NULL;
    lock_take(&sender->lock);
    if (sender->started < sender->posted && sender->bytes_in_flight < sender->most_in_flight) {
        write = &sender->writes[sender->started++ % COVEY_CHANNEL_WRITES];
        sender->bytes_in_flight += write->source.bytes;
        *wanted = is_wanted(sender, &write->tracked);
    }
    lock_drop(&sender->lock);
    return write;
}

static void writes_pump(channel_sender *sender)
{
    bool wanted;
    for (sender_write *write; (write = write_take(sender, &wanted));) {
        const covey_handle *target =
            write->counter == COVEY_COUNTER_SIGNAL ? &sender->peer_window : &sender->peer_ring;
        covey_future *future = wanted && write->source.bytes
                                   ? covey_write(write->source, target, write->offset,
                                                 COVEY_OPTIONS(covey_transfer_options,
                                                               .after_stream = COVEY_NO_STREAM))
                                   : future_ended(wanted ? COVEY_OK : COVEY_CANCELLED);
        if (future_status(future) == COVEY_PENDING) {
            sender_track(sender, &write->tracked, future);
            continue;
        }
        write_settle(sender, write, future);
        covey_future_release(future);
    }
}

void sender_post(channel_sender *sender, covey_view source, uint64_t offset, uint32_t counter,
                 uint64_t value)
{
    lock_take(&sender->lock);
    assert(sender->posted - word_load(&sender->board->retired) < COVEY_CHANNEL_WRITES);
    sender_write *write = &sender->writes[sender->posted++ % COVEY_CHANNEL_WRITES];
    *write = (sender_write){.tracked = {.ended = write_ended},
                            .source = source,
                            .offset = offset,
                            .counter = counter,
                            .value = value};
    list_append(&sender->counters[counter].writes, &write->node);
    sender->writes_open++;
    lock_drop(&sender->lock);
    writes_pump(sender);
}

void sender_poll(channel_sender *sender)
{
    covey_future *oldest = NULL;
    lock_take(&sender->lock);
    LIST_FOR_EACH (node, &sender->futures) {
        const tracked_future *tracked = CONTAINER_OF(node, tracked_future, node);
        if (!oldest && tracked != &sender->watch)
            oldest = covey_future_retain(tracked->future);
    }
    lock_drop(&sender->lock);
    if (oldest)
        transfer_poll(oldest);
    covey_future_release(oldest);
}

uint64_t sender_posted(channel_sender *sender)
{
    lock_take(&sender->lock);
    uint64_t posted = sender->posted;
    lock_drop(&sender->lock);
    return posted;
}

bool sender_has_room(channel_sender *sender)
{
    return sender->posted - word_load(&sender->board->retired) < COVEY_CHANNEL_WRITES;
}

bool sender_reads_sources(channel_sender *sender)
{
    lock_take(&sender->lock);
    bool reads = sender->writes_open > 0;
    lock_drop(&sender->lock);
    return reads;
}

bool sender_is_quiet(channel_sender *sender)
{
    lock_take(&sender->lock);
    bool quiet = is_quiet(sender);
    lock_drop(&sender->lock);
    return quiet;
}

/* ---- Starting ---- */

covey_status sender_init(channel_sender *sender, covey_transport *transport,
                         void (*destroy)(channel_sender *sender))
{
    sender->transport = transport;
    sender->destroy = destroy;
    sender->references = 1;
    sender->watch.ended = watch_ended;
    list_init(&sender->futures);
    for (size_t i = 0; i < COVEY_COUNTER_TOTAL; i++) {
        sender->counters[i].tracked.ended = counter_ended;
        list_init(&sender->counters[i].writes);
    }
    COVEY_TRY(covey_buffer_alloc(transport, sizeof(sender_memory), NULL, &sender->buffer));
    covey_buffer_disown(sender->buffer);
    sender->board = covey_buffer_data(sender->buffer);
    return COVEY_OK;
}

void sender_open(channel_sender *sender)
{
    lock_take(&sender->lock);
    if (sender->state == SENDER_NEW)
        sender->state = SENDER_OPEN;
    lock_drop(&sender->lock);
    sender_track(sender, &sender->watch,
                 covey_transport_monitor(sender->transport, sender->peer_board.owner));
    (void)sender_notice_abort(sender);
}
