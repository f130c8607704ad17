/*
 * Heartbeats come from the loop, so they never need a free worker. The time by which a beat is late
 * does not count against the other process, since what stalled this one may have stalled that too.
 *
 * After a network cut, TCP may wait as long again before it retransmits, while a new connection
 * gets through at once. So a silent process on another host is *probed*: it is dialed afresh at
 * each beat, and a finished handshake counts as a sign of life.
 */
#include "conn/liveness.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/status.h"

#include <string.h>
#include <unistd.h>

#define LOCAL_BEATS_PER_LEASE 4
#define REMOTE_BEATS_PER_LEASE 20
#define SHORTEST_LEASE COVEY_MILLISECONDS(100)

/*
 * A cut may start a beat into a silence, and the probe after it may come a beat late. These are
 * added to the lease between hosts, so that any cut shorter than the lease is survived.
 */
#define GRACE_BEATS 2

#define BUCKETS 256

/* Every running watch in this process. Under its lock, only a loop's lock is taken. */
static struct {
    small_lock lock;
    uint64_t process_id, pid_namespace;
    pid_t pid;
    bool in_job, is_controller, suspended;
    shared_secret job_secret;
    net_address witness;
    liveness_watch *buckets[BUCKETS]; /* chained, by the remote process */
} table;

static liveness_watch **bucket_of(const liveness_watch *watch)
{
    return &table.buckets[watch->process % BUCKETS];
}

/* The child has none of the parent's loops. */
static void table_forget(void)
{
    memset(&table, 0, sizeof table);
}

covey_status liveness_init(void)
{
    static bool forks_handled;
    lock_take(&table.lock);
    forks_handled = forks_handled || pthread_atfork(NULL, NULL, table_forget) == 0;
    covey_status status = forks_handled ? COVEY_OK : fail_no_memory();
    if (status == COVEY_OK && !table.process_id) {
        table.pid = getpid();
        table.pid_namespace = own_pid_namespace();
        status = random_id(&table.process_id);
    }
    lock_drop(&table.lock);
    return status;
}

Wire__Identity *liveness_identify(covey_duration lease, own_identity *own)
{
    Wire__Identity *message = &own->message;
    wire__identity__init(message);
    message->lease = lease;
    if (gethostname(own->host_name, sizeof own->host_name) == 0)
        message->host_name = own->host_name;
    lock_take(&table.lock);
    message->process = table.process_id;
    message->pid = (uint32_t)table.pid;
    message->pid_namespace = table.pid_namespace;
    message->is_controller = table.is_controller;
    own->witness = witness_address_message(&table.witness);
    lock_drop(&table.lock);
    message->witness = own->witness.port ? &own->witness : NULL;
    return message;
}

void liveness_join_job(const shared_secret *secret, const Wire__Address *witness,
                       bool is_controller)
{
    lock_take(&table.lock);
    table.in_job = true;
    table.job_secret = *secret;
    table.witness = witness_address_of(witness);
    table.is_controller = is_controller;
    lock_drop(&table.lock);
}

void liveness_suspend(bool suspended)
{
    lock_take(&table.lock);
    table.suspended = suspended;
    lock_drop(&table.lock);
}

/* ---- Debuggers ---- */

static void on_vouched(witness_inquiry *inquiry)
{
    lock_take(&table.lock);
    CONTAINER_OF(inquiry, liveness_watch, inquiry)->vouched = clock_now();
    lock_drop(&table.lock);
}

static void debugger_look_for(liveness_watch *watch)
{
    if (watch->options.same_host) {
        char state = process_state(watch->question.pid, watch->question.pid_namespace);
        if (state == 't' || (state == 'T' && watch->may_be_suspended))
            on_vouched(&watch->inquiry);
        return;
    }
    lock_take(&table.lock);
    bool can_ask = table.in_job && watch->witness.port;
    shared_secret secret = table.job_secret;
    lock_drop(&table.lock);
    if (can_ask)
        witness_ask(&watch->inquiry, watch->options.loop, &secret, &watch->witness,
                    &watch->question, watch->options.lease / 4);
}

/* ---- Probes ---- */

void liveness_prove(liveness_watch *watch)
{
    lock_take(&table.lock);
    watch->proven = clock_now();
    lock_drop(&table.lock);
}

static void on_probed(void *arg, conn_stream *stream, covey_status status)
{
    liveness_watch *watch = arg;
    watch->probe = NULL;
    if (status != COVEY_OK)
        return;
    liveness_prove(watch);
    if (watch->options.events->probed)
        watch->options.events->probed(watch, stream);
    conn_stream_close(stream);
}

/* It gives up before the next beat, which then starts another. */
static void probe_start(liveness_watch *watch)
{
    const liveness_options *options = &watch->options;
    connect_options dialing = {options->loop, options->secret, options->purpose, on_probed,
                               .arg = watch};
    if (options->secret && !options->same_host && !watch->probe)
        (void)dial_start(&dialing, dial_target_tcp(options->address),
                         clock_after(watch->interval - watch->interval / 8), &watch->probe);
}

/* ---- Judging, under the table's lock ---- */

