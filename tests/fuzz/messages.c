/*
 * Protobuf messages, and the readers of those that no other target's connection carries. Steps:
 *   a to z MESSAGE   decoded as one of `types`
 *   T MESSAGE        a bootstrap
 *   J MESSAGE        a job's record
 *   N MESSAGE        a snapshot, which is printed
 *   V MESSAGE        a covey.Values, folded into the earlier ones
 *   G, O, K MESSAGE  the greeting, a lane's offer and the keys of `verbs`
 *   H LENGTH FILE KEYS   the keys of `shm` for a buffer of that length, with a memfd of that size
 *   U LENGTH FILE KEYS   the same for `cuda`, on a GPU that this process does not have
 *   S BYTES          an agent's argument
 *   P BYTES          a packet from an agent
 */
#include "actor/values.h"
#include "actors/job/job.h"
#include "actors/shape/bootstrap.h"
#include "launcher/inspect/view.h"
#include "launcher/support/session.h"
#include "rdma/backends/cuda/mapping.h"
#include "rdma/backends/verbs/wire.h"
#include "rdma/engine/backend_support.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"
#include "wire/channel.pb-c.h"
#include "wire/cuda.pb-c.h"
#include "wire/group.pb-c.h"
#include "wire/transport.pb-c.h"
#include "wire/weights.pb-c.h"

#include <covey/tensors.pb-c.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const ProtobufCMessageDescriptor *const types[] = {
    &wire__cast__descriptor,          &wire__report__descriptor,
    &wire__mesh__descriptor,          &wire__transport_message__descriptor,
    &covey__write_to__descriptor,     &wire__trace_batch__descriptor,
    &wire__fetch_weights__descriptor, &wire__start_procs__descriptor,
    &wire__spawn_actors__descriptor,  &covey__undelivered__descriptor,
    &wire__findings__descriptor,      &wire__cuda_keys__descriptor,
    &wire__channel_offer__descriptor, &wire__group_members__descriptor,
    &wire__group_limit__descriptor,   &wire__testimony__descriptor,
};

static uint8_t *encode(const ProtobufCMessage *message, arena *memory, size_t *length)
{
    *length = protobuf_c_message_get_packed_size(message);
    uint8_t *bytes = arena_alloc(memory, *length + 1);
    expect(protobuf_c_message_pack(message, bytes) == *length);
    return bytes;
}

/* What decodes can be sent on, and then stays the same. */
static bool round_trip(const ProtobufCMessageDescriptor *type, const script *step, arena *memory)
{
    ProtobufCMessage *first, *second;
    size_t first_length, second_length;
    if (!taken(decode_message(type, step->bytes, step->length, memory, &first)))
        return false;
    const uint8_t *bytes = encode(first, memory, &first_length);
    expect_ok(decode_message(type, bytes, first_length, memory, &second));
    const uint8_t *again = encode(second, memory, &second_length);
    expect(first_length == second_length && memcmp(bytes, again, first_length) == 0);
    return true;
}

static bool bootstrap_read(const script *step, arena *memory)
{
    const Wire__Bootstrap *bootstrap;
    int fd;
    if (!taken(decode_message(&wire__bootstrap__descriptor, step->bytes, step->length, memory,
                              &bootstrap)))
        return false;
    expect_ok(bootstrap_write(bootstrap, &fd));
    static char variable[32];
    snprintf(variable, sizeof variable, "COVEY_TICKET_FD=%d", fd);
    putenv(variable);
    bool sound = taken(bootstrap_take(memory, &bootstrap));
    unsetenv("COVEY_TICKET_FD");
    expect(!sound || bootstrap->secret.len == SECRET_BYTES);
    return sound;
}

/* Nobody holds its lock, so it is no running job whatever it says. */
static bool record_read(const script *step)
{
    running_job *jobs;
    size_t count;
    const char *path = scratch_write("0-0.job", step->bytes, step->length);
    expect_ok(job_records_list(&jobs, &count));
    expect(count == 0);
    free(jobs);
    unlink(path);
    return true;
}

