/* Shell text. COVEY_SSH and its kin hold such text, so a shell starts each of those commands. */
#pragma once

#include "launcher/support/session.h"

#include <stdio.h>

/* The signals that a scheduler sends to a whole job, to warn it or to stop it. */
#define JOB_SIGNALS "TERM INT USR1 USR2"

/* Write to `file`. An error there shows at the close. */
typedef struct {
    FILE *file;
    char *text;
    size_t size;
} shell_script;

covey_status script_open(shell_script *script);

/* Leaves `text` for the caller to free, unless this fails or `status` is a failure already. */
covey_status script_close(shell_script *script, covey_status status);

/* Adds a blank and one quoted word. */
void script_word(shell_script *script, const char *word);

/* What a shell on another host runs to start an agent. The caller frees `*text`. */
covey_status agent_command(const Wire__AgentStart *start, char **text);

/* Adds the words that srun or mpirun runs on each host. */
covey_status script_task(shell_script *script, const Wire__AgentStart *start);
