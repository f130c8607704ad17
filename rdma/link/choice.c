#include "rdma/link/choice.h"

#include "base/clock.h"

#include <stdlib.h>
#include <sys/param.h>

/* Once the cheapest tier has let a path down, there may be a dozen more to try. */
#define LATER_HEAD_START COVEY_MILLISECONDS(20)

/* A transfer with no other way to go fails once every lane has failed this often in a row. */
#define FAULTS_BEFORE_GIVING_UP 3

/* ---- Ranking ---- */

/* `costs` has room for one cost for each lane. A lane is as dear as its dearest piece makes it. */
static void costs_raise(const peer_link *link, const covey_piece *piece, uint32_t *costs,
                        ranked_lane *ranked)
{
    const covey_backend *table = link->table;
    void *region = piece->region, *remote = piece->remote;
    uint64_t usable =
        table->usable_lanes ? table->usable_lanes(link->object, region, remote) : UINT64_MAX;
    uint64_t best = table->best_lanes ? table->best_lanes(link->object, region, remote) : 0;
    if (table->lane_costs)
        table->lane_costs(link->object, region, remote, costs);
    for (uint32_t i = 0; i < link->limits.lanes; i++) {
        uint64_t bit = i < COVEY_BACKEND_LANES ? (uint64_t)1 << i : 0;
        uint32_t cost = table->lane_costs ? costs[i] : !(best & bit);
        ranked[i].cost = MAX(ranked[i].cost, bit & ~usable ? COVEY_LANE_UNUSABLE : cost);
    }
}

static int compare_ranked(const void *a, const void *b)
{
    const ranked_lane *left = a, *right = b;
    if (left->cost != right->cost)
        return left->cost < right->cost ? -1 : 1;
    return left->index < right->index ? -1 : 1;
}

covey_status lanes_rank(const peer_link *link, const covey_piece *pieces, size_t count,
                        covey_duration patience, lane_set *lanes)
{
    const covey_backend *table = link->table;
    uint32_t all = link->limits.lanes, usable = 0;
    free(lanes->ranked);
    *lanes = (lane_set){NULL, all, table->probe ? clock_now() : 0, patience};
    if (!table->lane_costs && !table->usable_lanes && !table->best_lanes)
        return COVEY_OK;
    ranked_lane *ranked = lanes->ranked = calloc(all, sizeof *ranked + sizeof(uint32_t));
    if (!ranked)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        if (!i || pieces[i].region != pieces[i - 1].region ||
            pieces[i].remote != pieces[i - 1].remote)
            costs_raise(link, &pieces[i], (uint32_t *)(ranked + all), ranked);
    for (uint32_t i = 0; i < all; i++)
        if (ranked[i].cost != COVEY_LANE_UNUSABLE)
            ranked[usable++] = (ranked_lane){ranked[i].cost, i};
    qsort(ranked, usable, sizeof *ranked, compare_ranked);
    lanes->count = usable;
    return usable ? COVEY_OK
                  : fail(COVEY_UNAVAILABLE, "no lane reaches all the buffers; see `covey doctor`");
}

static link_lane *lane_at(const peer_link *link, const lane_set *lanes, uint32_t rank)
{
    return &link->lanes[lanes->ranked ? lanes->ranked[rank].index : rank];
}

/* The rank after the last of the tier that starts at `start`. */
static uint32_t tier_end(const lane_set *lanes, uint32_t start)
{
    uint32_t end = lanes->ranked ? start + 1 : lanes->count;
    while (end < lanes->count && lanes->ranked[end].cost == lanes->ranked[start].cost)
        end++;
    return end;
}

/* ---- Choosing ---- */

/* What a look at some lanes has found. */
typedef struct {
    peer_link *link;
    uint32_t depth;
    link_lane *chosen;
    bool waits; /* for room on a lane that is up, or for one that is on its way */
} lane_search;

static bool lane_rests(const link_lane *lane)
{
    return lane->faults && lane->retry_at > clock_now();
}

static void search_consider(lane_search *search, link_lane *lane)
{
    search->waits = true;
    if (lane->batches < search->depth && (!search->chosen || lane->bytes < search->chosen->bytes))
        search->chosen = lane;
}

