/*
 * covey.actor._core: calls, waits, dispatch and replies. _core.pyi documents each function.
 *
 * Covey's threads never enter the interpreter. They leave items in an inbox, and a Python thread
 * turns those into objects. Everything else here runs under the GIL.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <covey/async.h>
#include <covey/job.h>
#include <covey/mesh.h>
#include <pthread.h>

/* The type of a reply that carries an exception; a rank may follow it. */
#define RAISED_TYPE "python.raised"

#define METHOD(name, function, flags)                                                              \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, NULL                                 \
    }
#define SLOT(id, function)                                                                         \
    {                                                                                              \
        id, (void *)(function)                                                                     \
    }
#define TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

enum {
    VERB_SEND,
    VERB_CALL,
    VERB_CALL_ONE,
    VERB_CHOOSE
};
enum {
    EVENT_MESSAGE,
    EVENT_INIT,
    EVENT_FAILURE,
    EVENT_UNDELIVERED,
    EVENT_ENDING,
    EVENT_CLEANUP
};

typedef struct inbox_item {
    struct inbox_item *next;
    PyObject *(*open)(struct inbox_item *self); /* gives its Python object, and frees it */
} inbox_item;

typedef struct {
    PyObject base;
    pthread_mutex_t lock;
    inbox_item *first, **end;
    covey_future *sleeper; /* the promise on which its thread waits */
    int fd;                /* an eventfd, for a thread that sleeps in poll() instead */
    bool rung;             /* there is something new since the last drain */
    bool armed;            /* the next ring writes to `fd` */
    bool written;          /* `fd` is readable */
    bool closed;           /* items go to the service's inbox instead */
    bool roused;           /* by Inbox.ring(); under the GIL */
    bool runnable;         /* its actor is scheduled */
    unsigned epoch;
} inbox_object;

typedef struct {
    PyObject base;
    covey_ctx *actor; /* until it has gone */
    covey_ctx *ctx;   /* the same, but only until its cleanup has finished */
    inbox_object *inbox;
    PyObject *events; /* of the turn that is running */
    bool interrupted;
    unsigned epoch;
} life_object;

typedef struct {
    PyObject base;
    covey_future *future;
    unsigned epoch;
} handle_object;

/* An object is good only in the epoch that made it. A fork or a shutdown starts the next. */
typedef struct {
    covey_runtime *runtime;
    covey_ctx *root;
    inbox_object *service;
    unsigned epoch;
    PyTypeObject *inbox_type, *handle_type, *life_type, *work_type, *target_type, *port_type;
} core_state;

extern core_state core;
extern PyType_Spec inbox_spec, handle_spec, life_spec, work_spec, target_spec, port_spec;

/* ---- module.c. Those that fail set an exception. ---- */

/* Raises covey.Error with covey_error(), and returns NULL. */
PyObject *core_raise(covey_status status);
bool epoch_check(unsigned epoch);
bool arguments_check(Py_ssize_t count, Py_ssize_t wanted);
void *object_make(PyTypeObject *type);
void object_free(void *object);
PyObject *text_make(const char *text);

/* Seconds, or None for no limit. */
bool duration_parse(PyObject *seconds, covey_duration *duration);

/* Borrows from a str and a bytes. */
bool raw_parse(PyObject *type, PyObject *data, Covey__Raw *raw);

/* The actor of a Life; the root for None, and for one that has ended. */
covey_ctx *sender_parse(PyObject *life);

PyObject *failure_make(const covey_failure *failure);

/* ---- inbox.c ---- */

PyObject *inbox_make(PyObject *module, PyObject *unused);

/* Any thread, without the GIL. */
void inbox_post(inbox_object *inbox, inbox_item *item);
void inbox_schedule(inbox_object *inbox);

/* Whether its actor was scheduled. Appends what the items hold to `list`; -1 on failure. */
int inbox_drain(inbox_object *inbox, PyObject *list);

/* Until it is rung. Releases the GIL. */
void inbox_sleep(inbox_object *inbox, covey_duration at_most);

/* An argument for callback_post(), a waker that hands `callback` to the inbox. */
void *callback_make(PyObject *inbox, PyObject *callback);
void callback_post(void *arg);
void callback_discard(void *arg);

/* ---- handle.c, life.c, work.c, target.c and port.c ---- */

/* Takes over the future. */
PyObject *handle_make(covey_future *future);

const covey_actor_type *life_type_find(void *unused, const char *name);
void life_types_after_fork(void);

/* Defers the running handler, and keeps its call. */
PyObject *work_make(covey_ctx *ctx, const covey_work_options *options);

PyObject *target_of_ref(covey_ref ref);
PyObject *target_hosts(PyObject *module, PyObject *args);
PyObject *target_decode(PyObject *module, PyObject *args);
PyObject *target_spawn_here(PyObject *module, PyObject *args);
PyObject *port_open(PyObject *module, PyObject *once);
