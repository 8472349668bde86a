"""Seeded damage to a checkpoint's files."""

import random
import tracemalloc
import warnings

from fnopt import interop


def mutated(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
        case 2:
            source = rng.randrange(len(data))
            data[at : at + 8] = data[source : source + 8]
        case 3:
            data[at] ^= 1 << rng.randrange(8)
        case _:
            data[at] = rng.randrange(256)
    return data


def check_mutations(path, rounds, seed=0):
    """Each damaged copy is read or refused by name, in little memory."""
    rng = random.Random(seed)
    files = {file: file.read_bytes() for file in sorted(path.glob("*")) or [path]}
    errors = []
    tracemalloc.start()
    try:
        for _ in range(rounds):
            file = rng.choice(list(files))
            file.write_bytes(mutated(files[file], rng))
            try:
                with warnings.catch_warnings(action="ignore"):
                    interop.read(path)
            except (ValueError, OSError) as error:
                errors.append(str(error))
            file.write_bytes(files[file])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    assert len(errors) > rounds // 5
    assert [e for e in errors if str(path) not in e or len(e) > 1000 or not e.isprintable()] == []
