/*
 * Everything that an actor program usually needs. Include the rest by name: group.h, plan.h,
 * tensors.h, weights.h, channel.h, snapshot.h, cuda.h and backend.h.
 */
#ifndef COVEY_H
#define COVEY_H

#include <covey/actor.h>
#include <covey/async.h>
#include <covey/job.h>
#include <covey/log.h>
#include <covey/mesh.h>
#include <covey/transport.h>

#endif
