"""Two processes, one without objects, each compare a patched step with an unpatched one."""

import os
import sys
from pathlib import Path

import torch
from accelerate import PartialState

from tests.support import transformers_models as models

# One for each way of counting the objects.
NAMES = (
    *("DetrForObjectDetection", "RTDetrForObjectDetection"),
    *("RfDetrForObjectDetection", "Mask2FormerForUniversalSegmentation"),
)


def compare(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    assert PartialState(cpu=True).num_processes == 2
    for name in NAMES:
        model = torch.nn.parallel.DistributedDataParallel(models.build(name), find_unused_parameters=True)
        inputs = models.batch(name, (0, 0) if rank else (5, 4))
        expected = models.step(model, inputs)
        with models.patched() as ran:
            models.assert_same_step(models.step(model, inputs), expected)
        assert set(ran) == models.MODELS[name][1]
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(compare, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
