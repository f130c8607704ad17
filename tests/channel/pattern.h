/* The bytes that tests send: a function of the place in the stream, for the host and for kernels.
 */
#pragma once

#include <covey/channel_protocol.h>

COVEY_SHARED_FN uint8_t pattern_at(uint64_t position)
{
    uint64_t mixed = (position + 1) * 0x9e3779b97f4a7c15U;
    return (uint8_t)((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9U >> 56);
}