static int64_t latest(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

static int64_t least(int64_t one, int64_t other)
{
    return one < other ? one : other;
}

/* Unread bytes count as heard just now: that they wait is this process's fault. */
static int64_t stream_last_heard(const liveness_watch *watch, int64_t now)
{
    conn_stream *stream = watch->options.stream;
    return conn_stream_has_input(stream)
               ? now
               : atomic_load_explicit(&stream->last_read, memory_order_relaxed);
}

/* Adds the time from the last beat until this one was due, which leaves out how late it is. */
static covey_duration silence_update(const liveness_watch *watch, covey_duration silence,
                                     int64_t heard)
{
    if (!watch->expecting || table.suspended)
        return 0;
    return least(silence + watch->due - watch->last_beat, latest(watch->due - heard, 0));
}

static void silences_update(liveness_watch *watch, int64_t now)
{
    int64_t heard = latest(stream_last_heard(watch, now), watch->vouched),
            alive = latest(heard, watch->proven);
    for (liveness_watch *other = *bucket_of(watch); other; other = other->next) {
        if (other != watch && other->process == watch->process)
            alive = latest(latest(alive, other->vouched),
                           latest(stream_last_heard(other, now), other->proven));
    }
    watch->stream_silence = silence_update(watch, watch->stream_silence, heard);
    watch->process_silence = silence_update(watch, watch->process_silence, alive);
}

static void verdict_share(liveness_watch *watch)
{
    for (liveness_watch *other = *bucket_of(watch); other; other = other->next) {
        if (other != watch && other->process == watch->process) {
            other->condemned = true;
            loop_timer_start(other->options.loop, &other->timer, 0);
        }
    }
}

/* The time that the other end has left; none if it is to be given up. */
static covey_duration watch_judge(liveness_watch *watch, int64_t now)
{
    if (watch->condemned)
        return 0;
    silences_update(watch, now);
    covey_duration lease = watch->options.lease;
    covey_duration grace = watch->options.same_host ? 0 : GRACE_BEATS * watch->interval;
    covey_duration left = lease + grace - watch->process_silence;
    if (left <= 0)
        verdict_share(watch);
    return least(left, STREAM_LEASES * lease - watch->stream_silence);
}

/* Beats fall on a grid, so that one wake serves all of a loop's watches. */
static void beat_schedule(liveness_watch *watch, int64_t now, covey_duration left)
{
    watch->due = least((now / watch->interval + 1) * watch->interval, now + left);
    loop_timer_start(watch->options.loop, &watch->timer, watch->due);
}

/* ---- Beats ---- */

static bool is_most_of_lease(const liveness_watch *watch, covey_duration duration)
{
    return duration > watch->options.lease - watch->options.lease / 5;
}

bool liveness_nearly_expired(const liveness_watch *watch)
{
    int64_t now = clock_now(), close_call = watch->last_close_call;
    return is_most_of_lease(watch, now - watch->last_beat) ||
           (close_call && now - close_call < STREAM_LEASES * watch->options.lease);
}

static void on_beat(loop_timer *timer)
{
    liveness_watch *watch = CONTAINER_OF(timer, liveness_watch, timer);
    const liveness_options *options = &watch->options;
    int64_t now = clock_now();
    lock_take(&table.lock);
    bool listed = watch->listed;
    covey_duration left = listed ? watch_judge(watch, now) : 0;
    if (left > 0) /* under the lock, or it could undo the timer that verdict_share() starts */
        beat_schedule(watch, now, left);
    lock_drop(&table.lock);
    if (!listed)
        return;
    if (left <= 0) {
        liveness_stop(watch);
        (void)fail(COVEY_PEER_LOST, "it was silent for %.3g s (COVEY_LEASE)",
                   clock_seconds(options->lease));
        options->events->silent(watch);
        return;
    }
    if (is_most_of_lease(watch, latest(watch->process_silence, now - watch->last_beat)))
        watch->last_close_call = now;
    watch->last_beat = now;
    if (watch->process_silence > options->lease / 2)
        probe_start(watch);
    /* On one host, a beat's worth of silence is normal. */
    if (watch->stream_silence > options->lease / 3)
        debugger_look_for(watch);
    watch->expecting = options->events->beat(watch);
}

void liveness_start(liveness_watch *watch, const liveness_options *options)
{
    assert_on_loop(options->loop);
    static const Wire__Identity nobody = WIRE__IDENTITY__INIT;
    const Wire__Identity *other = options->identity ? options->identity : &nobody;
    covey_duration lease =
        other->lease >= SHORTEST_LEASE ? least(options->lease, other->lease) : options->lease;
    int64_t now = clock_now();
    *watch = (liveness_watch){
        .options = *options,
        .process = other->process,
        .question = WIRE__TESTIMONY__INIT,
        .witness = witness_address_of(other->witness),
        .may_be_suspended = other->is_controller && (pid_t)other->pid == getppid(),
        .inquiry.vouched = on_vouched,
        .listed = true,
        .timer.fire = on_beat,
        .interval = lease / (options->same_host ? LOCAL_BEATS_PER_LEASE : REMOTE_BEATS_PER_LEASE),
        .last_beat = now,
        .expecting = true};
    if (other->host_name)
        (void)memccpy(watch->host_name, other->host_name, 0, sizeof watch->host_name - 1);
    watch->question.pid = other->pid;
    watch->question.pid_namespace = other->pid_namespace;
    lock_take(&table.lock);
    watch->next = *bucket_of(watch);
    *bucket_of(watch) = watch;
    beat_schedule(watch, now, lease);
    lock_drop(&table.lock);
}

void liveness_withdraw(liveness_watch *watch)
{
    lock_take(&table.lock);
    liveness_watch **place = bucket_of(watch);
    while (*place && *place != watch)
        place = &(*place)->next;
    if (*place)
        *place = watch->next;
    watch->listed = false;
    lock_drop(&table.lock);
}

void liveness_stop(liveness_watch *watch)
{
    if (!watch->options.loop)
        return;
    assert_on_loop(watch->options.loop);
    liveness_withdraw(watch);
    (void)loop_timer_stop(watch->options.loop, &watch->timer);
    witness_cancel(&watch->inquiry);
    dial_cancel(watch->probe);
    watch->probe = NULL;
}
