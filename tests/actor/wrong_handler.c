/* Compiles as it is. With WRONG defined, a handler takes another message than it is listed for. */
#include <covey/covey.h>

#ifdef WRONG
#define TAKEN Covey__Values
#else
#define TAKEN Covey__Ref
#endif

static covey_status on_ref(covey_ctx *ctx, int *self, const TAKEN *message)
{
    (void)self;
    return covey_reply(ctx, &message->base);
}

COVEY_ACTOR(checked, int, COVEY_ON(Covey__Ref, covey__ref, on_ref));
