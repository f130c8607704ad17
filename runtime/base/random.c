#include "base/random.h"

#include "base/status.h"

#include <errno.h>
#include <sys/random.h>

covey_status random_bytes(void *bytes, size_t count)
{
    if (getentropy(bytes, count) != 0)
        return fail_errno(errno, "cannot get random bytes");
    return COVEY_OK;
}

covey_status random_id(uint64_t *id)
{
    COVEY_TRY(random_bytes(id, sizeof *id));
    *id += !*id;
    return COVEY_OK;
}
