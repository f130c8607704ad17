/* A host on which fork() cannot be made safe. It needs no device: fakes stand in for one. */
#include "rdma/backends/verbs/libibverbs.h"
#include "rdma/backends/verbs/nic.h"
#include "tests/support/support.h"

#include <errno.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __real_access(const char *path, int mode);
int __wrap_access(const char *path, int mode);

int __wrap_access(const char *path, int mode)
{
    return strcmp(path, "/sys/class/infiniband_verbs") == 0 ? 0 : __real_access(path, mode);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static int lists;

static struct ibv_device **fake_get_device_list(int *count)
{
    static struct ibv_device device = {.name = "made_up"}, *list[] = {&device, NULL};
    lists++;
    *count = 1;
    return list;
}

static void fake_free_device_list(struct ibv_device **list)
{
    (void)list;
    lists--;
}

static enum ibv_fork_status fake_is_fork_initialized(void)
{
    return IBV_FORK_DISABLED;
}

static int fake_fork_init(void)
{
    return EINVAL;
}

Test(fork, that_is_unsafe_rules_out_every_nic_each_time)
{
    libibverbs.ibv_get_device_list = fake_get_device_list;
    libibverbs.ibv_free_device_list = fake_free_device_list;
    libibverbs.ibv_is_fork_initialized = fake_is_fork_initialized;
    libibverbs.ibv_fork_init = fake_fork_init;
    for (int round = 0; round < 2; round++) {
        nic_set set;
        assert_fails(nic_set_open(&set, NULL, NULL), COVEY_UNAVAILABLE, "RDMAV_FORK_SAFE=1");
        cr_assert_eq(set.count, 0);
        cr_assert_eq(lists, 0);
    }
}
