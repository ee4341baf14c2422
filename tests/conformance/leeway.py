"""Every skip and looser comparison, with its reason. A pattern matches an entry's name, or `name-kind`."""

from fnmatch import fnmatchcase

SKIPPED = {
    "only for CUDA": ["jiterator_*", "*.cutedsl_*"],
    "its tensor of indices must be on the CPU, as on CUDA": ["tensor_split"],
    "the device has no sparse tensors": ["sparse.*", "to_sparse"],
}

SHAPES_ONLY = {
    "the memory is not initialised": ["empty*", "new_empty*"],
    "the device has its own random numbers": [
        *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal*", "uniform"),
        *("rand*", "nn.functional.*dropout*", "nn.functional.rrelu", "nn.functional.fractional_max_pool?d"),
        "???_lowrank",
    ],
    "an unstable sort may put equal values in any order": ["argsort-*16", "argsort-u8", "argsort-bool"],
}

FIRST_OUTPUT_ONLY = {
    "any of several equal values may be chosen": [
        *("sort-*16", "sort-u8", "sort-bool", "topk-*16", "topk-[iu]*", "kthvalue-*16", "kthvalue-[iu]*")
    ],
    "the statistics of a 16-bit norm are f32, as on CUDA": ["native_*_norm-*16", "_*batch_norm_*-*16"],
}

AS_GIVEN = {
    "the op reads the storage, whose gaps a non-contiguous copy fills with NaN": [
        "as_strided*",
        "resize_",
        "resize_as_",
    ],
    "the CPU refuses a non-contiguous copy": ["view_as_complex"],
}

PLAIN_FORM_AS_REFERENCE = {
    "the CPU's `out=` form is wrong for some strides": [
        *(
            "nn.functional.gelu",
            "nn.functional.avg_pool3d",
            "narrow_copy",
            "native_batch_norm",
            "_native_batch_norm_legit",
        )
    ],
}

LOOSER = {
    "PyTorch's generic form rounds both terms before they cancel": (5e-2, ["addr-bf16"]),
    "the CPU rounds the exponent to bf16": (5e-2, ["logspace*-bf16"]),
    "the formula subtracts logarithms near 10,000, where f32 has steps of 1e-3": (5e-3, ["logcumsumexp-backward"]),
}


def _matches(patterns, name, kind):
    return any(fnmatchcase(name, pattern) or fnmatchcase(f"{name}-{kind}", pattern) for pattern in patterns)


def reason(table, name, kind):
    return next((why for why, patterns in table.items() if _matches(patterns, name, kind)), None)


def compares_values(name, kind, sample):
    """Attention with dropout is random too."""
    dropout = sample.args[9] if name.endswith("multi_head_attention_forward") else sample.kwargs.get("dropout_p")
    return not reason(SHAPES_ONLY, name, kind) and not dropout


def tolerance(name, kind):
    return max((allowed for allowed, patterns in LOOSER.values() if _matches(patterns, name, kind)), default=0)
