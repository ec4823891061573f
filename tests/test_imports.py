"""Importing the package registers its classes with Keras, without importing Keras."""

import pytest
from support import run_python

from coshkeras import zoo


@pytest.mark.parametrize(
    "imports",
    [
        "import coshkeras; assert 'keras' not in sys.modules; import keras",
        "import coshkeras, tensorflow, keras",
        "import coshkeras.runtime.distribution, keras",
    ],
)
def test_saved_models_load_in_any_import_order(imports, tmp_path):
    zoo.wavpool((8, 8, 1)).save(tmp_path / "model.keras")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/coshkeras.run").write_text(f"""
import sys
{imports}
keras.models.load_model("model.keras")
import coshkeras
coshkeras.data.load_dataset, coshkeras.training.train, coshkeras.plots.save
""")
    run_python("scripts/coshkeras.run", cwd=tmp_path)
