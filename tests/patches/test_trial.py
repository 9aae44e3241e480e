"""How a seam earns and keeps its place on code that we haven't read, on a library made up for it."""

import contextlib
import functools
import importlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tests.support.toy_library import patch, read, toy  # noqa: F401
from tritonops.patches._engine import Part, Rule, Seam, aside
from tritonops.patches._engine.agreement import agree

pytestmark = [pytest.mark.usefixtures("toy"), pytest.mark.filterwarnings("error:tritonops")]
X = torch.tensor([1.0, 2.0, 3.0])


def probes(_owner):
    yield {"x": torch.tensor([1.0, -2.0], requires_grad=True)}
    yield {"x": torch.tensor([0.5]), "gain": 3.0}


def squared(x, gain=1.0):
    return x * x * gain


@pytest.fixture
def release(tmp_path):
    """Makes the module `toy.seam`, whose `f` notes the length of each input that it gets."""

    def make(body="return gain * x**2", signature="x, gain=1.0", rest=""):
        source = f"import torch\nseen = []\n{rest}\ndef f({signature}):\n    seen.append(len(x))\n    {body}\n"
        (tmp_path / "toy/seam.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module("toy.seam")

    return make


def seam(replacement=squared, *earlier, cases=probes, name="seam.f", **options):
    return Part("loss", name, replacement, seam=Seam(cases, tuple(map(Rule, earlier))), **options)


def test_the_original_runs_beside_it_on_a_schedule(release):
    module = release()
    with patch(seam()) as made:
        module.seen.clear()
        for number in range(1, 400):
            assert module.f(torch.full((number,), 2.0)).tolist() == [4] * number
    assert module.seen == [1, 2, 4, 8, 16, 32, 64, 128, 256, 384]
    assert (made.by_behaviour, made.served, made.stepped_aside) == (("toy.seam.f",), {"loss": 399}, {})
    assert "toy.seam.f (matched by behaviour)" in repr(made)


def test_a_checked_call_returns_the_originals_own_result(release):
    module = release("return gain * x**2 + 1e-6")
    with patch(seam()):
        assert [module.f(X)[0].item() > 1 for _ in range(4)] == [True, True, False, True]


def test_unread_code_that_fails_on_a_device_is_neither_replaced_there_nor_turned_off(release, monkeypatch):
    """As most releases of Ultralytics' NMS, it has changed its input by then. Here the CPU plays that device."""
    module = release("if len(x) == 4: x += 1; raise NotImplementedError('no kernel')\n    return gain * x**2")
    with patch(seam()) as made:
        for _ in range(3):  # the third call isn't a checked one
            with monkeypatch.context() as elsewhere:
                elsewhere.setattr(aside, "device_without_kernels", lambda *_: "mps")
                with pytest.raises(NotImplementedError, match="no kernel"):
                    module.f(torch.ones(4))
            module.f(X)
    assert made.served == {"loss": 3}


def test_known_code_is_neither_probed_nor_checked(release):
    module = release()
    read("seam.f")
    with patch(seam()) as made:
        module.f(X)
    assert (module.seen, made.by_behaviour, made.served) == ([], (), {"loss": 1})


def test_a_change_in_a_function_that_it_calls_is_seen(release):
    module = release("return gain * power(x)", rest="def power(x): return cube(x)\ndef cube(x): return x**3")
    read("seam.f", "seam.power")
    with pytest.warns(UserWarning, match="cube differs from toy 0.8 or 0.9, and its results"), patch(seam()):
        assert module.f(X).tolist() == [1, 8, 27]


@pytest.mark.parametrize("own", [lambda x: x**2, functools.partial(torch.pow, exponent=2), torch.nn.ReLU(), "cube"])
def test_a_helper_that_a_user_has_swapped_is_noticed(release, own):
    module = release("return gain * power(x)", rest="def power(x): return x**2\ndef cube(x): return x**3")
    read("seam.f", "seam.power", "seam.cube")
    module.power = module.cube if own == "cube" else own
    with pytest.warns(UserWarning, match="left these parts"), patch(seam()) as made:
        assert not made.replaced


def test_probes_choose_among_rules(release):
    module = release("return gain * x**3")
    with patch(seam(squared, lambda x, gain: x.absent, lambda x, gain: x * x * x * gain)) as made:
        assert [module.f(X).tolist() for _ in range(3)] == [[1, 8, 27]] * 3
    assert made.served == {"loss": 3}


@pytest.mark.parametrize(
    ("body", "signature", "reason"),
    [
        ("return gain * x**2 * 1.001", "x, gain=1.0", "its results"),
        ("return gain * x * x.detach()", "x, gain=1.0", "its results"),
        ("return (gain * x**2).double()", "x, gain=1.0", "its results"),
        ("return gain * x**2, x", "x, gain=1.0", "its results"),
        ("return gain * x**2 + torch.rand(1)", "x, gain=1.0", "its results"),
        ("return scale * x**2", "x, scale=2.0", "its results"),
        ("return gain * x**2", "x, new, gain=1.0", "can't use it .*new"),
        ("raise OSError('broken')", "x, gain=1.0", "can't use it .*broken"),
    ],
)
def test_what_fails_the_probes_is_left_alone_with_one_warning(release, body, signature, reason):
    module, state = release(body, signature), torch.get_rng_state()
    original = module.f
    with (
        pytest.warns(UserWarning, match=f"f differs from toy 0.8 or 0.9, and .*{reason}") as told,
        patch(seam()) as made,
    ):
        assert module.f is original
    assert (len(told), list(made.skipped)) == (1, ["toy.seam.f"])
    assert torch.equal(torch.get_rng_state(), state)


def test_arguments_bind_by_name_with_the_releases_defaults(release):
    module = release(signature="x, new=(), gain=2.0, **more")
    with patch(seam()) as made:
        assert [module.f(X, []).tolist() for _ in range(3)] == [[2, 8, 18]] * 3
        assert [module.f(X, (), 1).tolist() for _ in range(3)] == [[1, 4, 9]] * 3
    assert made.served == {"loss": 6}


@pytest.mark.parametrize(("options", "name"), [({"shift": 1}, "shift"), ({"shift": X}, "shift"), ({"a": 1}, "a")])
def test_a_new_argument_that_is_in_use(release, options, name):
    module = release("return gain * x**2 + shift + len(more)", "x, gain=1.0, shift=0, **more")
    expected = module.f(X, **options)
    with patch(seam()) as made:
        with pytest.warns(UserWarning, match=f"it uses {name}, which we would ignore") as told:
            assert all(torch.equal(module.f(X, **options), expected) for _ in range(5))
        module.f(X, shift=0)
    assert (len(told), made.served, made.stepped_aside) == (1, {"loss": 1}, {"loss": 5})


def test_the_first_disagreement_turns_it_off_for_the_process(release):
    module, long = release("return gain * x**2 * (1 if len(x) < 9 else 2)"), torch.ones(9)
    with patch(seam()) as made:
        for _ in range(7):
            module.f(X)
        with pytest.warns(UserWarning, match="after 3 calls that we had served since the last check") as told:
            assert [module.f(long)[0].item() for _ in range(9)] == [2] * 9
    assert (len(told), made.served, made.stepped_aside, made.replaced) == (1, {"loss": 7}, {"loss": 9}, ())
    with pytest.warns(UserWarning, match="gave another result"), patch(seam()) as again:
        assert not again.replaced


def test_an_error_of_the_originals_is_raised_from_then_on(release):
    module = release("assert len(x) < 3; return gain * x**2")
    with patch(seam()):
        with pytest.warns(UserWarning, match="raised AssertionError"), pytest.raises(AssertionError):
            module.f(X)
        for _ in range(3):
            with pytest.raises(AssertionError):
                module.f(X)


def test_an_error_of_ours_leaves_the_call_to_the_original(release):
    module = release()
    with patch(seam(lambda x, gain: squared(x, gain) if len(x) < 3 else x.renamed)):
        with pytest.warns(UserWarning, match="left a call of f to toy: .*renamed"):
            assert module.f(X).tolist() == [1, 4, 9]
        assert module.f(X[:2]).tolist() == [1, 4]


def test_ties_rounding_and_writing_to_an_input_are_no_disagreement(release):
    module = release("return len(x) - 1 - x.neg_().add(4096).flip(0).argmin()", "x")
    with patch(seam(lambda x: x.argmax(), cases=lambda _: iter([{"x": X.clone()}]))) as made:
        assert module.f(torch.tensor([5.0, 5, 1])) == 1
        assert module.f(torch.tensor([5.0001, 5, 1])) == 1
    assert made.served == {"loss": 2}


CLASS = """
class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, []
        self.register_buffer('total', torch.zeros(()))

    def forward(self, x):
        self.size = len(x)
        {more}
        return self.new_step(x)

    def new_step(self, x):
        return x**2
"""
SIZED = Seam(lambda kind: iter([{"self": kind(), "x": X}]), scratch=("size",))
METHOD = Part("loss", "seam.Loss.forward", lambda self, x: x * x, seam=SIZED)


@pytest.mark.parametrize(
    "more", ["self.calls += 1", "self.last = x.sum()", "self.total += 1", "self.history.append(1)"]
)
def test_a_call_that_leaves_something_on_its_object_is_left_alone(release, more):
    release(rest=CLASS.format(more=more))
    with pytest.warns(UserWarning, match="a call changes its object's"), patch(METHOD) as made:
        assert not made.replaced


def test_objects_that_take_turns_are_each_checked(release):
    module = release(rest=CLASS.format(more="x = x * (1 + (len(x) == 5))"))
    first, second = module.Loss(), module.Loss()
    with patch(METHOD):
        first(X), second(X)
        with pytest.warns(UserWarning, match="gave another result"):
            results = [(first(torch.ones(5))[0], second(X)) for _ in range(20)]
    assert [result for result, _ in results[14:]] == [4] * 6


def test_a_decorator_of_the_librarys_own_is_part_of_its_code(release):
    module = release()
    read("seam.f")
    source = "import functools\ndef twice(f):\n    @functools.wraps(f)\n    def doubled(*args, **kwargs):\n"
    release(rest=f"{source}        return 2 * f(*args, **kwargs)\n    return doubled\n@twice")
    importlib.reload(module)
    with pytest.warns(UserWarning, match="f differs"), patch(seam()):
        assert module.f(X).tolist() == [2, 8, 18]


def test_tensors_without_values_get_the_original(release):
    module = release()
    with patch(seam()) as made:
        module.f(X.to("meta"))
        with FakeTensorMode():
            module.f(torch.ones(3))
    assert (made.stepped_aside, made.replaced) == ({"loss": 2}, ("toy.seam.f",))


def test_a_subclass_may_override_a_method_that_we_never_heard_of(release):
    module = release(rest=CLASS.format(more=""))
    cubed = type("Cubed", (module.Loss,), {"new_step": lambda self, x: x**3})()
    with patch(METHOD) as made:
        assert [(cubed(X)[1], module.Loss()(X)[1]) for _ in range(3)] == [(8, 4)] * 3
    assert (made.served, made.stepped_aside) == ({"loss": 3}, {"loss": 3})


def test_checkpoints_and_compiled_code_get_the_original(release):
    module, x = release(), X.clone().requires_grad_()
    with patch(seam()) as made:
        for _ in range(3):
            assert torch.autograd.grad(checkpoint(module.f, x, use_reentrant=False).sum(), x)[0].tolist() == [2, 4, 6]
        assert torch.compile(module.f, backend="eager", fullgraph=True)(X).tolist() == [1, 4, 9]
    assert not made.served


def test_probes_ignore_the_users_modes(release):
    release("return gain * x**2 + torch.zeros(1)")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        made = patch(seam())
        assert torch.get_default_dtype() == torch.float64
    made.undo()
    assert made.by_behaviour == ("toy.seam.f",)


def test_agreement():
    odd = torch.tensor([torch.nan, torch.inf, 100])
    assert agree([odd + 0.005, {"a": None}], (odd, {"a": None}))
    for other in odd + 0.02, odd.nan_to_num(), odd[None], [odd], None:
        assert not agree(other, odd)
    assert not agree(torch.tensor([100_001]), torch.tensor([100_000]))
