/*
 * The host's libibverbs, loaded only if there is an RDMA driver. Call it as
 * `libibverbs.ibv_create_qp(...)`. Each function is named with the version whose arguments verbs.h
 * declares, since the library keeps older ones under the same names.
 *
 * The inline functions of verbs.h that only go through a device's own table, such as
 * ibv_post_send(), are called as usual. Those that call the library would not link.
 */
#pragma once

#include "base/library.h"

#include <infiniband/verbs.h>

#define LIBIBVERBS_CALLS(X)                                                                        \
    X(_ibv_query_gid_table, "IBVERBS_1.11")                                                        \
    X(ibv_ack_async_event, "IBVERBS_1.1")                                                          \
    X(ibv_ack_cq_events, "IBVERBS_1.1")                                                            \
    X(ibv_alloc_pd, "IBVERBS_1.1")                                                                 \
    X(ibv_close_device, "IBVERBS_1.1")                                                             \
    X(ibv_create_comp_channel, "IBVERBS_1.0")                                                      \
    X(ibv_create_cq, "IBVERBS_1.1")                                                                \
    X(ibv_create_qp, "IBVERBS_1.1")                                                                \
    X(ibv_dealloc_pd, "IBVERBS_1.1")                                                               \
    X(ibv_dereg_mr, "IBVERBS_1.1")                                                                 \
    X(ibv_destroy_comp_channel, "IBVERBS_1.0")                                                     \
    X(ibv_destroy_cq, "IBVERBS_1.1")                                                               \
    X(ibv_destroy_qp, "IBVERBS_1.1")                                                               \
    X(ibv_event_type_str, "IBVERBS_1.1")                                                           \
    X(ibv_fork_init, "IBVERBS_1.1")                                                                \
    X(ibv_free_device_list, "IBVERBS_1.1")                                                         \
    X(ibv_get_async_event, "IBVERBS_1.1")                                                          \
    X(ibv_get_cq_event, "IBVERBS_1.1")                                                             \
    X(ibv_get_device_list, "IBVERBS_1.1")                                                          \
    X(ibv_get_pkey_index, "IBVERBS_1.5")                                                           \
    X(ibv_is_fork_initialized, "IBVERBS_1.13")                                                     \
    X(ibv_modify_qp, "IBVERBS_1.1")                                                                \
    X(ibv_open_device, "IBVERBS_1.1")                                                              \
    X(ibv_query_device, "IBVERBS_1.1")                                                             \
    X(ibv_query_ece, "IBVERBS_1.10")                                                               \
    X(ibv_query_port, "IBVERBS_1.1")                                                               \
    X(ibv_reg_dmabuf_mr, "IBVERBS_1.12")                                                           \
    X(ibv_reg_mr_iova2, "IBVERBS_1.8")                                                             \
    X(ibv_set_ece, "IBVERBS_1.10")                                                                 \
    X(ibv_wc_status_str, "IBVERBS_1.1")

typedef struct {
    LIBIBVERBS_CALLS(LIBRARY_FIELD)
} libibverbs_calls;

/* Filled in once libibverbs_load() has succeeded. */
extern libibverbs_calls libibverbs;

/* As library_load(). */
covey_status libibverbs_load(void);
