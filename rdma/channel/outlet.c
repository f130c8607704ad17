#include "rdma/channel/outlet.h"

#include "base/clock.h"
#include "base/status.h"
#include "rdma/engine/transport.h"

#include <assert.h>
#include <stdio.h>

static void counter_pump(channel_outlet *outlet, uint32_t index);
static void writes_pump(channel_outlet *outlet);

/* ---- Verdicts ---- */

covey_status outlet_verdict(const channel_outlet *outlet)
{
    /* A peer that closes and exits has ended before it is lost, so look in the other order. */
    uint64_t lost = word_load(&outlet->board->lost);
    uint64_t ended = word_load(&outlet->board->counters[COVEY_COUNTER_ENDED]);
    return covey_board_verdict(word_load(&outlet->board->aborted), ended, lost);
}

covey_status outlet_explain(channel_outlet *outlet, covey_status verdict)
{
    if (verdict == COVEY_OK)
        return COVEY_OK;
    lock_take(&outlet->lock);
    covey_status aborted = (covey_status)word_load(&outlet->board->aborted);
    covey_status ended = (covey_status)word_load(&outlet->board->counters[COVEY_COUNTER_ENDED]);
    if (verdict == COVEY_STOPPED)
        (void)fail(verdict, "the peer has closed the channel");
    else if (aborted && outlet->abort_cause[0])
        (void)fail(verdict, "the channel was aborted: %s", outlet->abort_cause);
    else if (aborted)
        (void)fail(verdict, "the channel was aborted by a kernel: %s", covey_status_name(aborted));
    else if (verdict == COVEY_CANCELLED && ended)
        (void)fail(verdict, "the peer aborted the channel: %s", covey_status_name(ended));
    else
        (void)fail(verdict, "the channel has lost its peer: %s", outlet->loss_cause);
    lock_drop(&outlet->lock);
    return verdict;
}

static bool has_failed(const channel_outlet *outlet)
{
    return word_load(&outlet->board->aborted) || word_load(&outlet->board->lost);
}

/* ---- Futures in flight ---- */

static void outlet_retain(channel_outlet *outlet)
{
    atomic_fetch_add_explicit(&outlet->references, 1, memory_order_relaxed);
}

bool outlet_try_retain(channel_outlet *outlet)
{
    uint32_t references = atomic_load(&outlet->references);
    while (references &&
           !atomic_compare_exchange_weak(&outlet->references, &references, references + 1)) {
    }
    return references;
}

void outlet_release(channel_outlet *outlet)
{
    if (atomic_fetch_sub_explicit(&outlet->references, 1, memory_order_acq_rel) == 1)
        outlet->destroy(outlet);
}

/* Under the lock. After a failure, the news of it still goes out until the peer is seen to die. */
static bool flight_is_wanted(const channel_outlet *outlet, const outlet_flight *flight)
{
    if (outlet->state == OUTLET_DONE || outlet->peer_gone)
        return false;
    return !has_failed(outlet) || flight == &outlet->watch ||
           flight == &outlet->counters[COVEY_COUNTER_ENDED].flight;
}

static covey_future *flight_next_unwanted(channel_outlet *outlet)
{
    covey_future *future = NULL;
    lock_take(&outlet->lock);
    LIST_FOR_EACH (node, &outlet->flights) {
        outlet_flight *flight = CONTAINER_OF(node, outlet_flight, node);
        if (!flight->doomed && !flight_is_wanted(outlet, flight)) {
            flight->doomed = true;
            future = covey_future_retain(flight->future);
            break;
        }
    }
    lock_drop(&outlet->lock);
    return future;
}

static void flights_cancel_unwanted(channel_outlet *outlet)
{
    for (covey_future *future; (future = flight_next_unwanted(outlet));) {
        covey_future_cancel(future);
        covey_future_release(future);
    }
}

static void flight_fire(future_watcher *watcher, covey_future *future)
{
    outlet_flight *flight = CONTAINER_OF(watcher, outlet_flight, watcher);
    channel_outlet *outlet = flight->outlet;
    lock_take(&outlet->lock);
    list_remove(&flight->node);
    lock_drop(&outlet->lock);
    flight->ended(flight, future);
    covey_future_release(future);
    outlet_release(outlet);
}

void outlet_track(channel_outlet *outlet, outlet_flight *flight, covey_future *future)
{
    outlet_retain(outlet);
    flight->watcher.fire = flight_fire;
    flight->outlet = outlet;
    flight->future = future;
    lock_take(&outlet->lock);
    bool doomed = flight->doomed = !flight_is_wanted(outlet, flight);
    list_append(&outlet->flights, &flight->node);
    lock_drop(&outlet->lock);
    if (doomed)
        covey_future_cancel(future);
    future_watch(future, &flight->watcher);
}