static bool snapshot_print(const script *step, arena *memory)
{
    surveyed process = {.label = ""};
    survey all = {.controller = &process};
    if (!taken(decode_message(&wire__snapshot__descriptor, step->bytes, step->length, memory,
                              &process.snapshot)))
        return false;
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    tree_print(out, &all, &(tree_options){.terminal = out, .width = 80});
    fclose(out);
    for (size_t i = 0; i < length; i++)
        expect((unsigned char)text[i] >= ' ' || text[i] == '\n');
    free(text);
    json_t *object = survey_json(&all);
    expect(object);
    json_decref(object);
    return true;
}

static bool verbs_read(const script *step)
{
    covey_parcel bytes = {.bytes = step->bytes, .length = step->length};
    if (step->command == 'G')
        return taken(greeting_read(&bytes, &(host_ports){0}));
    if (step->command == 'O')
        return taken(offer_read(&bytes, &(lane_offer){0}));
    remote_keys *keys = NULL;
    bool sound = taken(keys_read(&bytes, 2, 4096, &keys));
    free(keys);
    return sound;
}

static bool shm_import(const covey_handle *handle, const covey_parcel *keys)
{
    covey_pair pair = {.same_host = true};
    void *remote;
    if (!taken(shm_backend.keys_import(&pair, handle, keys, &remote)))
        return false;
    const volatile char *mapped = shm_backend.pointer(&pair, remote, COVEY_HOST);
    expect(mapped[0] == 0 && mapped[handle->bytes - 1] == 0);
    shm_backend.keys_release(&pair, remote);
    return true;
}

static bool cuda_import(const covey_handle *handle, const covey_parcel *keys)
{
    mapping_table table = {.lock = PTHREAD_MUTEX_INITIALIZER};
    covey_status status = mapping_import(&table, handle, keys, &(mapped_buffer){0});
    expect(!taken(status));
    return status != COVEY_CORRUPT;
}

static bool keys_import(const script *step)
{
    const size_t head = 2 * sizeof(uint64_t);
    covey_handle handle = {.bytes = script_number(step, 0), .device = COVEY_GPU(0)};
    uint64_t file_bytes = script_number(step, 1) % (1 << 20);
    if (step->length < head || !handle.bytes)
        return false;
    int fd = memfd_create("keys", MFD_CLOEXEC);
    expect(fd >= 0 && ftruncate(fd, (off_t)file_bytes) == 0);
    covey_parcel keys = {step->bytes + head, step->length - head, &fd,
                         file_bytes || step->command == 'H'};
    bool sound = step->command == 'H' ? shm_import(&handle, &keys) : cuda_import(&handle, &keys);
    close(fd);
    return sound;
}

static bool session_read(const script *step, arena *memory)
{
    int ends[2];
    expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    send(ends[1], step->bytes, step->length, MSG_DONTWAIT);
    close(ends[1]);
    conn_stream *stream;
    expect_ok(conn_stream_create(ends[0], &stream));
    Wire__AgentNews *news;
    covey_status status =
        packet_receive(stream, &wire__agent_news__descriptor, COVEY_FOREVER, memory, &news);
    conn_stream_close(stream);
    return taken(status);
}

static bool argument_read(const script *step, arena *memory)
{
    char *word = strndup((const char *)step->bytes, step->length);
    expect(word != NULL);
    Wire__AgentStart *start;
    covey_status status = agent_start_decode(word, memory, &start);
    free(word);
    return taken(status);
}

static bool step_run(const script *step, arena *memory, values_total *total)
{
    message_view values = {.type = "covey.Values", .data = step->bytes, .length = step->length};
    switch (step->command) {
    case 'T':
        return bootstrap_read(step, memory);
    case 'J':
        return record_read(step);
    case 'N':
        return snapshot_print(step, memory);
    case 'V':
        return taken(values_fold_view(total, COVEY_SUM + step->length % 3, &values));
    case 'G':
    case 'O':
    case 'K':
        return verbs_read(step);
    case 'H':
    case 'U':
        return keys_import(step);
    case 'S':
        return argument_read(step, memory);
    case 'P':
        return session_read(step, memory);
    default:
        return round_trip(types[(uint8_t)(step->command - 'a') % (sizeof types / sizeof *types)],
                          step, memory);
    }
}

bool fuzz_messages(const char *input, size_t size)
{
    values_total total = {0};
    bool sound = true;
    for (script step = script_open(input, size); script_next(&step);) {
        arena memory = {0};
        sound &= step_run(&step, &memory, &total);
        arena_clear(&memory);
    }
    values_clear(&total);
    return sound;
}
