/* Each kind of Slurm allocation. The test hosts have 4 CPUs and 4 GPUs each. */
#include "tests/launcher/jobs.h"

#define SHOW                                                                                       \
    "sh", "-c", "echo $(hostname) of $WORLD_SIZE: $SLURM_CPUS_ON_NODE, $CUDA_VISIBLE_DEVICES."
#define SALLOC "salloc", "--quiet"

TestSuite(allocation, .init = cluster_require);

/* The ranks' lines in any order, and not a word else. */
static void assert_ranks(const char *const *argv, const char *const *lines)
{
    test_program *job = program_start(argv);
    assert_exits(job, 0);
    size_t count = 0;
    for (; lines[count]; count++)
        assert_contains(job->out, test_format("[%zu] %s\n", count, lines[count]));
    cr_assert_eq(count_of(job->out, "\n"), count, "%s", job->out);
    cr_assert_eq(count_of(job->err, "\n"), count_of(job->err, "salloc: job "), "%s", job->err);
}

static void assert_queue_empties(void)
{
    assert_eventually(!*output_of(ARGS("squeue", "--noheader")));
}

#define WHOLE_NODES ARGS("node1 of 2: 4, 0,1,2,3.", "node2 of 2: 4, 0,1,2,3.")

Test(allocation, an_exclusive_one_is_asked_for_and_given_back)
{
    assert_ranks(ARGS(COVEY, "exec", "--slurm=--exclusive --gpus-per-node=4", "-N2", SHOW),
                 WHOLE_NODES);
    assert_queue_empties();
}

Test(allocation, gpus_for_each_task_all_go_to_the_agent)
{
    assert_ranks(
        ARGS(SALLOC, "-N2", "--ntasks-per-node=4", "--gpus-per-task=1", COVEY, "exec", SHOW),
        WHOLE_NODES);
    assert_ranks(ARGS(SALLOC, "-N2", "--gpus=8", "--ntasks-per-gpu=1", COVEY, "exec", SHOW),
                 WHOLE_NODES);
}

/* Some releases of srun take the first variable for --cpus-per-task, and some the second. */
Test(allocation, cpus_for_each_task_all_go_to_the_agent)
{
    assert_ranks(ARGS(SALLOC, "-N2", "--ntasks-per-node=2", "-c2", "env", "SLURM_CPUS_PER_TASK=2",
                      "SRUN_CPUS_PER_TASK=2", COVEY, "exec", "sh", "-c",
                      "echo $SLURM_CPUS_ON_NODE $SLURM_CPUS_PER_TASK"),
                 ARGS("4 2", "4 2"));
}

Test(allocation, nodes_with_unequal_gpus_each_get_their_own)
{
    assert_ranks(ARGS(SALLOC, "-N3", "-n9", "--gpus-per-task=1", COVEY, "exec", SHOW),
                 ARGS("node1 of 3: 4, 0,1,2,3.", "node2 of 3: 4, 0,1,2,3.", "node3 of 3: 1, 0."));
}

Test(allocation, every_component_of_a_heterogeneous_one_is_used)
{
    assert_ranks(ARGS(SALLOC, "-N1", "-c3", ":", "-N2", "--ntasks-per-node=2", "--gpus-per-task=1",
                      COVEY, "exec", SHOW),
                 ARGS("node1 of 3: 3, .", "node2 of 3: 2, 0,1.", "node3 of 3: 2, 0,1."));
}

Test(allocation, inherited_options_of_srun_do_not_reach_the_step)
{
    assert_ranks(ARGS(SALLOC, "-N2", "--exclusive", "--gres=gpu:4", "env", "SLURM_EXACT=1",
                      "SLURM_STDOUTMODE=/dev/null", "SLURM_LABELIO=1", COVEY, "exec", "--slurm",
                      SHOW),
                 WHOLE_NODES);
}