/* ---- Ending ---- */

static bool is_quiet(const channel_outlet *outlet)
{
    for (uint32_t i = 0; i < COVEY_COUNTER_ENDED; i++) {
        const outlet_counter *counter = &outlet->counters[i];
        if (counter->busy || counter->started < counter->due)
            return false;
    }
    return !outlet->writes_open;
}

static void finish(channel_outlet *outlet)
{
    covey_status verdict = outlet_verdict(outlet);
    bool whole = word_load(&outlet->board->retired) == outlet->posted;
    outlet->outcome = verdict == COVEY_STOPPED && whole ? COVEY_OK : verdict;
    outlet->state = OUTLET_DONE;
}

/* Takes the steps that a failure, a close or a write's end during a close has made possible. */
static void wind_down(channel_outlet *outlet)
{
    outlet_counter *ended = &outlet->counters[COVEY_COUNTER_ENDED];
    lock_take(&outlet->lock);
    uint64_t aborted = word_load(&outlet->board->aborted);
    if (!ended->due && outlet->state != OUTLET_NEW)
        ended->due = aborted ? aborted : word_load(&outlet->board->lost);
    if (!ended->due && outlet->state == OUTLET_CLOSING && is_quiet(outlet))
        ended->due = COVEY_STOPPED;
    if (outlet->state == OUTLET_CLOSING && (outlet->peer_gone || (ended->started && !ended->busy)))
        finish(outlet);
    bool tells = ended->started < ended->due && !outlet->peer_gone && outlet->state != OUTLET_DONE;
    bool done = outlet->state == OUTLET_DONE;
    lock_drop(&outlet->lock);
    if (done && loop_timer_stop(transport_loop(outlet->transport), &outlet->close_timer))
        atomic_fetch_sub(&outlet->references, 1); /* never the last: the caller holds one */
    flights_cancel_unwanted(outlet);
    if (tells)
        counter_pump(outlet, COVEY_COUNTER_ENDED);
    doorbell_ring(&outlet->bell);
}

static void record(channel_outlet *outlet, covey_word *word, covey_status status, const char *text)
{
    char *cause = word == &outlet->board->aborted ? outlet->abort_cause : outlet->loss_cause;
    if (outlet->state == OUTLET_DONE || word_load(word))
        return;
    (void)snprintf(cause, OUTLET_CAUSE_BYTES, "%s", text);
    word_store(word, (uint64_t)status);
}

/* Under the lock. COVEY_DEADLINE from an operation is kept for its own, which it may try again. */
static void record_loss(channel_outlet *outlet, const covey_future *future)
{
    covey_status status = future_status(future);
    record(outlet, &outlet->board->lost, status == COVEY_DEADLINE ? COVEY_PEER_LOST : status,
           future_message(future));
}

static void fail_with(channel_outlet *outlet, covey_word *word, covey_status status)
{
    lock_take(&outlet->lock);
    record(outlet, word, status, error_for(status));
    lock_drop(&outlet->lock);
    wind_down(outlet);
}

void outlet_abort(channel_outlet *outlet, covey_status status)
{
    fail_with(outlet, &outlet->board->aborted, status);
}

void outlet_lose(channel_outlet *outlet, covey_status status)
{
    fail_with(outlet, &outlet->board->lost, status);
}

bool outlet_notice_abort(channel_outlet *outlet)
{
    if (!word_load(&outlet->board->aborted))
        return false;
    wind_down(outlet);
    return true;
}

void outlet_abandon(channel_outlet *outlet, covey_status status)
{
    lock_take(&outlet->lock);
    record(outlet, &outlet->board->aborted, status, error_for(status));
    outlet->peer_gone = true;
    lock_drop(&outlet->lock);
    wind_down(outlet);
}

static void watch_ended(outlet_flight *flight, covey_future *future)
{
    channel_outlet *outlet = flight->outlet;
    lock_take(&outlet->lock);
    record_loss(outlet, future);
    /* A watch that could not begin says nothing of the peer, which has yet to be told. */
    outlet->peer_gone |= future_status(future) != COVEY_NO_MEMORY;
    lock_drop(&outlet->lock);
    wind_down(outlet);
}

