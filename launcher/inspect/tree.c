/* The tree of hosts, procs and actors that `ps` and `top` show. */
#include "base/clock.h"
#include "base/text.h"
#include "launcher/inspect/view.h"
#include "launcher/support/cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#define NAME_COLUMNS 24
#define CELL_BYTES 512
#define FEW_IDLE_ACTORS 8
#define FEW_ITEMS 4
#define LONG_HANDLER COVEY_SECONDS(10)

typedef struct {
    FILE *out;
    const survey *taken;
    const tree_options *options;
} printer;

typedef struct {
    int depth;
    colour colour;
    char name[CELL_BYTES], pid[FIGURE_BYTES], mailbox[FIGURE_BYTES], detail[CELL_BYTES];
    const char *state;
} row;

__attribute__((format(printf, 2, 3))) static void cell_add(char cell[CELL_BYTES],
                                                           const char *format, ...)
{
    size_t used = strlen(cell);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cell + used, CELL_BYTES - used, format, arguments);
    va_end(arguments);
}

/* Makes it one safe line, and cuts it between characters. */
static void line_print(const printer *to, colour which, const char *text)
{
    char safe[4 * CELL_BYTES];
    text_printable(text, strlen(text), safe, sizeof safe);
    size_t length = 0, columns = 0;
    for (; safe[length]; length++) {
        columns += (safe[length] & 0xc0) != 0x80;
        if (to->options->width && columns > to->options->width)
            break;
        if (safe[length] == '\n' || safe[length] == '\t')
            safe[length] = ' ';
    }
    while (length && safe[length - 1] == ' ')
        length--;
    FILE *terminal = to->options->terminal;
    fprintf(to->out, "%s%.*s%s\n", which == PLAIN ? "" : paint(terminal, which), (int)length, safe,
            which == PLAIN ? "" : paint(terminal, PLAIN));
}

static void row_print(const printer *to, const row *line)
{
    char text[3 * CELL_BYTES];
    snprintf(text, sizeof text, "%*s%-*s %7s %-8s %7s  %s", 2 * line->depth, "",
             NAME_COLUMNS - 2 * line->depth, line->name, line->pid, line->state ? line->state : "",
             line->mailbox, line->detail);
    line_print(to, line->colour, text);
}

static void more_print(const printer *to, int depth, uint64_t count, const char *what)
{
    row line = {.depth = depth, .colour = DIM};
    cell_add(line.name, "and %" PRIu64 " more %s", count, what);
    if (count)
        row_print(to, &line);
}

static void call_describe(const printer *to, const Wire__Snapshot__Call *call, row *line)
{
    char age[FIGURE_BYTES], where[PROCESS_NAME_BYTES];
    const surveyed *callee = map_get(&to->taken->by_process, call->callee_process);
    const Wire__Snapshot__Actor *actor = actor_find(callee, call->callee);
    cell_add(line->detail, "%s for ", duration_text(call->age, age));
    cell_add(line->detail, "%s%s%s", actor ? actor->type : "", actor ? " in " : "",
             process_name(callee, where));
    if (call->ranks_awaited > 1)
        cell_add(line->detail, " and %u more", call->ranks_awaited - 1);
    if (*call->type)
        cell_add(line->detail, " (%s)", call->type);
}

static void actor_print(const printer *to, const Wire__Snapshot *snapshot,
                        const Wire__Snapshot__Actor *actor, int depth)
{
    row line = {.depth = depth, .state = actor_state(snapshot, actor)};
    char age[FIGURE_BYTES];
    cell_add(line.name, "%s", actor->type);
    if (actor->mailbox_bytes)
        bytes_text((double)actor->mailbox_bytes, line.mailbox);
    if (*actor->handler) {
        cell_add(line.detail, "%s for %s", actor->handler, duration_text(actor->handler_age, age));
        line.colour = actor->handler_age >= LONG_HANDLER ? YELLOW : GREEN;
    }
    size_t calls = 0;
    for (size_t i = 0; i < snapshot->n_calls; i++) {
        if (snapshot->calls[i]->caller != actor->id || (++calls > FEW_ITEMS && !to->options->all))
            continue;
        if (*line.detail) {
            row_print(to, &line);
            line = (row){.depth = depth, .state = "waiting"};
        }
        call_describe(to, snapshot->calls[i], &line);
    }
    row_print(to, &line);
    if (calls > FEW_ITEMS && !to->options->all)
        more_print(to, depth + 1, calls - FEW_ITEMS, "calls");
}

