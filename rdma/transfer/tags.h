/*
 * The notifications that have arrived: a queue for each tag, with its waits and its subscription.
 *
 * A wait that fails *abandons* its tag. The notes that it had claimed become *leftovers*, and so do
 * those that it was still *missing*, when they arrive. Leftovers make later waits fail until the
 * program keeps or discards them: otherwise a new wait would take an old write for its own.
 *
 * Leftovers hold no credit, even if kept, because nobody may ever claim them and their sender would
 * be blocked for good. Their memory is bounded in another way: when a transport has more than
 * COVEY_NOTIFICATIONS, the oldest abandoned tags are forgotten.
 */
#pragma once

#include "rdma/engine/transport.h"

/* The transport's state for notifications. */
typedef struct tag_table {
    id_map queues;          /* by tag */
    list_node abandoned;    /* queues, oldest first */
    size_t leftover_charge; /* the sum of their `charge` */
} tag_table;

typedef enum {
    NOTE_ORDINARY,
    NOTE_LEFTOVER,
    NOTE_KEPT, /* a leftover that waits may claim */
    NOTE_KINDS,
} note_kind;

typedef struct {
    covey_transport *transport;
    uint64_t tag;
    list_node notes;
    size_t counts[NOTE_KINDS]; /* of `notes` */
    size_t arriving;           /* notes that wait for their acknowledgement to be sent */
    list_node waits;
    list_node failed; /* waits whose claims the step is to put back */
    covey_subscription *subscription;
    size_t deliveries; /* due or running, also for subscriptions that have ended */
    step step;

    list_node abandoned; /* in the transport's, while `charge` is not 0 */
    size_t charge;       /* its leftovers, plus the entries of `missing` */
    id_map missing;      /* by writer or ANY_WRITER: how many notes failed waits never got */
    note_kind late_kind; /* what those become when they arrive */
} tag_queue;

typedef struct {
    list_node node;
    tag_queue *queue; /* not valid once a wait that claimed the note has succeeded */
    note_kind kind;
    uint64_t arrival;    /* rises along a queue */
    uint64_t connection; /* whose credit it holds; 0 once that is given back */
    covey_notification content;
} note;

#define ANY_WRITER ((covey_peer)0)

/* Schedules the queue's step, which frees it if it is then unused. */
covey_status queue_get(covey_transport *transport, uint64_t tag, tag_queue **found);

/* A note that is on no list yet. Its queue lasts until note_queue(), which cannot fail. */
covey_status note_create(covey_transport *transport, uint64_t connection,
                         const covey_notification *content, note **made);
void note_queue(note *arrived);

/* Takes a note off its queue. It still holds its credit. */
void note_remove(note *queued);
void note_return_credit(note *claimed);

/* Puts a note in `queue`, by order of arrival. The caller offers it to the waits. */
void note_put_back(tag_queue *queue, note *returned, note_kind kind);

/* Makes the tag the newest abandoned one. */
void queue_abandon(tag_queue *queue);

/* Records that a failed wait never got `count` notes from `writer`. */
void queue_add_missing(tag_queue *queue, covey_peer writer, size_t count);

/* Takes up to `count` off what is missing from `writer`, and returns how many it took. */
size_t queue_take_missing(tag_queue *queue, covey_peer writer, size_t count);

/* Lets waits claim the tag's leftovers, present and future. */
void queue_keep(tag_queue *queue);

/* Frees what is unclaimed, and the subscriptions. */
void tags_clear(covey_transport *transport);

/* ---- write_wait.c ---- */

/* Lets the first open wait that wants the queued note claim it. False if none does. */
bool waits_offer(note *offered);

/* Ends the waits in `queue->failed`. */
void waits_give_up(tag_queue *queue);

/* ---- subscription.c ---- */

/* Has the first note delivered, unless the subscription is busy or paused. */
void subscription_wake(covey_subscription *subscription);
