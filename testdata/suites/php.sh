# shellcheck shell=bash disable=SC2154
# PHP's tests of the engine, the language, arrays and regular expressions.
folders=(tests/lang Zend/tests/generators ext/pcre/tests)
[[ $part == training ]] || folders=(Zend/tests tests/{lang,classes,func} ext/pcre/tests ext/standard/tests/array)
(cd "$source" && cp -a --parents run-tests.php "${folders[@]}" "$work")
php=$root/usr/bin/php8.2
NO_INTERACTION=1 "$php" -n run-tests.php -n -q --offline -p "$php" -W results "${folders[@]}" >&2 || true
sed -e 's/^PASSED/ok/' -e 's/\t/ /' -e "s|$work/||" results