/* A root with nothing to do is only its process, which has a line already. */
static void actors_print(const printer *to, const Wire__Snapshot *snapshot, int depth)
{
    uint64_t idle = 0, passed = 0;
    for (size_t i = 0; i < snapshot->n_actors; i++) {
        const Wire__Snapshot__Actor *actor = snapshot->actors[i];
        bool is_idle = strcmp(actor_state(snapshot, actor), "idle") == 0;
        if (is_idle && !actor->owner)
            continue;
        if (is_idle && ++idle > FEW_IDLE_ACTORS && !to->options->all)
            passed++;
        else
            actor_print(to, snapshot, actor, depth);
    }
    more_print(to, depth, snapshot->actor_count - snapshot->n_actors + passed, "actors");
}

static char *rate_text(uint64_t bytes, covey_duration time, char text[FIGURE_BYTES])
{
    return bytes_text(time > 0 ? (double)bytes / clock_seconds(time) : 0, text);
}

static void transfers_print(const printer *to, const Wire__Snapshot *snapshot, int depth)
{
    size_t shown =
        to->options->all || snapshot->n_transfers < FEW_ITEMS ? snapshot->n_transfers : FEW_ITEMS;
    for (size_t i = 0; i < shown; i++) {
        const Wire__Snapshot__Transfer *transfer = snapshot->transfers[i];
        char peer[PROCESS_NAME_BYTES], figures[4][FIGURE_BYTES];
        row line = {.depth = depth, .colour = GREEN, .state = "transfer"};
        cell_add(line.name, "%s %s %s", transfer->operation,
                 strcmp(transfer->operation, "read") == 0 ? "from" : "to",
                 process_name(map_get(&to->taken->by_transport, transfer->peer), peer));
        cell_add(line.detail, "%s%s%s/s, %s of %s, %s, %s", transfer->backend,
                 *transfer->backend ? ": " : "",
                 rate_text(transfer->bytes_done, transfer->age, figures[0]),
                 bytes_text((double)transfer->bytes_done, figures[1]),
                 bytes_text((double)transfer->bytes, figures[2]), transfer->state,
                 duration_text(transfer->age, figures[3]));
        row_print(to, &line);
    }
    more_print(to, depth, snapshot->transfer_count - shown, "transfers");
}

static uint64_t moved_by(const Wire__Snapshot *snapshot, const Wire__Snapshot__Link *like)
{
    for (size_t i = 0; i < snapshot->n_links; i++) {
        const Wire__Snapshot__Link *link = snapshot->links[i];
        if (link->peer == like->peer && strcmp(link->backend, like->backend) == 0)
            return link->bytes_written + link->bytes_read;
    }
    return 0;
}

static void links_print(const printer *to, const Wire__Snapshot *snapshot,
                        const Wire__Snapshot *earlier, int depth)
{
    size_t used = 0;
    for (size_t i = 0; i < snapshot->n_links; i++) {
        const Wire__Snapshot__Link *link = snapshot->links[i];
        uint64_t moved = link->bytes_written + link->bytes_read;
        if (!moved || (++used > FEW_ITEMS && !to->options->all))
            continue;
        char peer[PROCESS_NAME_BYTES], figure[FIGURE_BYTES];
        row line = {.depth = depth, .state = "link"};
        cell_add(line.name, "to %s",
                 process_name(map_get(&to->taken->by_transport, link->peer), peer));
        cell_add(line.detail, "%s:", link->backend);
        if (link->bytes_written)
            cell_add(line.detail, " %s written%s", bytes_text((double)link->bytes_written, figure),
                     link->bytes_read ? "," : "");
        if (link->bytes_read)
            cell_add(line.detail, " %s read", bytes_text((double)link->bytes_read, figure));
        uint64_t before = earlier ? moved_by(earlier, link) : moved;
        if (moved > before)
            cell_add(line.detail, ", %s/s",
                     rate_text(moved - before, snapshot->age - earlier->age, figure));
        row_print(to, &line);
    }
    if (used > FEW_ITEMS && !to->options->all)
        more_print(to, depth, used - FEW_ITEMS, "links");
}

