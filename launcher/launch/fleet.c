/*
 * All of a fleet's state belongs to the loop. While agents start and while they end, a tick reaps
 * and starts starters and watches deadlines; a running job is not polled. A host that is lost
 * while the job runs is the controller's to report.
 */
#include "launcher/launch/fleet.h"

#include "base/clock.h"
#include "base/future.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "launcher/launch/daemon_client.h"
#include "launcher/launch/invitation.h"
#include "launcher/launch/starter.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TICK COVEY_MILLISECONDS(10)
#define NOTICE_AFTER COVEY_SECONDS(3)
#define STARTER_GRACE COVEY_SECONDS(2)

/*
 * How many ssh logins may be under way. sshd drops some connections while more than 10 have yet to
 * log in (MaxStartups), which a jump host soon has. So the first drop narrows the window.
 */
#define WIDE_WINDOW 128
#define NARROW_WINDOW 8
#define MOST_LOGINS 8 /* of one host */
#define LOGIN_PAUSE COVEY_MILLISECONDS(100)

typedef enum {
    HOST_QUEUED,  /* nothing has been started for it, or its ssh was dropped */
    HOST_AWAITED, /* its agent has not said where it listens */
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
    starter process; /* unless a daemon, srun or mpirun starts its agent */
    unsigned logins;
    int64_t login_at;
    daemon_client daemon;
    packet_reader session;
    fleet_agent agent;
    char machine[MACHINE_BYTES];
} fleet_host;

struct fleet {
    fleet_context context;
    agent_invitation invitation;
    fleet_host *hosts;
    size_t count, ready_count;
    ARRAY(fleet_agent) agents; /* once all are ready: one for each machine */
    starter scheduler;         /* srun or mpirun */
    size_t window;
    covey_future *ready, *finished;
    loop_task finish;
    loop_timer tick;
    int64_t began;       /* or the latest announcement; COVEY_FOREVER in Slurm's queue */
    int64_t last_news;   /* of any agent, or the start of the finish */
    int64_t next_signal; /* for starters that linger */
    bool finishing, noticed, scheduler_spoke;
    bool all_here;  /* every listed host is this machine */
    bool abandoned; /* some agent cannot be told to end, so srun or mpirun may wait for ever */
};

static bool is_starting(const fleet *self)
{
    return future_status(self->ready) == COVEY_PENDING;
}

static bool uses_daemons(const fleet *self)
{
    return self->context.options->source == HOSTS_BY_DAEMONS;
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
        self->hosts[i].state = self->scheduler.program ? HOST_AWAITED : HOST_QUEUED;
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
        fail(COVEY_FAILED, "cannot %s agent on %s%s%s", uses_daemons(self) ? "use the" : "start an",
             host->listed.name, *why ? ": " : "", why);
    future_end(self->ready, status, covey_error());
}

/* Whether a name is a loopback address, which is then given. It is not looked up. */
static bool is_loopback_literal(const char *name, net_address *address)
{
    struct in_addr ignored;
    return (inet_pton(AF_INET, name, &ignored) == 1 || strchr(name, ':')) &&
           address_parse(name, 0, address) == COVEY_OK && address_is_loopback(address);
}

/* Whether a name means this machine without a look-up, and the loopback address to use for it. */
static bool is_this_machine(const fleet *self, const listed_host *host, net_address *loopback)
{
    char own[256] = "";
    gethostname(own, sizeof own - 1);
    if (self->context.options->source == HOSTS_BY_SSH && (*host->user || host->port))
        return false;
    if (is_loopback_literal(host->name, loopback))
        return true;
    *loopback = address_loopback();
    return strcasecmp(host->name, "localhost") == 0 || strcasecmp(host->name, own) == 0;
}

/* ---- Sessions ---- */

/*
 * A machine that is listed under two names counts once, or its ranks would share GPUs. Loopback
 * addresses are meant as separate hosts, and a scheduler knows its own.
 */
