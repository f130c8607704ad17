/*
 * A session is the authenticated connection between `covey run` and one agent process.
 *
 * An agent that the launcher starts reads an AgentSetup, as one line of base64, from its standard
 * input. It listens, says where on its standard output, and the launcher dials. An agent that
 * `covey agent` starts inherits the connection instead, and the launcher's AgentSetup comes over
 * it, without the secret. Either then sends AgentNews: that it is ready, and its procs' output.
 * The launcher ends the job by shutting down its direction of the connection.
 *
 * Output has a connection for each host because srun and mpirun mix and cut their tasks' lines.
 */
#pragma once

#include "base/decode.h"
#include "conn/address.h"
#include "conn/packet.h"
#include "wire/launch.pb-c.h"

/* "covey-agent INDEX COUNT HOST ADDRESS", or "covey-agent-failed HOST" from the shell around it. */
#define ANNOUNCEMENT "covey-agent "
#define FAILURE_ANNOUNCEMENT "covey-agent-failed "

typedef struct {
    size_t index, count;
    char host[256], address[ADDRESS_TEXT_BYTES];
} announcement;

/* Reads what follows ANNOUNCEMENT. */
bool announcement_parse(const char *text, announcement *said);

#define DAEMON_PORT 7600

/* A pipe that holds the setup's line. The agent ends when `ends[1]` is closed. */
covey_status setup_pipe(const Wire__AgentSetup *setup, int ends[2]);
covey_status setup_read(int fd, int64_t until, arena *memory, Wire__AgentSetup **setup);

/*
 * Has the kernel fail an idle session after twice COVEY_LEASE without an answer from the other
 * host. Heartbeats would not do: a launcher that is suspended, or blocked on its terminal, sends
 * none, and its job must go on. The controller's own lease always ends sooner.
 */
void session_lease(const conn_stream *session);
covey_duration session_patience(void);

/* Whether data or keepalive probes from this end have gone unacknowledged for a lease. */
bool session_is_cut(const conn_stream *session);

/* Whether the host at the other end has said nothing at all, not even to a probe, for a lease. */
bool session_is_silent(const conn_stream *session);

/* The address by which this end of a session is reached. */
net_address session_local_address(const conn_stream *session);

/* The address of the interface that COVEY_INTERFACE names. */
covey_status interface_address(net_address *address);

/* ---- Reading a child's lines on the loop ---- */

typedef struct reader {
    void (*take)(struct reader *self, const char *line); /* set this; it gets no newline */

    int fd;
    struct event *event; /* NULL unless it is open */
    struct evbuffer *input;
} reader;

/* Takes over `fd`, even on failure. */
covey_status reader_open(reader *self, event_loop *loop, int fd);

/* Takes what has come so far. */
void reader_drain(reader *self);

/* Not from `take`. It need not be open. */
void reader_close(reader *self);
