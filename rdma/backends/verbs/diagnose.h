/* What `covey doctor` says about this host's RDMA NICs. */
#pragma once

#include <covey/layout.h>

typedef enum {
    VERBS_GOOD,
    VERBS_WARNING, /* transfers work, but more slowly or on fewer NICs */
    VERBS_FAULT,   /* transfers that would use `verbs` cannot */
} verbs_verdict;

/* `subject` is a port, "memlock", a GPU or "RDMA". Unless it is good, `text` has the remedy. */
typedef void verbs_finding_fn(void *arg, verbs_verdict verdict, const char *subject,
                              const char *text);

/*
 * Reports every port with its GID, the memlock limit, and each GPU's path to the NICs, which it
 * finds by registering. Only a host with a usable port starts CUDA. Returns whether it has one.
 */
bool verbs_diagnose(verbs_finding_fn *report, void *arg);

/* Describes how NICs reach a GPU, such as "dma-buf; nearest mlx5_0:1 (...)"; or fails with why not.
 */
covey_status verbs_probe_gpu(covey_device device, char *text, size_t capacity);
