/* The words of shared memory that a loop polls while it is awake. */
#include "base/loop_owner.h"

#define PREFETCHED_LINES 3

void loop_poll_start(event_loop *loop, loop_poll *poll)
{
    assert_on_loop(loop);
    poll->active = true;
    if (poll->node.next)
        return;
    list_append(&loop->polls, &poll->node);
    atomic_store_explicit(poll->wants_bell, 0, memory_order_relaxed);
}

void loop_poll_stop(event_loop *loop, loop_poll *poll)
{
    if (!poll->node.next)
        return;
    assert_on_loop(loop);
    if (loop->next_poll == &poll->node)
        loop->next_poll = poll->node.next;
    list_remove(&poll->node);
    poll->node.next = NULL;
}

bool loop_polls_run(event_loop *loop)
{
    bool ran = false;
    for (list_node *node = loop->polls.next; node != &loop->polls; node = loop->next_poll) {
        loop_poll *poll = CONTAINER_OF(node, loop_poll, node);
        loop->next_poll = node->next;
        for (size_t line = 0; poll->expected && line < PREFETCHED_LINES; line++)
            __builtin_prefetch(poll->expected + line * CACHE_LINE);
        if (atomic_load_explicit(poll->word, memory_order_relaxed) != poll->seen) {
            ran = poll->active = true;
            poll->changed(poll);
        }
    }
    return ran;
}

/*
 * This stores `wants_bell` and then loads `word`; the other process stores `word` and then loads
 * `wants_bell`. So either the change is seen here, or the bell is rung. Without the second look, a
 * change made just before the flag was set would wake nobody.
 */
static void poll_rest(event_loop *loop, loop_poll *poll)
{
    atomic_store(poll->wants_bell, 1);
    if (atomic_load(poll->word) == poll->seen)
        loop_poll_stop(loop, poll);
    else
        atomic_store_explicit(poll->wants_bell, 0, memory_order_relaxed);
}

bool loop_polls_rest(event_loop *loop, bool active_too)
{
    LIST_FOR_EACH (node, &loop->polls) {
        loop_poll *poll = CONTAINER_OF(node, loop_poll, node);
        bool rests = active_too || !poll->active;
        poll->active = false;
        if (rests && atomic_load_explicit(poll->word, memory_order_relaxed) == poll->seen)
            poll_rest(loop, poll);
    }
    return list_empty(&loop->polls);
}
