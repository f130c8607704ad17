/* Ends the work of a call that Ctrl-C has interrupted. */
#include <covey/future.h>

/* Cancels and waits in one call, so that no second Ctrl-C can come between the two. */
COVEY_API void covey_python_abandon(covey_future *future);

void covey_python_abandon(covey_future *future)
{
    covey_future_cancel(future);
    (void)covey_wait(future);
}