static void usage_describe(const Wire__Snapshot *snapshot, const Wire__Snapshot *earlier, row *line)
{
    char figure[FIGURE_BYTES];
    if (earlier && snapshot->age > earlier->age)
        cell_add(line->detail, "%.0f%% CPU",
                 100.0 * (double)(snapshot->cpu_time - earlier->cpu_time) /
                     (double)(snapshot->age - earlier->age));
    else
        cell_add(line->detail, "%s CPU", duration_text(snapshot->cpu_time, figure));
    cell_add(line->detail, ", %s resident", bytes_text((double)snapshot->resident_bytes, figure));
    if (snapshot->buffer_count)
        cell_add(line->detail, ", %s registered",
                 bytes_text((double)snapshot->buffer_bytes, figure));
}

static void process_print(const printer *to, const surveyed *process, int depth)
{
    const Wire__Snapshot *snapshot = process->snapshot;
    row line = {.depth = depth,
                .colour = process->role == WIRE__SNAPSHOT__ROLE__PROC ? PLAIN : BOLD};
    process_name(process, line.name);
    if (process->listed && process->listed->pid)
        snprintf(line.pid, sizeof line.pid, "%u", process->listed->pid);
    if (!snapshot) {
        line.colour = process->silence ? RED : PLAIN;
        line.state = process->silence ? "silent" : "command";
        const char *program = process->listed ? process->listed->program : "";
        cell_add(line.detail, "%s", process->silence ? process->silence : program);
        row_print(to, &line);
        return;
    }
    const surveyed *before = to->options->earlier
                                 ? map_get(&to->options->earlier->by_process, process->root.process)
                                 : NULL;
    const Wire__Snapshot *earlier = before ? before->snapshot : NULL;
    if (process->role != WIRE__SNAPSHOT__ROLE__PROC)
        cell_add(line.name, " (%s)", snapshot->host);
    snprintf(line.pid, sizeof line.pid, "%u", snapshot->pid);
    usage_describe(snapshot, earlier, &line);
    row_print(to, &line);
    actors_print(to, snapshot, depth + 1);
    transfers_print(to, snapshot, depth + 1);
    links_print(to, snapshot, earlier, depth + 1);
    for (const surveyed *below = process->first_below; below; below = below->next_beside)
        process_print(to, below, depth + (below->role == WIRE__SNAPSHOT__ROLE__PROC));
}

void tree_print(FILE *out, const survey *taken, const tree_options *options)
{
    printer to = {out, taken, options};
    uint64_t hosts = 0, procs = 0, running = 0, silent = 0;
    SURVEY_FOR_EACH (process, taken) {
        hosts += process->role == WIRE__SNAPSHOT__ROLE__AGENT;
        procs += process->role == WIRE__SNAPSHOT__ROLE__PROC;
        running += process->snapshot ? process->snapshot->running_count : 0;
        silent += process->silence != NULL;
    }
    char title[CELL_BYTES] = "", age[FIGURE_BYTES];
    covey_duration up = taken->controller->snapshot
                            ? taken->controller->snapshot->age
                            : COVEY_SECONDS(time(NULL) - taken->job.started);
    cell_add(title,
             "job %d  %s  up %s  hosts %" PRIu64 "  procs %" PRIu64 "  handlers running %" PRIu64,
             taken->job.pid, taken->job.program, duration_text(up, age), hosts ? hosts : 1, procs,
             running);
    if (silent)
        cell_add(title, "  silent %" PRIu64, silent);
    line_print(&to, BOLD, title);
    row_print(&to, &(row){0, DIM, "NAME", "PID", "MAILBOX", "DETAIL", "STATE"});
    process_print(&to, taken->controller, 0);
}
