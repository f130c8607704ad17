#include "launcher/launch/allocation.h"

#include "tests/launcher/jobs.h"

static const char *described(const char *output, unsigned long job)
{
    FILE *file = fmemopen((void *)output, strlen(output), "r");
    allocation nodes = {0};
    assert_ok(allocation_parse(file, job, &nodes));
    fclose(file);
    const char *text = "";
    for (allocated_node *node = nodes.items; node < nodes.items + nodes.count; node++)
        text = test_format("%s%s/%d/%lu/%s ", text, node->name, node->component, node->gpus,
                           node->other_gres);
    free(nodes.items);
    return text;
}

Test(scontrol, gives_each_node_s_gpus_and_other_resources)
{
    cr_assert_str_eq(
        described(
            "JobId=7 JobName=a\n   NumNodes=4 NumCPUs=9\n"
            "     Nodes=n[1,3] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:h100:1(IDX:3)\n"
            "     Nodes=n4 CPU_IDs=0 Mem=0 GRES=bandwidth(CNT:2G),gpu:8(IDX:0-7),nic:1(IDX:0)\n"
            "     Nodes=n5 CPU_IDs=0 Mem=0 GRES=\n",
            7),
        "n1/-1/3/ n3/-1/3/ n4/-1/8/bandwidth:2G,nic:1 n5/-1/0/ ");
}

Test(scontrol, leaves_out_the_other_jobs_of_an_array)
{
    cr_assert_str_eq(described("JobId=8 ArrayJobId=7 ArrayTaskId=0\n"
                               "     Nodes=n1 CPU_IDs=0 Mem=0 GRES=\n\n"
                               "JobId=7 ArrayJobId=7 ArrayTaskId=1\n"
                               "     Nodes=n2 CPU_IDs=0 Mem=0 GRES=\n",
                               7),
                     "n2/-1/0/ ");
}
