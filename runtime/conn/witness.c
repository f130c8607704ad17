#include "conn/witness.h"

#include "base/clock.h"
#include "base/process_status.h"
#include "base/settings.h"
#include "base/status.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct witness_port {
    net_listener *listener;
    pending_set pending;
};

uint64_t own_pid_namespace(void)
{
    struct stat about;
    return stat("/proc/self/ns/pid", &about) == 0 ? about.st_ino : 0;
}

char process_state(uint32_t pid, uint64_t pid_namespace)
{
    process_status status;
    bool seen =
        pid && pid_namespace == own_pid_namespace() && process_status_read((pid_t)pid, &status);
    return (char)(seen ? status.state : 0);
}

Wire__Address witness_address_message(const net_address *address)
{
    Wire__Address message = WIRE__ADDRESS__INIT;
    memcpy(&message.host_high, address->host, 8);
    memcpy(&message.host_low, address->host + 8, 8);
    message.port = address->port;
    return message;
}

net_address witness_address_of(const Wire__Address *message)
{
    net_address address = {0};
    if (message) {
        memcpy(address.host, &message->host_high, 8);
        memcpy(address.host + 8, &message->host_low, 8);
        address.port = (uint16_t)message->port;
    }
    return address;
}

/* ---- The witness ---- */

static void on_question(void *arg, pending_conn *pending, const void *question)
{
    (void)arg;
    Wire__Testimony answer = *(const Wire__Testimony *)question;
    answer.in_debugger = process_state(answer.pid, answer.pid_namespace) == 't';
    (void)pending_send(pending, &answer.base);
    pending_close(pending);
}

covey_status witness_start(event_loop *loop, const shared_secret *secret, net_address *address,
                           witness_port **started)
{
    static const pending_events events = {.heard = on_question};
    witness_port *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (witness_port){.pending = {.loop = loop,
                                       .hello_type = &wire__testimony__descriptor,
                                       .patience = setting_number(SETTING_LEASE),
                                       .events = &events}};
    list_init(&self->pending.accepted);
    connect_options options = {.loop = loop,
                               .secret = secret,
                               .purpose = PURPOSE_WITNESS,
                               .connected = pending_accept,
                               .arg = &self->pending};
    int fd;
    covey_status status = listen_socket_open(address, &fd);
    if (status == COVEY_OK)
        status = listener_start(&options, fd, &self->listener);
    if (status == COVEY_OK)
        *started = self;
    else
        free(self);
    return status;
}

void witness_close(witness_port *self)
{
    if (!self)
        return;
    listener_close(self->listener);
    pending_close_accepted(&self->pending);
    free(self);
}

/* ---- Asking ---- */

void witness_cancel(witness_inquiry *inquiry)
{
    pending_close(inquiry->pending);
    inquiry->pending = NULL;
}

static void on_answer(void *arg, pending_conn *pending, const void *answer)
{
    (void)pending;
    witness_inquiry *inquiry = arg;
    bool in_debugger = ((const Wire__Testimony *)answer)->in_debugger;
    witness_cancel(inquiry);
    if (in_debugger)
        inquiry->vouched(inquiry);
}

static void on_no_answer(void *arg, covey_status status, bool connected)
{
    (void)status, (void)connected;
    ((witness_inquiry *)arg)->pending = NULL;
}

void witness_ask(witness_inquiry *inquiry, event_loop *loop, const shared_secret *secret,
                 const net_address *address, const Wire__Testimony *question,
                 covey_duration patience)
{
    static const pending_events events = {on_answer, on_no_answer};
    if (inquiry->pending)
        return;
    inquiry->set = (pending_set){
        .loop = loop, .hello_type = &wire__testimony__descriptor, .patience = patience};
    list_init(&inquiry->set.accepted);
    pending_dial_options options = {.target = dial_target_tcp(address),
                                    .secret = secret,
                                    .purpose = PURPOSE_WITNESS,
                                    .until = clock_after(patience),
                                    .hello = &question->base,
                                    .events = &events,
                                    .arg = inquiry};
    (void)pending_dial(&inquiry->set, &options, &inquiry->pending);
}
