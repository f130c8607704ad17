/*
 * All of a fleet's state belongs to the loop. While agents start and while they end, a tick reaps
 * starters, dials again and watches deadlines; a running job is not polled. A host that is lost
 * while the job runs is the controller's to report.
 */
#include "launcher/launch/fleet_state.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/status.h"

#include <signal.h>
#include <stdlib.h>

#define TICK COVEY_MILLISECONDS(10)
#define REDIAL_PAUSE COVEY_MILLISECONDS(250)
#define NOTICE_AFTER COVEY_SECONDS(3)
#define STARTER_GRACE COVEY_SECONDS(2)

void host_failed(fleet_host *host, const char *why)
{
    fleet *self = host->fleet;
    host->state = HOST_GONE;
    covey_status status =
        fail(COVEY_FAILED, "cannot %s agent on %s: %s",
             self->context.options->source == HOSTS_BY_DAEMONS ? "use the" : "start an",
             host->listed.name, why);
    future_end(self->ready, status, covey_error());
}

/* ---- Sessions ---- */

static void on_news(packet_reader *session, const void *message)
{
    fleet_host *host = CONTAINER_OF(session, fleet_host, session);
    fleet *self = host->fleet;
    const Wire__AgentNews *news = message;
    if (news->output) {
        sink_write(self->context.output, news->output->label, news->output->stream,
                   (const char *)news->output->text.data, news->output->text.len);
    } else if (news->ready && host->state == HOST_CONNECTED) {
        host->state = HOST_READY;
        host->agent.root = covey_ref_from_message(news->ready->root);
        host->agent.spare_port = (uint16_t)news->ready->spare_port;
        if (++self->ready_count == self->count)
            future_end(self->ready, COVEY_OK, NULL);
    } else if (*news->failure) {
        host_failed(host, news->failure);
    }
    self->last_news = clock_now();
}

static void on_session_ended(packet_reader *session, const char *fault)
{
    fleet_host *host = CONTAINER_OF(session, fleet_host, session);
    host->fleet->abandoned |= fault != NULL;
    host_failed(host, fault ? fault : "it ended before the job began");
}

static void dial_failed(fleet_host *host, covey_status status)
{
    /* Daemons, and their names, may come up after the launcher, as they do under Kubernetes. */
    if (host->fleet->context.options->source == HOSTS_BY_DAEMONS &&
        (status == COVEY_PEER_LOST || status == COVEY_NOT_FOUND)) {
        snprintf(host->obstacle, sizeof host->obstacle, "%s", covey_error());
        host->state = HOST_AWAITED;
        host->redial_at = clock_after(REDIAL_PAUSE);
    } else if (status == COVEY_PEER_LOST) {
        (void)fail(status, "%s; check the firewall, or set COVEY_INTERFACE", covey_error());
        host_failed(host, covey_error());
    } else {
        host_failed(host, covey_error());
    }
}

/* Other hosts cannot follow us to a daemon over loopback, where a machine's own name may lead. */
static covey_status daemon_set_up(fleet_host *host, conn_stream *stream)
{
    Wire__AgentSetup setup = host->fleet->setup;
    net_address outer;
    if (!host->fleet->all_here && address_is_loopback(&host->agent.reached_from)) {
        COVEY_TRY(address_of_this_host(&outer));
        setup.advertise_host = (ProtobufCBinaryData){sizeof outer.host, outer.host};
    }
    return packet_send(stream, &setup.base, clock_after(session_patience()));
}

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    fleet_host *host = arg;
    fleet *self = host->fleet;
    host->dial = NULL;
    if (status == COVEY_OK) {
        host->state = HOST_CONNECTED;
        host->agent.reached_from = session_local_address(stream);
        host->session = (packet_reader){
            .type = &wire__agent_news__descriptor, .take = on_news, .ended = on_session_ended};
        session_lease(stream);
        status = packet_reader_open(&host->session, self->context.loop, stream);
        if (status == COVEY_OK && self->context.options->source == HOSTS_BY_DAEMONS)
            status = daemon_set_up(host, stream);
        if (status != COVEY_OK)
            host_failed(host, covey_error());
    } else {
        dial_failed(host, status);
    }
}

