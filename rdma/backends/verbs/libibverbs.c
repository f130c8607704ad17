#include "rdma/backends/verbs/libibverbs.h"

libibverbs_calls libibverbs;

covey_status libibverbs_load(void)
{
#define LIBIBVERBS_CALL(name, version) {#name, version, &libibverbs.name},
    static const library_call calls[] = {LIBIBVERBS_CALLS(LIBIBVERBS_CALL)};
    static lazy_library library = {
        .soname = "libibverbs.so.1",
        .need = "RDMA needs rdma-core 35 or later (the package ibverbs-providers or libibverbs)",
        .calls = calls,
        .call_count = sizeof calls / sizeof *calls,
    };
    return library_load(&library);
}
