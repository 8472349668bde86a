"""The names that PyTorch and safetensors give to dtypes."""

import warnings

import numpy as np

# Each dtype under the name that NumPy and PyTorch share, with its code in safetensors.
SAFETENSORS = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
SHARED = (*SAFETENSORS, "complex32", "complex128")

# NumPy has no dtype for these, so they are read as their bits.
PACKED = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), "uint8"),
    "bits16": "uint16",
}

# PyTorch's older dtypes each have a class of storage. The rest lie in an untyped one.
STORAGES = {
    "bool": "torch.BoolStorage",
    "uint8": "torch.ByteStorage",
    "int8": "torch.CharStorage",
    "int16": "torch.ShortStorage",
    "int32": "torch.IntStorage",
    "int64": "torch.LongStorage",
    "bfloat16": "torch.BFloat16Storage",
    "float16": "torch.HalfStorage",
    "float32": "torch.FloatStorage",
    "float64": "torch.DoubleStorage",
    "complex64": "torch.ComplexFloatStorage",
    "complex128": "torch.ComplexDoubleStorage",
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"


def from_torch(qualified: str) -> np.dtype:
    """The dtype for a name such as "torch.float32"."""
    name = qualified.removeprefix("torch.")
    if name in PACKED:
        warnings.warn(f"NumPy lacks {qualified}, so it is read as {PACKED[name]}.", stacklevel=1)
        return np.dtype(PACKED[name])
    if name not in SHARED:
        raise ValueError(f"The dtype {qualified!r} is not supported.")
    return np.dtype(name)
