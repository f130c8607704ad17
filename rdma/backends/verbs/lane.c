#include "rdma/backends/verbs/lane.h"

#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/backends/verbs/libibverbs.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define INLINE_BYTES 64
#define PACKET_NUMBER_MASK 0xffffff

/* The most that is finite everywhere: Soft-RoCE takes 7 as "for ever". */
#define RETRIES 6

void lane_init(lane *self, const covey_pair *pair, uint32_t index, nic_pair nics, lane_group *group)
{
    *self = (lane){.pair = pair, .index = index, .nics = nics, .group = group};
    pthread_mutex_init(&self->lock, NULL);
    list_init(&self->in_group);
    list_init(&self->waiting);
    list_init(&self->in_flight);
}

void lane_destroy(lane *self)
{
    lane_close(self);
    pthread_mutex_destroy(&self->lock);
}

/* The words have pages to themselves, because fork safety may withhold those from a child. */
static covey_status create_replies(lane *self)
{
    size_t bytes = PROBE_BYTES + self->depth * sizeof(uint64_t);
    void *words = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words == MAP_FAILED)
        return fail_no_memory();
    self->replies = libibverbs.ibv_reg_mr_iova2(
        self->group->card->domain, words, bytes, (uintptr_t)words,
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    if (self->replies) {
        self->offer.probe_address = (uintptr_t)words;
        self->offer.probe_key = self->replies->rkey;
        return COVEY_OK;
    }
    int error = errno;
    (void)munmap(words, bytes);
    return nic_fail_pinning(self->group->card, error, "register a lane's memory");
}

static covey_status create_queues(lane *self)
{
    const nic *card = self->group->card;
    /* A fault flushes every request with a completion of its own, signalled or not. */
    self->completions =
        libibverbs.ibv_create_cq(card->context, (int)self->depth + 1, self, self->group->channel,
                                 (int)(self->index % (uint32_t)card->context->num_comp_vectors));
    if (!self->completions)
        return nic_fail_pinning(card, errno, "make a completion queue");
    int error = ibv_req_notify_cq(self->completions, 0);
    if (error)
        return fail_errno(error, "%s cannot arm a completion queue", card->name);

    /* No call tells how much a NIC can inline, alone or together with its most ranges. */
    int ranges = MAX(MIN(MIN(card->limits.max_sge, card->limits.max_sge_rd), MOST_GATHERED), 1);
    const struct {
        uint32_t ranges, inline_bytes;
    } shapes[] = {{(uint32_t)ranges, INLINE_BYTES}, {(uint32_t)ranges, 0}, {1, 0}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes && !self->queue; i++) {
        struct ibv_qp_init_attr wanted = {
            .qp_context = self,
            .send_cq = self->completions,
            .recv_cq = self->completions,
            .cap = {self->depth, 1, shapes[i].ranges, 1, shapes[i].inline_bytes},
            .qp_type = IBV_QPT_RC,
        };
        self->queue = libibverbs.ibv_create_qp(card->domain, &wanted);
        self->inline_bytes = shapes[i].inline_bytes;
        self->gathered = shapes[i].ranges;
    }
    return self->queue ? COVEY_OK : nic_fail_pinning(card, errno, "make a queue pair");
}

static covey_status prepare(lane *self)
{
    const nic *card = self->group->card;
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .port_num = card->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                           (card->limits.atomic_cap ? IBV_ACCESS_REMOTE_ATOMIC : 0),
    };
    COVEY_TRY(nic_query(card, &self->offer.port));
    COVEY_TRY(nic_pkey_index(card, &initial.pkey_index));
    int64_t most = MIN(card->limits.max_qp_wr, card->limits.max_cqe - 1);
    int64_t wanted = setting_number(SETTING_VERBS_QUEUE_DEPTH);
    self->depth = (uint32_t)MIN(wanted, most);
    COVEY_TRY(create_replies(self));
    COVEY_TRY(create_queues(self));
    int error = libibverbs.ibv_modify_qp(self->queue, &initial,
                                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                                             IBV_QP_ACCESS_FLAGS);
    if (error)
        return fail_errno(error, "%s cannot set up a queue pair", card->name);
    self->offer.queue_number = self->queue->qp_num;
    if (strcasecmp(setting_text(SETTING_VERBS_ECE), "on") != 0 ||
        libibverbs.ibv_query_ece(self->queue, &self->offer.ece) != 0)
        self->offer.ece = (struct ibv_ece){0};
    /* Queue numbers are reused, and a packet of the last epoch must not fit this one. */
    COVEY_TRY(random_bytes(&self->offer.first_packet, sizeof self->offer.first_packet));
    self->offer.first_packet &= PACKET_NUMBER_MASK;
    return COVEY_OK;
}