static covey_status agents_list(fleet *self)
{
    json_t *machines = json_object();
    covey_status status = machines ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; status == COVEY_OK && i < self->count; i++) {
        fleet_host *host = &self->hosts[i];
        bool is_own =
            self->scheduler.program || is_loopback_literal(host->listed.name, &(net_address){0});
        json_t *first = is_own ? NULL : json_object_get(machines, host->machine);
        if (first) {
            complain("%s is the same machine as %s, and counts once", host->listed.name,
                     json_string_value(first));
            conn_stream_shutdown(host->session.stream, SHUT_WR);
        } else if ((status = ARRAY_ADD(&self->agents, host->agent)) == COVEY_OK && !is_own &&
                   json_object_set_new_nocheck(machines, host->machine,
                                               json_string(host->listed.name)) != 0) {
            status = fail_no_memory();
        }
    }
    json_decref(machines);
    return status;
}

static void on_news(packet_reader *session, const void *message)
{
    fleet_host *host = CONTAINER_OF(session, fleet_host, session);
    fleet *self = host->fleet;
    const Wire__AgentNews *news = message;
    if (news->output) {
        sink_write(self->context.output, news->output);
    } else if (news->ready && host->state == HOST_CONNECTED) {
        host->state = HOST_READY;
        host->agent.root = covey_ref_from_message(news->ready->root);
        host->agent.spare_port = (uint16_t)news->ready->spare_port;
        host->agent.name = host->listed.name;
        host->agent.gpus = news->ready->gpus;
        host->agent.cpus = news->ready->cpus;
        snprintf(host->machine, sizeof host->machine, "%s", news->ready->machine);
        if (++self->ready_count == self->count && is_starting(self))
            future_end(self->ready, agents_list(self), NULL);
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
    const char *secret_file = host->fleet->invitation.start.secret_file;
    if (status == COVEY_PEER_LOST)
        (void)fail(status, "%s; check the firewall, or set COVEY_INTERFACE", covey_error());
    else if (status == COVEY_DENIED && *secret_file)
        (void)fail(status, "%s; %s must be the same on every host", covey_error(), secret_file);
    host_failed(host, covey_error());
}

static covey_status session_begin(fleet_host *host, conn_stream *stream)
{
    const fleet_context *context = &host->fleet->context;
    host->state = HOST_CONNECTED;
    host->agent.reached_from = session_local_address(stream);
    host->session = (packet_reader){
        .type = &wire__agent_news__descriptor, .take = on_news, .ended = on_session_ended};
    session_lease(stream);
    COVEY_TRY(packet_reader_open(&host->session, context->loop, stream));
    Wire__AgentSetup setup = WIRE__AGENT_SETUP__INIT;
    setup.env = context->env;
    setup.n_env = context->env_count;
    if (!host->fleet->invitation.known)
        setup.secret = (ProtobufCBinaryData){SECRET_BYTES, (uint8_t *)context->secret->bytes};
    return packet_send(stream, &setup.base, clock_after(session_patience()));
}

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    fleet_host *host = arg;
    host->dial = NULL;
    if (status == COVEY_OK && host->fleet->finishing)
        conn_stream_close(stream); /* which ends the agent */
    else if (status == COVEY_OK)
        status = session_begin(host, stream);
    if (status != COVEY_OK)
        dial_failed(host, status);
}

static covey_status agent_dial(fleet_host *host, const announcement *said)
{
    fleet *self = host->fleet;
    shared_secret key;
    net_address address;
    COVEY_TRY(invitation_session_key(&self->invitation, &said->key, &key));
    COVEY_TRY(address_parse(said->address, 0, &address));
    connect_options options = session_options(self->context.loop, &key, on_connected, host);
    host->state = HOST_DIALING;
    return dial_start(&options, dial_target_tcp(&address), clock_after(session_patience()),
                      &host->dial);
}

/* ---- What agents say on their standard output ---- */

