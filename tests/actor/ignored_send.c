/* Compiled by test_macros.c: USE is nothing, or a cast to void. */
#include <covey/covey.h>

#ifndef USE
#define USE (void)
#endif

void send_both(covey_ctx *ctx, covey_ref to, const covey_mesh *mesh, ProtobufCMessage *message);

void send_both(covey_ctx *ctx, covey_ref to, const covey_mesh *mesh, ProtobufCMessage *message)
{
    USE covey_send(ctx, to, message);
    USE covey_mesh_send(ctx, mesh, message);
}