static void close_overdue(loop_timer *timer)
{
    channel_outlet *outlet = CONTAINER_OF(timer, channel_outlet, close_timer);
    outlet_abandon(outlet, fail(COVEY_DEADLINE, "the peer did not take its last bytes in time"));
    outlet_release(outlet);
}

void outlet_close(channel_outlet *outlet, covey_duration timeout)
{
    outlet_retain(outlet);
    outlet->close_timer.fire = close_overdue;
    loop_timer_start(transport_loop(outlet->transport), &outlet->close_timer, clock_after(timeout));
    lock_take(&outlet->lock);
    if (outlet->state == OUTLET_NEW)
        finish(outlet);
    else
        outlet->state = OUTLET_CLOSING;
    lock_drop(&outlet->lock);
    wind_down(outlet);
}

/* ---- Counters ---- */

static void counter_settle(channel_outlet *outlet, outlet_counter *counter,
                           const covey_future *future)
{
    bool failed = future_status(future) != COVEY_OK;
    lock_take(&outlet->lock);
    counter->busy = false;
    if (failed)
        record_loss(outlet, future);
    bool closing = outlet->state == OUTLET_CLOSING;
    lock_drop(&outlet->lock);
    if (failed || closing)
        wind_down(outlet);
}

static void counter_ended(outlet_flight *flight, covey_future *future)
{
    outlet_counter *counter = CONTAINER_OF(flight, outlet_counter, flight);
    channel_outlet *outlet = flight->outlet;
    counter_settle(outlet, counter, future);
    counter_pump(outlet, (uint32_t)(counter - outlet->counters));
}

/* Makes the counter busy and fills its outbox, if it is behind and may be written now. */
static bool counter_take(channel_outlet *outlet, uint32_t index)
{
    outlet_counter *counter = &outlet->counters[index];
    lock_take(&outlet->lock);
    bool takes = !counter->busy && counter->started < counter->due &&
                 flight_is_wanted(outlet, &counter->flight);
    if (takes) {
        counter->busy = true;
        counter->started = counter->due;
        CONTAINER_OF(outlet->board, outlet_memory, board)->outbox[index] = counter->due;
    }
    lock_drop(&outlet->lock);
    return takes;
}

static void counter_pump(channel_outlet *outlet, uint32_t index)
{
    outlet_counter *counter = &outlet->counters[index];
    covey_view source = {outlet->buffer, offsetof(outlet_memory, outbox) + index * sizeof(uint64_t),
                         sizeof(uint64_t), COVEY_READ};
    while (counter_take(outlet, index)) {
        covey_future *future =
            covey_write(source, &outlet->peer_board, index * sizeof(covey_word), NULL);
        if (future_status(future) == COVEY_PENDING) {
            outlet_track(outlet, &counter->flight, future);
            return;
        }
        counter_settle(outlet, counter, future);
        covey_future_release(future);
    }
}

void outlet_raise(channel_outlet *outlet, uint32_t counter, uint64_t value)
{
    lock_take(&outlet->lock);
    outlet->counters[counter].due = value;
    lock_drop(&outlet->lock);
    counter_pump(outlet, counter);
}

/* ---- Data ---- */

/*
 * Under the lock. Afterwards the poster may reuse `write`. A peer that has ended hears of no more
 * bytes: a kernel that has seen its end may have overwritten their source.
 */
static void write_land(channel_outlet *outlet, outlet_write *write)
{
    outlet_counter *counter = &outlet->counters[write->counter];
    bool announces = !word_load(&outlet->board->counters[COVEY_COUNTER_ENDED]);
    write->landed = true;
    LIST_FOR_EACH (node, &counter->writes) {
        const outlet_write *oldest = CONTAINER_OF(node, outlet_write, node);
        if (!oldest->landed)
            break;
        if (announces)
            counter->due = oldest->value;
        list_remove(node);
    }
    uint64_t retired = word_load(&outlet->board->retired);
    while (retired < outlet->posted && outlet->writes[retired % COVEY_CHANNEL_WRITES].landed)
        retired++;
    word_store(&outlet->board->retired, retired);
}

static void write_settle(channel_outlet *outlet, outlet_write *write, const covey_future *future)
{
    uint32_t counter = write->counter;
    bool failed = future_status(future) != COVEY_OK;
    lock_take(&outlet->lock);
    outlet->writes_open--;
    outlet->bytes_in_flight -= write->source.bytes;
    if (failed)
        record_loss(outlet, future);
    else
        write_land(outlet, write);
    bool closing = outlet->state == OUTLET_CLOSING;
    lock_drop(&outlet->lock);
    counter_pump(outlet, counter);
    if (failed || closing)
        wind_down(outlet);
    else
        doorbell_ring(&outlet->bell);
}

