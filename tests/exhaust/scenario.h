/* A scenario uses the public API as a careful program would: it stops at the first error. */
#pragma once

#include "tests/exhaust/fault.h"

#include <covey/covey.h>

/* An operation that takes this long has been forgotten, which is a finding. */
#define PATIENCE COVEY_SECONDS(25)

enum {
    FIRST,
    SECOND,
};

typedef struct {
    const char *name;
    const char *parties[2];
    bool second_is_proc;
    covey_status (*prepare)(void); /* runs before the shortage; may be NULL */
    covey_status (*attempt)(void); /* runs under it, and again once it is over */
    const char *planted;           /* part of the finding that its own fault must bring, or NULL */
} scenario;

/* Each list ends with a scenario that has no name. */
extern const scenario actor_scenarios[], job_scenarios[], transport_scenarios[], tensor_scenarios[],
    doctor_scenarios[], planted_scenarios[];

/* Runs it in this process, as the ledger says. Returns if there is no finding. */
void scenario_run(const scenario *what);

/* The main function of a run's procs. */
int proc_main(int argc, char **argv);

/* Returns from the scenario if `expression` fails. */
#define STEP(expression) STEP_NAMED(#expression, expression)
#define STEP_NAMED(name, expression) COVEY_TRY(step_end((step_begin(name), (expression))))
void step_begin(const char *text);
covey_status step_end(covey_status status);

/* Waits for a future, which is released with the rest of the attempt. */
#define AWAIT(future, expression)                                                                  \
    STEP_NAMED(#expression, covey_wait(future = holding(future_release, (expression))))

#define EXPECT(condition) ((condition) ? (void)0 : finding(NULL, "false: %s", #condition))

/*
 * Calls `release` after the attempt, or after the run if this is its preparation: newest first, as
 * the present party, and while the shortage lasts. Returns `object`.
 */
void *holding(void (*release)(void *), void *object);

/* The scenario gives the object up itself. Returns it. */
void *taking(void *object);

void future_release(void *future);

/* A file of that name in the run's directory, which must be empty in the end. Static text. */
const char *scratch_path(const char *name);

/* ---- What scenarios share ---- */

/* For the rest of the run. */
void variable_set(const char *name, const char *value);

/* Each is held. A joined runtime shares its secret with the run's others. */
covey_status runtime_make(covey_ctx **made);
covey_status runtime_make_joined(covey_ctx **made);
covey_status transport_make(const char *backend, covey_transport **transport);

/* Doubles the integers of a `covey.Values`, and adds its rank. */
extern const covey_actor_type doubler;

/* Joins a group of two, and uses it. Answers whether that worked. */
extern const covey_actor_type grouper;

/* A `covey.Values` with one integer. */
#define VALUE(number)                                                                              \
    (&(Covey__Values){PROTOBUF_C_MESSAGE_INIT(&covey__values__descriptor), .n_integers = 1,        \
                      .integers = (int64_t[]){number}}                                             \
          .base)

/* The same with zeros after it, too many for one frame of a link. Static. */
const ProtobufCMessage *large_value(int64_t first);

/* Reply `index` of the future is such a message. */
covey_status reply_check(covey_future *future, size_t index, int64_t expected);
