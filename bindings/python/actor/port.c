/* A covey_port. It is the root's, so that it lives for as long as Python keeps it. */
#include "core.h"

typedef struct {
    PyObject base;
    covey_port *port;
    unsigned epoch;
} port_object;

PyObject *port_open(PyObject *module, PyObject *once)
{
    (void)module;
    port_object *self = epoch_check(core.epoch) ? object_make(core.port_type) : NULL;
    if (!self)
        return NULL;
    self->epoch = core.epoch;
    covey_status status = covey_port_open(
        core.root, COVEY_OPTIONS(covey_port_options, .once = once == Py_True), &self->port);
    if (status == COVEY_OK)
        return Py_BuildValue("NN", self, target_of_ref(covey_port_ref(self->port)));
    Py_DECREF(&self->base);
    return core_raise(status);
}

static void port_free(port_object *self)
{
    covey_port_close(self->port);
    object_free(self);
}

static PyObject *port_next(port_object *self, PyObject *unused)
{
    (void)unused;
    return epoch_check(self->epoch) ? handle_make(covey_port_next(self->port, COVEY_FOREVER))
                                    : NULL;
}

static PyMethodDef methods[] = {METHOD("next", port_next, METH_NOARGS), {0}};

static PyType_Slot slots[] = {SLOT(Py_tp_dealloc, port_free), SLOT(Py_tp_methods, methods), {0}};

PyType_Spec port_spec = {"covey.actor._core.Port", sizeof(port_object), 0, TYPE_FLAGS, slots};
