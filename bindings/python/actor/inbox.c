/* Carries items from any thread to one Python thread, which sleeps on a promise or a descriptor. */
#include "core.h"

#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    inbox_item base;
    PyObject *inbox, *callback;
} callback_item;

PyObject *inbox_make(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    inbox_object *inbox = object_make(core.inbox_type);
    if (!inbox)
        return NULL;
    inbox->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    inbox->end = &inbox->first;
    inbox->fd = -1;
    inbox->epoch = core.epoch;
    return &inbox->base;
}

/* An item keeps its inbox, so there is none by now. */
static void inbox_free(inbox_object *inbox)
{
    if (inbox->fd >= 0)
        close(inbox->fd);
    object_free(inbox);
}

/* Under the lock, which also keeps the inbox and its sleeper from being freed meanwhile. */
static void ring(inbox_object *inbox)
{
    inbox->rung = true;
    if (inbox->sleeper)
        (void)covey_promise_end(inbox->sleeper, COVEY_OK);
    if (inbox->armed) {
        inbox->armed = false;
        inbox->written = true;
        (void)eventfd_write(inbox->fd, 1);
    }
}

// NOLINTNEXTLINE(misc-no-recursion): once, since the service's inbox is never closed
void inbox_post(inbox_object *inbox, inbox_item *item)
{
    pthread_mutex_lock(&inbox->lock);
    bool closed = inbox->closed;
    if (!closed) {
        item->next = NULL;
        *inbox->end = item;
        inbox->end = &item->next;
        ring(inbox);
    }
    pthread_mutex_unlock(&inbox->lock);
    if (closed)
        inbox_post(core.service, item);
}

void inbox_schedule(inbox_object *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->runnable = true;
    ring(inbox);
    pthread_mutex_unlock(&inbox->lock);
}

int inbox_drain(inbox_object *inbox, PyObject *list)
{
    pthread_mutex_lock(&inbox->lock);
    inbox_item *item = inbox->first;
    bool runnable = inbox->runnable;
    if (inbox->written)
        (void)eventfd_read(inbox->fd, &(eventfd_t){0});
    inbox->first = NULL;
    inbox->end = &inbox->first;
    inbox->rung = inbox->runnable = inbox->armed = inbox->written = false;
    pthread_mutex_unlock(&inbox->lock);
    bool failed = false;
    for (inbox_item *next; item; item = next) {
        next = item->next;
        PyObject *object = item->open(item);
        failed |= !object || PyList_Append(list, object) != 0;
        Py_XDECREF(object);
    }
    if (failed && runnable)
        inbox_schedule(inbox);
    return failed ? -1 : runnable;
}

void inbox_sleep(inbox_object *inbox, covey_duration at_most)
{
    covey_future *sleeper = NULL;
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->rung)
        inbox->sleeper = sleeper = covey_promise(core.root);
    pthread_mutex_unlock(&inbox->lock);
    if (!sleeper)
        return;
    PyThreadState *thread = PyEval_SaveThread();
    (void)covey_wait_for(sleeper, at_most);
    pthread_mutex_lock(&inbox->lock);
    inbox->sleeper = NULL;
    pthread_mutex_unlock(&inbox->lock);
    covey_future_release(sleeper);
    PyEval_RestoreThread(thread);
}

/* ---- Callbacks ---- */

static PyObject *callback_open(inbox_item *item)
{
    callback_item *mine = (callback_item *)item;
    PyObject *callback = mine->callback;
    Py_DECREF(mine->inbox);
    free(mine);
    return callback;
}

void *callback_make(PyObject *inbox, PyObject *callback)
{
    if (Py_TYPE(inbox) != core.inbox_type)
        return PyErr_Format(PyExc_TypeError, "expected an Inbox");
    callback_item *item = malloc(sizeof *item);
    if (!item)
        return PyErr_NoMemory();
    *item = (callback_item){{.open = callback_open}, Py_NewRef(inbox), Py_NewRef(callback)};
    return item;
}

void callback_post(void *arg)
{
    callback_item *item = arg;
    inbox_post((inbox_object *)item->inbox, &item->base);
}

void callback_discard(void *arg)
{
    Py_DECREF(callback_open(arg));
}

/* ---- Methods ---- */

static PyObject *inbox_take(inbox_object *inbox, PyObject *unused)
{
    (void)unused;
    PyObject *list = PyList_New(0);
    if (list && inbox_drain(inbox, list) < 0)
        Py_CLEAR(list);
    return list;
}

static PyObject *inbox_ring(inbox_object *inbox, PyObject *unused)
{
    (void)unused;
    if (inbox->epoch == core.epoch) { /* after a fork the lock may be held */
        inbox->roused = true;
        pthread_mutex_lock(&inbox->lock);
        ring(inbox);
        pthread_mutex_unlock(&inbox->lock);
    }
    Py_RETURN_NONE;
}

static PyObject *inbox_arm(inbox_object *inbox, PyObject *unused)
{
    (void)unused;
    if (inbox->fd < 0 && (inbox->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    pthread_mutex_lock(&inbox->lock);
    inbox->armed = true;
    if (inbox->rung)
        ring(inbox);
    pthread_mutex_unlock(&inbox->lock);
    return PyLong_FromLong(inbox->fd);
}

static PyObject *inbox_close(inbox_object *inbox, PyObject *unused)
{
    (void)unused;
    if (inbox->epoch != core.epoch || inbox == core.service)
        Py_RETURN_NONE;
    pthread_mutex_lock(&inbox->lock);
    inbox_item *item = inbox->first;
    inbox->first = NULL;
    inbox->closed = true;
    inbox->armed = inbox->written = false;
    if (inbox->fd >= 0)
        close(inbox->fd);
    inbox->fd = -1;
    pthread_mutex_unlock(&inbox->lock);
    for (inbox_item *next; item; item = next) {
        next = item->next;
        inbox_post(core.service, item);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    METHOD("take", inbox_take, METH_NOARGS),
    METHOD("ring", inbox_ring, METH_NOARGS),
    METHOD("arm", inbox_arm, METH_NOARGS),
    METHOD("close", inbox_close, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {SLOT(Py_tp_dealloc, inbox_free), SLOT(Py_tp_methods, methods), {0}};

PyType_Spec inbox_spec = {"covey.actor._core.Inbox", sizeof(inbox_object), 0, TYPE_FLAGS, slots};
