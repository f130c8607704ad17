/* Everything that an actor program usually needs. */
#ifndef COVEY_H
#define COVEY_H

#include <covey/actor.h>
#include <covey/job.h>
#include <covey/log.h>
#include <covey/mesh.h>
#include <covey/transport.h>

#endif