/* srun and mpirun chose the hosts, so the first agent to speak says how many there are. */
static covey_status take_announcement(fleet *self, fleet_host *from, const char *program,
                                      const char *text)
{
    announcement said;
    if (!announcement_parse(text, &said))
        return fail(COVEY_CORRUPT, "%s garbled an agent's answer: %s", program, text);
    if (!self->hosts)
        COVEY_TRY(hosts_make(self, said.count));
    self->began = clock_now();
    fleet_host *host = from ? from : said.count == self->count ? &self->hosts[said.index] : NULL;
    if (!host || host->state != HOST_AWAITED)
        return fail(COVEY_INVALID, "%s did not give each agent a rank of its own", program);
    if (!from)
        snprintf(host->listed.name, sizeof host->listed.name, "%s", said.host);
    covey_status status = agent_dial(host, &said);
    if (status != COVEY_OK)
        dial_failed(host, status);
    return COVEY_OK;
}

static void take_failure(fleet *self, fleet_host *from, const char *text)
{
    fleet_host named = {.fleet = self};
    int length = (int)strcspn(text, " ");
    snprintf(named.listed.name, sizeof named.listed.name, "%.*s", length, text);
    host_failed(from ? from : &named, text + length + (text[length] == ' '));
}

/*
 * `from` is NULL for srun and mpirun. Their agents are dialled even after the start has failed,
 * only to end them: Slurm's signal can miss a task that is just starting. Other lines come from
 * login scripts.
 */
static void take_line(fleet *self, fleet_host *from, const char *program, const char *line)
{
    const char *at;
    covey_status status = COVEY_OK;
    if (from && !is_starting(self))
        return;
    self->scheduler_spoke |= !from;
    if ((at = strstr(line, FAILURE_ANNOUNCEMENT)))
        take_failure(self, from, at + strlen(FAILURE_ANNOUNCEMENT));
    else if ((at = strstr(line, ANNOUNCEMENT)))
        status = take_announcement(self, from, program, at + strlen(ANNOUNCEMENT));
    if (status != COVEY_OK)
        future_end(self->ready, status, covey_error());
}

/* ---- Starters and daemons: which are needed, and what their ends mean ---- */

static void on_scheduler_line(starter *scheduler, const char *line)
{
    take_line(CONTAINER_OF(scheduler, fleet, scheduler), NULL, scheduler->program, line);
}

static void on_starter_line(starter *process, const char *line)
{
    fleet_host *host = CONTAINER_OF(process, fleet_host, process);
    take_line(host->fleet, host, process->program, line);
}

static void on_daemon_line(daemon_client *daemon, const char *line)
{
    fleet_host *host = CONTAINER_OF(daemon, fleet_host, daemon);
    take_line(host->fleet, host, "`covey agent`", line);
}

static void on_daemon_ended(daemon_client *daemon, const char *why)
{
    fleet_host *host = CONTAINER_OF(daemon, fleet_host, daemon);
    if (host->state == HOST_AWAITED)
        host_failed(host, why);
}

static void host_start(fleet_host *host)
{
    fleet *self = host->fleet;
    const fleet_context *context = &self->context;
    host->state = HOST_AWAITED;
    if (uses_daemons(self)) {
        host->daemon = (daemon_client){context->loop,           context->secret, &host->listed,
                                       &self->invitation.start, !self->all_here, on_daemon_line,
                                       .ended = on_daemon_ended};
        daemon_client_start(&host->daemon);
        return;
    }
    Wire__AgentStart start = self->invitation.start;
    net_address loopback;
    start.origin = is_this_machine(self, &host->listed, &loopback)
                       ? WIRE__AGENT_START__ORIGIN__DIRECT
                       : WIRE__AGENT_START__ORIGIN__SSH;
    if (self->all_here)
        start.bind_host = (ProtobufCBinaryData){sizeof loopback.host, loopback.host};
    if (!host->logins++)
        host->process =
            (starter){context->loop, context->options, &host->listed, .take = on_starter_line};
    if (starter_spawn(&host->process, &start) != COVEY_OK)
        host_failed(host, covey_error());
}

static void hosts_start(fleet *self)
{
    size_t under_way = 0;
    for (size_t i = 0; i < self->count; i++)
        under_way += self->hosts[i].state == HOST_AWAITED && self->hosts[i].process.pid;
    for (size_t i = 0; i < self->count && under_way < self->window && is_starting(self); i++) {
        fleet_host *host = &self->hosts[i];
        if (host->state == HOST_QUEUED && clock_now() >= host->login_at) {
            host_start(host);
            under_way += host->process.pid != 0;
        }
    }
}