covey_status lane_open(lane *self, covey_parcel *offer)
{
    pthread_mutex_lock(&self->group->lock);
    list_append(&self->group->lanes, &self->in_group);
    pthread_mutex_unlock(&self->group->lock);

    pthread_mutex_lock(&self->lock);
    self->state = QUEUE_OPEN;
    self->posted = self->signalled = self->completed = 0;
    covey_status status = prepare(self);
    if (status == COVEY_OK)
        status = offer_write(&self->offer, offer);
    pthread_mutex_unlock(&self->lock);
    if (status != COVEY_OK)
        lane_close(self);
    return status;
}

/* The NIC waits 4.096 us times two to this power. */
static uint8_t timeout_exponent(void)
{
    covey_duration wanted = setting_number(SETTING_VERBS_ACK_TIMEOUT);
    uint8_t exponent = 1;
    while (INT64_C(4096) << exponent < wanted)
        exponent++;
    return exponent;
}

/*
 * What the options mean is the vendor's secret, and both ends offer at once, so there is no round
 * in which to reduce them. They are used where both NICs offer the same.
 */
static bool shares_ece(const lane *self, const lane_offer *peer)
{
    return peer->ece.options && peer->ece.options == self->offer.ece.options &&
           peer->ece.vendor_id == self->offer.ece.vendor_id;
}

static covey_status join_peer(lane *self, const lane_offer *peer)
{
    const nic *card = self->group->card;
    const nic_port *ours = &self->offer.port;
    uint32_t reads = MIN((uint32_t)card->limits.max_qp_init_rd_atom, peer->port.reads);
    struct ibv_qp_attr path = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = MIN(ours->mtu, peer->port.mtu),
        .dest_qp_num = peer->queue_number,
        .rq_psn = peer->first_packet,
        .max_dest_rd_atomic = (uint8_t)MIN(ours->reads, 128),
        .ah_attr.port_num = card->port,
        .ah_attr.sl = (uint8_t)setting_number(SETTING_VERBS_SERVICE_LEVEL),
        .ah_attr.grh.traffic_class = (uint8_t)setting_number(SETTING_VERBS_TRAFFIC_CLASS),
        .sq_psn = self->offer.first_packet,
        .max_rd_atomic = (uint8_t)MIN(reads, 128),
        .timeout = timeout_exponent(),
        .retry_cnt = RETRIES,
    };
    COVEY_TRY(pairing_address(ours, &peer->port, self->pair->first, &path.ah_attr));
    struct ibv_ece ece = self->offer.ece;
    int error = shares_ece(self, peer) ? libibverbs.ibv_set_ece(self->queue, &ece) : 0;
    if (error)
        return fail_errno(error, "%s refuses its own ECE options; set COVEY_VERBS_ECE=off",
                          card->name);
    error = libibverbs.ibv_modify_qp(self->queue, &path,
                                     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                         IBV_QP_MIN_RNR_TIMER);
    if (error)
        return fail_errno(error,
                          "%s (GID %u) finds no way to the peer's %s; check the route between "
                          "them, or set COVEY_VERBS_DEVICES or COVEY_VERBS_GID_INDEX",
                          card->name, path.ah_attr.grh.sgid_index, peer->port.name);
    path.qp_state = IBV_QPS_RTS;
    error = libibverbs.ibv_modify_qp(self->queue, &path,
                                     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
                                         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    return error ? fail_errno(error, "%s cannot start a queue pair", card->name) : COVEY_OK;
}

