"""Each shortcut equals the plain computation: outputs, gradients and running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssl3d.geometry import take
from ssl3d.layers import BatchNorm, EdgeLinearNormAct, LinearNormAct, TransformerStack, linear


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randomised(dense):
    """BN weights of both signs, since a negative one turns a maximum into a minimum."""
    for tensor in (dense.norm.weight, dense.norm.bias, dense.norm.running_mean):
        nn.init.normal_(tensor)
    return dense


def plain_norm(dense, x):
    rows = nn.BatchNorm1d.forward(dense.norm, x.flatten(0, -2))
    return F.leaky_relu(rows, dense.slope).view(x.shape)


def plain(dense, x):
    return plain_norm(dense, F.linear(x, dense.linear.weight, dense.linear.bias))


def outcome(function, dense, inputs):
    dense, inputs = copy.deepcopy(dense), [x.clone().requires_grad_() for x in inputs]
    output = function(dense, *inputs)
    probe = torch.arange(output.numel()).view(output.shape).sin()
    gradients = torch.autograd.grad((output * probe).sum(), [*inputs, *dense.parameters()], allow_unused=True)
    return output, gradients, dense.norm.running_mean, dense.norm.running_var


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("slope", [0, 0.2, 1])
@pytest.mark.parametrize("shape", [(6, 3), (4, 10, 3), (2, 3, 5, 12)])
def test_dense_and_its_maximum(training, slope, shape):
    dense = randomised(LinearNormAct(shape[-1], 16, slope=slope)).double().train(training)
    x = [torch.randn(shape, dtype=torch.float64) + 3]
    torch.testing.assert_close(outcome(LinearNormAct.forward, dense, x), outcome(plain, dense, x))
    expected = outcome(lambda dense, x: plain(dense, x).max(-2).values, dense, x)
    torch.testing.assert_close(outcome(LinearNormAct.max, dense, x), expected)


@pytest.mark.parametrize("widths", [(40, 48), (40, 160), (16, 64)])
def test_many_rows_in_fp32_agree_with_fp64(widths):
    dense, x = randomised(LinearNormAct(*widths, slope=1)), torch.randn(300, 16, widths[0]) + 1
    exact = copy.deepcopy(dense).double()
    pairs = (
        (LinearNormAct.forward, plain),
        (LinearNormAct.max, lambda dense, x: plain(dense, x).max(-2).values),
    )
    for fast, slow in pairs:
        ours, truth = outcome(fast, dense, [x]), outcome(slow, exact, [x.double()])
        torch.testing.assert_close(ours, truth, atol=2e-3, rtol=1e-4, check_dtype=False)


def test_one_layer_takes_inputs_of_different_shapes_in_one_step():
    dense, rows, clouds = LinearNormAct(3, 16), torch.randn(4, 3), torch.randn(4, 10, 3)
    gradients = []
    for forward in (LinearNormAct.forward, plain):
        loss = forward(dense, rows).square().sum() + forward(dense, clouds).square().sum()
        gradients.append(torch.autograd.grad(loss, dense.linear.weight))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_statistics_of_many_equal_rows_keep_their_digits():
    rows = torch.tensor([0.3, 1.1]).repeat_interleave(100_000)[:, None].repeat(1, 8)
    expected = F.batch_norm(rows.double(), None, None, training=True)
    assert (BatchNorm(8)(rows) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("best", [True, False])
def test_edges(training, best):
    dense = randomised(EdgeLinearNormAct(1, 5, slope=0.2)).double().train(training)
    inputs = [torch.randn(3, count, 5, dtype=torch.float64) + 2 for count in (20, 7)]
    index = torch.randint(20, (3, 7, 4))

    def fast(dense, values, offsets):
        return (dense.best_edges if best else dense.edges)(values, offsets, index)

    def slow(dense, values, offsets):
        edges = plain_norm(dense, take(values, index) + offsets.unsqueeze(2))
        return edges.max(2).values if best else edges

    torch.testing.assert_close(outcome(fast, dense, inputs), outcome(slow, dense, inputs))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_variance_from_moments_survives_an_offset_and_a_narrow_direction(precision):
    dense = LinearNormAct(2, 8, bias=False)
    dense.norm.momentum = 1.0
    nn.init.ones_(dense.linear.weight)
    along = torch.randn(4, 500, 1)
    x = torch.cat([along + 30, -along + 0.02 * torch.randn(4, 500, 1)], -1).to(precision)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
        dense(x)
    assert dense.norm.running_var[0].item() == pytest.approx(x.double().sum(-1).var().item(), rel=0.01)


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize("widths", [(48, 96), (96, 48)])
def test_large_products(relu, widths):
    shapes = (4, 128, widths[0]), (widths[1], 2 * widths[0]), (widths[1],)
    x, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    half = weight[:, : widths[0]]
    ours, theirs = linear(x, half, bias, relu=relu), F.linear(x, half, bias)
    theirs = theirs.relu() if relu else theirs
    probe = torch.randn(theirs.shape)
    results = [(y, torch.autograd.grad(y, inputs, probe)) for y in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_stochastic_depth_rises_with_depth_and_keeps_the_mean():
    gates = TransformerStack(8, 3, 2, drop_path=0.4)._draw_gates(torch.zeros(20_000, 1, 8)).flatten(1)
    torch.testing.assert_close((gates == 0).float().mean(1), torch.tensor([0, 0.2, 0.4]), atol=0.01, rtol=0)
    torch.testing.assert_close(gates.mean(1), torch.ones(3), atol=0.02, rtol=0)
