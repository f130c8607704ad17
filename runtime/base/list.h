/* An intrusive, circular, doubly linked list. The head is a node; a lone node points at itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove `node`, but no other. */
#define LIST_FOR_EACH(node, head)                                                                  \
    for (list_node * (node) = (head)->next, *node##_after = (node)->next; (node) != (head);        \
         (node) = node##_after, node##_after = (node)->next)

typedef struct list_node {
    struct list_node *next, *previous;
} list_node;

static inline void list_init(list_node *head)
{
    head->next = head->previous = head;
}

static inline bool list_empty(const list_node *head)
{
    return head->next == head;
}

static inline void list_append(list_node *head, list_node *node)
{
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

static inline void list_remove(list_node *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Removes and returns the first node, or NULL. */
static inline list_node *list_shift(list_node *head)
{
    list_node *first = head->next;
    if (first == head)
        return NULL;
    head->next = first->next;
    first->next->previous = head;
    list_init(first);
    return first;
}

/* Moves all of `from` to the end of `to`. */
static inline void list_splice(list_node *to, list_node *from)
{
    if (list_empty(from))
        return;
    from->next->previous = to->previous;
    to->previous->next = from->next;
    from->previous->next = to;
    to->previous = from->previous;
    list_init(from);
}
