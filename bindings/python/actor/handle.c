/* A covey_future. */
#include "core.h"

#include <string.h>

/* Python handles signals only between calls, so a wait comes up for air this often. */
#define SIGNAL_SLICE COVEY_MILLISECONDS(50)

#define PICKLE_MARK 0x80 /* a pickle's first byte */

PyObject *handle_make(covey_future *future)
{
    handle_object *handle = object_make(core.handle_type);
    if (!handle) {
        covey_future_release(future);
        return NULL;
    }
    handle->future = future;
    handle->epoch = core.epoch;
    return &handle->base;
}

static bool is_pending(covey_future *future)
{
    return covey_wait_for(future, 0) == COVEY_PENDING;
}

static void handle_free(handle_object *handle)
{
    covey_future_release(handle->future);
    object_free(handle);
}

static PyObject *handle_wait(handle_object *handle, PyObject *seconds)
{
    covey_duration left;
    if (!duration_parse(seconds, &left))
        return NULL;
    if (handle->epoch != core.epoch && is_pending(handle->future) && !epoch_check(handle->epoch))
        return NULL;
    for (;; left -= SIGNAL_SLICE) {
        PyThreadState *thread = left > 0 ? PyEval_SaveThread() : NULL;
        covey_status status =
            covey_wait_for(handle->future, left < SIGNAL_SLICE ? left : SIGNAL_SLICE);
        if (thread)
            PyEval_RestoreThread(thread);
        if (status != COVEY_PENDING)
            Py_RETURN_TRUE;
        if (left <= SIGNAL_SLICE)
            Py_RETURN_FALSE;
        if (PyErr_CheckSignals() != 0)
            return NULL;
    }
}

static PyObject *handle_result(handle_object *handle, PyObject *number)
{
    size_t index = PyLong_AsSize_t(number);
    if (index == (size_t)-1 && PyErr_Occurred())
        return NULL;
    covey_status status = covey_future_result(handle->future, index);
    if (status != COVEY_OK)
        return Py_BuildValue("iNy", status, text_make(covey_error()), "");
    const Covey__Raw *reply = covey_future_reply(handle->future, index, &covey__raw__descriptor);
    if (!reply || !reply->data.len)
        return Py_BuildValue("iNy", status, text_make(reply ? reply->type : ""), "");
    return Py_BuildValue("iNy#", status, text_make(reply->type), reply->data.data,
                         (Py_ssize_t)reply->data.len);
}

