#include "launcher/launch/script.h"

#include "base/status.h"
#include "launcher/support/cli.h"

#include <stdlib.h>
#include <string.h>

#define USER_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define SAY_FAILED "echo \"" FAILURE_ANNOUNCEMENT "$(uname -n)\""

covey_status script_open(shell_script *script)
{
    *script = (shell_script){0};
    script->file = open_memstream(&script->text, &script->size);
    return script->file ? COVEY_OK : fail_no_memory();
}

covey_status script_close(shell_script *script, covey_status status)
{
    bool whole = !ferror(script->file);
    if ((fclose(script->file) != 0 || !whole) && status == COVEY_OK)
        status = fail_no_memory();
    if (status != COVEY_OK)
        free(script->text);
    return status;
}

static void put_quoted(FILE *file, const char *word)
{
    fputc('\'', file);
    for (; *word; word++) {
        if (*word == '\'')
            fputs("'\\''", file);
        else
            fputc(*word, file);
    }
    fputc('\'', file);
}

void script_word(shell_script *script, const char *word)
{
    fputc(' ', script->file);
    put_quoted(script->file, word);
}

/* A leading ~/ or ~user/ stays outside the quotes, for the other host to expand. */
static void put_covey(FILE *file)
{
    const char *path = remote_path();
    size_t home = *path == '~' ? 1 + strspn(path + 1, USER_LETTERS) : 0;
    home = home && path[home] == '/' ? home + 1 : 0;
    fprintf(file, "%.*s", (int)home, path);
    put_quoted(file, path + home);
}

/*
 * Under srun the agent takes the shell's place, since Slurm may signal only the task's own process.
 * So the shell first tries the command, to name a host where it cannot run.
 *
 * mpirun may end every rank when one fails, so there the shell stays and exits with 0. It catches
 * the signals that are meant for the agent: ignoring them would be inherited.
 */
covey_status agent_command(const Wire__AgentStart *start, char **text)
{
    char *word;
    COVEY_TRY(agent_start_encode(start, &word));
    shell_script script;
    covey_status status = script_open(&script);
    if (status == COVEY_OK) {
        bool stays = start->origin == WIRE__AGENT_START__ORIGIN__MPI;
        if (start->origin == WIRE__AGENT_START__ORIGIN__SLURM) {
            put_covey(script.file);
            fputs(" --version >/dev/null || { " SAY_FAILED "; exit 0; }; ", script.file);
        }
        fputs(stays ? "trap : " JOB_SIGNALS "; " : "exec ", script.file);
        put_covey(script.file);
        fprintf(script.file, " internal agent %s%s", word, stays ? " || " SAY_FAILED : "");
        status = script_close(&script, COVEY_OK);
    }
    free(word);
    if (status == COVEY_OK)
        *text = script.text;
    return status;
}

covey_status script_task(shell_script *script, const Wire__AgentStart *start)
{
    char *command;
    COVEY_TRY(agent_command(start, &command));
    fputs(" /bin/sh -c", script->file);
    script_word(script, command);
    free(command);
    return COVEY_OK;
}
