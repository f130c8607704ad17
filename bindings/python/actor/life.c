/*
 * A Python actor's side in C. Its own Python thread runs its turns, in Life.poll(). Every handler
 * only defers itself and leaves an event, so the user's code runs after the turn, and may block or
 * await. A new actor has no thread yet: its first scheduling is an item in the service's inbox.
 */
#include "core.h"

#include <string.h>

typedef struct {
    inbox_item spawned;
    covey_ctx *ctx;
    life_object *life; /* holds a reference until the actor has gone */
} life_state;

/* Types are made for each name on demand, and stay, since Covey keeps pointers to their names. */
typedef struct named_type {
    covey_actor_type type;
    struct named_type *next;
    char name[];
} named_type;

static pthread_mutex_t types_lock = PTHREAD_MUTEX_INITIALIZER;
static named_type *types;

/* ---- Handlers ---- */

static covey_status event_add(life_object *life, int kind, PyObject *work, const char *name,
                              PyObject *content)
{
    PyObject *event = Py_BuildValue("iNNN", kind, work, text_make(name), content);
    bool added = event && PyList_Append(life->events, event) == 0;
    Py_XDECREF(event);
    if (added)
        return COVEY_OK;
    PyErr_Clear();
    return covey_fail(COVEY_NO_MEMORY, "no memory to pass a message to Python");
}

static void on_interrupt(void *arg)
{
    life_object *life = arg;
    if (!life->interrupted)
        (void)event_add(life, EVENT_ENDING, Py_NewRef(Py_None), "", Py_NewRef(Py_None));
    life->interrupted = true;
}

static PyObject *work_begin(life_object *life, const char *name)
{
    return work_make(life->actor, COVEY_OPTIONS(covey_work_options, .name = name,
                                                .interrupt = on_interrupt, .arg = life));
}

static covey_status raw_add(life_object *life, int kind, const char *name, const Covey__Raw *raw)
{
    PyObject *data =
        PyBytes_FromStringAndSize((const char *)raw->data.data, (Py_ssize_t)raw->data.len);
    return event_add(life, kind, data ? work_begin(life, name) : NULL, raw->type, data);
}

static covey_status on_message(covey_ctx *ctx, void *state, const void *message)
{
    (void)ctx;
    const Covey__Raw *raw = message;
    const char *dot = strrchr(raw->type, '.');
    return raw_add(((life_state *)state)->life, EVENT_MESSAGE, dot ? dot + 1 : raw->type, raw);
}

static covey_status on_init(covey_ctx *ctx, void *state, const void *message)
{
    (void)ctx;
    return raw_add(((life_state *)state)->life, EVENT_INIT, "__init__", message);
}

static covey_status on_undelivered(covey_ctx *ctx, void *state, const void *message)
{
    (void)ctx;
    life_object *life = ((life_state *)state)->life;
    const Covey__Undelivered *bounce = message;
    return event_add(life, EVENT_UNDELIVERED, work_begin(life, NULL),
                     bounce->message ? bounce->message->type : "", text_make(bounce->reason));
}

static covey_status on_failure(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx;
    life_object *life = ((life_state *)state)->life;
    return event_add(life, EVENT_FAILURE, work_begin(life, "__supervise__"), "",
                     failure_make(failure));
}

static void on_cleanup(covey_ctx *ctx, void *state, covey_status status, const char *cause)
{
    (void)ctx;
    life_object *life = ((life_state *)state)->life;
    if (event_add(life, EVENT_CLEANUP, work_begin(life, "__cleanup__"), cause,
                  PyLong_FromLong(status)) != COVEY_OK)
        life->ctx = NULL;
}

/* ---- Spawning ---- */

static PyObject *spawned_open(inbox_item *item)
{
    life_state *state = (life_state *)item;
    life_object *life = object_make(core.life_type);
    if (!life || !(life->inbox = (inbox_object *)inbox_make(NULL, NULL))) {
        Py_XDECREF((PyObject *)life);
        return NULL;
    }
    life->actor = life->ctx = state->ctx;
    life->epoch = core.epoch;
    state->life = life;
    inbox_schedule(life->inbox);
    return Py_BuildValue("sO", "spawned", life);
}