static void lane_want(peer_link *link, link_lane *lane)
{
    if (lane->state != LANE_CLOSED)
        return;
    lane->state = LANE_WANTED;
    link_post_update(link);
}

/* Waits for a lane that is not up, unless the fabric has kept it waiting for `longest`. */
static void search_await(lane_search *search, const link_lane *lane, covey_duration longest)
{
    bool timed = lane->silent_since && longest != COVEY_FOREVER && search->link->table->probe;
    if (timed && lane->silent_since + longest <= clock_now())
        return;
    if (timed)
        link_wake_at(search->link, lane->silent_since + longest);
    search->waits = true;
}

static void search_tier(lane_search *search, const lane_set *lanes, uint32_t start, uint32_t end)
{
    for (uint32_t rank = start; rank < end; rank++) {
        link_lane *lane = lane_at(search->link, lanes, rank);
        if (lane_rests(lane))
            continue;
        lane_want(search->link, lane);
        if (lane->state == LANE_UP)
            search_consider(search, lane);
        else if (!lane->faults || !search->link->table->probe)
            search_await(search, lane, start ? LATER_HEAD_START : LANE_HEAD_START);
    }
}

/* Whether a transfer that has no lane should wait for this one, although it may be resting. */
static bool lane_is_worth_a_try(const peer_link *link, const lane_set *lanes, const link_lane *lane)
{
    if (lanes->patience != COVEY_FOREVER)
        return lane->faults <= (unsigned)lane->has_worked;
    /*
     * Probed lanes take long to fail, so of many there would always be one on its way. Each is
     * therefore waited for only until it has failed once in this path's time.
     */
    bool on_its_way = lane->state >= LANE_WANTED && lane->state <= LANE_PROBING;
    return lane->faults < FAULTS_BEFORE_GIVING_UP ||
           (on_its_way && (!link->table->probe || lane->failed_at < lanes->made_at));
}

static void search_last_resort(lane_search *search, const lane_set *lanes)
{
    for (uint32_t rank = 0; rank < lanes->count; rank++)
        if (lane_at(search->link, lanes, rank)->state == LANE_UP)
            search_consider(search, lane_at(search->link, lanes, rank));
    if (search->waits)
        return;
    for (uint32_t rank = 0; rank < lanes->count; rank++) {
        link_lane *lane = lane_at(search->link, lanes, rank);
        if (!lane_is_worth_a_try(search->link, lanes, lane))
            continue;
        lane_want(search->link, lane);
        search_await(search, lane, lanes->patience);
    }
}

covey_status lane_choose(peer_link *link, const lane_set *lanes, uint32_t depth, int *index)
{
    if (link_awaits_peer(link))
        return COVEY_PENDING;
    lane_search search = {.link = link, .depth = depth};
    for (uint32_t start = 0, end; start < lanes->count && !search.waits; start = end) {
        end = tier_end(lanes, start);
        search_tier(&search, lanes, start, end);
    }
    if (!search.waits)
        search_last_resort(&search, lanes);
    if (search.chosen)
        *index = (int)(search.chosen - link->lanes);
    if (search.waits)
        return search.chosen ? COVEY_OK : COVEY_PENDING;
    if (link->last_fault.status != COVEY_OK)
        return lanes_fail(link, "every lane keeps failing");
    return fail(COVEY_IO, "no probe has come back on any lane, so the fabric drops its packets");
}

bool lane_take_fast(peer_link *link, const lane_set *lanes, uint32_t depth, int *index)
{
    link_lane *chosen = NULL;
    for (uint32_t rank = 0, end = 0; link->fast && rank < lanes->count && !chosen;) {
        bool all_rest = true;
        for (end = tier_end(lanes, end); rank < end; rank++) {
            link_lane *lane = lane_at(link, lanes, rank);
            if (lane->state == LANE_UP && !lane->faults)
                chosen = chosen && chosen->batches <= lane->batches ? chosen : lane;
            else
                all_rest = all_rest && lane_rests(lane);
        }
        if (!all_rest)
            break;
    }
    if (!chosen || !lane_reserve(chosen, depth))
        return false;
    *index = (int)(chosen - link->lanes);
    return true;
}
