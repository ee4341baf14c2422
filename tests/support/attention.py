"""Random heads, and attention over them."""

import torch
import torch.nn.functional as F

from tests.support.helpers import sample


def heads(queries, keys, depth=16, dtype=torch.float32, query_heads=6, key_heads=2):
    query = sample(2, queries, query_heads, depth, dtype=dtype).transpose(1, 2)
    return query, sample(2, key_heads, keys, depth, dtype=dtype), sample(2, key_heads, keys, depth, dtype=dtype)


def attend(query, key, value, mask=None, **options):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
