"""Python and C actors that call each other."""

import importlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import covey
import pytest
from covey.actor import ActorError, this_host

from actors import BUILD, PATIENCE, ROOT

HELLO = ROOT / "examples/hello"

TRAINER = """
from covey.actor import Actor, current_rank, endpoint
from train_pb2 import Loss, Step

class Trainer(Actor):
    def __init__(self, first):
        self.first = first.number

    @endpoint(message=Step)
    async def step(self, step):
        return Loss(value=self.first / step.number + current_rank().rank)
"""

CALLER = r"""
#include "train.pb-c.h"
#include <covey/covey.h>
#include <stdio.h>

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    covey_mesh *procs, *trainers;
    const char *command[] = {argv[1], "-m", "covey.actor", NULL};
    Step step = STEP__INIT;
    step.number = 8;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "gpus=2",
                                COVEY_OPTIONS(covey_procs_options, .command = command), &procs));
    COVEY_TRY(covey_mesh_spawn_named(procs, "trainer:Trainer",
                                     COVEY_OPTIONS(covey_mesh_options, .init = &step.base),
                                     &trainers));
    step.number = 2;
    COVEY_AUTO covey_future *losses = covey_mesh_call(ctx, trainers, &step.base, 0);
    COVEY_TRY(covey_wait(losses));
    printf("%g\n", COVEY_REPLY(losses, 1, Loss, loss)->value);
    step.number = 0;
    covey_status status = covey_finish(covey_mesh_call_one(ctx, trainers, 0, &step.base, 0));
    printf("%s: %s\n", covey_status_name(status), covey_error());
    Loss loss = LOSS__INIT;
    puts(covey_status_name(covey_finish(covey_mesh_call_one(ctx, trainers, 0, &loss.base, 0))));
    return COVEY_OK;
}

int main(int argc, char **argv) { return covey_main(argc, argv, drive, NULL); }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Has the generated code of hello's messages, and the programs `hello` and `caller`."""
    made = tmp_path_factory.mktemp("protobuf")
    (made / "trainer.py").write_text(TRAINER)
    (made / "caller.c").write_text(CALLER)
    outputs = [f"--python_out={made}", f"--c_out={made}"]
    subprocess.run(["protoc", f"-I{HELLO}", *outputs, "train.proto"], check=True)
    includes = ["-I.", f"-I{ROOT}/include", f"-I{BUILD}/proto"]
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lcovey", "-lprotobuf-c"]
    for source in (HELLO / "hello.c", made / "caller.c"):
        command = ["cc", *includes, str(source), "train.pb-c.c", "-o", source.stem, *libraries]
        subprocess.run(command, cwd=made, check=True)
    return made


def test_python_calls_c(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(folder)
    messages: Any = importlib.import_module("train_pb2")
    procs = this_host().spawn_procs({"gpus": 2}, command=[folder / "hello"])
    trainers = procs.spawn_native("trainer")
    step = trainers.endpoint(messages.Step, messages.Loss)
    losses = step.call(messages.Step(number=1)).get(PATIENCE)
    assert [loss.value for loss in losses.values()] == [1 / 2, 1 / 3]
    again = covey.actor.NativeMesh.from_message(trainers.slice(gpus=1).to_message())
    assert again.endpoint(messages.Step, messages.Loss).choose(messages.Step()).get().value == 1 / 2
    with pytest.raises(ActorError, match="no handler for Loss"):
        trainers.endpoint(messages.Loss).call(messages.Loss()).get()
    with pytest.raises(TypeError, match="takes one Step"):
        step.call(messages.Loss())
    procs.stop().get(PATIENCE)


def test_c_calls_python(folder: Path) -> None:
    command: list[Any] = [folder / "caller", sys.executable]
    printed = subprocess.check_output(command, cwd=folder, text=True, timeout=PATIENCE)
    assert printed.startswith("5\nfailed: ") and "ZeroDivisionError" in printed
    assert printed.endswith("not implemented\n")
