"""Records the graphs of one training step, for the service's benchmarks.

./dev -e bench python bench/record_training.py FOLDER [MODEL]
"""

import argparse
import os
import tempfile

import architectures
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("model", nargs="?", default="llama-1b", help="see architectures.build")
options = parser.parse_args()

# With a warm cache, the backend would not ask for its graphs again.
with tempfile.TemporaryDirectory() as cache:
    os.environ.update(KILN_RECORD=options.folder, KILN_CACHE_DIR=cache)
    job = architectures.build(options.model, "cpu")
    job.loss(torch.compile(job.model, backend="kiln"), job.batch).backward()
    torch.compile(torch.optim.AdamW(job.model.parameters()).step, backend="kiln")()
