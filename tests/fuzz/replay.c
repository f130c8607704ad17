/* Runs each target on its sound inputs (seeds/), and on those that once broke it (faults/). */
#include "conn/address.h"
#include "conn/dialer.h"
#include "tests/fuzz/target.h"
#include "tests/support/support.h"

#include <covey/covey.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

static size_t replay(fuzz_target *target, const char *pattern, bool must_be_sound)
{
    glob_t found = {0};
    glob(test_format("%s/%s/*", FUZZ_INPUTS, pattern), 0, NULL, &found);
    size_t count = found.gl_pathc, size;
    for (size_t i = 0; i < count; i++) {
        const char *input = test_read_file(found.gl_pathv[i], &size);
        cr_log_info("%s", found.gl_pathv[i]);
        bool sound = target(input, size);
        cr_assert(sound || !must_be_sound, "%s was refused: %s", found.gl_pathv[i], covey_error());
    }
    globfree(&found);
    return count;
}

#define REPLAY(name)                                                                               \
    Test(replay, name)                                                                             \
    {                                                                                              \
        fuzz_prepare(test_directory());                                                            \
        cr_assert_gt(replay(fuzz_##name, "seeds/" #name, true), 0);                                \
        replay(fuzz_##name, "faults/" #name, false);                                               \
    }

FUZZ_TARGETS(REPLAY)

Test(exits, let_no_name_dial_or_command_out)
{
    fuzz_prepare(test_directory());
    net_address address = address_loopback();
    int listening;
    assert_status(address_parse("localhost", 0, &(net_address){0}), COVEY_NOT_FOUND);
    assert_ok(listen_socket_open(&address, &listening));

    covey_runtime *runtime;
    assert_ok(covey_runtime_create(NULL, &runtime));
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    covey_ctx *root = covey_runtime_root(runtime);
    covey_ref listener = covey_self(root);
    listener.process++;
    listener.port = address.port;
    assert_fails(covey_finish(covey_monitor(root, listener)), COVEY_NOT_DELIVERED, "refused");
    cr_assert_eq(poll(&(struct pollfd){listening, POLLIN, 0}, 1, 0), 0);

    covey_procs *procs;
    assert_ok(covey_procs_spawn(covey_hosts(root), "n=1",
                                COVEY_OPTIONS(covey_procs_options, .command = ARGS("true")),
                                &procs));
    cr_assert_neq(covey_finish(covey_mesh_monitor(procs)), COVEY_OK);
    assert_contains(covey_error(), "not permitted");
    covey_runtime_destroy(runtime);
    close(listening);
}
