import torch

from redshard_kernels.linear import TorchProducts
from redshard_kernels.twins import TorchOps
from redshard_router.settings import Settings
from redshard_server.models.load import open_model
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights, open_weights

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def weights_of(folder, **settings):
    return open_weights(folder, Settings(model="test", **settings), torch.float32, DEVICE)


def declare(folder, place=None, device=DEVICE, **settings):
    config, build = open_model(folder, Settings(model="test", **settings))[:2]
    return build(config, torch.float32, torch.device(device), TorchOps(), place or Place())


def matrix(linear, inputs):
    """What a product really multiplies by, on the host."""
    eye = torch.eye(inputs, device=DEVICE)
    return TorchProducts().multiply(eye, linear._replace(bias=None)).T.cpu()


def loaded(folder, place=None, **settings):
    """Each product of one rank's model: the parts and inputs that it asked for, and its Linear."""
    asked = declare(folder, place, "meta", **settings).weights.linears
    weights: Weights = weights_of(folder, **settings)
    linears = [(parts, inputs, weights.linear(parts, inputs)) for parts, inputs in asked]
    weights.fill()
    return linears


def expected(model, parts, inputs):
    rows = [model.get_submodule(name).weight.data[s.start : s.stop] for name, s in parts]
    return torch.cat(rows)[:, inputs.start : inputs.stop]


def assert_read_exactly(folder, model, ranks=1):
    """Returns the names of the products that are held as floats."""
    dense = set()
    for rank in range(ranks):
        for parts, inputs, linear in loaded(folder, Place(rank, ranks)):
            wanted = expected(model, parts, inputs)
            torch.testing.assert_close(matrix(linear, inputs.size), wanted, rtol=1e-6, atol=1e-7)
            if isinstance(linear.weight, torch.Tensor):
                dense.add(parts[0][0].rpartition(".")[2])
    return dense
