#include "launcher/launch/daemon_client.h"

#include "base/clock.h"
#include "base/status.h"

#include <stdio.h>

#define REDIAL_PAUSE COVEY_MILLISECONDS(250)

static void on_answer(packet_reader *answers, const void *message)
{
    daemon_client *self = CONTAINER_OF(answers, daemon_client, answers);
    self->take(self, ((const Wire__AgentStarted *)message)->line);
}

static void on_ended(packet_reader *answers, const char *fault)
{
    daemon_client *self = CONTAINER_OF(answers, daemon_client, answers);
    self->ended(self, fault ? fault : "it ended before the job began");
}

/* Other hosts cannot follow us to a daemon over loopback, where a machine's own name may lead. */
static covey_status ask(daemon_client *self, conn_stream *stream)
{
    self->answers = (packet_reader){
        .type = &wire__agent_started__descriptor, .take = on_answer, .ended = on_ended};
    COVEY_TRY(packet_reader_open(&self->answers, self->loop, stream));
    Wire__AgentStart start = *self->start;
    net_address local = session_local_address(stream), outer;
    if (self->has_remote_peers && address_is_loopback(&local)) {
        COVEY_TRY(address_of_this_host(&outer));
        start.reached_at = (ProtobufCBinaryData){sizeof outer.host, outer.host};
    }
    return packet_send(stream, &start.base, clock_after(session_patience()));
}

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    daemon_client *self = arg;
    self->dial = NULL;
    *self->obstacle = '\0';
    if (status == COVEY_PEER_LOST || status == COVEY_NOT_FOUND) {
        snprintf(self->obstacle, sizeof self->obstacle, "%s", covey_error());
        loop_timer_start(self->loop, &self->redial, clock_after(REDIAL_PAUSE));
    } else if (status != COVEY_OK || ask(self, stream) != COVEY_OK) {
        self->ended(self, covey_error());
    }
}

static void on_redial(loop_timer *timer)
{
    daemon_client *self = CONTAINER_OF(timer, daemon_client, redial);
    connect_options options = {self->loop, self->secret, PURPOSE_AGENT, on_connected, .arg = self};
    net_address address;
    covey_status status = address_parse(
        self->listed->name, self->listed->port ? self->listed->port : DAEMON_PORT, &address);
    if (status == COVEY_OK)
        status = dial_start(&options, dial_target_tcp(&address), clock_after(session_patience()),
                            &self->dial);
    if (status != COVEY_OK)
        on_connected(self, NULL, status);
}

void daemon_client_start(daemon_client *self)
{
    self->redial.fire = on_redial;
    loop_timer_start(self->loop, &self->redial, 0);
}

void daemon_client_close(daemon_client *self)
{
    if (self->loop)
        (void)loop_timer_stop(self->loop, &self->redial);
    dial_cancel(self->dial);
    self->dial = NULL;
    packet_reader_close(&self->answers);
}
