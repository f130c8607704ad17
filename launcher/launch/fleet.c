/*
 * All of a fleet's state belongs to the loop. While agents start and while they end, a tick reaps
 * starters, dials again and watches deadlines; a running job is not polled. A host that is lost
 * while the job runs is the controller's to report.
 */
#include "launcher/launch/fleet.h"

#include "base/clock.h"
#include "base/future.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "launcher/launch/starter.h"
#include "launcher/support/child.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TICK COVEY_MILLISECONDS(10)
#define REDIAL_PAUSE COVEY_MILLISECONDS(250)
#define NOTICE_AFTER COVEY_SECONDS(3)
#define STARTER_GRACE COVEY_SECONDS(2)

typedef enum {
    HOST_AWAITED, /* its agent has not said where it listens; or a daemon, between dials */
    HOST_DIALING,
    HOST_CONNECTED,
    HOST_READY,
    HOST_GONE,
} fleet_host_state;

typedef struct {
    fleet *fleet;
    fleet_host_state state;
    listed_host listed;
    net_dial *dial;
    int64_t redial_at;
    char obstacle[200]; /* why the last dial of a daemon failed */
    packet_reader session;
    fleet_agent agent;
} fleet_host;

typedef struct {
    fleet *fleet;
    fleet_host *host; /* NULL for srun and mpirun, which have them all */
    starter process;
    reader output, errors;
    int signals_sent;
} fleet_starter;

struct fleet {
    fleet_context context;
    Wire__AgentSetup setup;
    fleet_host *hosts;
    size_t count, ready_count;
    fleet_starter *starters;
    size_t starter_count;
    covey_future *ready, *finished;
    loop_task finish;
    loop_timer tick;
    int64_t began;       /* COVEY_FOREVER while the job is in Slurm's queue */
    int64_t last_news;   /* of any agent, or the start of the finish */
    int64_t next_signal; /* for starters that linger */
    bool finishing, noticed;
    bool all_here;  /* every listed host is this machine */
    bool abandoned; /* some agent cannot be told to end, so srun or mpirun may wait for ever */
};

static bool is_starting(const fleet *self)
{
    return future_status(self->ready) == COVEY_PENDING;
}

static covey_status hosts_make(fleet *self, size_t count)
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

static void host_failed(fleet_host *host, const char *why)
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

static void host_dial(fleet_host *host, const char *where, uint16_t port)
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

/* ---- Starters: which are needed, and what their output and their exits mean ---- */

/* srun and mpirun chose the hosts, so the first agent to speak says how many there are. */
static covey_status take_announcement(fleet_starter *from, const char *text)
{
    fleet *self = from->fleet;
    announcement said;
    if (!announcement_parse(text, &said))
        return fail(COVEY_CORRUPT, "%s garbled an agent's answer: %s", from->process.program, text);
    if (!self->hosts) {
        COVEY_TRY(hosts_make(self, said.count));
        self->began = clock_now();
    }
    fleet_host *host = from->host                  ? from->host
                       : said.count == self->count ? &self->hosts[said.index]
                                                   : NULL;
    if (!host || host->state != HOST_AWAITED)
        return fail(COVEY_INVALID, "%s did not give each agent a rank of its own",
                    from->process.program);
    if (!from->host)
        snprintf(host->listed.name, sizeof host->listed.name, "%s", said.host);
    host_dial(host, said.address, 0);
    return COVEY_OK;
}

/* Whatever else is on this stream comes from login scripts. */
static void on_starter_output(reader *output, const char *line)
{
    fleet_starter *from = CONTAINER_OF(output, fleet_starter, output);
    const char *at;
    covey_status status = COVEY_OK;
    if (!is_starting(from->fleet))
        return;
    if ((at = strstr(line, FAILURE_ANNOUNCEMENT)))
        status =
            fail(COVEY_FAILED, "cannot start an agent on %s", at + strlen(FAILURE_ANNOUNCEMENT));
    else if ((at = strstr(line, ANNOUNCEMENT)))
        status = take_announcement(from, at + strlen(ANNOUNCEMENT));
    if (status != COVEY_OK)
        future_end(from->fleet->ready, status, covey_error());
}

