/*
 * When Slurm warns or stops a job, it may signal every descendant of the batch script. A starter
 * that died of that would take its agents along before their ranks have saved. ssh can be told to
 * ignore such signals. srun and mpirun cannot, and srun answers SIGTERM by killing its tasks, so
 * they run as orphans, outside the tree of processes that Slurm walks.
 */
#include "launcher/launch/starter.h"

#include "base/settings.h"
#include "base/status.h"
#include "launcher/launch/script.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * The shell text around a scheduler's command. The first background job sends SIGTERM to the whole
 * process group when standard input ends; srun and mpirun need that, to give back their nodes. The
 * second is orphaned when its $(...) subshell exits, and hands back the command's status.
 */
#define ORPHAN_BEGIN                                                                               \
    "trap : " JOB_SIGNALS "; exec 3<&0 4>&1 </dev/null\n"                                          \
    "(trap '' " JOB_SIGNALS "; read -r line; kill 0) <&3 >/dev/null 2>&1 4>&- &\n"                 \
    "exit $({ trap : TERM; ("
#define ORPHAN_END "\n) >&4 3<&- 4>&-; echo $?; } &)"

/* What a user's ssh configuration may hold for logins, and would stop or hold up a command. */
#define SSH_OPTIONS                                                                                \
    "-T -o BatchMode=yes -o ClearAllForwardings=yes -o RemoteCommand=none -o ControlMaster=no "    \
    "-o PermitLocalCommand=no"

/*
 * Leaves one rank on each host in "$@", unbound, and has the rest outlive a host that is lost. Open
 * MPI's daemons must each talk to mpirun directly for that.
 */
#define MPIRUN_FLAGS                                                                               \
    "case $(mpirun --version 2>&1) in\n"                                                           \
    "*HYDRA* | *Intel*) set -- -ppn 1 -bind-to none -disable-auto-cleanup ;;\n"                    \
    "*) set -- --map-by ppr:1:node --bind-to none --enable-recovery --mca routed direct "          \
    "--mca plm_rsh_no_tree_spawn 1 ;;\n"                                                           \
    "esac\n"

/* ---- Commands ---- */

static void put_ssh(shell_script *script, const listed_host *host, const char *command)
{
    fprintf(script->file, "trap '' " JOB_SIGNALS "; exec %s " SSH_OPTIONS,
            setting_text(SETTING_SSH));
    if (host->port)
        fprintf(script->file, " -p %u", host->port);
    if (*host->user)
        fprintf(script->file, " -l %s", host->user);
    script_word(script, host->name);
    script_word(script, command);
}

static void put_hosts(shell_script *script, const launch_options *options, const char *before)
{
    for (size_t i = 0; i < options->hosts.listed.count; i++)
        fprintf(script->file, "%s%s", i ? "," : before, options->hosts.listed.items[i].name);
}

static covey_status put_mpirun(shell_script *script, const launch_options *options,
                               const Wire__AgentStart *start)
{
    if (*setting_text(SETTING_MPIRUN))
        fprintf(script->file, "exec %s", setting_text(SETTING_MPIRUN));
    else
        fputs(MPIRUN_FLAGS "exec mpirun \"$@\"", script->file);
    size_t nodes = options->nodes ? options->nodes : options->hosts.listed.count;
    if (nodes)
        fprintf(script->file, " -n %zu", nodes);
    put_hosts(script, options, " -host ");
    fprintf(script->file, " %s", options->starter_options ? options->starter_options : "");
    return script_task(script, start);
}

/* Outside an allocation the options are for salloc, and all of what it grants is used. */
static covey_status put_slurm(shell_script *script, const launch_options *options,
                              const Wire__AgentStart *start)
{
    const char *own = options->starter_options ? options->starter_options : "";
    bool allocated = getenv("SLURM_JOB_ID");
    size_t nodes = options->nodes ? options->nodes : options->hosts.listed.count;
    fputs("exec", script->file);
    if (!allocated) {
        fputs(" salloc --no-kill --job-name=covey", script->file);
        if (nodes)
            fprintf(script->file, " --nodes=%zu", nodes);
        put_hosts(script, options, " --nodelist=");
        fprintf(script->file, " %s", own);
    }
    char *word;
    COVEY_TRY(agent_start_encode(start, &word));
    script_word(script, own_path());
    fprintf(script->file, " internal srun %s %u", word, allocated ? options->nodes : 0);
    free(word);
    if (allocated && options->hosts.listed.count)
        put_hosts(script, options, " ");
    else
        script_word(script, options->slurm.step_nodes ? options->slurm.step_nodes : "");
    script_word(script, allocated ? own : "");
    return COVEY_OK;
}

/* ---- Its output ---- */

static void on_output(reader *output, const char *line)
{
    starter *self = CONTAINER_OF(output, starter, output);
    self->take(self, line);
}

static bool matches(const char *pattern, const char *line)
{
    return fnmatch(pattern, line, FNM_EXTMATCH) == 0;
}

/*
 * ssh names the server that hung up on it, except one behind a jump host, which is UNKNOWN. That
 * may also stand for any fault of the jump, which has then been explained on an earlier line.
 */
static bool take_hang_up(starter *self, const char *line)
{
    if (!matches("@(@(kex|ssh)_exchange_identification: *|Connection @(closed|reset) by *)",
                 line)) {
        self->has_explained |= !matches("Warning: *", line);
        return false;
    }
    self->was_dropped |= !self->has_explained ||
                         matches("*@(Connection @(closed|reset) by [!U]* port *|by peer)", line);
    if (!*self->hang_up)
        snprintf(self->hang_up, sizeof self->hang_up, "%s", line);
    return true;
}

