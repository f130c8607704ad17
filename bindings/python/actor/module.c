/* The module, and the process's runtime. */
#include "core.h"

#include <signal.h>
#include <string.h>

core_state core;

PyObject *text_make(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

PyObject *core_raise(covey_status status)
{
    PyObject *text = text_make(covey_error());
    PyObject *errors = text ? PyImport_ImportModule("covey._errors") : NULL;
    PyObject *code = errors ? PyObject_CallMethod(errors, "Status", "i", status) : NULL;
    PyObject *error = code ? PyObject_CallMethod(errors, "Error", "OO", code, text) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(code);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

bool epoch_check(unsigned epoch)
{
    if (epoch == core.epoch && core.root)
        return true;
    (void)core_raise(covey_fail(COVEY_STALE, "this belongs to a job that was shut down, or to the "
                                             "process before a fork"));
    return false;
}

bool arguments_check(Py_ssize_t count, Py_ssize_t wanted)
{
    if (count != wanted)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", wanted, count);
    return count == wanted;
}

void *object_make(PyTypeObject *type)
{
    return PyType_GenericAlloc(type, 0);
}

void object_free(void *object)
{
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

bool duration_parse(PyObject *seconds, covey_duration *duration)
{
    double value = seconds == Py_None ? INFINITY : PyFloat_AsDouble(seconds) * 1e9;
    if (value < 0 && PyErr_Occurred())
        return false;
    /* To Covey, 0 means a default, and -1 that the time has passed. */
    *duration = value >= 9e18 ? COVEY_FOREVER : value >= 1 ? (covey_duration)value : -1;
    return true;
}

bool raw_parse(PyObject *type, PyObject *data, Covey__Raw *raw)
{
    char *bytes;
    Py_ssize_t length;
    *raw = (Covey__Raw)COVEY__RAW__INIT;
    raw->type = (char *)PyUnicode_AsUTF8AndSize(type, NULL);
    if (!raw->type || PyBytes_AsStringAndSize(data, &bytes, &length) != 0)
        return false;
    raw->data = (ProtobufCBinaryData){(size_t)length, (uint8_t *)bytes};
    return true;
}

covey_ctx *sender_parse(PyObject *life)
{
    const life_object *actor = Py_TYPE(life) == core.life_type ? (life_object *)life : NULL;
    if (!epoch_check(core.epoch))
        return NULL;
    return actor && actor->ctx && actor->epoch == core.epoch ? actor->ctx : core.root;
}

/* ---- The root's hooks ---- */

typedef struct {
    inbox_item base;
    covey_failure failure; /* its mesh is only an identity by now */
    char text[];
} failure_item;

typedef struct {
    inbox_item base;
    int signal;
    covey_future *heard;
} signal_item;

PyObject *failure_make(const covey_failure *failure)
{
    unsigned long long key = failure->mesh ? (uintptr_t)failure->mesh : failure->actor.actor;
    return Py_BuildValue("KnNNNiiK", key, (Py_ssize_t)failure->rank, text_make(failure->name),
                         text_make(failure->cause), text_make(failure->stderr_tail),
                         failure->exit_code, failure->signal, (unsigned long long)failure->restart);
}

static PyObject *failure_open(inbox_item *item)
{
    PyObject *event =
        Py_BuildValue("sN", "failure", failure_make(&((failure_item *)item)->failure));
    free(item);
    return event;
}

static const char *text_append(char **end, const char *text)
{
    char *start = *end;
    *end = stpcpy(start, text) + 1;
    return start;
}

static covey_status on_failure(covey_ctx *root, void *service, const covey_failure *failure)
{
    (void)root;
    failure_item *item = malloc(sizeof *item + strlen(failure->name) + strlen(failure->cause) +
                                strlen(failure->stderr_tail) + 3);
    if (!item)
        return COVEY_NO_MEMORY;
    *item = (failure_item){{.open = failure_open}, *failure};
    char *end = item->text;
    item->failure.name = text_append(&end, failure->name);
    item->failure.cause = text_append(&end, failure->cause);
    item->failure.stderr_tail = text_append(&end, failure->stderr_tail);
    inbox_post(service, &item->base);
    return COVEY_OK;
}

static PyObject *signal_open(inbox_item *item)
{
    signal_item *got = (signal_item *)item;
    PyObject *event = Py_BuildValue("s(iN)", "signal", got->signal, handle_make(got->heard));
    free(got);
    return event;
}

static covey_status on_signal(covey_ctx *root, void *service, int signal)
{
    signal_item *item = malloc(sizeof *item);
    if (!item)
        return covey_fail(COVEY_NO_MEMORY, "no memory to pass on a signal");
    covey_future *heard = covey_promise(root);
    *item = (signal_item){{.open = signal_open}, signal, covey_future_retain(heard)};
    inbox_post(service, &item->base);
    /* The job ends when this returns. A warning ends nothing, and must not hold up failures. */
    if (signal != SIGUSR1 && signal != SIGUSR2)
        (void)covey_wait(heard);
    covey_future_release(heard);
    return COVEY_OK;
}

/* ---- The runtime ---- */

static void epoch_end(void)
{
    core.runtime = NULL;
    core.root = NULL;
    core.epoch++;
}

static void after_fork(void)
{
    epoch_end();
    (void)covey_act_for(NULL);
    life_types_after_fork();
}

static covey_status runtime_join(covey_runtime *runtime, bool *is_proc)
{
    covey_ctx *root = covey_runtime_root(runtime);
    COVEY_TRY(covey_supervise(root, on_failure, core.service));
    COVEY_TRY(covey_runtime_join(runtime, NULL, is_proc));
    return covey_catch_signals(root, on_signal, core.service);
}

static PyObject *start(PyObject *module, PyObject *unused)
{
    (void)unused;
    if (core.root)
        return core_raise(covey_fail(COVEY_INVALID, "the runtime has started already"));
    /* Never freed, since a future of any epoch may still post to it. */
    PyObject *service = inbox_make(module, NULL);
    if (!service)
        return NULL;
    core.service = (inbox_object *)service;
    covey_runtime *runtime = NULL;
    bool is_proc = false;
    /* A signal that one of Covey's threads took would interrupt none of Python's waits. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    covey_status status = covey_runtime_create(
        COVEY_OPTIONS(covey_runtime_options, .find_type = life_type_find), &runtime);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status == COVEY_OK)
        status = runtime_join(runtime, &is_proc);
    if (status != COVEY_OK) {
        (void)core_raise(status);
        covey_runtime_destroy(runtime);
        return NULL;
    }
    core.runtime = runtime;
    core.root = covey_runtime_root(runtime);
    return Py_BuildValue("ONNN", service, PyBool_FromLong(is_proc),
                         target_of_ref(covey_self(core.root)),
                         handle_make(covey_runtime_ended(runtime)));
}

static PyObject *destroy(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    covey_runtime *runtime = core.runtime;
    epoch_end();
    PyThreadState *thread = PyEval_SaveThread();
    covey_runtime_destroy(runtime);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *address(PyObject *module, PyObject *life)
{
    (void)module;
    covey_ctx *ctx = sender_parse(life);
    return ctx ? PyLong_FromVoidPtr(ctx) : NULL;
}

static PyObject *adopt(PyObject *module, PyObject *number)
{
    (void)module;
    covey_future *future = PyLong_AsVoidPtr(number);
    return PyErr_Occurred() ? NULL : handle_make(covey_future_retain(future));
}

static PyObject *promise(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return epoch_check(core.epoch) ? handle_make(covey_promise(core.root)) : NULL;
}

static PyObject *timer(PyObject *module, PyObject *seconds)
{
    (void)module;
    covey_duration delay;
    if (!epoch_check(core.epoch) || !duration_parse(seconds, &delay))
        return NULL;
    return handle_make(covey_timer(core.root, NULL, delay > 0 ? delay : 0, 0));
}

static PyObject *hosts_wait(PyObject *module, PyObject *number)
{
    (void)module;
    size_t count = PyLong_AsSize_t(number);
    if (PyErr_Occurred() || !epoch_check(core.epoch))
        return NULL;
    return handle_make(covey_hosts_wait(core.root, count));
}

static PyObject *step_aside(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    if (core.root)
        covey_step_aside(core.root);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    METHOD("start", start, METH_NOARGS),
    METHOD("destroy", destroy, METH_NOARGS),
    METHOD("address", address, METH_O),
    METHOD("adopt", adopt, METH_O),
    METHOD("promise", promise, METH_NOARGS),
    METHOD("timer", timer, METH_O),
    METHOD("step_aside", step_aside, METH_NOARGS),
    METHOD("inbox", inbox_make, METH_NOARGS),
    METHOD("hosts", target_hosts, METH_VARARGS),
    METHOD("hosts_wait", hosts_wait, METH_O),
    METHOD("decode", target_decode, METH_VARARGS),
    METHOD("spawn_here", target_spawn_here, METH_VARARGS),
    METHOD("port", port_open, METH_O),
    {0},
};

static bool type_add(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

/* They are numbered from 0, as the enums of core.h are. */
static bool numbers_add(PyObject *module, const char *const *names)
{
    for (long i = 0; names[i]; i++) {
        if (PyModule_AddIntConstant(module, names[i], i) != 0)
            return false;
    }
    return true;
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "covey.actor._core",
                                     .m_size = -1, .m_methods = functions};
    if (pthread_atfork(NULL, NULL, after_fork) != 0)
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    const char *const verbs[] = {"SEND", "CALL", "CALL_ONE", "CHOOSE", NULL};
    const char *const events[] = {"MESSAGE", "INIT",    "FAILURE", "UNDELIVERED",
                                  "ENDING",  "CLEANUP", NULL};
    if (module && numbers_add(module, verbs) && numbers_add(module, events) &&
        type_add(module, &inbox_spec, &core.inbox_type) &&
        type_add(module, &handle_spec, &core.handle_type) &&
        type_add(module, &life_spec, &core.life_type) &&
        type_add(module, &work_spec, &core.work_type) &&
        type_add(module, &target_spec, &core.target_type) &&
        type_add(module, &port_spec, &core.port_type))
        return module;
    Py_XDECREF(module);
    return NULL;
}
