/* A deferred handler, and the token of its call. */
#include "core.h"

typedef struct {
    PyObject base;
    covey_work *work;
    covey_token *token;
    unsigned epoch;
} work_object;

PyObject *work_make(covey_ctx *ctx, const covey_work_options *options)
{
    work_object *self = object_make(core.work_type);
    if (!self)
        return NULL;
    self->epoch = core.epoch;
    if (covey_defer(ctx, options, &self->work) != COVEY_OK) {
        Py_DECREF(&self->base);
        return PyErr_NoMemory();
    }
    self->token = covey_keep(ctx);
    return &self->base;
}

/* NULL in a forked child, which must leave its parent's calls alone. */
static covey_token *token_take(work_object *self)
{
    covey_token *token = self->epoch == core.epoch ? self->token : NULL;
    self->token = NULL;
    return token;
}

static covey_work *work_take(work_object *self)
{
    covey_work *work = self->epoch == core.epoch ? self->work : NULL;
    self->work = NULL;
    return work;
}

static void work_free(work_object *self)
{
    covey_token_drop(token_take(self));
    covey_work *work = work_take(self);
    if (work)
        covey_work_finish(work, covey_fail(COVEY_FAILED, "its Python thread lost a message"));
    object_free(self);
}

static PyObject *work_reply(work_object *self, PyObject *const *args, Py_ssize_t count)
{
    Covey__Raw raw;
    if (!arguments_check(count, 2) || !raw_parse(args[0], args[1], &raw))
        return NULL;
    /* A reply that is refused fails the call, which tells the caller why. */
    (void)covey_token_reply(token_take(self), *raw.type ? &raw.base : NULL);
    Py_RETURN_NONE;
}

static PyObject *work_refuse(work_object *self, PyObject *args)
{
    int status;
    const char *cause;
    if (!PyArg_ParseTuple(args, "is", &status, &cause))
        return NULL;
    covey_token_fail(token_take(self), covey_fail(status, "%s", cause));
    Py_RETURN_NONE;
}

static PyObject *work_forward(work_object *self, PyObject *handle)
{
    if (Py_TYPE(handle) != core.handle_type)
        return PyErr_Format(PyExc_TypeError, "expected a Handle");
    covey_token_forward(token_take(self), covey_future_retain(((handle_object *)handle)->future));
    Py_RETURN_NONE;
}

static PyObject *work_share(work_object *self, PyObject *unused)
{
    (void)unused;
    if (self->epoch == core.epoch)
        covey_work_share(self->work);
    Py_RETURN_NONE;
}

static PyObject *work_finish(work_object *self, PyObject *cause)
{
    const char *text = cause == Py_None ? NULL : PyUnicode_AsUTF8AndSize(cause, NULL);
    if (!text && cause != Py_None)
        return NULL;
    covey_work_finish(work_take(self), text ? covey_fail(COVEY_FAILED, "%s", text) : COVEY_OK);
    Py_RETURN_NONE;
}

static PyObject *work_is_open(work_object *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(self->token != NULL);
}

static PyObject *work_cancelled(work_object *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(covey_token_cancelled(self->token));
}

static PyObject *work_watch(work_object *self, PyObject *const *args, Py_ssize_t count)
{
    void *item = arguments_check(count, 2) ? callback_make(args[0], args[1]) : NULL;
    if (!item)
        return NULL;
    covey_status status = covey_token_watch(self->token, callback_post, item);
    if (status == COVEY_OK)
        Py_RETURN_NONE;
    callback_discard(item);
    return core_raise(status);
}

static PyMethodDef methods[] = {
    METHOD("reply", work_reply, METH_FASTCALL),
    METHOD("refuse", work_refuse, METH_VARARGS),
    METHOD("forward", work_forward, METH_O),
    METHOD("share", work_share, METH_NOARGS),
    METHOD("finish", work_finish, METH_O),
    METHOD("is_open", work_is_open, METH_NOARGS),
    METHOD("cancelled", work_cancelled, METH_NOARGS),
    METHOD("watch", work_watch, METH_FASTCALL),
    {0},
};

static PyType_Slot slots[] = {SLOT(Py_tp_dealloc, work_free), SLOT(Py_tp_methods, methods), {0}};

PyType_Spec work_spec = {"covey.actor._core.Work", sizeof(work_object), 0, TYPE_FLAGS, slots};
