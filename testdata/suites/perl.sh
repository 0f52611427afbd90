# shellcheck shell=bash disable=SC2154
# Perl's tests of the core. Each file is one test, and its name holds how many of its checks passed.
cp -a "$source/t" t
mkdir lib
cp -a "$root"/usr/share/perl/5.36/. "$root"/usr/lib/x86_64-linux-gnu/perl/5.36/. lib
ln -s "$root/usr/bin/perl" perl
ln -s ../perl t/perl
cd t || exit
files=(base/*.t cmd/*.t op/{array,hash,sort,split,sprintf,substr}.t re/pat.t)
[[ $part == training ]] || files=({base,cmd,comp,mro,op,opbasic,uni}/*.t re/{pat,pat_advanced,regexp,subst}.t)
for file in "${files[@]}"; do
    # These wait for the clock, or judge by it.
    [[ $file != op/@(alarm|fork|sigdispatch|sleep|sselect|time|waitpid).t ]] || continue
    status=0
    PERL_HASH_SEED=1 PERL5LIB=$work/lib timeout 300 ./perl "$file" >output || status=$?
    failures=$(grep -a '^not ok' output | grep -vac '# TODO') || true
    verdict=ok
    ((status == 0 && failures == 0)) || verdict="failed($status,$failures)"
    echo "$verdict $file, $(grep -ac '^ok' output) checks"
done
