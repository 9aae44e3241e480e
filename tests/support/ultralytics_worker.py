"""A trainer for the script that Ultralytics writes for multi-GPU training. It says whose NMS its process runs."""

import sys

import torch


class Trainer:
    def __init__(self, **_settings):
        pass

    def train(self):
        from ultralytics.utils.nms import non_max_suppression

        non_max_suppression(torch.rand(1, 7, 20))
        print("ours" if "tritonops_reference.nms.yolo" in sys.modules else "theirs")  # imported at its first call