void host_dial(fleet_host *host, const char *where, uint16_t port)
{
    const fleet_context *context = &host->fleet->context;
    connect_options options = {context->loop, context->secret, PURPOSE_AGENT, on_connected, host};
    net_address address;
    covey_status status = address_parse(where, port, &address);
    if (status == COVEY_OK)
        status = dial_start(&options, dial_target_tcp(&address), clock_after(session_patience()),
                            &host->dial);
    if (status == COVEY_OK)
        host->state = HOST_DIALING;
    else
        dial_failed(host, status);
}

/* ---- Starting ---- */

static void describe_missing(const fleet *self, char *text, size_t capacity)
{
    size_t missing = self->count - self->ready_count;
    const fleet_host *first = self->hosts;
    while (first && first->state == HOST_READY)
        first++;
    int used = snprintf(text, capacity, "%s", first ? first->listed.name : "the hosts");
    if (missing > 1)
        used += snprintf(text + used, capacity - (size_t)used, " and %zu more", missing - 1);
    if (first && *first->obstacle)
        snprintf(text + used, capacity - (size_t)used, " (%s)", first->obstacle);
}

static void tick_starting(fleet *self)
{
    for (size_t i = 0; self->context.options->source == HOSTS_BY_DAEMONS && i < self->count; i++) {
        fleet_host *host = &self->hosts[i];
        if (host->state == HOST_AWAITED && clock_now() >= host->redial_at)
            host_dial(host, host->listed.name, host->listed.port ? host->listed.port : DAEMON_PORT);
    }
    covey_duration waited = clock_now() - self->began;
    bool late = waited > setting_number(SETTING_START_TIMEOUT);
    if (!is_starting(self) || (!late && (self->noticed || waited < NOTICE_AFTER)))
        return;
    char missing[512];
    describe_missing(self, missing, sizeof missing);
    self->noticed = true;
    if (late) {
        (void)fail(COVEY_DEADLINE, "no agent answered on %s within COVEY_START_TIMEOUT, %s",
                   missing, setting_text(SETTING_START_TIMEOUT));
        future_end(self->ready, COVEY_DEADLINE, covey_error());
    } else {
        complain("waiting for %s", missing);
    }
}

/* ---- Ending ---- */

/* Sessions get as long as they need to deliver output, unless their host or agent is stuck. */
static bool sessions_are_over(fleet *self)
{
    bool over = true, stalled = clock_now() - self->last_news > session_patience();
    for (fleet_host *host = self->hosts; host < self->hosts + self->count; host++) {
        if (host->session.stream && (stalled || session_is_silent(host->session.stream))) {
            packet_reader_close(&host->session);
            self->abandoned = true;
        }
        over &= !host->session.stream;
    }
    return over;
}

static void tick_finishing(fleet *self)
{
    if (!sessions_are_over(self))
        return;
    if (!self->next_signal)
        self->next_signal = clock_after(self->abandoned ? 10 * TICK : STARTER_GRACE);
    bool due = clock_now() >= self->next_signal, over = true;
    if (due)
        self->next_signal = clock_after(STARTER_GRACE);
    for (fleet_starter *each = self->starters; each < self->starters + self->starter_count;
         each++) {
        starter_close_input(&each->process);
        if (each->process.pid && due)
            kill(each->process.pid, each->signals_sent++ ? SIGKILL : SIGTERM);
        over &= !each->process.pid;
    }
    if (over)
        future_end(self->finished, COVEY_OK, NULL);
}

static void on_tick(loop_timer *timer)
{
    fleet *self = CONTAINER_OF(timer, fleet, tick);
    starters_reap(self);
    if (self->finishing)
        tick_finishing(self);
    else if (is_starting(self))
        tick_starting(self);
    if (self->finishing ? future_status(self->finished) == COVEY_PENDING : is_starting(self))
        loop_timer_start(self->context.loop, timer, clock_after(TICK));
}

