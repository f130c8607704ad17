/* Waiters, each for its own condition on some state. The list shares the lock of that state. */
#pragma once

#include "base/list.h"
#include "base/thread.h"

typedef struct wait_entry {
    list_node node;
    bool (*is_ready)(struct wait_entry *entry); /* runs under the lock */
    void (*wake)(struct wait_entry *entry);     /* runs once, without it, and may free the entry */
} wait_entry;

/* Adds the entry, then wakes all that are ready, which may include it. Takes the lock. */
void wait_list_add(list_node *waiters, small_lock *lock, wait_entry *entry);

/* Wakes those that are ready, oldest first. Call it after the state changes. Takes the lock. */
void wait_list_wake(list_node *waiters, small_lock *lock);