static void on_error(reader *errors, const char *line)
{
    starter *self = CONTAINER_OF(errors, starter, errors);
    if (self->dismissed || !*line || (self->host && take_hang_up(self, line)) ||
        matches(
            "salloc: @(Granted|Relinquishing|Pending|Waiting for resource|Nodes|Job allocation) *",
            line))
        return;
    line += strncmp(line, "covey: ", 7) == 0 ? 7 : 0;
    complain("%s%s%s", self->host ? self->host->name : "", self->host ? ": " : "", line);
}

/* ---- The process ---- */

static covey_status spawn_piped(char *const *command, const char *input_line, starter *made)
{
    int in[2] = {-1, -1}, out[2] = {-1, -1}, err[2] = {-1, -1};
    covey_status status =
        pipe2(in, O_CLOEXEC) == 0 && pipe2(out, O_CLOEXEC) == 0 && pipe2(err, O_CLOEXEC) == 0
            ? COVEY_OK
            : fail_errno(errno, "cannot make a pipe");
    int theirs[] = {in[0], out[1], err[1]}, ours[] = {in[1], out[0], err[0]};
    child_options child = {.argv = command,
                           .fds = {in[0], out[1], err[1]},
                           .detached = true,
                           .death_signal = made->host ? SIGKILL : 0};
    if (status == COVEY_OK && input_line && fcntl(in[1], F_SETFL, O_NONBLOCK) == 0)
        dprintf(in[1], "%s\n", input_line);
    if (status == COVEY_OK)
        status = child_spawn(&child, &made->pid);
    for (size_t i = 0; i < 3 && theirs[i] >= 0; i++) {
        close(theirs[i]);
        if (status != COVEY_OK)
            close(ours[i]);
    }
    COVEY_TRY(status);
    made->input = in[1];
    made->output.take = on_output;
    made->errors.take = on_error;
    status = reader_open(&made->output, made->loop, out[0]);
    return reader_open(&made->errors, made->loop, err[0]) == COVEY_OK ? status : COVEY_NO_MEMORY;
}

static covey_status spawn_script(shell_script *script, const char *input_line, covey_status status,
                                 starter *made)
{
    COVEY_TRY(script_close(script, status));
    status = spawn_piped((char *[]){"/bin/sh", "-c", script->text, NULL}, input_line, made);
    free(script->text);
    return status;
}

static covey_status spawn_direct(const Wire__AgentStart *start, starter *made)
{
    char *word;
    COVEY_TRY(agent_start_encode(start, &word));
    covey_status status =
        spawn_piped((char *[]){(char *)own_path(), "internal", "agent", word, NULL}, NULL, made);
    free(word);
    return status;
}

/*
 * A login script that ends in `exec zsh` never runs ssh's command. That shell reads its commands
 * from standard input, so the same one is put there too. An agent ignores it.
 */
static covey_status spawn_ssh(const Wire__AgentStart *start, starter *made)
{
    char *command;
    COVEY_TRY(agent_command(start, &command));
    shell_script script;
    covey_status status = script_open(&script);
    if (status == COVEY_OK) {
        put_ssh(&script, made->host, command);
        status = spawn_script(&script, command, COVEY_OK, made);
    }
    free(command);
    return status;
}

covey_status starter_spawn(starter *self, const Wire__AgentStart *start)
{
    starter_close(self);
    *self->hang_up = '\0';
    self->was_dropped = self->has_explained = false;
    bool slurm = start->origin == WIRE__AGENT_START__ORIGIN__SLURM;
    if (start->origin == WIRE__AGENT_START__ORIGIN__DIRECT) {
        self->program = "the agent";
        return spawn_direct(start, self);
    }
    if (self->host) {
        self->program = "ssh";
        return spawn_ssh(start, self);
    }
    self->program = !slurm ? "mpirun" : getenv("SLURM_JOB_ID") ? "srun" : "salloc";
    shell_script script;
    COVEY_TRY(script_open(&script));
    fputs(ORPHAN_BEGIN, script.file);
    covey_status status = (slurm ? put_slurm : put_mpirun)(&script, self->options, start);
    fputs(ORPHAN_END, script.file);
    return spawn_script(&script, NULL, status, self);
}

static void input_close(starter *self)
{
    if (self->pid && self->input >= 0)
        close(self->input);
    self->input = -1;
}

bool starter_reap(starter *self, char ending[STARTER_ENDING_BYTES])
{
    int wait_status;
    if (!self->pid || waitpid(self->pid, &wait_status, WNOHANG) != self->pid)
        return false;
    input_close(self);
    self->pid = 0;
    reader_drain(&self->errors);
    reader_drain(&self->output);
    char text[ENDING_BYTES];
    snprintf(ending, STARTER_ENDING_BYTES, "%s %s%s%s", self->program,
             ending_text(wait_status, text), *self->hang_up ? ": " : "", self->hang_up);
    return true;
}

/* srun and mpirun end by themselves when all is well, and complain if they are hurried. */
void starter_end(starter *self, bool overdue)
{
    if (overdue || self->host)
        input_close(self);
    if (overdue && self->pid && (self->dismissed || self->host))
        kill(-self->pid, SIGKILL);
    self->dismissed |= overdue;
}

void starter_close(starter *self)
{
    input_close(self);
    reader_close(&self->output);
    reader_close(&self->errors);
}