static void begin_finish(loop_task *task)
{
    fleet *self = CONTAINER_OF(task, fleet, finish);
    future_end(self->ready, COVEY_CANCELLED, NULL);
    self->abandoned |= future_status(self->ready) != COVEY_OK;
    self->finishing = true;
    self->last_news = clock_now();
    for (fleet_host *host = self->hosts; host < self->hosts + self->count; host++) {
        dial_cancel(host->dial);
        host->dial = NULL;
        if (host->session.stream)
            conn_stream_shutdown(host->session.stream, SHUT_WR);
    }
    loop_timer_start(self->context.loop, &self->tick, 0);
}

covey_future *fleet_finish(fleet *self)
{
    self->finish.run = begin_finish;
    loop_post(self->context.loop, &self->finish);
    return self->finished;
}

void fleet_destroy(fleet *self)
{
    if (!self)
        return;
    for (size_t i = 0; i < self->count; i++) {
        dial_cancel(self->hosts[i].dial);
        packet_reader_close(&self->hosts[i].session);
    }
    for (fleet_starter *each = self->starters; each < self->starters + self->starter_count;
         each++) {
        starter_close_input(&each->process);
        reader_close(&each->output);
        reader_close(&each->errors);
    }
    loop_timer_stop(self->context.loop, &self->tick);
    covey_future *futures[] = {self->ready, self->finished};
    for (size_t i = 0; i < 2 && futures[i]; i++) {
        future_settle(futures[i], COVEY_OK);
        covey_future_release(futures[i]);
    }
    free(self->hosts);
    free(self->starters);
    free(self);
}

/* ---- Creation ---- */

covey_status hosts_make(fleet *self, size_t count)
{
    if (count > (size_t)setting_number(SETTING_LAUNCH_HOSTS))
        return fail(COVEY_LIMIT, "%zu hosts are too many; the limit is %s", count,
                    setting_text(SETTING_LAUNCH_HOSTS));
    if (!(self->hosts = calloc(count, sizeof *self->hosts)))
        return fail_no_memory();
    self->count = count;
    for (size_t i = 0; i < count; i++) {
        self->hosts[i].fleet = self;
        snprintf(self->hosts[i].listed.name, sizeof self->hosts[i].listed.name, "host %zu", i);
    }
    raise_descriptor_limit();
    return COVEY_OK;
}

static void begin_ticking(void *arg)
{
    fleet *self = arg;
    starters_listen(self);
    loop_timer_start(self->context.loop, &self->tick, 0);
}

static covey_status fleet_fill(fleet *self)
{
    const launch_options *options = self->context.options;
    if (!(self->ready = future_create(NULL)) || !(self->finished = future_create(NULL)))
        return fail_no_memory();
    if (options->source == HOSTS_HERE) {
        COVEY_TRY(hosts_make(self, 1));
        self->hosts[0].listed = (listed_host){.name = "localhost"};
    } else if (options->source == HOSTS_BY_SSH || options->source == HOSTS_BY_DAEMONS) {
        COVEY_TRY(hosts_make(self, options->hosts.listed.count));
        for (size_t i = 0; i < self->count; i++)
            self->hosts[i].listed = options->hosts.listed.items[i];
    }
    COVEY_TRY(starters_add(self));
    self->began = options->source == HOSTS_BY_SLURM ? COVEY_FOREVER : clock_now();
    return COVEY_OK;
}

covey_status fleet_start(const fleet_context *context, fleet **started)
{
    fleet *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (fleet){.context = *context, .setup = WIRE__AGENT_SETUP__INIT, .tick.fire = on_tick};
    self->setup.env = context->env;
    self->setup.n_env = context->env_count;
    covey_status status = fleet_fill(self);
    if (status != COVEY_OK) {
        fleet_destroy(self);
        return status;
    }
    loop_call(context->loop, begin_ticking, self);
    *started = self;
    return COVEY_OK;
}

covey_future *fleet_ready(fleet *self)
{
    return self->ready;
}

size_t fleet_size(const fleet *self)
{
    return self->count;
}

fleet_agent fleet_agent_at(const fleet *self, size_t index)
{
    return self->hosts[index].agent;
}
