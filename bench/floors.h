/* What the floors share. */
#pragma once

#include "bench/bench.h"

/* The two halves of a blocking connection on loopback. The caller closes `fd` unless it is -1. */
covey_status tcp_dial(bench_peer *peer, int *fd);
covey_status tcp_answer(bench_peer *parent, int *fd);
