#include "tests/actor/rig.h"

#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>

covey_runtime *runtime;
covey_ctx *root;

static struct {
    covey_failure failure;
    char name[256], cause[4096], tail[4096];
} heard[128];
static _Atomic size_t heard_count;
static size_t taken_count;

static const char *text_keep(char *to, size_t size, const char *text)
{
    (void)snprintf(to, size, "%s", text);
    return to;
}

static covey_status on_failure(covey_ctx *ctx, void *arg, const covey_failure *failure)
{
    (void)ctx, (void)arg;
    size_t at = heard_count;
    if (at == sizeof heard / sizeof *heard)
        return COVEY_LIMIT;
    heard[at].failure = *failure;
    heard[at].failure.name = text_keep(heard[at].name, sizeof heard->name, failure->name);
    heard[at].failure.cause = text_keep(heard[at].cause, sizeof heard->cause, failure->cause);
    heard[at].failure.stderr_tail =
        text_keep(heard[at].tail, sizeof heard->tail, failure->stderr_tail);
    heard_count++;
    return COVEY_OK;
}

void rig_start(void)
{
    assert_ok(covey_runtime_create(COVEY_OPTIONS(covey_runtime_options, .workers = 2), &runtime));
    root = covey_runtime_root(runtime);
    assert_ok(covey_supervise(root, on_failure, NULL));
}

void rig_finish(void)
{
    covey_runtime_destroy(runtime);
    runtime = NULL;
    root = NULL;
    if (heard_count > taken_count)
        test_fail(__FILE__, __LINE__, "%s failed: %s\n%s", heard[taken_count].name,
                  heard[taken_count].cause, heard[taken_count].tail);
}

const covey_failure *rig_failure(void)
{
    assert_eventually(heard_count > taken_count);
    return &heard[taken_count++].failure;
}

int64_t number_of(covey_future *call)
{
    assert_ok(covey_wait(call));
    const Number *number = COVEY_REPLY(call, 0, Number, number);
    assert_true(number);
    int64_t value = number->value;
    covey_future_release(call);
    return value;
}

int64_t value_of(covey_future *call, size_t at)
{
    assert_ok(covey_wait(call));
    const Covey__Values *values = COVEY_REPLY(call, 0, Covey__Values, covey__values);
    assert_true(values && at < values->n_integers);
    int64_t value = values->integers[at];
    covey_future_release(call);
    return value;
}

covey_future *call_when_room(covey_ref to, const ProtobufCMessage *message)
{
    covey_future *call;
    while (covey_wait_for(call = CALL(to, message), 0) == COVEY_FULL) {
        covey_future_release(call);
        assert_ok(covey_finish(covey_room(root, to)));
    }
    return call;
}

const char *gate_create(void)
{
    return test_format("%s/gate", test_directory());
}

void gate_await(const char *gate, size_t blocked)
{
    const char *entered = test_format("%s.in", gate);
    struct stat file;
    assert_eventually(stat(entered, &file) == 0 && (size_t)file.st_size >= blocked);
}

void gate_open(const char *gate)
{
    test_write_file(gate, "", 0);
}