static void on_starter_error(reader *errors, const char *line)
{
    fleet_starter *from = CONTAINER_OF(errors, fleet_starter, errors);
    const char *text = line;
    if (from->signals_sent || !*text)
        return;
    text += strncmp(text, "covey: ", 7) == 0 ? 7 : 0;
    complain("%s%s%s", from->host ? from->host->listed.name : "", from->host ? ": " : "", text);
}

static void starters_reap(fleet *self)
{
    for (fleet_starter *each = self->starters; each < self->starters + self->starter_count;
         each++) {
        int wait_status;
        if (!starter_reap(&each->process, &wait_status))
            continue;
        reader_drain(&each->errors);
        reader_drain(&each->output);
        char why[2 * ENDING_BYTES], ending[ENDING_BYTES];
        snprintf(why, sizeof why, "%s %s", each->process.program, ending_text(wait_status, ending));
        if (each->host && is_starting(self)) {
            packet_reader_drain(&each->host->session);
            host_failed(each->host, why);
        } else if (is_starting(self)) {
            (void)fail(COVEY_FAILED, "cannot start the agents: %s", why);
            future_end(self->ready, COVEY_FAILED, covey_error());
        }
    }
}

static covey_status starter_add(fleet *self, fleet_host *host, Wire__AgentSetup setup)
{
    fleet_starter *added = &self->starters[self->starter_count];
    *added = (fleet_starter){.fleet = self,
                             .host = host,
                             .output.take = on_starter_output,
                             .errors.take = on_starter_error};
    setup.secret = (ProtobufCBinaryData){SECRET_BYTES, (uint8_t *)self->context.secret->bytes};
    COVEY_TRY(
        starter_spawn(self->context.options, host ? &host->listed : NULL, &setup, &added->process));
    self->starter_count++;
    return COVEY_OK;
}

/* Whether a name means this machine without a look-up, and the loopback address to use for it. */
static bool is_this_machine(const fleet *self, const listed_host *host, net_address *loopback)
{
    char own[256] = "";
    gethostname(own, sizeof own - 1);
    struct in6_addr ignored;
    *loopback = address_loopback();
    if (self->context.options->source == HOSTS_BY_SSH && (*host->user || host->port))
        return false;
    if (inet_pton(AF_INET, host->name, &ignored) == 1 || strchr(host->name, ':'))
        return address_parse(host->name, 0, loopback) == COVEY_OK && address_is_loopback(loopback);
    return strcasecmp(host->name, "localhost") == 0 || strcasecmp(host->name, own) == 0;
}

/* Call it on the thread that they are to end with. */
static covey_status starters_add(fleet *self)
{
    Wire__AgentSetup setup = self->setup;
    host_source source = self->context.options->source;
    if (!(self->starters = calloc(self->count + 1, sizeof *self->starters)))
        return fail_no_memory();
    net_address loopback;
    self->all_here = true;
    for (size_t i = 0; i < self->count; i++)
        self->all_here &= is_this_machine(self, &self->hosts[i].listed, &loopback);
    if (source == HOSTS_BY_DAEMONS)
        return COVEY_OK;
    if (!self->hosts) {
        setup.origin = source == HOSTS_BY_SLURM ? WIRE__AGENT_SETUP__ORIGIN__SLURM
                                                : WIRE__AGENT_SETUP__ORIGIN__MPI;
        return starter_add(self, NULL, setup);
    }
    for (size_t i = 0; i < self->count; i++) {
        bool here = is_this_machine(self, &self->hosts[i].listed, &loopback);
        setup.origin = here ? WIRE__AGENT_SETUP__ORIGIN__DIRECT : WIRE__AGENT_SETUP__ORIGIN__SSH;
        if (self->all_here)
            setup.bind_host = (ProtobufCBinaryData){sizeof loopback.host, loopback.host};
        COVEY_TRY(starter_add(self, &self->hosts[i], setup));
    }
    return COVEY_OK;
}

static void starters_listen(fleet *self)
{
    event_loop *loop = self->context.loop;
    for (fleet_starter *each = self->starters; each < self->starters + self->starter_count;
         each++) {
        if (reader_open(&each->output, loop, each->process.output) != COVEY_OK ||
            reader_open(&each->errors, loop, each->process.errors) != COVEY_OK)
            future_end(self->ready, COVEY_NO_MEMORY, NULL);
    }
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