static void on_schedule(covey_ctx *ctx, void *arg)
{
    life_state *state = arg;
    if (state->life) {
        inbox_schedule(state->life->inbox);
        return;
    }
    state->spawned.open = spawned_open;
    state->ctx = ctx;
    inbox_post(core.service, &state->spawned);
}

const covey_actor_type *life_type_find(void *unused, const char *name)
{
    (void)unused;
    static const covey_handler init = {sizeof init, "init", &covey__raw__descriptor, on_init};
    static const covey_handler handlers[] = {
        {sizeof init, "endpoint", &covey__raw__descriptor, on_message},
        {sizeof init, "undelivered", &covey__undelivered__descriptor, on_undelivered},
    };
    pthread_mutex_lock(&types_lock);
    named_type *found = types;
    while (found && strcmp(found->name, name) != 0)
        found = found->next;
    if (!found && (found = malloc(sizeof *found + strlen(name) + 1))) {
        found->type = (covey_actor_type){.size = sizeof found->type,
                                         .name = memcpy(found->name, name, strlen(name) + 1),
                                         .state_size = sizeof(life_state),
                                         .handlers = handlers,
                                         .handler_count = sizeof handlers / sizeof *handlers,
                                         .init = &init,
                                         .cleanup = on_cleanup,
                                         .on_failure = on_failure,
                                         .schedule = on_schedule};
        found->next = types;
        types = found;
    }
    pthread_mutex_unlock(&types_lock);
    return found ? &found->type : NULL;
}

void life_types_after_fork(void)
{
    types_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* ---- Methods ---- */

static void life_free(life_object *life)
{
    Py_XDECREF((PyObject *)life->inbox);
    object_free(life);
}

static bool turn_take(life_object *life, PyObject *events)
{
    int runnable = inbox_drain(life->inbox, events);
    life->events = events;
    if (runnable > 0 && covey_actor_run(life->actor)) {
        life->actor = life->ctx = NULL;
        Py_DECREF(&life->base); /* the state's; the caller has another */
    }
    life->events = NULL;
    return runnable >= 0;
}

static PyObject *life_poll(life_object *life, PyObject *seconds)
{
    covey_duration at_most;
    if (!life->actor)
        Py_RETURN_NONE;
    if (!duration_parse(seconds, &at_most) || !epoch_check(life->epoch))
        return NULL;
    PyObject *events = PyList_New(0);
    if (!events)
        return NULL;
    /* Finishing a work schedules the actor, so a turn with nothing in it is usual. */
    for (bool again = true; again;) {
        if (at_most > 0)
            inbox_sleep(life->inbox, at_most);
        if (!turn_take(life, events)) {
            Py_DECREF(events);
            return NULL;
        }
        again = at_most == COVEY_FOREVER && life->actor && !life->inbox->roused &&
                PyList_Size(events) == 0 && life->epoch == core.epoch;
    }
    life->inbox->roused = false;
    return events;
}

static PyObject *life_enter(life_object *life, PyObject *unused)
{
    (void)unused;
    covey_ctx *ctx = life->ctx;
    if (!ctx)
        return core_raise(covey_fail(COVEY_STOPPED, "the actor has ended"));
    (void)covey_act_for(ctx);
    return Py_BuildValue("ONNnnI", life->inbox, target_of_ref(covey_self(ctx)),
                         text_make(covey_type(ctx)->name), (Py_ssize_t)covey_rank(ctx),
                         (Py_ssize_t)covey_rank_count(ctx), covey_restart_count(ctx));
}

static PyObject *life_leave(life_object *life, PyObject *unused)
{
    (void)unused;
    (void)covey_act_for(NULL);
    life->ctx = NULL;
    Py_RETURN_NONE;
}

static PyObject *life_killed(life_object *life, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(life->ctx && covey_killed(life->ctx));
}

static PyMethodDef methods[] = {
    METHOD("killed", life_killed, METH_NOARGS),
    METHOD("poll", life_poll, METH_O),
    METHOD("enter", life_enter, METH_NOARGS),
    METHOD("leave", life_leave, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {SLOT(Py_tp_dealloc, life_free), SLOT(Py_tp_methods, methods), {0}};

PyType_Spec life_spec = {"covey.actor._core.Life", sizeof(life_object), 0, TYPE_FLAGS, slots};
