#include "launcher/launch/starter.h"

#include "base/settings.h"
#include "base/status.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * Under srun and mpirun a shell stays around the agent. It names a host whose agent cannot start,
 * and it exits with 0, so that they see no failed task to end the others for.
 */
#define GUARDED_AGENT "\"$0\" internal agent || echo \"" FAILURE_ANNOUNCEMENT "$(uname -n)\""

/* An allocation's task counts would override one task a node. */
#define FORGET_TASKS "unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_LABELIO; "

static void put_quoted(FILE *script, const char *word)
{
    fputs(" '", script);
    for (; *word; word++) {
        if (*word == '\'')
            fputs("'\\''", script);
        else
            fputc(*word, script);
    }
    fputc('\'', script);
}

/* ssh hands its command to the remote shell, so the path is quoted twice. */
static covey_status put_ssh(FILE *script, const listed_host *host)
{
    char *command = NULL;
    size_t size;
    FILE *remote = open_memstream(&command, &size);
    if (!remote)
        return fail_no_memory();
    fputs("exec", remote);
    put_quoted(remote, remote_path());
    fputs(" internal agent", remote);
    bool whole = fclose(remote) == 0;

    fprintf(script, "exec %s -T -o BatchMode=yes", setting_text(SETTING_SSH));
    if (host->port)
        fprintf(script, " -p %u", host->port);
    if (*host->user)
        fprintf(script, " -l %s", host->user);
    put_quoted(script, host->name);
    put_quoted(script, whole ? command : "");
    free(command);
    return whole ? COVEY_OK : fail_no_memory();
}

static void put_scheduler(FILE *script, const launch_options *options)
{
    bool slurm = options->source == HOSTS_BY_SLURM;
    fprintf(script, "%sexec %s", slurm ? FORGET_TASKS : "",
            setting_text(slurm ? SETTING_SRUN : SETTING_MPIRUN));
    size_t nodes = options->nodes ? options->nodes : options->hosts.listed.count;
    if (nodes)
        fprintf(script, slurm ? " --nodes=%zu" : " -n %zu", nodes);
    for (size_t i = 0; i < options->hosts.listed.count; i++)
        fprintf(script, "%s%s",
                i       ? ","
                : slurm ? " --nodelist="
                        : " -host ",
                options->hosts.listed.items[i].name);
    fprintf(script, " %s /bin/sh -c", options->starter_options ? options->starter_options : "");
    put_quoted(script, GUARDED_AGENT);
    put_quoted(script, remote_path());
}

/* The settings are shell text, as GIT_SSH_COMMAND is, so a shell starts the command. */
static covey_status script_make(const launch_options *options, const listed_host *host, char **text)
{
    size_t size;
    FILE *script = open_memstream(text, &size);
    if (!script)
        return fail_no_memory();
    covey_status status = COVEY_OK;
    if (host)
        status = put_ssh(script, host);
    else
        put_scheduler(script, options);
    return fclose(script) == 0 ? status : fail_no_memory();
}

static covey_status spawn_piped(child_options *child, const Wire__AgentSetup *setup, starter *made)
{
    int in[2], out[2] = {-1, -1}, err[2] = {-1, -1};
    COVEY_TRY(setup_pipe(setup, in));
    covey_status status = pipe2(out, O_CLOEXEC) == 0 && pipe2(err, O_CLOEXEC) == 0
                              ? COVEY_OK
                              : fail_errno(errno, "cannot make a pipe");
    int theirs[] = {in[0], out[1], err[1]}, ours[] = {in[1], out[0], err[0]};
    memcpy(child->fds, theirs, sizeof theirs);
    if (status == COVEY_OK)
        status = child_spawn(child, &made->pid);
    for (size_t i = 0; i < 3 && theirs[i] >= 0; i++) {
        close(theirs[i]);
        if (status != COVEY_OK)
            close(ours[i]);
    }
    COVEY_TRY(status);
    made->input = in[1];
    made->output = out[0];
    made->errors = err[0];
    return COVEY_OK;
}

covey_status starter_spawn(const launch_options *options, const listed_host *host,
                           const Wire__AgentSetup *setup, starter *started)
{
    static const char *const programs[] = {
        [WIRE__AGENT_SETUP__ORIGIN__DIRECT] = "the agent",
        [WIRE__AGENT_SETUP__ORIGIN__SSH] = "ssh",
        [WIRE__AGENT_SETUP__ORIGIN__SLURM] = "srun",
        [WIRE__AGENT_SETUP__ORIGIN__MPI] = "mpirun",
    };
    *started = (starter){.program = programs[setup->origin], .input = -1};
    char *direct[] = {(char *)own_path(), "internal", "agent", NULL};
    char *shell[] = {"/bin/sh", "-c", NULL, NULL};

    /* srun and mpirun need a signal that they can catch, to give back their nodes. */
    child_options child = {
        .argv = direct, .detached = true, .death_signal = host ? SIGKILL : SIGTERM};
    covey_status status = COVEY_OK;
    if (setup->origin != WIRE__AGENT_SETUP__ORIGIN__DIRECT) {
        child.argv = shell;
        status = script_make(options, host, &shell[2]);
    }
    if (status == COVEY_OK)
        status = spawn_piped(&child, setup, started);
    free(shell[2]);
    return status;
}

void starter_close_input(starter *self)
{
    if (self->input >= 0)
        close(self->input);
    self->input = -1;
}

bool starter_reap(starter *self, int *wait_status)
{
    if (!self->pid || waitpid(self->pid, wait_status, WNOHANG) != self->pid)
        return false;
    self->pid = 0;
    return true;
}
