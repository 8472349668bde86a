import numpy as np

from fnopt.interop.formats._files import Span


def assert_same(found, expected):
    """Equal in structure, order, types, dtypes and bits."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert found == expected


def as_numpy(tree):
    """What `read` should give for a tree of torch tensors."""
    import torch

    if isinstance(tree, dict):
        return {key: as_numpy(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(as_numpy, tree))
    if not isinstance(tree, torch.Tensor):
        return tree
    flat = torch.empty(tree.numel(), dtype=tree.dtype)
    flat.view(tree.shape).copy_(tree.detach())
    dtype = str(tree.dtype).removeprefix("torch.")
    return np.frombuffer(flat.view(torch.uint8).numpy().tobytes(), dtype).reshape(tree.shape)


def sample():
    return {
        "model": {
            "fc.weight": np.arange(12, dtype=np.float32).reshape(3, 4),
            "fc.bias": np.arange(3).astype("bfloat16"),
            "fc2.weight": np.arange(4, dtype=np.uint16),
        },
        "history": [{"loss": np.array(0.5)}, {"loss": np.array(0.25)}],
        "settings": {"betas": (0.9, 0.999), "name": "é\n", "seed": 2**70, "none": None, "raw": b""},
    }


def flip_a_bit(file, values):
    """Damages the first place in `file` that holds `values`."""
    data = bytearray(file.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    file.write_bytes(data)


def record_reads(monkeypatch):
    """Returns a list that gets the size of each read from a PyTorch file."""
    sizes = []

    def recording(read):
        def recorded(*args):
            sizes.append(len(data := read(*args)))
            return data

        return recorded

    for name in ("read", "read_rows"):
        monkeypatch.setattr(Span, name, recording(getattr(Span, name)))
    return sizes
