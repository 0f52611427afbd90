# shellcheck shell=bash disable=SC2154
# Runs modules of CPython's own test suite, and prints how each case ended.
modules=${PYTHON_TESTS:-
    abc base64 binascii bisect bool builtin bytes call class cmath codecs collections complex contextlib copy
    coroutines csv dataclasses descr dict dictviews dis enum enumerate exceptions except_star float format fractions
    fstring funcattrs functools generators grammar heapq int iter json list long marshal operator patma property
    range re scope set slice sort string struct super syntax sys_settrace types typing unicode with yield_from}
"$file" "$corpus/train.py"
# Some cases need SIGINT, which a job in the background inherits as ignored.
env --default-signal "$file" - "$modules" <<'PYTHON' 2>/dev/null
import contextlib, importlib, io, sys, unittest

for name in sys.argv[1].split():
    result = unittest.TestResult()
    with contextlib.redirect_stdout(io.StringIO()):
        unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("test.test_" + name)).run(result)
    assert result.testsRun > len(result.errors), name
    print(name, result.testsRun, "cases")
    for outcome in "errors", "failures", "skipped", "expectedFailures":
        for case, _ in getattr(result, outcome):
            print(" ", outcome, case.id())
PYTHON
