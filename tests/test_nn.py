"""The modules stand in for torch's."""

import copy
import pickle

import pytest
import torch
from generic import each_backend

import torch_naive_ops as tno

LAYERS = [
    ("Conv2d", (4, 6, 3), {"padding": 1}),
    ("Conv2d", (4, 6, (3, 2), 2, (1, 0), (1, 2), 2, False), {}),
    ("Conv2d", (4, 2, 3), {"padding": "same", "dilation": 2}),
    ("MaxPool2d", (2,), {}),
    ("MaxPool2d", ((3, 3), 3), {}),
    ("Upsample", (), {"scale_factor": 2}),
    ("Upsample", (), {"scale_factor": (3, 1), "mode": "nearest-exact"}),
    ("ReLU", (), {}),
    ("LeakyReLU", (0.2,), {}),
    ("Tanh", (), {}),
    ("Sigmoid", (), {}),
    ("Softmax", (1,), {}),
]
each_layer = pytest.mark.parametrize(("name", "args", "options"), LAYERS)


def built(namespace, name, *args, **options):
    torch.manual_seed(1)
    return getattr(namespace, name)(*args, **options).double()


def output_and_gradients(module, input):
    input = input.clone().requires_grad_()
    output = module(input * 1)  # Not a leaf, so that it may be changed in place.
    return output, torch.autograd.grad(output.square().sum(), [input, *module.parameters()])


@each_layer
@each_backend
def test_same_initial_state_output_and_gradients_as_torch(name, args, options, device, backend):
    ours = built(tno.nn, name, *args, **options, backend=backend).to(device)
    theirs = built(torch.nn, name, *args, **options).to(device)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    input = torch.randn(2, 4, 7, 6, dtype=torch.float64, device=device)
    results = [output_and_gradients(module, input) for module in (ours, theirs)]
    torch.testing.assert_close(*results)


@each_layer
def test_the_backend_reaches_the_op_and_survives_copying(name, args, options):
    module = built(tno.nn, name, *args, **options, backend="tuned")
    assert repr(module).endswith("backend='tuned')")
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with pytest.raises(RuntimeError, match=r"tuned.*CPU"):
            each(torch.ones(2, 4, 7, 6, dtype=torch.float64))


@each_layer
def test_prints_as_torchs_does(name, args, options):
    ours, theirs = (built(space, name, *args, **options) for space in (tno.nn, torch.nn))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(("name", "args"), [("ReLU", ()), ("LeakyReLU", (0.2,))])
def test_inplace_changes_and_returns_its_input(name, args, device):
    ours, theirs = (built(space, name, *args, inplace=True) for space in (tno.nn, torch.nn))
    input = torch.randn(3, 5, device=device)
    torch.testing.assert_close(
        output_and_gradients(ours, input), output_and_gradients(theirs, input)
    )
    expected = theirs(input.clone())
    assert ours(input) is input
    torch.testing.assert_close(input, expected)
    with pytest.raises(RuntimeError, match="leaf"):
        ours(input.requires_grad_())


def test_pool_returns_torchs_indices(device):
    input = torch.randn(2, 3, 7, 6, device=device)
    ours, theirs = (space.MaxPool2d(2, return_indices=True) for space in (tno.nn, torch.nn))
    torch.testing.assert_close(ours(input), theirs(input), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_loss(reduction, device):
    tensors = torch.randn(2, 3, 5, device=device).unbind()
    ours, theirs = (space.MSELoss(reduction=reduction) for space in (tno.nn, torch.nn))
    torch.testing.assert_close(ours(*tensors), theirs(*tensors))


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Conv2d", (2, 2, 3), {"padding_mode": "reflect"}),
        ("MaxPool2d", (3,), {"stride": 2}),
        ("MaxPool2d", (2,), {"padding": 1}),
        ("MaxPool2d", (2,), {"dilation": (1, 2)}),
        ("MaxPool2d", (2,), {"ceil_mode": True}),
        ("Upsample", (None, 2), {"mode": "bilinear"}),
        ("Upsample", (None, 2), {"align_corners": True}),
        ("Upsample", (), {"size": 8}),
        ("Upsample", (), {"scale_factor": 1.5}),
        ("Upsample", (), {"scale_factor": None}),
        ("MSELoss", (), {"reduction": "median"}),
        ("ReLU", (), {"backend": "fast"}),
    ],
)
def test_an_option_that_is_not_implemented_raises_at_construction(name, args, options):
    (option,) = options
    with pytest.raises(ValueError, match=f"{name}: expected {option}"):
        getattr(tno.nn, name)(*args, **options)
