/* One job from start to end: its agents, its controller, its output and its trace. */
#pragma once

#include "launcher/support/options.h"

/* Runs `command` as the controller of the options' hosts. Returns the exit status. */
int launch(const launch_options *options, char *const *command);

/* launch() for `covey WORD WORD ARGUMENT...`. Both lists end in NULL. */
int launch_self(const launch_options *options, const char *const *words, char *const *arguments);
