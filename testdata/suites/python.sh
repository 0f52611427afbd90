# shellcheck shell=bash disable=SC2154
# CPython's tests of the language, the built-in types and the modules that are part of the executable.
modules="
    grammar dict list unicode re int generators json exceptions class"
[[ $part == training ]] || modules+="
    abc array ast asyncgen augassign base64 binascii binop bisect bool builtin bytes call cmath code codecs
    collections compare compile complex context contextlib copy coroutines csv dataclasses decorators defaultdict
    deque descr dictcomps dictviews dis enum enumerate except_star exception_group faulthandler float format
    fractions frame fstring funcattrs functools gc genexps hash heapq index isinstance iter itertools listcomps long
    marshal math memoryio memoryview module operator ordered_dict patma peepholer pickle pow property pyexpat raise
    random range richcmp scope set slice sort string struct super symtable syntax sys_setprofile sys_settrace thread
    traceback tuple types typing unicodedata unpack weakset with xml_etree_c yield_from zlib"
python=$root/usr/bin/python3.11
for module in $modules; do
    PYTHONHASHSEED=0 "$python" -m test --junit-xml "$module.xml" "test_$module" >&2 || echo "failed test_$module"
done
"$python" - ./*.xml <<'PYTHON'
import sys
from xml.etree import ElementTree

for path in sys.argv[1:]:
    for case in ElementTree.parse(path).iter("testcase"):
        faults = [child.tag for child in case if child.tag in ("error", "failure", "skipped")]
        print(*faults or ["ok"], case.get("name"))
PYTHON
