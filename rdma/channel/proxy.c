#include "rdma/channel/proxy.h"

#include "base/status.h"

/* False if the next request has not been made. A kernel's stray store must not crash the host. */
static bool request_take(channel_proxy *proxy)
{
    channel_sender *sender = proxy->sender;
    const covey_request *next = &sender->board->requests[proxy->posted % COVEY_CHANNEL_WRITES];
    /* Pairs with the release in covey_device_announce(). */
    if (__atomic_load_n(&next->number, __ATOMIC_ACQUIRE) != proxy->posted + 1)
        return false;
    covey_request request = *next;
    if (request.source >= COVEY_SOURCE_TOTAL || !proxy->sources[request.source] ||
        request.counter > COVEY_COUNTER_SIGNAL || !sender_has_room(sender)) {
        sender_abort(sender,
                     fail(COVEY_CORRUPT, "a kernel has overwritten the channel's own memory"));
        return false;
    }
    covey_view source = {proxy->sources[request.source], request.source_offset, request.bytes,
                         COVEY_READ};
    sender_post(sender, source, request.target_offset, (uint32_t)request.counter, request.value);
    proxy->posted++;
    return true;
}

static bool credit_take(channel_proxy *proxy)
{
    uint64_t due = word_load(&proxy->sender->board->credit_due);
    if (due == proxy->credit)
        return false;
    proxy->credit = due;
    sender_raise(proxy->sender, COVEY_COUNTER_CREDIT, due);
    return true;
}

static void *proxy_run(void *arg)
{
    channel_proxy *proxy = arg;
    backoff waiting = {.bell = &proxy->sender->bell, .spin = proxy->spin};
    while (!sender_notice_abort(proxy->sender)) {
        bool stopping = atomic_load(&proxy->stopping); /* first, so that no request is missed */
        sender_poll(proxy->sender);
        bool credited = credit_take(proxy);
        if (request_take(proxy) || credited)
            backoff_reset(&waiting);
        else if (stopping)
            break;
        else
            backoff_pause(&waiting, COVEY_FOREVER);
    }
    return NULL;
}

covey_status proxy_start(channel_proxy *proxy)
{
    proxy->posted = sender_posted(proxy->sender);
    word_store(&proxy->sender->board->credit_due, 0);
    COVEY_TRY(thread_start("covey-proxy", proxy_run, proxy, &proxy->thread));
    proxy->running = true;
    return COVEY_OK;
}

void proxy_stop(channel_proxy *proxy)
{
    if (!proxy->running)
        return;
    atomic_store(&proxy->stopping, true);
    doorbell_ring(&proxy->sender->bell);
    pthread_join(proxy->thread, NULL);
    proxy->running = false;
}
