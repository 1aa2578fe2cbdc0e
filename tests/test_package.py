import os
import sys
import zipfile
from pathlib import Path

from tests.helpers import ROOT, finish, start
from zoo.cli.yaml_files import presets


def test_a_wheel_trains_from_its_own_presets(corpus):
    finish(start(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir=dist", str(ROOT)))
    [wheel] = Path("dist").glob("decoder_zoo-*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    assert Path("site/zoo/py.typed").exists()
    assert {path.name for path in Path("site/zoo/configs").iterdir()} == presets().keys()

    command = "import zoo.cli; assert 'site' in zoo.__path__[0].split('/'); zoo.cli.run()"
    flags = ["--config=tiny_gpt.yaml", "--data.path=corpus.txt", "--trainer.max_steps=1"]
    output = finish(start(sys.executable, "-c", command, "fit", *flags, env=os.environ | {"PYTHONPATH": "site"}))
    assert "Finished at step 1" in output
