#pragma once

#include <covey/future.h>

/* Member `index` of a join, borrowed; NULL if `future` is no join or has no such member. */
covey_future *join_member(const covey_future *future, size_t index);
