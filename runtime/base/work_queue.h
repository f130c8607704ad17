/* A queue of work whose threads start when first needed. With one thread, it keeps order. */
#pragma once

#include "base/list.h"
#include "base/thread.h"

#define WORK_MOST_THREADS 32

typedef struct work_item {
    list_node node;
    void (*run)(struct work_item *work);
} work_item;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    list_node items;
    const char *name;
    unsigned most, started, idle, waiting;
    bool stopping, runs_user_code;
    sigset_t signal_mask; /* if it runs user code */
    pthread_t threads[WORK_MOST_THREADS];
} work_queue;

void work_init(work_queue *queue, const char *name, unsigned most_threads);

/* For work that calls the program: one thread, with the signal mask that the caller has now. */
void work_init_for_callbacks(work_queue *queue, const char *name);

/* Starts the first thread, so that no later post can be left without one. */
covey_status work_ensure(work_queue *queue);

/* After work_ensure(). */
void work_post(work_queue *queue, work_item *work, void (*run)(work_item *work));

/* Takes back the first of the next few items that `wanted` accepts, for the caller to run. */
work_item *work_steal(work_queue *queue, bool (*wanted)(work_item *work, void *arg), void *arg);

/* Runs what is queued, and joins the threads. */
void work_stop(work_queue *queue);

/* COVEY_COPY_THREADS, with its default worked out. */
unsigned copy_thread_count(void);
