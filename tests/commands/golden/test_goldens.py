"""Goldens of calls in this process, as the fixture makes them."""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import contents

import abreast
from abreast import Work
from abreast.commands.golden import actions
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.worker.goldens.replay import replay

pytestmark = pytest.mark.full

STORED = Path(__file__).parents[2] / "formats" / "goldens-1"


def folder(path="goldens", each=2 * 10**6, total=10**7):
    return GoldenFolder(Path(path), each, total)


def subject(fn, args, name="it", **options):
    work = fn if isinstance(fn, Work) else Work(fn, args)
    return actions.GoldenCall(
        f"test_it.py::{name}", Owner("pytest", "test_it.py", name), partial(replay, work), **options
    )


def record(fn, *args, reason=None, into=None, **options):
    return actions.record(into or folder(), subject(fn, args, **options), reason, False, "--reason")


def check(fn, *args, **options):
    return actions.check(folder(), subject(fn, args, **options))


def random(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).requires_grad_()


def manifest():
    [path] = Path("goldens").glob("*/*.json")
    return json.loads(path.read_text())


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.slope = slope
        return 2 * x

    @staticmethod
    def backward(context, upstream):
        return context.slope * upstream, None


def test_the_stored_inputs_are_replayed_and_the_callers_are_left_alone():
    assert record(torch.nn.Linear(4, 3), random(2, 4)).state == "recorded"
    before, net, x = contents("goldens"), torch.nn.Linear(4, 3), random(2, 4)
    originals = [tensor.detach().clone() for tensor in (x, net.weight)]
    assert check(net, x).state == "matches"
    assert record(net, x, reason="None needed").state == "unchanged"
    assert contents("goldens") == before
    assert x.equal(originals[0])
    assert net.weight.equal(originals[1])
    assert x.grad is None
    assert list(manifest()["results"]) == [
        "output",
        "gradient of args[0]",
        "gradient of fn.weight",
        "gradient of fn.bias",
    ]
    stored = safetensors.torch.load_file(f"goldens/tensors/{manifest()['upstream']['0']['file']}.safetensors")
    assert stored["tensor"].std() > 0.1


def test_another_correct_formula_passes_and_a_small_fault_does_not():
    def by_hand(x, fault=0.0):
        return (x - x.logsumexp(-1, keepdim=True)).exp() * (1 + fault)

    record(lambda x: x.softmax(-1), random(16, 100, scale=3))
    assert [check(lambda x, fault=fault: by_hand(x, fault), random(16, 100)).state for fault in (0, 1e-3)] == [
        "matches",
        "differs",
    ]


def test_a_cancellation_gets_the_tolerance_that_float64_shows():
    def spread(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    record(spread, 10 + torch.randn(64, 50))
    assert [
        check(fn, torch.zeros(64, 50)).state for fn in (lambda x: x.var(-1, correction=0), lambda x: x.var(-1))
    ] == ["matches", "differs"]


def test_tiny_outputs_do_not_pass_as_zeros():
    record(lambda x: x * 1e-12, torch.randn(9))
    assert check(lambda x: x * 0, torch.randn(9)).state == "differs"


def test_a_lost_gradient_of_softmax_is_caught():
    record(lambda x: x.softmax(0), random(9))
    outcome = check(lambda x: x.softmax(0).detach() + 0 * x, random(9))
    assert outcome.text.startswith("gradient of args[0]: max error")
    assert "9 of 9 differ" in outcome.text


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        (lambda x, n: (x[None], n), "output[0] is float32 tensor [1, 3], expected float32 tensor [3]"),
        (lambda x, n: (x.double(), n), "output[0] is float64"),
        (lambda x, n: (x + 0,), "output[1] is missing"),
        (lambda x, n: (x.detach(), n), "gradient of args[0] is None, expected float32"),
        (lambda x, n: None, "output[0] is missing"),
        (lambda x, n: (x + 0, n + 1), "output[1] is 6, expected 5"),
    ],
)
def test_a_change_of_structure_is_reported_before_values(changed, text):
    record(lambda x, n: (x + 0, n), random(3), 5)
    assert text in check(changed, random(3), 5).text


@pytest.mark.parametrize(
    "args", [(torch.ones(4), 2, "cpu"), (torch.ones(3).half(), 2, "cpu"), (torch.ones(3), 3, "cpu")]
)
def test_other_arguments_fail(args):
    record(lambda x, *_: x + 1, torch.ones(3), 2, "cuda")
    assert check(lambda x, *_: x + 1, torch.ones(3), 2, "cpu").state == "matches"
    assert check(lambda x, *_: x + 1, *args).text.startswith("The arguments are not the golden's")


