/*
 * A thread's alternate signal stack, on which a handler can still run when the thread has
 * overflowed its own. It is a local variable of the thread's first function, so it needs no
 * allocation, and its pages are touched only by a signal.
 */
#pragma once

#include <signal.h>
#include <stdbool.h>

typedef struct {
    char bytes[64 << 10];
    bool in_use;
} signal_stack;

/* Leaves in place a stack that the thread already has, such as a sanitizer's. */
static inline void signal_stack_enter(signal_stack *stack)
{
    stack_t before, own = {.ss_sp = stack->bytes, .ss_size = sizeof stack->bytes};
    stack->in_use = sigaltstack(NULL, &before) == 0 && (before.ss_flags & SS_DISABLE) &&
                    sigaltstack(&own, NULL) == 0;
}

static inline void signal_stack_leave(signal_stack *stack)
{
    if (stack->in_use)
        (void)sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
}

/* Gives this thread one until the end of the block. */
#define WITH_SIGNAL_STACK()                                                                        \
    __attribute__((cleanup(signal_stack_leave))) signal_stack own_signal_stack;                    \
    signal_stack_enter(&own_signal_stack)
