"""What `torch.save` wrote before PyTorch 1.6: five pickles, then each storage after its length."""

from typing import Any

from fnopt.interop import _pickle, _tensors
from fnopt.interop._files import Span, map_file
from fnopt.interop._objects import PLAIN, build

# The first pickle holds this number: in binary, or before protocol 2 in digits.
_NUMBER = 0x1950A86A20F9469CFC6C
MAGICS = _NUMBER.to_bytes(10, "little"), str(_NUMBER).encode()


def load(file: Span) -> Any:
    """Returns what was saved, with its tensors still on disk."""
    # Nothing says where the pickles end. A map reads only as far as they go.
    with map_file(file.path) as stream:
        _, _, system, parsed, keys = (_pickle.parse(stream) for _ in range(5))
        position = stream.tell()
    if not build(system, PLAIN)["little_endian"]:
        raise ValueError("It is not little-endian.")

    # A length counts elements, whose size only the references in the pickle tell.
    references: list[Any] = []
    build(parsed, {_pickle.PERSISTENT_ID: lambda call: references.append(call.args)})
    classes = {args[2]: args[1] for args in references if args[0] == "storage"}
    storages = {}
    for key in build(keys, PLAIN):
        length = int.from_bytes(file.part(position, 8).read(), "little")
        size = length * _tensors.storage_dtype(classes[key]).itemsize
        storages[key] = file.part(position + 8, size)
        position += 8 + size
    return build(parsed, _tensors.makers(storages.__getitem__))
