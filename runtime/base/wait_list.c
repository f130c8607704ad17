#include "base/wait_list.h"

void wait_list_add(list_node *waiters, small_lock *lock, wait_entry *entry)
{
    lock_take(lock);
    list_append(waiters, &entry->node);
    lock_drop(lock);
    wait_list_wake(waiters, lock);
}

void wait_list_wake(list_node *waiters, small_lock *lock)
{
    list_node ready;
    list_init(&ready);
    lock_take(lock);
    LIST_FOR_EACH (node, waiters) {
        wait_entry *entry = CONTAINER_OF(node, wait_entry, node);
        if (entry->is_ready(entry)) {
            list_remove(node);
            list_append(&ready, node);
        }
    }
    lock_drop(lock);
    LIST_FOR_EACH (node, &ready) {
        wait_entry *entry = CONTAINER_OF(node, wait_entry, node);
        entry->wake(entry);
    }
}