covey_status lane_connect(lane *self, const covey_parcel *offer)
{
    lane_offer peer;
    COVEY_TRY(offer_read(offer, &peer));
    /* Unlocked, since finding a route can take a second. Nothing is posted until it is ready. */
    COVEY_TRY(join_peer(self, &peer));
    pthread_mutex_lock(&self->lock);
    memcpy(self->peer_name, peer.port.name, sizeof self->peer_name);
    self->peer_probe_address = peer.probe_address;
    self->peer_probe_key = peer.probe_key;
    self->unordered = shares_ece(self, &peer);
    self->message_bytes = MIN(self->offer.port.message_bytes, peer.port.message_bytes);
    covey_status status = COVEY_OK;
    if (self->state == QUEUE_OPEN)
        self->state = QUEUE_READY;
    else
        status = fail(COVEY_IO, "%s", self->why);
    pthread_mutex_unlock(&self->lock);
    return status;
}

bool lane_mark_broken(lane *self, covey_status verdict, const char *what)
{
    assert_locked(&self->lock);
    if (self->state != QUEUE_OPEN && self->state != QUEUE_READY)
        return false;
    self->state = QUEUE_BROKEN;
    self->verdict = verdict;
    (void)snprintf(self->why, sizeof self->why, "%s to the peer's %s: %s", self->group->card->name,
                   *self->peer_name ? self->peer_name : "NIC", what);
    return true;
}

void lane_report(lane *self)
{
    char why[LANE_WHY_BYTES];
    pthread_mutex_lock(&self->lock);
    bool broken = self->state == QUEUE_BROKEN;
    memcpy(why, self->why, sizeof why);
    pthread_mutex_unlock(&self->lock);
    if (broken)
        covey_lane_failed(self->pair, self->index, why);
}

void lane_fault(lane *self, const char *what)
{
    pthread_mutex_lock(&self->lock);
    bool broke = lane_mark_broken(self, COVEY_IO, what);
    pthread_mutex_unlock(&self->lock);
    if (broke)
        lane_report(self);
}

static void destroy_queues(lane *self)
{
    int error = self->queue ? libibverbs.ibv_destroy_qp(self->queue) : 0;
    if (!error && self->completions)
        error = libibverbs.ibv_destroy_cq(self->completions);
    if (!error && self->replies) {
        void *words = self->replies->addr;
        size_t bytes = self->replies->length;
        error = libibverbs.ibv_dereg_mr(self->replies);
        (void)munmap(words, bytes);
    }
    /* Only a device that has died refuses, and that moves no more bytes. */
    if (error)
        log_write(COVEY_LOG_ERROR, "%s cannot destroy a queue pair (errno %d)",
                  self->group->card->name, error);
    self->queue = NULL;
    self->completions = NULL;
    self->replies = NULL;
}

void lane_close(lane *self)
{
    pthread_mutex_lock(&self->group->lock);
    list_remove(&self->in_group);
    pthread_mutex_unlock(&self->group->lock);

    /*
     * The peer closes the lane when we send a bad request, perhaps before we have polled the
     * completion that says what was wrong. Poll first, so that the batch gets that cause.
     */
    list_node ended;
    list_init(&ended);
    lane_progress(self, &ended);
    batches_succeed(&ended);

    char why[LANE_WHY_BYTES];
    pthread_mutex_lock(&self->lock);
    (void)lane_mark_broken(self, COVEY_IO, "the lane was closed");
    covey_status verdict = self->verdict;
    memcpy(why, self->why, sizeof why);
    self->state = QUEUE_CLOSED;
    list_splice(&ended, &self->in_flight);
    list_splice(&ended, &self->waiting);
    atomic_store_explicit(&self->busy, false, memory_order_relaxed);
    pthread_mutex_unlock(&self->lock);

    /* Unlocked, since this waits for the event thread. Nobody else uses a closed lane's queues. */
    destroy_queues(self);
    batches_fail(&ended, verdict, why);
}
