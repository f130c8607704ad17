/* Asking for a mesh of procs or of actors. */
#include "actors/mesh/spawn.h"

#include "actors/agent/environment.h"
#include "actors/agent/program.h"
#include "actors/agent/wrapper.h"
#include "actors/mesh/supervisor.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_BACKOFF COVEY_MILLISECONDS(100)

/* glibc gives constructors main's arguments, before the program can reorder or overwrite them. */
static char **own_arguments; /* with the program's full path in place of the first */
static size_t own_argument_count;

__attribute__((constructor)) static void arguments_keep(int argc, char **argv)
{
    size_t count = argc > 0 && argv ? (size_t)argc : 0, bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += argv[i] ? strlen(argv[i]) + 1 : 1;
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    if (!count || length <= 0 ||
        !(own_arguments = malloc(count * sizeof(char *) + bytes + (size_t)length + 1)))
        return;
    program[length] = '\0';
    char *mark = strstr(program, " (deleted)"); /* the kernel's, once a rebuild has replaced it */
    if (mark && !mark[strlen(" (deleted)")])
        *mark = '\0';
    char *text = (char *)(own_arguments + count);
    for (size_t i = 0; i < count; i++)
        text = stpcpy(own_arguments[i] = text, argv[i] ? argv[i] : "") + 1;
    own_arguments[0] = memcpy(text, program, (size_t)length + 1);
    own_argument_count = count;
}

static size_t list_length(const char *const *list)
{
    size_t count = 0;
    while (list && list[count])
        count++;
    return count;
}

static covey_status mesh_begin(const covey_mesh *on, const view *shape, uint64_t id,
                               const char *name, const ProtobufCMessage *recipe,
                               const restart_policy *policy, covey_mesh **begun)
{
    member_group *group;
    covey_mesh *mesh;
    COVEY_TRY(members_on(on->group, &on->shape, view_size(shape) / view_size(&on->shape), id, name,
                         &group));
    covey_status status = mesh_create(on, group, shape, &mesh);
    members_release(group);
    COVEY_TRY(status);
    COVEY_TRY(supervisor_start(mesh, recipe, policy));
    if (begun)
        *begun = mesh;
    return COVEY_OK;
}

static covey_status procs_spawn(const covey_mesh *hosts, const view *shape,
                                const covey_procs_options *options, Wire__RankNumbers *numbers,
                                arena *memory, covey_procs **procs)
{
    Wire__StartProcs recipe = WIRE__START_PROCS__INIT;
    if (!options->command && !own_argument_count)
        return fail(COVEY_UNAVAILABLE,
                    "this program's own command is not known: give the procs one");
    recipe.command = options->command ? (char **)options->command : own_arguments;
    recipe.n_command = options->command ? list_length(options->command) : own_argument_count;
    if (!recipe.n_command || !*recipe.command[0])
        return fail(COVEY_INVALID, "the procs' command is empty");
    COVEY_TRY(environment_describe(options->env, memory, &recipe));
    COVEY_TRY(program_describe(hosts->group->job, !options->command, &recipe));
    recipe.count = view_size(shape);
    recipe.per_host = recipe.count / view_size(&hosts->shape);
    recipe.gpus = options->gpus;
    recipe.cpus = options->cpus;
    recipe.numa = options->numa;
    recipe.numbers = numbers;
    recipe.ordinal = atomic_fetch_add(&hosts->group->job->supervisors->proc_meshes, 1);
    COVEY_TRY(wrapper_describe(memory, &recipe));

    uint64_t id;
    COVEY_TRY(random_id(&id));
    const char *slash = strrchr(recipe.command[0], '/');
    return mesh_begin(hosts, shape, id, slash ? slash + 1 : recipe.command[0], &recipe.base,
                      &(restart_policy){0}, procs);
}

covey_status covey_procs_spawn(const covey_mesh *hosts, const char *per_host,
                               const covey_procs_options *options, covey_procs **procs)
{
    return procs_spawn_numbered(hosts, per_host, options, NULL, procs);
}

covey_status procs_spawn_numbered(const covey_mesh *hosts, const char *per_host,
                                  const covey_procs_options *given, Wire__RankNumbers *numbers,
                                  covey_procs **procs)
{
    covey_procs_options options;
    view shape;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(mesh_check(hosts, 1U << MEMBERS_HOSTS, "spawn procs on"));
    COVEY_TRY(view_make(&hosts->shape, per_host, &shape));
    if (view_size(&shape) / view_size(&hosts->shape) > PROCS_PER_HOST)
        return fail(COVEY_LIMIT, "a mesh may have %d procs on each host at most", PROCS_PER_HOST);
    arena memory = {0};
    covey_status status = procs_spawn(hosts, &shape, &options, numbers, &memory, procs);
    arena_clear(&memory);
    return status;
}

covey_status covey_mesh_spawn_named(const covey_procs *procs, const char *type,
                                    const covey_mesh_options *given, covey_mesh **mesh)
{
    covey_mesh_options options;
    view shape;
    uint64_t key;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(mesh_check(procs, 1U << MEMBERS_PROCS, "spawn actors on"));
    if (!type || !*type)
        return fail(COVEY_INVALID, "the actor type has no name");
    if (options.backoff < 0 || options.backoff > COVEY_SECONDS(86400))
        return fail(COVEY_INVALID, "the back-off must be between 0 and a day");
    COVEY_TRY(view_make(&procs->shape, NULL, &shape));
    if (options.restart_window < 0)
        return fail(COVEY_INVALID, "the restart window is negative");
    restart_policy policy = {.restarts = options.restarts,
                             .backoff = options.backoff ? options.backoff : DEFAULT_BACKOFF,
                             .window = options.restart_window,
                             .report = options.report_restarts};
    if (options.restart_group)
        COVEY_TRY(view_mask(&shape, options.restart_group, &policy.group));
    COVEY_TRY(random_id(&key));

    char *names[MESH_DIMENSIONS];
    for (size_t i = 0; i < MESH_DIMENSIONS; i++)
        names[i] = shape.names[i];
    Wire__SpawnActors recipe = WIRE__SPAWN_ACTORS__INIT;
    recipe.type = (char *)type;
    recipe.mailbox_bytes = options.mailbox_bytes;
    recipe.dimensions = names;
    recipe.sizes = shape.levels->sizes;
    recipe.n_dimensions = recipe.n_sizes = shape.levels->dims;
    Covey__Raw init = COVEY__RAW__INIT;
    message_view content = {0};
    if (options.init) {
        COVEY_TRY(
            message_view_of(options.init, procs->group->job->runtime->message_bytes, &content));
        COVEY_TRY(message_view_share(&content, &content));
        init.type = (char *)content.type;
        init.data = (ProtobufCBinaryData){content.length, (uint8_t *)content.data};
        recipe.init = &init;
    }
    covey_status status =
        mesh_begin(procs, &shape, (key | MESH_ACTOR_BIT) & -MESH_ACTOR_INCARNATIONS, type,
                   &recipe.base, &policy, mesh);
    blob_release(content.shared);
    return status;
}

covey_status covey_mesh_spawn(const covey_procs *procs, const covey_actor_type *type,
                              const covey_mesh_options *options, covey_mesh **mesh)
{
    COVEY_TRY(actor_type_check(type));
    return covey_mesh_spawn_named(procs, type->name, options, mesh);
}
