/* What `covey doctor` is told. */
#include "rdma/backends/verbs/diagnose.h"
#include "tests/verbs/rig.h"

#include <sys/resource.h>

static void collect(void *arg, verbs_verdict verdict, const char *subject, const char *text)
{
    static const char *const words[] = {"good", "warning", "fault"};
    const char **report = arg;
    *report = test_format("%s%s %s: %s\n", *report, words[verdict], subject, text);
}

static const char *diagnose(bool usable)
{
    const char *report = "";
    cr_assert_eq(verbs_diagnose(collect, &report), usable, "%s", report);
    return report;
}

static void restore_link(void)
{
    if (getenv("SOFTROCE_GUEST"))
        network("ip link set veth1 up");
}

TestSuite(doctor, .init = need_guest);

Test(doctor, lists_each_port_with_its_gid)
{
    const char *report = diagnose(true);
    assert_contains(report, "good rxe0:1: active, GID 1 is 192.0.2.1 (RoCE v2), MTU 4096");
    assert_contains(report, "good rxe1:1: active");
    assert_contains(report, "good memlock: unlimited");
}

Test(doctor, gives_a_remedy_for_a_dead_link_and_a_low_limit, .fini = restore_link)
{
    network("ip link set veth1 down");
    cr_assert_eq(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}), 0);
    const char *report = diagnose(true);
    assert_contains(report, "warning rxe1:1: rxe1:1 is not active: check its cable");
    assert_contains(report, "warning memlock: 8192 KiB");
    assert_contains(report, "ulimit -l unlimited");
}

Test(doctor, names_a_wrong_setting)
{
    setenv("COVEY_VERBS_PKEY", "0x8123", 1);
    assert_contains(diagnose(true), "fault rxe0:1: rxe0:1 is not in partition 0x8123");
    setenv("COVEY_VERBS_PKEY", "ffff", 1);
    setenv("COVEY_VERBS_GID_INDEX", "0", 1);
    assert_contains(diagnose(true), "crosses no router");
    setenv("COVEY_VERBS_GID_INDEX", "77", 1);
    assert_contains(diagnose(false), "has no GID 77");
    setenv("COVEY_VERBS_DEVICES", "mlx5_0", 1);
    assert_contains(diagnose(false), "COVEY_VERBS_DEVICES=mlx5_0 leaves none; one here is rxe0");
}