Test(allocation, a_part_of_it_can_be_chosen)
{
    assert_ranks(ARGS(SALLOC, "-N3", COVEY, "exec", "--slurm", "--hosts=node3", "hostname"),
                 ARGS("node3"));
    assert_ranks(ARGS(SALLOC, "-N3", COVEY, "exec", "--slurm=--exclude=node1", "-N2", "hostname"),
                 ARGS("node2", "node3"));
    assert_ranks(ARGS(SALLOC, "-N3", COVEY, "exec", "--hosts=localhost", "hostname"), ARGS("head"));
    test_program *job =
        program_start(ARGS(SALLOC, "-N2", COVEY, "exec", "--slurm", "--hosts=node[2-3]", "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "node3 is not a node of this allocation");
}

Test(allocation, covey_run_takes_it_too)
{
    assert_contains(output_of(ARGS(SALLOC, "-N3", COVEY, "run", SUBJECT, "once", "1")),
                    "round 0: 3 well");
}

/* With --wait=1, srun would end the step a second after its first task had left. */
Test(allocation, the_tasks_of_a_step_form_one_job_and_a_rank_s_own_job_stays_local)
{
    assert_ranks(ARGS("srun", "--quiet", "-N2", "--ntasks-per-node=4", "--gpus-per-task=1", COVEY,
                      "exec", SHOW),
                 WHOLE_NODES);
    assert_ranks(ARGS(SALLOC, "-N3", "srun", "-wnode[2-3]", "-N2", "--wait=1", COVEY, "exec", "sh",
                      "-c", "sleep 2.5; exec \"$0\" exec sh -c 'echo $(hostname) $WORLD_SIZE'",
                      COVEY),
                 ARGS("[0] node2 1", "[0] node3 1"));
    assert_exits(program_start(ARGS("srun", "-N2", COVEY, "exec", "sh", "-c", "exit 7")), 7);
}

/* Then the agents of a job that Covey asked for must outlive a node, too. */
Test(allocation, torchruns_ways_to_start_several_nodes_all_work)
{
    static const char *const starts[] = {
        "srun sh -c \"$0 --max-restarts 1 --node-rank \\$SLURM_NODEID $1\"",
        "srun sh -c \"$0 --rdzv-backend c10d --rdzv-endpoint node1:29500 $1\"",
        "for n in 0 1; do srun -N1 -n1 -r$n sh -c \"$0 --node-rank $n $1\" & done; wait",
    };
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        assert_ranks(ARGS(SALLOC, "-N2", "sh", "-c", starts[i],
                          test_format("'%s' exec --nnodes 2 --master-addr node1", COVEY),
                          "sh -c 'echo $(hostname) of $WORLD_SIZE'"),
                     ARGS("node1 of 2", "node2 of 2"));
}

Test(allocation, with_a_failed_node_the_others_are_used)
{
    static const char down[] = "scontrol update node=node1 state=down reason=test";
    static const char up[] = "scontrol update node=node1 state=resume; scontrol reconfigure";
    test_program *job =
        program_run(ARGS(SALLOC, "-N3", "--no-kill", "sh", "-c",
                         test_format("%s; exec \"$0\" exec hostname", down), COVEY));
    output_of(ARGS("sh", "-c", up));
    assert_exits(job, 0);
    assert_contains(job->out, "[0] node2\n");
    assert_contains(job->out, "[1] node3\n");
    assert_contains(job->err, "only 2 of its 3 nodes left");

    const char *stop = test_format("%s/stop", test_directory());
    job = program_start(ARGS(COVEY, "run", "--slurm", "-N3", SUBJECT, "pump", "1", stop));
    await_round(job, 3);
    pid_t agent = await_rank(job, 0).agent;
    output_of(ARGS("sh", "-c", down));
    kill(agent, SIGKILL);
    program_await(job, "lost 0: ");
    await_round(job, 2);
    output_of(ARGS("sh", "-c", up));
    pump_finish(job, stop, 2);
    assert_queue_empties();
}

Test(allocation, a_launcher_that_is_killed_leaves_the_queue)
{
    test_program *job = program_start(ARGS(COVEY, "run", "--slurm=--hold", "-N1", "true"));
    program_await(job, "queued and waiting");
    kill(job->pid, SIGKILL);
    assert_queue_empties();
    assert_eventually(nothing_remains());
}

Test(allocation, a_secret_file_must_be_on_the_nodes_unless_it_is_a_pipe)
{
    const char *secret = test_secret_file("a secret that the nodes may have");
    const char *wrapper = test_format("%s/covey", test_directory());
    const char *script = test_format("#!/bin/sh\nrm -f '%s'\nexec '%s' \"$@\"\n", secret, COVEY);
    test_write_file(wrapper, script, strlen(script));
    output_of(ARGS("chmod", "+x", wrapper));
    output_of(ARGS(COVEY, "exec", "--slurm", "-N1", "--secret-file", secret, "true"));

    setenv("COVEY_REMOTE_PATH", wrapper, true);
    test_program *job =
        program_start(ARGS(COVEY, "exec", "--slurm", "-N1", "--secret-file", secret, "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "every host must have that file");
    output_of(ARGS("bash", "-c", "\"$0\" exec --slurm -N1 --secret-file <(seq 99) true", COVEY));
}

/*
 * A signal for the whole job also goes to whatever the batch script has started. A bare srun would
 * kill its step at once, and ssh would end its agent.
 */
Test(allocation, ranks_have_time_to_save_when_the_whole_job_is_signalled)
{
    static const char rank[] = "trap \"sleep 1; touch saved.$RANK; exit\" TERM; touch up.$RANK; "
                               "while :; do sleep 0.1; done";
    const char *starters[] = {"--slurm", "--hosts=node[2-3]"};
    for (size_t i = 0; i < 2; i++) {
        assert_true(chdir(test_directory()) == 0);
        const char *id =
            output_of(ARGS("sbatch", "--parsable", "-N2", "--output=log", "--wrap",
                           test_format("exec %s exec '%s' sh -c '%s'", COVEY, starters[i], rank)));
        id = test_format("%ld", strtol(id, NULL, 10));
        assert_eventually(access("up.0", F_OK) == 0 && access("up.1", F_OK) == 0);
        output_of(ARGS("scancel", "--full", "--signal=TERM", id));
        assert_queue_empties();
        cr_assert(access("saved.0", F_OK) == 0 && access("saved.1", F_OK) == 0, "%s: %s",
                  starters[i], test_read_file("log", NULL));
        assert_eventually(nothing_remains());
    }
}
