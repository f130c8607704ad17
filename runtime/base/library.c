#include "base/library.h"

#include "base/status.h"

#include <dlfcn.h>
#include <stdatomic.h>

static covey_status load_failure(const lazy_library *library)
{
    const char *why = dlerror();
    return fail(COVEY_UNAVAILABLE, "%s, and %s cannot be loaded: %s", library->need,
                library->soname, why ? why : "no reason given");
}

/*
 * No lock, which a fork could leave held. Of threads that race, only the first writes each pointer,
 * so none is written while a thread that has finished is reading it.
 */
covey_status library_load(lazy_library *library)
{
    if (atomic_load(&library->loaded))
        return COVEY_OK;
    int flags = RTLD_LAZY | RTLD_LOCAL | (library->bundled ? RTLD_DEEPBIND : 0);
    void *handle = dlopen(library->soname, flags);
    if (!handle)
        return load_failure(library);
    for (size_t i = 0; i < library->call_count; i++) {
        const library_call *call = &library->calls[i];
        void *function =
            call->version ? dlvsym(handle, call->name, call->version) : dlsym(handle, call->name);
        if (!function)
            return load_failure(library);
        (void)atomic_compare_exchange_strong((void *_Atomic *)call->pointer, &(void *){NULL},
                                             function);
    }
    atomic_store(&library->loaded, true);
    return COVEY_OK;
}
