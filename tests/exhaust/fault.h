/*
 * Makes one resource run out, with no help from the library: this program defines malloc() and its
 * kin, so the allocations of libevent, Jansson and protobuf-c can be refused too.
 *
 * A run has two *parties*, such as a writer and an owner, of which one is the victim. A thread
 * belongs to the party of the thread that started it, so two transports or runtimes in one process
 * run short apart.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef enum {
    SHORT_OF_MEMORY,      /* request N for memory, a mapping or a thread is refused */
    SHORT_OF_SHARED,      /* request N to make, size or map a memfd is refused */
    SHORT_OF_DESCRIPTORS, /* the process has N - 1 left under its real limit */
    SHORT_OF_FILE_SIZE,   /* its real limit on a file, and so on a memfd, is 8^(N - 1) - 1 bytes */
} shortage;

#define MOST_FRAMES 14

typedef struct {
    int depth;
    void *frames[MOST_FRAMES];
} call_stack;

/* One run's plan and findings, in memory that the driver, the run and its procs share. */
typedef struct {
    shortage lacking;
    bool lasts; /* every request from N on is refused */
    int victim;
    unsigned nth;

    _Atomic bool armed;
    _Atomic bool reached; /* the shortage was felt */
    _Atomic unsigned requests;
    call_stack refused;

    char step[128];  /* what the scenario began last */
    char error[512]; /* what its latest failed step said */
    _Atomic bool has_finding;
    char finding[768];
    call_stack found_at;
} run_ledger;

extern run_ledger *ledger;
extern _Thread_local int party;

/* Records the run's first finding and ends this process. `where` may be NULL, for here. */
_Noreturn void finding(const call_stack *where, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Reports crashes as findings, and notes what this process holds. */
void process_watch(void);

/* It is a finding if the process holds more than it did then. */
void process_audit(void);

/* These apply and lift the real limits, which are for the whole process. */
void limits_impose(void);
void limits_lift(void);

/* Before process_watch(), and before any other use of OpenSSL. */
void openssl_start(bool for_proc);

/* ---- Between fault.c, heap.c and openssl.c ---- */

/* Counts a request, and says whether to refuse it. */
bool request_is_refused(shortage kind);

/* Takes no memory of its own account. */
void stack_capture(call_stack *stack, int most);

/* While set, this thread's allocations are the C library's own caches: never refused or audited. */
extern _Thread_local bool heap_exempt;

/* While set, this thread's allocations are audited, but never refused. */
extern _Thread_local bool heap_spared;

void heap_watch(void);
void heap_audit(void);
