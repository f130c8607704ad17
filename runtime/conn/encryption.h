/* Whether a connection is encrypted, from what its two ends say in their preambles. */
#pragma once

#include <covey/status.h>
#include <sys/socket.h>

/* These numbers are sent. */
typedef enum {
    ENCRYPTION_AUTO,
    ENCRYPTION_OFF,
    ENCRYPTION_REQUIRED,
    ENCRYPTION_INSISTED, /* by the caller, for one connection, whatever either end's setting */
} encryption_policy;

/* How far a connection goes, as one end sees it. */
typedef enum {
    REACH_UNIX,
    REACH_LOOPBACK,
    REACH_NETWORK,
} conn_reach;

typedef struct {
    uint8_t policy, reach;
} encryption_terms;

/*
 * Reads COVEY_ENCRYPTION anew. Whatever starts to listen calls it, so that a dial need not read
 * the environment from a loop's thread, while the program may be changing it.
 */
void encryption_setting_refresh(void);

/* COVEY_ENCRYPTION, as last read. Any thread. */
encryption_policy encryption_setting(void);

/*
 * Only loopback counts as this host. An address of one of its own interfaces proves nothing: a
 * container elsewhere may have the same one.
 */
conn_reach reach_of(const struct sockaddr_storage *other_end);

/* Whether an end with this setting wants such a connection encrypted. */
bool encryption_is_wanted(encryption_policy policy, conn_reach reach);

/* Gives the same answer at both ends. Fails, naming both settings, if they cannot both be kept. */
covey_status encryption_agree(encryption_terms ours, encryption_terms theirs, bool *encrypts);
