#include "rdma/backends/verbs/events.h"

#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/backends/verbs/libibverbs.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/*
 * The pointer comes from the kernel, which orders nothing in C's memory model. Taking the lock that
 * lane_open() took makes the lane's fields visible here.
 */
static lane *lane_of(lane_group *group, void *context)
{
    pthread_mutex_lock(&group->lock);
    pthread_mutex_unlock(&group->lock);
    return context;
}

static void take_completion_event(lane_group *group)
{
    struct ibv_cq *completions;
    void *context;
    if (libibverbs.ibv_get_cq_event(group->channel, &completions, &context) != 0)
        return;
    lane *self = lane_of(group, context);
    list_node ended;
    list_init(&ended);
    /* Armed before it is drained, so that no completion falls between the two. */
    pthread_mutex_lock(&self->lock);
    int error = self->state == QUEUE_CLOSED ? 0 : ibv_req_notify_cq(completions, 0);
    pthread_mutex_unlock(&self->lock);
    if (error)
        lane_fault(self, "cannot arm the completion queue");
    lane_progress(self, &ended);
    libibverbs.ibv_ack_cq_events(completions, 1);
    batches_succeed(&ended);
}

static void fault_all(lane_group *group, const char *what)
{
    log_write(COVEY_LOG_WARNING, "%s: %s", group->card->name, what);
    pthread_mutex_lock(&group->lock);
    LIST_FOR_EACH (node, &group->lanes)
        lane_fault(CONTAINER_OF(node, lane, in_group), what);
    pthread_mutex_unlock(&group->lock);
}

/* A completion may hold a better cause than the event, so it goes first. */
static void fault_queue(lane *self, const char *what, list_node *ended)
{
    lane_progress(self, ended);
    lane_fault(self, what);
}

static void take_async_event(lane_group *group)
{
    struct ibv_async_event event;
    if (libibverbs.ibv_get_async_event(group->card->context, &event) != 0)
        return;
    list_node ended;
    list_init(&ended);
    const char *what = libibverbs.ibv_event_type_str(event.event_type);
    switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        fault_queue(lane_of(group, event.element.qp->qp_context), what, &ended);
        break;
    case IBV_EVENT_CQ_ERR:
        lane_fault(lane_of(group, event.element.cq->cq_context), what);
        break;
    case IBV_EVENT_PORT_ERR:
        if (event.element.port_num == group->card->port)
            fault_all(group, "the port went down");
        break;
    case IBV_EVENT_DEVICE_FATAL:
        fault_all(group, "the device has failed");
        break;
    default:
        log_write(COVEY_LOG_DEBUG, "%s: %s", group->card->name, what);
        break;
    }
    libibverbs.ibv_ack_async_event(&event);
    batches_succeed(&ended);
}

static void *events_run(void *arg)
{
    event_thread *self = arg;
    thread_must_not_block = true;
    struct pollfd watched[2 * NIC_MAX + 1];
    size_t stop = 2 * self->count;
    for (size_t i = 0; i < self->count; i++) {
        watched[2 * i] = (struct pollfd){self->groups[i].channel->fd, POLLIN, 0};
        watched[2 * i + 1] = (struct pollfd){self->groups[i].card->context->async_fd, POLLIN, 0};
    }
    watched[stop] = (struct pollfd){self->stop_fd, POLLIN, 0};
    while (!watched[stop].revents) {
        if (poll(watched, stop + 1, -1) < 0)
            continue;
        for (size_t i = 0; i < stop; i++) {
            if (watched[i].revents & POLLIN)
                (i % 2 ? take_async_event : take_completion_event)(&self->groups[i / 2]);
            else if (watched[i].revents)
                watched[i].fd = -1; /* the device was removed, and would wake us for ever */
        }
    }
    return NULL;
}

/* Destroying a queue takes back its events, so one that poll() promised may be gone. */
static covey_status set_nonblocking(int fd)
{
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) != 0)
        return fail_errno(errno, "cannot make a NIC's events non-blocking");
    return COVEY_OK;
}

covey_status events_start(event_thread *self, nic_set *nics)
{
    *self = (event_thread){.stop_fd = eventfd(0, EFD_CLOEXEC)};
    if (self->stop_fd < 0)
        return fail_errno(errno, "cannot make an eventfd");
    for (nic *card = nics->nics; card < nics->nics + nics->count; card++) {
        struct ibv_comp_channel *channel = libibverbs.ibv_create_comp_channel(card->context);
        if (!channel)
            return fail_errno(errno, "%s cannot make a completion channel", card->name);
        lane_group *group = &self->groups[self->count++];
        *group = (lane_group){.card = card, .channel = channel};
        pthread_mutex_init(&group->lock, NULL);
        list_init(&group->lanes);
        COVEY_TRY(set_nonblocking(channel->fd));
        COVEY_TRY(set_nonblocking(card->context->async_fd));
    }
    COVEY_TRY(thread_start("covey-verbs", events_run, self, &self->thread));
    self->running = true;
    return COVEY_OK;
}

void events_stop(event_thread *self)
{
    if (self->running) {
        (void)eventfd_write(self->stop_fd, 1);
        pthread_join(self->thread, NULL);
    }
    if (self->stop_fd >= 0)
        (void)close(self->stop_fd);
    for (size_t i = 0; i < self->count; i++) {
        (void)libibverbs.ibv_destroy_comp_channel(self->groups[i].channel);
        pthread_mutex_destroy(&self->groups[i].lock);
    }
}
