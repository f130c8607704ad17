#include "base/heap.h"

#include <stddef.h>

static heap_node *meld(heap_node *first, heap_node *second)
{
    if (!first || !second)
        return first ? first : second;
    heap_node *parent = second->key < first->key ? second : first;
    heap_node *child = parent == first ? second : first;
    child->previous = parent;
    child->sibling = parent->child;
    if (child->sibling)
        child->sibling->previous = child;
    parent->child = child;
    return parent;
}

static heap_node *detach_first(heap_node **siblings)
{
    heap_node *first = *siblings;
    if (first) {
        *siblings = first->sibling;
        first->sibling = first->previous = NULL;
    }
    return first;
}

/* Pairs from the left, then melds from the right: the order that makes removal O(log n). */
static heap_node *meld_all(heap_node *siblings)
{
    heap_node *pairs = NULL;
    while (siblings) {
        heap_node *first = detach_first(&siblings);
        heap_node *pair = meld(first, detach_first(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    heap_node *top = NULL;
    while (pairs)
        top = meld(top, detach_first(&pairs));
    return top;
}

void heap_add(heap_node **top, heap_node *node)
{
    node->child = node->sibling = node->previous = NULL;
    *top = meld(*top, node);
}

bool heap_remove(heap_node **top, heap_node *node)
{
    if (node == *top) {
        *top = NULL;
    } else if (node->previous) {
        heap_node *previous = node->previous;
        *(previous->child == node ? &previous->child : &previous->sibling) = node->sibling;
        if (node->sibling)
            node->sibling->previous = previous;
    } else {
        return false;
    }
    *top = meld(*top, meld_all(node->child));
    node->child = node->sibling = node->previous = NULL;
    return true;
}
