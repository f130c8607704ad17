#include "net/locator.h"

#include "base/clock.h"
#include "net/greeting.h"

#include <stdio.h>
#include <string.h>

#define MOST_ASKED 256 /* so that an answer, with an error message, fits in a hello */

/* It exists while procs of one agent are wanted, and has one question open at most. */
typedef struct {
    list_node node;
    network *net;
    net_address agent;
    pending_conn *pending;
    list_node fresh; /* peers that the next question should name at once */
    list_node asked; /* those in the open question, or that had not started at the last answer */
    loop_timer again;
    covey_duration pause;
} locator;

static net_peer *peer_of(list_node *node)
{
    return CONTAINER_OF(node, net_peer, connection.waiting);
}

/* Loses the peers that still wait. */
static void locator_end(locator *self, const char *cause)
{
    char text[ERROR_MESSAGE_BYTES]; /* `cause` may be covey_error(), which each loss changes */
    (void)snprintf(text, sizeof text, "%s", cause);
    list_remove(&self->node);
    (void)loop_timer_stop(self->net->loop, &self->again);
    pending_close(self->pending);
    list_splice(&self->asked, &self->fresh);
    for (list_node *node; (node = list_shift(&self->asked));)
        net_peer_lose(peer_of(node), text);
    free(self);
}

void locators_close(network *net)
{
    for (list_node *node; (node = list_shift(&net->connections.locators));)
        locator_end(CONTAINER_OF(node, locator, node), "this process's runtime was destroyed");
}

/* ---- Asking ---- */

typedef struct {
    own_hello hello;
    uint64_t procs[MOST_ASKED];
} own_question;

/* Those that were asked for least lately come first. */
static Wire__Hello *question_make(locator *self, own_question *own)
{
    Wire__Hello *question = hello_make(self->net, WIRE__HELLO__KIND__LOCATE, &own->hello);
    question->procs = own->procs;
    list_splice(&self->fresh, &self->asked);
    for (list_node *node; question->n_procs < MOST_ASKED && (node = list_shift(&self->fresh));) {
        list_append(&self->asked, node);
        own->procs[question->n_procs++] = peer_of(node)->root.process;
    }
    return question;
}

static void question_repeat(loop_timer *timer)
{
    locator *self = CONTAINER_OF(timer, locator, again);
    own_question own;
    Wire__Hello *question = question_make(self, &own);
    if (!question->n_procs)
        locator_end(self, "");
    else if (pending_send(self->pending, &question->base) != COVEY_OK)
        locator_end(self, covey_error());
}

/* NULL if it has dialed this process meanwhile, or been lost. */
static net_peer *asked_take(locator *self, uint64_t process)
{
    LIST_FOR_EACH (node, &self->asked) {
        if (peer_of(node)->root.process == process) {
            list_remove(node);
            return peer_of(node);
        }
    }
    return NULL;
}

static void on_answer(void *arg, pending_conn *pending, const void *message)
{
    (void)pending;
    locator *self = arg;
    const Wire__Hello *answer = message;
    if (answer->kind != WIRE__HELLO__KIND__LOCATED || answer->n_ports != answer->n_procs) {
        locator_end(self, *answer->reason ? answer->reason : "its agent's answer is corrupt");
        return;
    }
    for (size_t i = 0; i < answer->n_procs; i++) {
        net_peer *proc = asked_take(self, answer->procs[i]);
        if (!proc)
            continue;
        proc->connection.address.port = (uint16_t)answer->ports[i];
        proc->connection.route = ROUTE_LOCATED;
        greeting_begin(proc);
    }
    net_peer *gone = asked_take(self, answer->wanted);
    if (gone)
        net_peer_lose(gone, answer->reason);
    /* The pause is for procs that have yet to start. A question may only have been too short. */
    bool had_news = answer->n_procs || gone;
    if (list_empty(&self->asked) || (had_news && (gone || !list_empty(&self->fresh))))
        question_repeat(&self->again);
    else
        loop_timer_start(self->net->loop, &self->again, hello_pause_next(&self->pause));
}

static void on_failed(void *arg, covey_status status, bool connected)
{
    locator *self = arg;
    self->pending = NULL;
    if (connected)
        (void)fail(status, "the process has gone: %s", covey_error());
    locator_end(self, covey_error());
}

static locator *locator_find(network *net, const net_address *agent)
{
    LIST_FOR_EACH (node, &net->connections.locators) {
        locator *each = CONTAINER_OF(node, locator, node);
        if (each->agent.port == agent->port &&
            memcmp(each->agent.host, agent->host, sizeof agent->host) == 0)
            return each;
    }
    return NULL;
}

void locator_ask(net_peer *proc)
{
    static const pending_events events = {on_answer, on_failed};
    network *net = proc->net;
    net_address agent = ref_address(&proc->root);
    locator *self = locator_find(net, &agent);
    if (self) {
        list_append(&self->fresh, &proc->connection.waiting);
        self->pause = 0;
        if (loop_timer_stop(net->loop, &self->again))
            question_repeat(&self->again);
        return;
    }
    self = malloc(sizeof *self);
    if (!self) {
        net_peer_lose(proc, "there was no memory to dial it");
        return;
    }
    *self = (locator){.net = net, .agent = agent, .again.fire = question_repeat};
    list_init(&self->fresh);
    list_init(&self->asked);
    list_append(&self->fresh, &proc->connection.waiting);
    list_append(&net->connections.locators, &self->node);
    own_question own;
    if (hello_dial(net, dial_target_tcp(&agent), question_make(self, &own), &events, self,
                   &self->pending) != COVEY_OK)
        locator_end(self, covey_error());
}

/* ---- Answering ---- */

/* Gives 0 if the proc has yet to start, and fails if it has gone. */
static covey_status port_of_proc(network *net, uint64_t process, uint32_t *port)
{
    covey_ref wanted = net->runtime->self;
    wanted.process = process;
    wanted.port = net->address.port | PORT_OF_AGENT;
    net_peer *child;
    COVEY_TRY(net_peer_get(net, &wanted, &child));
    *port = child->connection.link ? child->connection.address.port : 0;
    net_peer_release(child);
    return COVEY_OK;
}

covey_status locator_answer(network *net, pending_conn *pending, const Wire__Hello *question)
{
    if (question->n_procs > MOST_ASKED)
        return fail(COVEY_CORRUPT, "a hello asks for too many procs");
    own_question own;
    uint32_t ports[MOST_ASKED];
    char reason[ERROR_MESSAGE_BYTES];
    Wire__Hello *answer = hello_make(net, WIRE__HELLO__KIND__LOCATED, &own.hello);
    answer->procs = own.procs;
    answer->ports = ports;
    for (size_t i = 0; i < question->n_procs; i++) {
        uint64_t process = question->procs[i];
        uint32_t port = 0;
        if (!process)
            return fail(COVEY_CORRUPT, "a hello asks for nobody");
        if (port_of_proc(net, process, &port) != COVEY_OK && !answer->wanted) {
            (void)snprintf(reason, sizeof reason, "%s", covey_error());
            answer->wanted = process;
            answer->reason = reason;
        } else if (port) {
            own.procs[answer->n_procs++] = process;
            ports[answer->n_ports++] = port;
        }
    }
    return pending_send(pending, &answer->base);
}
