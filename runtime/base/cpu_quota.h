/* The limit on CPU time from `docker --cpus`, Kubernetes' `limits.cpu` or systemd's CPUQuota. */
#pragma once

/*
 * In CPUs, rounded up: the least of this process's cgroup and its ancestors, in cgroup v1 or v2.
 * UINT_MAX if there is none. `root` is what /proc and /sys are under: "" but in tests.
 */
unsigned cpu_quota(const char *root);
