"""How much memory results hold."""

from tritonops._core.tensors import tensors_in


def assert_holds_little(results, slack=1):
    """No tensor holds more than `slack` times its own bytes."""
    for tensor in tensors_in(results):
        assert tensor.untyped_storage().nbytes() <= slack * tensor.nbytes, f"a result of shape {list(tensor.shape)}"
