"""`torchwick chat` and `torchwick generate`. They import torch only for a model that the cache of plans lacks."""