static void scheduler_start(fleet *self)
{
    Wire__AgentStart start = self->invitation.start;
    start.origin = self->context.options->source == HOSTS_BY_SLURM
                       ? WIRE__AGENT_START__ORIGIN__SLURM
                       : WIRE__AGENT_START__ORIGIN__MPI;
    self->scheduler =
        (starter){self->context.loop, self->context.options, .take = on_scheduler_line};
    covey_status status = starter_spawn(&self->scheduler, &start);
    if (status != COVEY_OK)
        future_end(self->ready, status, covey_error());
}

static void starters_reap(fleet *self)
{
    char why[STARTER_ENDING_BYTES];
    if (starter_reap(&self->scheduler, why) && is_starting(self)) {
        (void)fail(COVEY_FAILED, "cannot start the agents: %s", why);
        future_end(self->ready, COVEY_FAILED, covey_error());
    }
    for (fleet_host *host = self->hosts; host < self->hosts + self->count; host++) {
        if (!starter_reap(&host->process, why) || !is_starting(self))
            continue;
        if (host->state == HOST_AWAITED && host->process.was_dropped &&
            host->logins < MOST_LOGINS) {
            host->state = HOST_QUEUED;
            host->login_at = clock_after(host->logins * LOGIN_PAUSE);
            self->window = NARROW_WINDOW;
        } else {
            packet_reader_drain(&host->session);
            host_failed(host, why);
        }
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
    if (first && *first->daemon.obstacle)
        snprintf(text + used, capacity - (size_t)used, " (%s)", first->daemon.obstacle);
}

static void tick_starting(fleet *self)
{
    hosts_start(self);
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
        conn_stream *session = host->session.stream;
        if (session && (stalled || session_is_silent(session)) && !conn_stream_has_input(session)) {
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
    bool due = clock_now() >= self->next_signal;
    if (due)
        self->next_signal = clock_after(STARTER_GRACE);
    starter_end(&self->scheduler, due);
    bool over = !self->scheduler.pid;
    for (fleet_host *host = self->hosts; host < self->hosts + self->count; host++) {
        starter_end(&host->process, due);
        daemon_client_close(&host->daemon);
        over &= !host->process.pid;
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
    self->abandoned |= future_status(self->ready) != COVEY_OK && !self->scheduler_spoke;
    self->finishing = true;
    self->last_news = clock_now();
    for (fleet_host *host = self->hosts; host < self->hosts + self->count; host++) {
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
        daemon_client_close(&self->hosts[i].daemon);
        packet_reader_close(&self->hosts[i].session);
        starter_close(&self->hosts[i].process);
    }
    starter_close(&self->scheduler);
    loop_timer_stop(self->context.loop, &self->tick);
    covey_future *futures[] = {self->ready, self->finished};
    for (size_t i = 0; i < 2 && futures[i]; i++) {
        future_settle(futures[i], COVEY_OK);
        covey_future_release(futures[i]);
    }
    invitation_clear(&self->invitation);
    free(self->hosts);
    free(self->agents.items);
    free(self);
}

/* ---- Creation ---- */

static void begin_ticking(void *arg)
{
    fleet *self = arg;
    if (!self->hosts)
        scheduler_start(self);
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
    self->all_here = true;
    for (size_t i = 0; i < self->count; i++)
        self->all_here &= is_this_machine(self, &self->hosts[i].listed, &(net_address){0});
    COVEY_TRY(invitation_make(options, self->context.secret, &self->invitation));
    self->began = options->source == HOSTS_BY_SLURM ? COVEY_FOREVER : clock_now();
    return COVEY_OK;
}

covey_status fleet_start(const fleet_context *context, fleet **started)
{
    fleet *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (fleet){.context = *context, .window = WIDE_WINDOW, .tick.fire = on_tick};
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
    return self->agents.count;
}

fleet_agent fleet_agent_at(const fleet *self, size_t index)
{
    return self->agents.items[index];
}
