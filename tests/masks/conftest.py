import pytest
import torch

from tritonops import pack_masks, unpack_masks
from tritonops._cases.masks.inputs import extremes, logits


@pytest.fixture(scope="session")
def masks_in_4k():
    ragged = unpack_masks(pack_masks(logits(2, 270, 480), size=(2160, 3840), threshold=-2))
    return torch.cat([extremes(2160, 3840)[1::2], ragged])