static void write_ended(outlet_flight *flight, covey_future *future)
{
    channel_outlet *outlet = flight->outlet;
    write_settle(outlet, CONTAINER_OF(flight, outlet_write, flight), future);
    writes_pump(outlet);
}

/* The oldest write that has not started, if it may now. One that is not wanted only has to end. */
static outlet_write *write_take(channel_outlet *outlet, bool *wanted)
{
    outlet_write *write = NULL;
    lock_take(&outlet->lock);
    if (outlet->started < outlet->posted && outlet->bytes_in_flight < outlet->most_in_flight) {
        write = &outlet->writes[outlet->started++ % COVEY_CHANNEL_WRITES];
        outlet->bytes_in_flight += write->source.bytes;
        *wanted = flight_is_wanted(outlet, &write->flight);
    }
    lock_drop(&outlet->lock);
    return write;
}

static void writes_pump(channel_outlet *outlet)
{
    bool wanted;
    for (outlet_write *write; (write = write_take(outlet, &wanted));) {
        const covey_handle *target =
            write->counter == COVEY_COUNTER_SIGNAL ? &outlet->peer_window : &outlet->peer_ring;
        covey_future *future = wanted && write->source.bytes
                                   ? covey_write(write->source, target, write->offset,
                                                 COVEY_OPTIONS(covey_transfer_options,
                                                               .after_stream = COVEY_NO_STREAM))
                                   : future_ended(wanted ? COVEY_OK : COVEY_CANCELLED);
        if (future_status(future) == COVEY_PENDING) {
            outlet_track(outlet, &write->flight, future);
            continue;
        }
        write_settle(outlet, write, future);
        covey_future_release(future);
    }
}

void outlet_post(channel_outlet *outlet, covey_view source, uint64_t offset, uint32_t counter,
                 uint64_t value)
{
    lock_take(&outlet->lock);
    assert(outlet->posted - word_load(&outlet->board->retired) < COVEY_CHANNEL_WRITES);
    outlet_write *write = &outlet->writes[outlet->posted++ % COVEY_CHANNEL_WRITES];
    *write = (outlet_write){.flight = {.ended = write_ended},
                            .source = source,
                            .offset = offset,
                            .counter = counter,
                            .value = value};
    list_append(&outlet->counters[counter].writes, &write->node);
    outlet->writes_open++;
    lock_drop(&outlet->lock);
    writes_pump(outlet);
}

uint64_t outlet_posted(channel_outlet *outlet)
{
    lock_take(&outlet->lock);
    uint64_t posted = outlet->posted;
    lock_drop(&outlet->lock);
    return posted;
}

bool outlet_has_room(channel_outlet *outlet)
{
    return outlet->posted - word_load(&outlet->board->retired) < COVEY_CHANNEL_WRITES;
}

bool outlet_reads_sources(channel_outlet *outlet)
{
    lock_take(&outlet->lock);
    bool reads = outlet->writes_open > 0;
    lock_drop(&outlet->lock);
    return reads;
}

bool outlet_is_quiet(channel_outlet *outlet)
{
    lock_take(&outlet->lock);
    bool quiet = is_quiet(outlet);
    lock_drop(&outlet->lock);
    return quiet;
}

/* ---- Starting ---- */

covey_status outlet_init(channel_outlet *outlet, covey_transport *transport,
                         void (*destroy)(channel_outlet *outlet))
{
    outlet->transport = transport;
    outlet->destroy = destroy;
    outlet->references = 1;
    outlet->watch.ended = watch_ended;
    list_init(&outlet->flights);
    for (size_t i = 0; i < COVEY_COUNTER_TOTAL; i++) {
        outlet->counters[i].flight.ended = counter_ended;
        list_init(&outlet->counters[i].writes);
    }
    COVEY_TRY(covey_buffer_alloc(transport, sizeof(outlet_memory), NULL, &outlet->buffer));
    covey_buffer_disown(outlet->buffer);
    outlet->board = covey_buffer_data(outlet->buffer);
    return COVEY_OK;
}

void outlet_open(channel_outlet *outlet)
{
    lock_take(&outlet->lock);
    if (outlet->state == OUTLET_NEW)
        outlet->state = OUTLET_OPEN;
    lock_drop(&outlet->lock);
    outlet_track(outlet, &outlet->watch,
                 covey_transport_monitor(outlet->transport, outlet->peer_board.owner));
    (void)outlet_notice_abort(outlet);
}
