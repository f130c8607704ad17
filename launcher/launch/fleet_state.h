/* What fleet.c and fleet_starters.c share. */
#pragma once

#include "base/future.h"
#include "conn/dialer.h"
#include "launcher/launch/fleet.h"
#include "launcher/launch/starter.h"

typedef enum {
    HOST_AWAITED, /* its agent has not said where it listens; or a daemon, between dials */
    HOST_DIALING,
    HOST_CONNECTED,
    HOST_READY,
    HOST_GONE,
} host_state;

typedef struct {
    fleet *fleet;
    host_state state;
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

static inline bool is_starting(const fleet *self)
{
    return future_status(self->ready) == COVEY_PENDING;
}

covey_status hosts_make(fleet *self, size_t count);
void host_dial(fleet_host *host, const char *where, uint16_t port);
void host_failed(fleet_host *host, const char *why);

/* Starts them, on the thread that they are to end with. */
covey_status starters_add(fleet *self);

void starters_listen(fleet *self);
void starters_reap(fleet *self);
