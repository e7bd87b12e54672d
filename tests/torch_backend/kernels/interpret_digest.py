"""Runs the digest's kernel in Triton's interpreter. Triton chooses that as it is imported, so this is a program."""

import os
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch

from samesum.core.numerics.tensor_digests import total
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.backward.digest import digest_runs
from samesum.torch_backend.training.digester import Digester, kernel_table
from tests.training.digest_runs import awkward_runs

if __name__ == "__main__":
    with mock.patch.object(launcher, "run", lambda kernel, grid, *args, **options: kernel[grid](*args, **options)):
        for run in awkward_runs(torch.device("cpu")):
            digests = digest_runs(kernel_table([run]), run.values.itemsize)
            assert total(digests.tolist()) == Digester([run]).digest()
