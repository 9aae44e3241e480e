"""What each tritonops operator means, in plain NumPy, one module per family.

Nothing here imports torch or Triton. The functions trust their arguments: `tritonops` checks them.
"""
