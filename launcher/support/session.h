/*
 * A session is the authenticated connection between `covey run` and one agent process.
 *
 * An agent finds an AgentStart, with the launcher's public key, on its command line. It listens,
 * and announces its address and its own public key on its standard output. That line comes back
 * through whatever started it: ssh, srun, mpirun or `covey agent`. The launcher dials with the key
 * that the two derive (keys.h), and sends an AgentSetup with the job's secret and variables. The
 * agent then sends AgentNews: that it is ready, and its procs' output. The launcher ends the job by
 * shutting down its direction of the connection.
 *
 * Output has a connection for each host because srun and mpirun mix and cut their tasks' lines.
 */
#pragma once

#include "base/decode.h"
#include "conn/address.h"
#include "conn/dialer.h"
#include "conn/packet.h"
#include "launcher/support/keys.h"
#include "wire/launch.pb-c.h"

/* "covey-agent INDEX COUNT HOST ADDRESS KEY", or "covey-agent-failed HOST[ CAUSE]". */
#define ANNOUNCEMENT "covey-agent "
#define FAILURE_ANNOUNCEMENT "covey-agent-failed "

typedef struct {
    size_t index, count;
    char host[256], address[ADDRESS_TEXT_BYTES];
    public_key key;
} announcement;

covey_status announcement_write(const announcement *said, int fd);

/* Reads what follows ANNOUNCEMENT. */
bool announcement_parse(const char *text, announcement *said);

#define DAEMON_PORT 7600
#define MACHINE_BYTES 160 /* of AgentNews.Ready.machine */

/* As one word that means nothing to a shell. The caller frees it. */
covey_status agent_start_encode(const Wire__AgentStart *start, char **word);
covey_status agent_start_decode(const char *word, arena *memory, Wire__AgentStart **start);

/* For a listener or a dial of a session, which carries the job's secret. */
connect_options session_options(event_loop *loop, const shared_secret *key, connected_fn *connected,
                                void *arg);

/*
 * Has the kernel fail an idle session after twice COVEY_LEASE without an answer from the other
 * host. Heartbeats would not do: a launcher that is suspended, or blocked on its terminal, sends
 * none, and its job must go on. The controller's own lease always ends sooner.
 */
void session_lease(const conn_stream *session);
covey_duration session_patience(void);

/* Whether data or keepalive probes from this end have gone unacknowledged for so long. */
bool session_is_cut(const conn_stream *session, covey_duration limit);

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
