"""NMS on real detections, on the kernel and on the reference. Run it with `python -m examples.demo`."""
