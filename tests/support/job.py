"""Runs a function of a test file on several real ranks, joined by Gloo.

The ranks are forked from a server that has imported the libraries, which is the slow part.
"""

import datetime
import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import runpy
import tempfile
import traceback
import warnings

_CONTEXT = multiprocessing.get_context("forkserver")
# Those that are not installed are passed over.
_CONTEXT.set_forkserver_preload(
    [
        "deepspeed",
        "peft",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "transformers.models.llama.modeling_llama",
        "trl.trainer.grpo_trainer",
        "unstick.trainer",
        "verl.workers.engine.fsdp",
        "verl.workers.engine_workers",
    ]
)


def run_job(world_size, function, *args, **kwargs):
    """Each rank's result. With a `world_size` of None, one process with no process group."""
    call = (inspect.getfile(function), function.__name__, args, kwargs)
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        try:
            for rank in range(world_size or 1):
                ours, theirs = _CONTEXT.Pipe(duplex=False)
                place = (rank, world_size, f"file://{folder}/store", dict(os.environ))
                processes.append(_CONTEXT.Process(target=_rank, args=(theirs, place, call)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            return _results(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _results(pipes):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        for pipe in multiprocessing.connection.wait(waiting):
            failure, results[pipe] = pipe.recv()
            assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
    return [results[pipe] for pipe in pipes]


def _rank(pipe, place, call):
    import torch
    import torch.distributed as dist

    import unstick

    gc.freeze()  # A collection would walk, and so copy, all that the server has imported.
    rank, world_size, store, variables = place
    path, name, args, kwargs = call
    os.environ.clear()
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", unstick.UnstickWarning)
    warnings.filterwarnings("ignore", "another job is still publishing")  # As pytest does.
    try:
        if world_size is not None:
            patience = datetime.timedelta(seconds=120)
            dist.init_process_group("gloo", store, patience, world_size, rank)
        result = runpy.run_path(path)[name](*args, **kwargs)
        if world_size is not None:
            dist.barrier()
        pipe.send((None, result))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    # Leaving now could break a collective that another rank is finishing.
    multiprocessing.parent_process().join()
    os._exit(0)
