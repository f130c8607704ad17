/* Which starters a fleet needs, and what it makes of their output and their ends. */
#include "launcher/launch/fleet_state.h"

#include "base/clock.h"
#include "base/status.h"
#include "launcher/support/child.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

void starters_reap(fleet *self)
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

covey_status starters_add(fleet *self)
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

void starters_listen(fleet *self)
{
    event_loop *loop = self->context.loop;
    for (fleet_starter *each = self->starters; each < self->starters + self->starter_count;
         each++) {
        if (reader_open(&each->output, loop, each->process.output) != COVEY_OK ||
            reader_open(&each->errors, loop, each->process.errors) != COVEY_OK)
            future_end(self->ready, COVEY_NO_MEMORY, NULL);
    }
}
