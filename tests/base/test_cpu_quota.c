#include "base/cpu_quota.h"
#include "tests/support/support.h"

#include <limits.h>
#include <string.h>

static void put(const char *root, const char *name, const char *text)
{
    const char *path = test_format("%s/%s", root, name);
    assert_exits(program_start(ARGS("install", "-D", "/dev/null", path)), 0);
    test_write_file(path, text, strlen(text));
}

Test(cpu_quota, is_the_least_of_a_group_and_its_ancestors_rounded_up)
{
    const char *root = test_directory();
    cr_assert_eq(cpu_quota(root), UINT_MAX);
    put(root, "proc/self/cgroup", "0::/pods/a:b/container\n");
    put(root, "sys/fs/cgroup/pods/a:b/container/cpu.max", "max 100000\n");
    put(root, "sys/fs/cgroup/pods/other/cpu.max", "100000 100000\n");
    cr_assert_eq(cpu_quota(root), UINT_MAX);
    put(root, "sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
    cr_assert_eq(cpu_quota(root), 8);
    put(root, "sys/fs/cgroup/pods/a:b/cpu.max", "125000 50000\n");
    cr_assert_eq(cpu_quota(root), 3);
    put(root, "sys/fs/cgroup/pods/a:b/container/cpu.max", "1000 100000\n");
    cr_assert_eq(cpu_quota(root), 1);
}

Test(cpu_quota, is_at_the_mount_point_in_a_cgroup_namespace)
{
    const char *root = test_directory();
    put(root, "sys/fs/cgroup/cpu.max", "400000 100000\n");
    put(root, "proc/self/cgroup", "0::/\n");
    cr_assert_eq(cpu_quota(root), 4);
    put(root, "proc/self/cgroup", "0::/../elsewhere\n");
    cr_assert_eq(cpu_quota(root), UINT_MAX);
}

Test(cpu_quota, follows_the_cpu_controller_of_version_1)
{
    const char *root = test_directory();
    put(root, "proc/self/cgroup",
        "5:cpuset:/other\n4:cpuacct,cpu:/docker/a\n1:name=systemd:/\n0::/");
    put(root, "sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
    put(root, "sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    cr_assert_eq(cpu_quota(root), UINT_MAX);

    /* Docker mounts the container's group in the place of the host's root. */
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "600000\n");
    cr_assert_eq(cpu_quota(root), 6);
    put(root, "sys/fs/cgroup/cpu/docker/a/cpu.cfs_quota_us", "40000\n");
    put(root, "sys/fs/cgroup/cpu/docker/a/cpu.cfs_period_us", "20000\n");
    cr_assert_eq(cpu_quota(root), 2);
}
