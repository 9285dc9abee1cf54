import copy
import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from lightning_sdr.models import (
    LitBNComparisonNet,
    LitConvNet,
    LitDenseNet,
    LitDenseNet121,
    LitMLP,
    LitSmallConvNet,
)
from lightning_sdr.models.layers import CrossChannelNorm, LocallyConnected2d

# class, own arguments, the number of dropout layers, the smallest image
MODELS = [
    (LitMLP, {}, 2, 1),
    (LitSmallConvNet, {}, 2, 8),
    (LitDenseNet, {"depth": 10}, 8, 4),
    (LitDenseNet, {"depth": 10, "bottleneck": True, "compression": 0.5}, 8, 4),
    (LitBNComparisonNet, {}, 1, 8),
    (LitBNComparisonNet, {"batch_norm": True, "activation": "sigmoid"}, 1, 8),
    (LitConvNet, {"variant": "mnist"}, 1, 15),
    (LitConvNet, {"variant": "svhn"}, 1, 4),
    (LitConvNet, {"variant": "cifar10"}, 1, 4),
    (LitConvNet, {"variant": "cifar100"}, 1, 4),
]


def layers_of(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


@pytest.mark.parametrize(("model_class", "own", "dropouts", "smallest"), MODELS)
def test_every_size_channel_count_and_layout(model_class, own, dropouts, smallest):
    for size in (smallest, smallest + 3):
        options = {"num_classes": 7, "in_channels": 2, "image_size": size, **own}
        model = model_class(**options)
        other_layout = model_class(channels_last=True, **options)
        other_layout.load_state_dict(model.state_dict())
        images = torch.randn(5, 2, size, size)
        logits = model(images)
        assert logits.shape == (5, 7)
        torch.testing.assert_close(other_layout(images), logits, rtol=1e-3, atol=1e-5)
        logits.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        assert model.eval()(images[:0]).shape == (0, 7)
    assert [layer.p for layer in layers_of(model, nn.Dropout)] == [0.0] * dropouts
    with pytest.raises(ValueError, match=f"image_size must be an integer from {smallest} to"):
        model_class(image_size=smallest - 1, **own)


@pytest.mark.parametrize(("model_class", "own"), [row[:2] for row in MODELS])
def test_dropout_acts_in_training_only(model_class, own):
    model = model_class(dropout=0.5, in_channels=1, image_size=16, **own)
    images = torch.randn(3, 1, 16, 16)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ({"depth": 40}, 1_059_298),
        ({"depth": 40, "num_classes": 100}, 1_100_428),
        ({"depth": 100, "num_classes": 100}, 7_189_468),
        ({"depth": 250, "num_classes": 100, "bottleneck": True}, 6_737_956),
        ({"depth": 100, "bottleneck": True, "compression": 0.5}, 769_162),
    ],
)
def test_densenet_parameter_counts(options, parameters):
    assert sum(p.numel() for p in LitDenseNet(**options).parameters()) == parameters


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LitDenseNet(41), r"3n \+ 4 without bottlenecks, such as 40 or 43, got 41"),
        (lambda: LitDenseNet(43, bottleneck=True), r"6n \+ 4 with .* 40 or 46, got 43"),
        (lambda: LitDenseNet(4), "such as 7 or 10"),
        (lambda: LitDenseNet(10, compression=0), "compression"),
        (lambda: LitConvNet("imagenet"), "variant must be one of 'mnist'"),
        (lambda: LitBNComparisonNet(activation="tanh"), "activation"),
        (lambda: LitSmallConvNet(width=0), "width"),
        (lambda: LitMLP(dropout=1.5), "dropout"),
        (lambda: LitMLP(learning_rate=float("nan")), "learning_rate"),
        (lambda: LitMLP(learning_rate_drops=[50, 75]), "learning_rate_drops"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("bottleneck", [False, True])
def test_memory_efficient_densenet_has_equal_gradients_and_statistics(bottleneck):
    images = torch.randn(4, 3, 8, 8)
    results, kept = [], []
    for memory_efficient in (False, True):
        torch.manual_seed(1)
        model = LitDenseNet(
            22, bottleneck=bottleneck, dropout=0.2, memory_efficient=memory_efficient
        ).double()
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(images.double()).square().sum()
        loss.backward()
        kept.append(sum(storages.values()))
        results.append(([p.grad for p in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)
    assert kept[1] < 0.85 * kept[0]


def test_densenet121_is_torchvisions_with_dropout_layers():
    model = LitDenseNet121(dropout=0.2, image_size=32)
    assert sum(p.numel() for p in model.parameters()) == 7_978_856
    assert len(layers_of(model, nn.Dropout)) == 58
    theirs = torchvision.models.densenet121(drop_rate=0.2)
    theirs.load_state_dict(model.network.state_dict())
    images, outputs = torch.randn(2, 3, 32, 32), []
    for network in (pickle.loads(pickle.dumps(model)), theirs):
        torch.manual_seed(1)
        outputs.append(network(images))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_bn_comparison_net_equals_its_description(batch_norm):
    model = LitBNComparisonNet(batch_norm=batch_norm, dropout=0.5)
    weights, images = copy.deepcopy(model.network.state_dict()), 60 * torch.randn(3, 3, 32, 32)

    def conv(name, x):
        return functional.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=2)

    def activate(x):
        return (functional.batch_norm(x, None, None, training=True) if batch_norm else x).relu()

    torch.manual_seed(1)
    x = activate(functional.max_pool2d(conv("conv1", images), 3, 2, ceil_mode=True))
    x = functional.avg_pool2d(activate(conv("conv2", x)), 3, 2, ceil_mode=True)
    x = functional.dropout(activate(conv("conv3", x)), 0.5)
    x = functional.avg_pool2d(x, 3, 2, ceil_mode=True).flatten(1)
    torch.manual_seed(1)
    torch.testing.assert_close(model(images), x @ weights["classifier.weight"].T)
    stds = [weights[f"{name}.weight"].std() for name in ("conv1", "conv2", "conv3", "classifier")]
    assert stds == pytest.approx([1e-4, 0.01, 0.01, 0.01], rel=0.1)


def test_locally_connected_layer_equals_a_loop_over_positions():
    layer, images = LocallyConnected2d(3, 4, side=5), torch.randn(2, 3, 5, 5)
    nn.init.normal_(layer.bias)
    filters, biases = layer.weight.view(5, 5, 4, 3, 3, 3), layer.bias.view(5, 5, 4)
    padded, expected = functional.pad(images, [1] * 4), torch.empty(2, 4, 5, 5)
    for row in range(5):
        for column in range(5):
            patch = padded[:, :, row : row + 3, column : column + 3]
            products = torch.einsum("ncij,oijc->no", patch, filters[row, column])
            expected[:, :, row, column] = products + biases[row, column]
    torch.testing.assert_close(layer(images), expected)


def test_cross_channel_norm_equals_torchs():
    images = 100 * torch.randn(2, 20, 3, 3)
    expected = functional.local_response_norm(images, 9, alpha=0.001, beta=0.75)
    torch.testing.assert_close(CrossChannelNorm(20)(images), expected)


@pytest.mark.parametrize("variant", ["mnist", "cifar100"])
def test_initial_std_reaches_every_layer_of_a_convnet(variant):
    weights = [p for p in LitConvNet(variant, initial_std=0.03).parameters() if p.ndim > 1]
    assert [w.std().item() for w in weights] == pytest.approx([0.03] * len(weights), rel=0.15)
