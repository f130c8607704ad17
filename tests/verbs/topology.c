/* NIC distance, on sysfs trees shaped like real hosts'. */
#include "rdma/backends/verbs/topology.h"
#include "rdma/backends/verbs/nic.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static char root[] = "/tmp/covey-sysfs-XXXXXX";

static void tree_create(void)
{
    cr_assert_not_null(mkdtemp(root));
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void tree_remove(void)
{
    (void)nftw(root, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

TestSuite(topology, .init = tree_create, .fini = tree_remove);

static void make_parents(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(path, 0700);
        *slash = '/';
    }
}

static void add_file(const char *directory, const char *name, const char *text)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/devices/%s/%s", root, directory, name);
    make_parents(path);
    FILE *file = fopen(path, "we");
    cr_assert_not_null(file);
    cr_assert_gt(fprintf(file, "%s\n", text), 0);
    cr_assert_eq(fclose(file), 0);
}

/* A GPU if `nic_name` is NULL. */
static void add_device(const char *nic_name, const char *node, const char *where)
{
    char link[PATH_MAX], target[PATH_MAX];
    add_file(where, "numa_node", node);
    (void)snprintf(target, sizeof target, "%s/devices/%s", root, where);
    if (nic_name)
        (void)snprintf(link, sizeof link, "%s/class/infiniband/%s/device", root, nic_name);
    else
        (void)snprintf(link, sizeof link, "%s/bus/pci/devices%s", root, strrchr(where, '/'));
    make_parents(link);
    cr_assert_eq(symlink(target, link), 0);
}

static unsigned from(bus_location memory, const char *nic_name)
{
    bus_location card = location_of_nic(root, nic_name);
    return location_distance(root, &memory, &card);
}

#define SWITCH_A "pci0000:00/0000:00:01.1/0000:01:00.0/"
#define LEAF_0 SWITCH_A "0000:02:00.0/0000:03:00.0/"
#define LEAF_1 SWITCH_A "0000:02:04.0/0000:09:00.0/"

/* Two levels of switches, with a GPU and a NIC under each leaf, and four NUMA nodes. */
static void add_dgx(void)
{
    add_device(NULL, "1", LEAF_0 "0000:04:00.0/0000:05:00.0/0000:06:00.0/0000:07:00.0");
    add_device("mlx5_0", "1", LEAF_0 "0000:04:10.0/0000:08:00.0");
    add_device(NULL, "1", LEAF_1 "0000:0a:10.0/0000:0d:00.0/0000:0e:00.0/0000:0f:00.0");
    add_device("mlx5_1", "1", LEAF_1 "0000:0a:00.0/0000:0c:00.0");
    add_device("mlx5_2", "1", "pci0000:00/0000:00:01.2/0000:11:00.0");
    add_device("mlx5_3", "1", "pci0000:20/0000:20:01.1/0000:21:00.0");
    add_device("mlx5_4", "0", "pci0000:40/0000:40:01.1/0000:41:00.0");
    add_device("mlx5_5", "3", "pci0000:80/0000:80:01.1/0000:81:00.0");
    add_file("system/node/node1", "distance", "12 10 32 32");
}

Test(topology, a_gpu_ranks_nics_by_switch_then_bridge_then_node)
{
    add_dgx();
    bus_location gpu = location_of_pci(root, "0000:07:00.0");
    const char *nearest_first[] = {"mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_4", "mlx5_5"};
    for (size_t i = 1; i < 6; i++)
        cr_assert_lt(from(gpu, nearest_first[i - 1]), from(gpu, nearest_first[i]), "%zu", i);
    cr_assert_str_eq(distance_text(from(gpu, "mlx5_1")), "behind one PCI switch");
    cr_assert_str_eq(distance_text(from(gpu, "mlx5_2")), "on one PCI host bridge");
    cr_assert_str_eq(distance_text(from(gpu, "mlx5_4")), "on another NUMA node");

    bus_location neighbour = location_of_pci(root, "0000:0f:00.0");
    cr_assert_lt(from(neighbour, "mlx5_1"), from(neighbour, "mlx5_0"));
}

Test(topology, host_memory_is_equally_near_every_nic_of_its_node)
{
    add_dgx();
    bus_location memory = {.node = 1}, spread = {.node = -1};
    cr_assert_eq(from(memory, "mlx5_0"), from(memory, "mlx5_3"));
    cr_assert_lt(from(memory, "mlx5_3"), from(memory, "mlx5_4"));
    cr_assert_eq(from(spread, "mlx5_0"), from(spread, "mlx5_5"));
}

Test(topology, a_flat_virtual_bus_goes_by_node)
{
    add_device(NULL, "0", "pci0000:00/0000:00:04.0");
    add_device("near", "0", "pci0000:00/0000:00:10.0");
    add_device("far", "1", "pci0000:00/0000:00:05.0");
    bus_location gpu = location_of_pci(root, "0000:00:04.0");
    cr_assert_lt(from(gpu, "near"), from(gpu, "far"));
}

Test(topology, what_sysfs_does_not_know_is_neither_near_nor_far)
{
    add_device(NULL, "-1", "pci0000:00/0000:00:04.0");
    add_device("odd", "junk", "virtual/net/veth0");
    bus_location gpu = location_of_pci(root, "0000:00:04.0");
    cr_assert_eq(from(gpu, "odd"), DISTANCE_NODE);
    cr_assert_eq(from(gpu, "absent"), DISTANCE_NODE);
}

Test(filter, names_devices_and_ports_exactly)
{
    cr_assert(nic_is_wanted("", "mlx5_1", 1));
    cr_assert(nic_is_wanted("mlx5_0, mlx5_1", "mlx5_1", 2));
    cr_assert_not(nic_is_wanted("mlx5_1", "mlx5_10", 1));
    cr_assert_not(nic_is_wanted("mlx5_10", "mlx5_1", 1));
    cr_assert(nic_is_wanted("mlx4_0:2", "mlx4_0", 2));
    cr_assert_not(nic_is_wanted("mlx4_0:2", "mlx4_0", 1));
    cr_assert_not(nic_is_wanted("^mlx5_0,mlx5_4,", "mlx5_4", 1));
    cr_assert(nic_is_wanted("^mlx5_0,mlx5_4,", "mlx5_2", 1));
}
