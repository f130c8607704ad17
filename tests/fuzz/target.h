/*
 * A fuzz target gives one input to a part of Covey, and aborts if that part breaks a promise.
 * libFuzzer (scripts/fuzz) and the replay test run the same targets.
 */
#pragma once

#include <covey/transport.h>

/* Returns whether Covey took the input as sound. It leaves no thread, descriptor or memory. */
typedef bool fuzz_target(const char *input, size_t size);

#define FUZZ_TARGETS(EACH)                                                                         \
    EACH(checkpoints)                                                                              \
    EACH(control)                                                                                  \
    EACH(handles)                                                                                  \
    EACH(handshake)                                                                                \
    EACH(lanes)                                                                                    \
    EACH(links)                                                                                    \
    EACH(meshes)                                                                                   \
    EACH(messages)                                                                                 \
    EACH(patches)                                                                                  \
    EACH(reports)                                                                                  \
    EACH(rings)                                                                                    \
    EACH(rounds)                                                                                   \
    EACH(text)

#define FUZZ_DECLARE(name) fuzz_target fuzz_##name;
FUZZ_TARGETS(FUZZ_DECLARE)

/* Once, before any target. They write files in `directory`, and nowhere else. */
void fuzz_prepare(const char *directory);

/* Writes a file of that directory, and gives its path, which lasts until the next call. */
const char *scratch_write(const char *name, const void *bytes, size_t size);
const char *scratch_path(const char *name);

/* A tag that has a subscription or notifications there, or 0. */
uint64_t some_tag_of(covey_transport *transport);

_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

#define expect(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
#define expect_ok(expression) expect((expression) == COVEY_OK)

/* Whether it is COVEY_OK. Any other status must come with a message. */
bool taken(covey_status status);
