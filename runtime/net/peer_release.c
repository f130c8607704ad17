/* Apart from peer.c, which calls the parts of a peer that need this. */
#include "net/peer.h"

void net_peer_release(net_peer *other)
{
    if (!other || atomic_fetch_sub_explicit(&other->references, 1, memory_order_acq_rel) != 1)
        return;
    free(other->cause);
    free(other);
}