static PyObject *handle_pickles(handle_object *handle, PyObject *name)
{
    const char *type = PyUnicode_AsUTF8AndSize(name, NULL);
    size_t count = covey_future_count(handle->future);
    PyObject *list = type ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; list && i < count; i++) {
        const Covey__Raw *reply = covey_future_reply(handle->future, i, &covey__raw__descriptor);
        if (!reply || strcmp(reply->type, type) != 0 || !reply->data.len ||
            reply->data.data[0] != PICKLE_MARK) {
            Py_DECREF(list);
            Py_RETURN_NONE;
        }
        PyObject *data =
            PyBytes_FromStringAndSize((const char *)reply->data.data, (Py_ssize_t)reply->data.len);
        if (!data || PyList_SetItem(list, (Py_ssize_t)i, data) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *handle_status(handle_object *handle, PyObject *number)
{
    size_t index = PyLong_AsSize_t(number);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(covey_future_result(handle->future, index));
}

static PyObject *handle_count(handle_object *handle, PyObject *unused)
{
    (void)unused;
    return PyLong_FromSize_t(covey_future_count(handle->future));
}

static PyObject *handle_rank(handle_object *handle, PyObject *unused)
{
    (void)unused;
    size_t rank = covey_future_rank(handle->future);
    return PyLong_FromSize_t(rank == SIZE_MAX ? 0 : rank);
}

static PyObject *handle_cancel(handle_object *handle, PyObject *unused)
{
    (void)unused;
    if (handle->epoch == core.epoch)
        covey_future_cancel(handle->future);
    Py_RETURN_NONE;
}

static PyObject *handle_end(handle_object *handle, PyObject *unused)
{
    (void)unused;
    (void)covey_promise_end(handle->future, COVEY_OK);
    Py_RETURN_NONE;
}

static PyObject *handle_watch(handle_object *handle, PyObject *const *args, Py_ssize_t count)
{
    void *item = arguments_check(count, 2) && epoch_check(handle->epoch)
                     ? callback_make(args[0], args[1])
                     : NULL;
    if (!item)
        return NULL;
    covey_status status = covey_future_watch(handle->future, callback_post, item);
    if (status == COVEY_OK)
        Py_RETURN_NONE;
    callback_discard(item);
    return core_raise(status);
}

static PyObject *handle_next(handle_object *handle, PyObject *unused)
{
    (void)unused;
    return epoch_check(handle->epoch) ? handle_make(covey_mesh_next(handle->future)) : NULL;
}

/* ---- The first failure of a mesh call ---- */

typedef struct {
    covey_future *promise, *watched;
    bool is_whole; /* `watched` is the call, and not one of its results */
} outcome_watch;

static bool is_success(covey_future *result)
{
    const Covey__Raw *reply = covey_future_reply(result, 0, &covey__raw__descriptor);
    return reply && strncmp(reply->type, RAISED_TYPE, strlen(RAISED_TYPE)) != 0;
}

static void on_outcome(void *arg)
{
    outcome_watch *watch = arg;
    if (watch->is_whole || !is_success(watch->watched))
        (void)covey_promise_end(watch->promise, COVEY_OK);
    covey_future_release(watch->promise);
    covey_future_release(watch->watched);
    free(watch);
}

/* Takes over `watched`. */
static covey_status outcome_await(covey_future *promise, covey_future *watched, bool is_whole)
{
    outcome_watch *watch = malloc(sizeof *watch);
    if (watch) {
        *watch = (outcome_watch){covey_future_retain(promise), watched, is_whole};
        if (covey_future_watch(watched, on_outcome, watch) == COVEY_OK)
            return COVEY_OK;
        covey_future_release(promise);
        free(watch);
    }
    covey_future_release(watched);
    return covey_fail(COVEY_NO_MEMORY, "no memory to watch a call");
}

static PyObject *handle_until_failure(handle_object *handle, PyObject *unused)
{
    (void)unused;
    covey_future *call = handle->future;
    size_t count = covey_future_count(call);
    if (count == 1)
        return Py_NewRef(&handle->base);
    if (!epoch_check(handle->epoch))
        return NULL;
    covey_future *promise = covey_promise(core.root);
    covey_status status = outcome_await(promise, covey_future_retain(call), true);
    for (size_t i = 0; i < count && status == COVEY_OK; i++)
        status = outcome_await(promise, covey_mesh_next(call), false);
    if (status == COVEY_OK)
        return handle_make(promise);
    covey_future_release(promise);
    return core_raise(status);
}

static PyMethodDef methods[] = {
    METHOD("wait", handle_wait, METH_O),
    METHOD("result", handle_result, METH_O),
    METHOD("pickles", handle_pickles, METH_O),
    METHOD("status", handle_status, METH_O),
    METHOD("count", handle_count, METH_NOARGS),
    METHOD("rank", handle_rank, METH_NOARGS),
    METHOD("cancel", handle_cancel, METH_NOARGS),
    METHOD("end", handle_end, METH_NOARGS),
    METHOD("watch", handle_watch, METH_FASTCALL),
    METHOD("next", handle_next, METH_NOARGS),
    METHOD("until_failure", handle_until_failure, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {SLOT(Py_tp_dealloc, handle_free), SLOT(Py_tp_methods, methods), {0}};

PyType_Spec handle_spec = {"covey.actor._core.Handle", sizeof(handle_object), 0, TYPE_FLAGS, slots};
