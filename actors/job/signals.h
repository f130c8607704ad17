/*
 * What the processes of a job do about signals. catcher.h catches them.
 *
 * A *stop signal* (SIGTERM, SIGINT or SIGHUP) to the controller runs its hook and then terminates
 * the job. Schedulers and `pkill` signal many processes of a job at once, and the hook needs the
 * ranks alive. So a proc or an agent that gets one first asks the controller, through its agent,
 * whether the whole job is ending. If so it waits its turn. If not it ends alone, with time to
 * save, which its owner sees as a failure. A stop signal to every agent is one to the controller.
 *
 * A *warning* (SIGUSR1 or SIGUSR2) to the controller or to an agent goes to the hook and to every
 * proc. SIGTSTP to the controller suspends every proc with it.
 */
#pragma once

#include "actors/shape/local_job.h"

/* Catches those of the signals above that still have their default action. */
covey_status signals_catch(local_job *job);

/* Ends the catching, if this job has begun it. */
void signals_release(local_job *job);

/* Ends every actor and proc of this process ahead of its mail, with time to save. Any thread. */
void job_terminate(local_job *job);

/* covey_main()'s controller has returned, which a hook that gave COVEY_PENDING had promised. */
void signals_note_return(void);

/* A wire.Signal from below: a proc or an agent has got it. Succeeds if the job is ending. */
service_fn signals_serve_report;

/* A wire.Signal from above: an agent passes it to its procs, and a proc is to terminate. */
service_fn signals_serve_in_agent, signals_serve_in_proc;
