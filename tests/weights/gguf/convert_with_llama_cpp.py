"""Runs llama.cpp's converter once for each list of arguments in a JSON file, and prints the errors as JSON.

It needs a process of its own, since it comes with its own version of the `gguf` package.
"""

import contextlib
import importlib
import json
import sys
import traceback
from pathlib import Path

source, jobs = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
sys.path[:0] = [str(source), str(source / "gguf-py")]
converter = importlib.import_module("convert_hf_to_gguf")
# It knows a pre-tokenizer by a hash of a real vocabulary's tokens, and the tests' vocabularies are tiny.
importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"

errors = {}
for name, arguments in jobs.items():
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            converter.main()
    except (Exception, SystemExit):
        errors[name] = traceback.format_exc()
    # `--no-mtp` sets this on a class.
    classes = [converter.ModelBase]
    for each in classes:
        classes += each.__subclasses__()
        each.no_mtp = False
print(json.dumps(errors))
