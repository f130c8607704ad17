#include "launcher/launch/allocation.h"

#include "base/status.h"
#include "launcher/support/child.h"
#include "launcher/support/hostlist.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* What follows `key`, if the line begins with it after its indent. */
static char *line_value(char *line, const char *key)
{
    line += strspn(line, " ");
    return strncmp(line, key, strlen(key)) == 0 ? line + strlen(key) : NULL;
}

/* Reads such as "gpu:a100:2(IDX:0,2),gpu:h100:1(IDX:3),bandwidth(CNT:100)". */
static void gres_parse(const char *text, allocated_node *node)
{
    for (int length; (length = (int)strcspn(text, "(, \n")); text += *text == ',') {
        const char *name = text, *last = memrchr(name, ':', (size_t)length);
        const char *count = last ? last + 1 : "";
        text += length;
        if (strncmp(text, "(CNT:", 5) == 0)
            count = text + 5;
        if (*text == '(')
            text += strcspn(text, ")") + (strchr(text, ')') != NULL);

        int name_length = (int)strcspn(name, ":(, \n");
        int count_length = (int)strspn(count, "0123456789KMGTP");
        size_t used = strlen(node->other_gres);
        if (name_length == 3 && strncmp(name, "gpu", 3) == 0)
            node->gpus += strtoul(count, NULL, 10);
        else if (count_length && *count != '0')
            snprintf(node->other_gres + used, sizeof node->other_gres - used, "%s%.*s:%.*s",
                     used ? "," : "", name_length, name, count_length, count);
    }
}

/* `text` is such as "node[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:4(IDX:0-3)". */
static covey_status nodes_add(char *text, int component, allocation *nodes)
{
    allocated_node node = {.component = component};
    const char *gres = strstr(text, " GRES=");
    if (gres)
        gres_parse(gres + strlen(" GRES="), &node);
    text[strcspn(text, " ")] = '\0';
    host_list names = {0};
    covey_status status = host_list_add(&names, text);
    for (size_t i = 0; status == COVEY_OK && i < names.listed.count; i++) {
        snprintf(node.name, sizeof node.name, "%s", names.listed.items[i].name);
        status = ARRAY_ADD(nodes, node);
    }
    host_list_clear(&names);
    return status;
}

covey_status allocation_parse(FILE *output, unsigned long job, allocation *nodes)
{
    char *line = NULL, *value;
    size_t capacity = 0;
    bool ours = false;
    int component = NOT_HETEROGENEOUS;
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && getline(&line, &capacity, output) >= 0) {
        if ((value = line_value(line, "JobId="))) {
            const char *offset = strstr(line, " HetJobOffset=");
            const char *leader = strstr(line, " HetJobId=");
            bool is_part = offset && leader && strtoul(strchr(leader, '=') + 1, NULL, 10) == job;
            ours = is_part || strtoul(value, NULL, 10) == job;
            component =
                is_part ? (int)strtol(strchr(offset, '=') + 1, NULL, 10) : NOT_HETEROGENEOUS;
        } else if (ours && (value = line_value(line, "Nodes=")) && strstr(value, " CPU_IDs=")) {
            status = nodes_add(value, component, nodes);
        }
    }
    free(line);
    return status;
}

covey_status allocation_query(allocation *nodes)
{
    char *job = getenv("SLURM_JOB_ID");
    int ends[2];
    if (!job)
        return fail(COVEY_INVALID, "this is not inside a Slurm allocation");
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(errno, "cannot make a pipe");
    FILE *output = fdopen(ends[0], "r");
    child_options child = {.argv = (char *[]){"scontrol", "--details", "show", "job", job, NULL},
                           .fds = {[STDOUT_FILENO] = ends[1]},
                           .death_signal = SIGKILL};
    pid_t pid = 0;
    covey_status status = output ? child_spawn(&child, &pid) : fail_no_memory();
    close(ends[1]);
    if (status == COVEY_OK)
        status = allocation_parse(output, strtoul(job, NULL, 10), nodes);
    if (output)
        fclose(output);
    else
        close(ends[0]);
    if (pid)
        waitpid(pid, NULL, 0);
    if (status == COVEY_OK && !nodes->count)
        status = fail(COVEY_NOT_FOUND, "scontrol lists no nodes for job %s", job);
    if (status != COVEY_OK)
        return fail(status, "%s; to stay on this machine, give --hosts localhost", covey_error());
    return COVEY_OK;
}
