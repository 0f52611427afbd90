#!/usr/bin/env bash
# Packages an optimised program by the recipes in docs/projects.md, and checks what comes out.
#
#   scripts/packages.sh      with restitch, dpkg-buildpackage, dh, rpmbuild, wheel and auditwheel on PATH
#
# auditwheel needs a newer patchelf than Debian 12's: pip install wheel auditwheel patchelf
set -euo pipefail

programs=$(cd "$(dirname "${BASH_SOURCE[0]}")/../testdata/programs" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# quietly COMMAND...: shows the command's output only if it fails.
quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2 && exit 1; }; }

mkdir source
cp "$programs"/{switches.c,common.h} source
printf 'app:\n\tcc -O2 -g -Wl,--build-id switches.c -o app\ninstall:\n\tinstall -D app %s/usr/bin/app\n' "\$(DESTDIR)" >source/Makefile
quietly make -C source
source/app >expected
quietly restitch optimize source/app -o app.fast --save-profile source/app.profile -- {}
rm source/app

# check ROOT: the unpacked program runs, and a core taken in moved code leads to its source.
check() {
    local app=$1/usr/bin/app gdb=(gdb -nx -batch -iex "set debug-file-directory $1/usr/lib/debug")
    "$app" | cmp - expected
    [[ $(readelf -SW "$app") != *@(.symtab|.debug_info|.debug.restitch)* ]]
    quietly "${gdb[@]}" -ex 'break nested' -ex run -ex 'gcore core' "$app"
    quietly "${gdb[@]}" -ex backtrace -ex "info symbol \$pc" "$app" core
    grep -q '^#0 .*nested .* at .*switches.c:' log
    grep -q '^#1 .*main .* at .*switches.c:' log
    grep -q 'in section .text.hot' log
    echo "$1: ok"
}

cp -r source app-1
mkdir app-1/debian
cat >app-1/debian/control <<CONTROL
Source: app
Maintainer: Nobody <nobody@example.org>
Build-Depends: debhelper-compat (= 13)
Rules-Requires-Root: no

Package: app
Architecture: any
Description: a test
CONTROL
printf 'app (1) unstable; urgency=low\n\n  * First.\n\n -- Nobody <nobody@example.org>  %s\n' "$(date -R)" >app-1/debian/changelog
printf '#!/usr/bin/make -f\n%%:\n\tdh $@\nexecute_before_dh_dwz:\n\t%s\n' \
    'restitch rewrite debian/app/usr/bin/app --profile app.profile --in-place' >app-1/debian/rules
chmod +x app-1/debian/rules
quietly env -C app-1 dpkg-buildpackage -b --no-sign
for package in ./*.deb; do dpkg-deb -x "$package" deb; done
check deb

tar -czf app.tar.gz source
cat >app.spec <<'SPEC'
Name: app
Version: 1
Release: 1
Summary: a test
License: MIT
Source: app.tar.gz
%description
A test.
%debug_package
%prep
%setup -n source
%build
make
%install
%make_install
restitch rewrite %{buildroot}%{_bindir}/app --profile app.profile --in-place
%files
%{_bindir}/app
SPEC
quietly rpmbuild -bb --define "_topdir $work/build" --define "_sourcedir $work" --define "_dbpath $work/db" \
    --define '_find_debuginfo_dwz_opts --run-dwz' app.spec
mkdir rpm
for package in build/RPMS/*/*.rpm; do rpm2archive - <"$package" | tar -xzC rpm; done
check rpm

# The module needs a library that auditwheel must bundle, so that it edits the module too.
rm -r app-1
mkdir -p app-1/{app,app-1.dist-info} dist
cc -shared -fPIC -xc - -o libextra.so <<<'int extra;'
cc -O2 -shared -fPIC source/switches.c -L. -Wl,--no-as-needed -lextra -o app-1/app/native.so
run_module='import ctypes, sys; ctypes.CDLL(sys.argv[1]).main()'
export LD_LIBRARY_PATH=$work
quietly restitch optimize app-1/app/native.so -o native.fast --save-profile native.profile -- python3 -c "$run_module" {}
printf 'Metadata-Version: 2.1\nName: app\nVersion: 1\n' >app-1/app-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n' >app-1/app-1.dist-info/WHEEL
quietly restitch rewrite app-1/app/native.so --profile native.profile --in-place
quietly wheel pack app-1 -d dist
quietly auditwheel repair dist/app-1-*.whl
unset LD_LIBRARY_PATH
quietly wheel unpack wheelhouse/*.whl -d wheel
python3 -c "$run_module" wheel/app-1/app/native.so | cmp - expected
echo "wheel: ok"
