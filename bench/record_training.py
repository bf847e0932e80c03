"""Records the graphs of one training step, for the service's benchmarks.

./dev -e bench python bench/record_training.py FOLDER [MODEL]
"""

import argparse
import os
import tempfile

import training_models as models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("model", nargs="?", choices=models.MODELS, default="llama")
options = parser.parse_args()

# With a warm cache, the backend would not ask for its graphs again.
with tempfile.TemporaryDirectory() as cache:
    os.environ.update(
        KILN_RECORD=options.folder, KILN_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache
    )
    model = models.build(options.model, "cpu", trained=False)
    models.Trainer(model, "kiln").step(models.batch_for(model, "cpu", tokens=512, length=128))
