/* The bytes that covey_channel_bind() gives, by which an end finds its peer. */
#pragma once

#include "rdma/channel/channel.h"
#include "wire/channel.pb-c.h"

/* Checks the peer's offer against this end's options, and keeps its id and handles. */
covey_status channel_offer_read(covey_channel *channel, const Wire__ChannelOffer *offer);
