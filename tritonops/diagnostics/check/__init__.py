"""`python -m tritonops check`: the case table on this machine."""