def test_a_call_that_returns_nothing_is_skipped():
    with pytest.raises(abreast.common.errors.Skip):
        record(lambda x: None, torch.ones(1))


KINDS = {
    "special": lambda: torch.cat([torch.randn(3), torch.tensor([float("nan"), float("inf"), -float("inf")])]),
    "integers": lambda: torch.randint(2**60, (5,)),
    "empty": lambda: torch.randn(0, 3),
    "strided": lambda: torch.randn(6, 6).T[::2],
    "expanded": lambda: torch.randn(3).expand(2, 3),
    "scalar": lambda: torch.randn(()),
    "complex": lambda: torch.randn(4, dtype=torch.complex128, requires_grad=True),
    "bf16": lambda: torch.randn(4, dtype=torch.bfloat16, requires_grad=True),
    "fp8": lambda: torch.randn(4).to(torch.float8_e4m3fn),
    "numpy": lambda: np.random.default_rng().normal(size=(3, 2)).T,
    "jax": lambda: jax.numpy.asarray(np.random.default_rng().normal(size=3), "float32"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor(kind):
    def same(x):
        return {"copy": x.clone() if isinstance(x, torch.Tensor) else x.copy()}

    def reverse(x):
        return {"copy": (x.float() if kind == "fp8" else x).__mul__(-1).__add__(1)}

    assert (record(same, KINDS[kind]()).state, check(same, KINDS[kind]()).state) == ("recorded", "matches")
    assert check(reverse, KINDS[kind]()).state == ("matches" if kind == "empty" else "differs")


def test_work_in_place():
    record(lambda x: x.mul_(2), torch.randn(4))
    assert [check(lambda x, by=by: x.mul_(by), torch.randn(4)).state for by in (2, 3)] == ["matches", "differs"]


def test_jax_gradients_are_checked():
    @jax.custom_jvp
    def wrong(x):
        return jax.numpy.sin(x)

    wrong.defjvp(lambda x, tangent: (jax.numpy.sin(x[0]), jax.numpy.sin(x[0]) * tangent[0]))
    x = KINDS["jax"]
    assert "finite differences" in record(Work(wrong, (x(),), grad=True)).text
    record(Work(jax.numpy.sin, (x(),), grad=True))
    assert [check(Work(fn, (x(),), grad=True)).state for fn in (jax.numpy.sin, wrong)] == ["matches", "differs"]


def test_replacing_needs_a_reason_which_is_kept_with_the_change():
    record(lambda x: x * 2, torch.ones(4))
    before = contents("goldens")
    assert "--reason" in record(lambda x: x * 3, torch.ones(4), reason=" ").text
    assert contents("goldens") == before
    assert record(lambda x: x * 3, torch.ones(4), reason="Now thrice").state == "replaced"
    assert manifest()["history"] == [
        {"reason": "Now thrice", "change": "output: max error 1 at [0] (3, expected 2); 4 of 4 differ."}
    ]


def only_float32(x):
    assert x.dtype == torch.float32
    return Scaled.apply(x, 3.0)


@pytest.mark.parametrize(
    ("work", "text"),
    [
        (Work(torch.nn.functional.dropout, (torch.ones(99),)), "nondeterministic"),
        (Work(torch.empty_like, (torch.ones(99),)), "nondeterministic"),
        (Work(torch.sin, (torch.ones(3),), reference=torch.cos), "contradicts its reference"),
        (Work(Scaled.apply, (random(50), 2.02)), "finite differences"),
        (Work(Scaled.apply, (random(50), 0.0)), "finite differences"),
        (Work(only_float32, (random(50),)), "finite differences"),
        (Work(torch.special.zeta, (random(3), 2.0)), "backward pass raised"),
        (Work(torch.sum, (torch.randn(10**6),)), "the limit for one golden is 2 MB"),
    ],
)
def test_what_is_refused_leaves_no_file(work, text):
    outcome = record(work)
    assert outcome.state == "refused"
    assert text in outcome.text
    assert contents(".") == {}


def test_kinks_and_wider_references_are_no_contradiction():
    kinked = torch.tensor([0.0, 1.0, -1.0, 0.0], requires_grad=True)
    assert record(lambda x: x.relu() + x.abs() + x.round(), kinked).state == "recorded"
    assert (
        record(Work(torch.exp, (random(9),), reference=lambda x: np.exp(x.detach().double().numpy())), name="b").state
        == "recorded"
    )
    assert record(Scaled.apply, random(5), 1.0, name="c", checks_gradients=False).state == "recorded"


def test_equal_tensors_are_stored_once_within_the_folders_limit():
    x, small = torch.randn(10_000), folder(total=100_000)
    assert [record(torch.sum, x, name=f"n{n}", into=small).state for n in range(5)] == ["recorded"] * 5
    assert "their limit is 0.1 MB" in record(torch.sum, torch.randn(20_000), into=small).text


def test_a_large_output_is_a_small_fingerprint():
    def outer(x, y, change=lambda out: out):
        return change((x[:, None] * y).sin())

    def one_wrong(out):
        out[123, 456] += 0.01
        return out

    x, y = torch.randn(1000), torch.randn(1000)
    record(outer, x, y)
    assert sum(path.stat().st_size for path in Path("goldens").rglob("*.*")) < 16_000
    changes = [lambda out: (out.double() * (1 + 1e-6)).float(), one_wrong, lambda out: out.T, lambda out: out * 1.001]
    assert [check(lambda x, y, change=change: outer(x, y, change), x, y).state for change in changes] == [
        "matches",
        *["differs"] * 3,
    ]


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/*.json", lambda data: data.replace(b'"version": 2', b'"version": 99'), "Upgrade abreast"),
        ("*/*.json", lambda data: data[:99] + b"\n=======\n", "merge conflict"),
        ("*/*.safetensors", lambda data: data[:-1] + b"\1", "is damaged"),
        ("*/*.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_golden_says_why(pattern, damage, message):
    record(torch.sin, torch.ones(2))
    for path in Path("goldens").glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(abreast.UsageError, match=message):
        check(torch.sin, torch.ones(2))


def test_goldens_of_format_1_still_pass():
    def both(x):
        return x.tanh(), (x * torch.arange(20_000)[:, None]).detach()

    assert actions.check(folder(STORED), subject(both, (random(3),))).state == "matches"


def test_a_computed_float_argument_may_differ_in_its_last_bits():
    record(torch.mul, random(3), 1.7658257484436035)
    states = [actions.check(folder(), subject(torch.mul, (random(3), n))).state for n in (1.765825867652893, 1.76583)]
    assert states == ["matches", "differs"]


def test_rounding_inside_the_work_does_not_contradict_its_gradient():
    assert record(lambda x: x.half().float(), random(20).requires_grad_()).state == "recorded"


def state(*work):
    return actions.check(folder(), subject(*work)).state


def test_a_loss_that_has_mostly_cancelled_is_not_taken_for_zero():
    logits, label = torch.tensor([[15.0, 0, 0]]), torch.tensor([0])
    record(lambda x: torch.nn.functional.cross_entropy(x, label), logits)
    scaled = [state(lambda x, k=k: k * torch.nn.functional.cross_entropy(x, label), (logits,)) for k in (1, 0, -1, 20)]
    assert scaled == ["matches", "differs", "differs", "differs"]


def test_float64_keeps_its_tolerance_for_whole_numbers_and_allows_rounding_at_zero():
    x = np.random.default_rng(1).normal(size=99)
    record(lambda x: (np.arange(3.0), (x - x.mean()).sum()), x)
    assert state(lambda x: (np.arange(3.0), (x - x.mean())[::-1].cumsum()[-1]), (x,)) == "matches"
    assert state(lambda x: (np.arange(3.0) * 1.000001, (x - x.mean()).sum()), (x,)) == "differs"


def test_a_golden_that_cannot_be_replayed_differs():
    record(np.sum, np.ma.masked_less(np.arange(9.0), 3))
    assert [state(np.sum, (np.ma.masked_less(np.arange(9.0) + 1, 4),)), state(lambda: 1.0, ())] == ["differs"] * 2


def test_the_order_of_keys_and_a_partial_make_no_difference():
    record(lambda x: {"a": x.cos(), "b": x.sin()}, random(4).requires_grad_())
    assert state(partial(lambda x: {"b": x.sin(), "a": x.cos()}, torch.randn(4, requires_grad=True)), ()) == "matches"


def test_a_changed_tolerance_is_never_ignored():
    loose = subject(torch.sin, (random(3),))._replace(tolerance=actions.Tolerance(0.5, 0.5))
    actions.record(folder(), loose, None, False, "")
    assert (actions.check(folder(), loose).state, state(torch.sin, (random(3),))) == ("matches", "differs")
    assert actions.record(folder(), loose, "Why", True, "").state == "unchanged"


def test_an_output_that_cannot_be_compared_is_refused():
    assert record(lambda x: (object(), 2), random(3)).state == "refused"


def test_a_gradient_without_storage():
    assert record(torch.sgn, random(3).requires_grad_()).state == "recorded"


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x.detach()
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(context.x, gradient)

    return Function.apply


MASK = torch.tensor([-torch.inf] + [0.0] * 15)


@pytest.mark.parametrize(
    ("work", "dtype", "state"),
    [
        (torch.fft.fft, torch.float32, "recorded"),
        (with_backward(torch.fft.fft, lambda x, g: torch.fft.fft(g.real).real), torch.float32, "refused"),
        (torch.square, torch.complex64, "recorded"),
        (with_backward(torch.square, lambda x, g: 2 * x * g), torch.complex64, "refused"),
        (lambda x: 2 * x + MASK, torch.float32, "recorded"),
        (with_backward(lambda x: 2 * x + MASK, lambda x, g: -7 * g), torch.float32, "refused"),
        (with_backward(lambda x: 2 * x + MASK.nan_to_num(), lambda x, g: -7 * g), torch.float32, "refused"),
        (lambda x: x.relu().sqrt(), torch.float32, "recorded"),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), torch.float32, "refused"),
        (with_backward(torch.square, lambda x, g: None), torch.float32, "refused"),
    ],
)
def test_finite_differences_reach_complex_masked_and_missing_gradients(work, dtype, state):
    torch.manual_seed(0)
    outcome = record(work, torch.randn(16, dtype=dtype, requires_grad=True))
    assert outcome.state == state
    assert ("finite differences" in outcome.text) == (state == "refused")


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
@pytest.mark.parametrize("svd", [torch.linalg.svd, partial(torch.svd, some=False)])
def test_finite_differences_cover_a_full_svd(svd, shape):
    torch.manual_seed(0)
    assert record(svd, random(*shape)).state == "recorded"
    assert "finite differences" in record(lambda x: svd(Scaled.apply(x, 2.5)), random(*shape), name="wrong").text


def test_finite_differences_follow_jax_convention_for_complex_gradients():
    x = jax.numpy.asarray(np.arange(1, 9) * (1 + 0.5j), "complex64")
    assert record(Work(lambda x: jax.numpy.fft.fft(x * x), (x,), grad=True)).state == "recorded"


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_training_step_must_update_the_weights(momentum):
    def work(rate):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum)

        def step(model, x):
            (loss := model(x).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            return loss.detach()

        return Work(step, (model, torch.randn(4, 3)))

    assert record(work(0.1)).state == "recorded"
    states = [check(work(rate)).state for rate in (0.1, 0, 0.12)]
    assert states == ["matches", "differs", "differs"]


def test_an_inaccurate_result_does_not_set_its_own_tolerance():
    torch.manual_seed(0)
    rows = torch.rand(4000, 8).half()
    assert "its reference" in record(Work(sum, (rows,), reference=lambda x: x.float().sum(0).half())).text

    def attention(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    given = tuple(torch.randn(3, 2, 16, 32).bfloat16())
    work = Work(attention, given, reference=lambda *x: attention(*(tensor.float() for tensor in x)))
    assert record(work).state == "recorded"
    assert check(lambda *x: 1.1 * attention(*x), *given).state == "differs"


def test_a_float_sum_of_integers_is_compared_exactly():
    record(lambda cents: float(cents.sum()), np.full(1000, 1000))
    assert check(lambda cents: cents.sum() + 1.0, np.full(1000, 1000)).state == "differs"


def test_a_buffer_that_the_code_computes_is_not_replayed():
    class Masked(torch.nn.Module):
        def __init__(self, diagonal):
            super().__init__()
            self.register_buffer("mask", torch.ones(4, 4).tril(diagonal), persistent=False)

        def forward(self, x):
            return x * self.mask

    record(Masked(0), torch.randn(4, 4))
    assert [check(Masked(diagonal), torch.randn(4, 4)).state for diagonal in (0, 1)] == ["matches", "differs"]


def test_correct_work_is_not_refused():
    torch.manual_seed(0)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    given = tuple((2 * torch.randn(3, 2, 4, 64, 32)).half())
    works = [Work(attend, given, reference=lambda *x: attend(*(tensor.float() for tensor in x)))]

    def distil(student, teacher, x):
        return (student(x) - torch.no_grad()(teacher)(x)).square().mean()

    works.append(Work(distil, (torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.randn(2, 4))))
    assert [record(work, name=str(index)).text for index, work in enumerate(works)] == ["", ""]
