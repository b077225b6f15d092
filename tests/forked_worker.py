"""Runs many exports, each out of the way of the process that collects their verdicts."""

import functools
import gc
import logging
import multiprocessing
import time
import warnings

import torch
from opinfo_verdicts import Verdict
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry


def prepare_to_fork():
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    # The stock exporter spends most of a small export on building the same two tables again.
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


class Worker:
    """Makes calls in a forked process, so that a crash or a hang costs one verdict only."""

    def __init__(self, function, timeout):
        def serve(pipe):
            gc.freeze()  # Freeing a session of the parent would hang.
            while True:
                pipe.send(function(*pipe.recv()))

        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.timeout = timeout

    def start(self, *arguments):
        self.deadline = time.monotonic() + self.timeout
        self.pipe.send(arguments)

    def is_over(self):
        return self.pipe.poll() or time.monotonic() > self.deadline

    def result(self):
        stage = "timeout"
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            stage = "crash"
        self.stop()
        return Verdict("refused", stage)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()
