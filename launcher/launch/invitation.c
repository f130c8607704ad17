#include "launcher/launch/invitation.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The settings that an agent needs before its session has brought the rest. */
static const char *const early_names[EARLY_SETTINGS] = {
    "COVEY_INTERFACE=", "COVEY_LEASE=", "COVEY_PORTS=", "COVEY_START_TIMEOUT="};

/*
 * The streams of srun and mpirun prove nothing about who wrote an announcement, so their agents
 * must also read the secret's file. That cannot be asked of a pipe.
 */
static bool shares_secret_file(const launch_options *options, char path[PATH_MAX])
{
    struct stat about;
    return (options->source == HOSTS_BY_SLURM || options->source == HOSTS_BY_MPI) &&
           options->secret_file && realpath(options->secret_file, path) &&
           stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

covey_status invitation_make(const launch_options *options, const shared_secret *secret,
                             agent_invitation *invitation)
{
    *invitation = (agent_invitation){.start = WIRE__AGENT_START__INIT};
    Wire__AgentStart *start = &invitation->start;
    COVEY_TRY(key_pair_create(&invitation->keys));
    start->launcher_key = (ProtobufCBinaryData){PUBLIC_KEY_BYTES, invitation->keys.public.bytes};
    if (shares_secret_file(options, invitation->secret_file))
        start->secret_file = invitation->secret_file;
    if (*start->secret_file || options->source == HOSTS_BY_DAEMONS)
        invitation->known = secret;
    start->step_name = (char *)options->slurm.step_name;
    start->settings = invitation->settings;
    for (size_t i = 0; i < EARLY_SETTINGS; i++) {
        char **entry = environ;
        while (*entry && strncmp(*entry, early_names[i], strlen(early_names[i])) != 0)
            entry++;
        if (*entry)
            start->settings[start->n_settings++] = *entry;
    }
    return COVEY_OK;
}

covey_status invitation_session_key(const agent_invitation *invitation, const public_key *agent,
                                    shared_secret *key)
{
    const key_pair *keys = &invitation->keys;
    return session_key_derive(keys, &keys->public, agent, invitation->known, key);
}

void invitation_clear(agent_invitation *invitation)
{
    key_pair_clear(&invitation->keys);
}
